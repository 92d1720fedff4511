"""`ddpffi bench` and examples/benchmark work. How fast anything is, is not checked here."""

import importlib.util
import itertools
import json
import shlex
import statistics
import sys
from pathlib import Path

import pytest
import torch
from launching import RUN, run
from topologies import hosts_or_skip

from ddpffi._tools.bench.launching import find_mpi
from ddpffi._tools.bench.plan import BACKENDS, COLLECTIVES, Case
from ddpffi._tools.bench.workload import Call, Workload
from ddpffi._tools.cli import main

BENCH = [sys.executable, "-m", "ddpffi", "bench"]
BRIEFLY = ["--rounds", 3, "--round-seconds", 1e-6]
TRAIN = Path(__file__).parents[2] / "examples" / "benchmark" / "train.py"


@pytest.mark.slow
def test_every_collective_is_checked_and_timed_beside_the_peers(tmp_path):
    pytest.importorskip("mpi4py")
    pytest.importorskip("matplotlib")
    output, _ = run(
        *[*BENCH, *BRIEFLY, "--collectives", "all", "--dtypes", "float32,bfloat16"],
        *["--sizes", "8K", "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"],
    )
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    found = {(row["collective"], row["dtype"], row["backend"]): row for row in results}
    on_request = {"auto", "auto-int8", "auto-int4", "torch-gloo-fp16", "deepspeed"}
    assert found.keys() == {
        (collective, dtype, backend)
        for collective, dtype, backend in itertools.product(
            COLLECTIVES, ["float32", "bfloat16"], BACKENDS.keys() - on_request
        )
        if (dtype == "float32" or collective not in ("barrier", "ddp_step"))
        and not (
            backend in ("mpi", "shm-numpy")
            and (collective == "ddp_step" or (dtype != "float32" and "reduce" in collective))
        )
    }
    for (collective, dtype, _), row in found.items():
        assert row["correct"]
        assert row["microseconds"] == statistics.median(row["round_microseconds"])
        for peer in ("mpi", "torch-gloo"):
            theirs = found.get((collective, dtype, peer))
            ratio = theirs and theirs["microseconds"] / row["microseconds"]
            assert row[f"speedup_over_{peer.replace('-', '_')}"] == ratio
    assert output.count(" ok\n") == len(results)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_deepspeeds_all_reduce_is_checked_and_leaves_no_file(tmp_path):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    options = ["--backends", "deepspeed", "--collectives", "all_reduce,broadcast", "--sizes", "8K"]
    run(*BENCH, *BRIEFLY, *options, "--json", tmp_path / "out.json")
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (row["collective"], row["correct"]) == ("all_reduce", True)
    assert not list(Path("/dev/shm").glob("deepspeed_*ddpffi-bench*"))


@pytest.mark.slow
def test_sizes_round_up_and_bus_bandwidth_follows_nccl_tests(tmp_path):
    run(
        *[*BENCH, *BRIEFLY, "--ranks", 3, "--backends", "shm", "--sizes", "1,2,512..1KiB"],
        *["--collectives", "all_reduce,all_gather", "--bind", "--json", tmp_path / "out.json"],
    )
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["bytes"] for row in results] == [4, 512, 1024, 12, 516, 1032]
    for row, factor in zip(results, [4 / 3] * 3 + [2 / 3] * 3, strict=True):
        bytes_per_second = row["bytes"] / (row["microseconds"] * 1e-6)
        assert row["bus_gb_per_s"] == pytest.approx(bytes_per_second / 1e9 * factor)
        assert (row["correct"], row["speedup_over_mpi"]) == (True, None)


@pytest.mark.slow
def test_simulated_hosts_have_the_link_that_was_asked_for(tmp_path):
    with hosts_or_skip(1):
        pass
    run(
        *[*BENCH, *BRIEFLY, "--hosts", 2, "--link", " 80 MBit", "--delay", 0.02, "--sizes", "4,1M"],
        *["--backends", "auto,torch-gloo", "--rounds", 1, "--json", tmp_path / "out.json"],
    )
    small, _, large, _ = results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert all(row["correct"] for row in results)
    assert 1 <= large["wire_bytes"] / large["bytes"] < 1.5
    # Limits that no machine can beat.
    assert small["microseconds"] > 10_000
    assert large["microseconds"] > 80_000


def test_it_refuses_to_call_ddpffi_gloo():
    words = [*BENCH, *BRIEFLY, "--backends", "torch-gloo", "--ranks", 1, "--sizes", 4]
    _, error = run(*words, env={"DDPFFI_REPLACE_GLOO": "1"}, code=1)
    assert "torch-gloo would be ddpffi" in error


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["Transposed", "strided"])
def test_layouts_on_a_busy_machine_in_an_oddly_named_folder(tmp_path, layout):
    (folder := tmp_path / "caf\xe9 100%?").mkdir()
    output, _ = run(
        *[*BENCH, *BRIEFLY, "--layout", layout, "--busy", 1, "--sizes", "4,64K", "--rounds", 1],
        *["--collectives", "all", "--backends", "shm,torch-gloo"],
        env={"TMPDIR": str(folder)},
    )
    # A barrier has one size, and a DDP step no layout.
    assert output.count(" ok\n") == 2 * (2 * len(COLLECTIVES) - 3)


@pytest.mark.slow
def test_compression_and_mpi_on_simulated_hosts(tmp_path):
    with hosts_or_skip(1):
        if (mpi := find_mpi()) is None or mpi.name != "open_mpi":
            pytest.skip("needs Open MPI")
    run(
        *[*BENCH, *BRIEFLY, "--hosts", 2, "--sizes", "1M", "--collectives", "all_reduce,ddp_step"],
        *["--backends", "mpi,auto-int8,auto-int4,torch-gloo-fp16", "--json", tmp_path / "out.json"],
    )
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    shares = {row["backend"]: row["wire_bytes"] / row["bytes"] for row in results}
    expected = {"mpi": 1, "auto-int8": 0.27, "auto-int4": 0.14, "torch-gloo-fp16": 0.5}
    assert shares == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_it_runs_as_the_ranks_of_a_launcher(tmp_path):
    output, _ = run(
        *[*RUN, "--nproc-per-node", 3, "-m", "ddpffi", "bench", *BRIEFLY, "--sizes", "1K"],
        *["--backends", "auto,torch-gloo", "--json", tmp_path / "out.json"],
    )
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(row["ranks"], row["correct"]) for row in results] == [(3, True)] * 2
    assert output.count(" ok\n") == 2


@pytest.mark.parametrize("collective", [name for name in COLLECTIVES if name != "barrier"])
def test_the_check_catches_a_call_that_does_nothing(collective):
    workload = Workload(Case(collective, "float32", ranks=2, elements=2), rank=1)
    buffers = workload.allocate(lambda count, dtype: torch.empty(count, dtype=dtype))
    assert not workload.is_correct(buffers, Call(int, ()))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sizes 0", "not a size"),
        ("--sizes 1T", "not a size"),
        ("--sizes 1M..1K", "runs backward"),
        ("--sizes 4G --ranks 120", "more memory than"),
        ("--ranks 2,x", "'x' is not a number"),
        ("--backends shm,ucx", "'ucx' is not in"),
        ("--hosts 2 --ranks 3", "multiples of --hosts"),
        ("--hosts 2 --backends shm", "for one host"),
        ("--layout diagonal", "invalid choice"),
        ("--link 1gbit", "add --hosts"),
        ("--hosts 2 --link fast", "not a rate"),
        ("--json absent/out.json", "cannot write"),
        ("--plot out.txt", "ends in one of"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["bench", *words.split()]))
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("models", [["mlp"], ["mnist", "transformer", "linear"]])
def test_training_is_timed_beside_stock_and_no_communication(tmp_path, models):
    output, _ = run(
        *[sys.executable, TRAIN, "--models", *models, "--batch-sizes", 2],
        *["--steps", 1, "--warmup", 1, "--rounds", 1, "--json", tmp_path / "out.json"],
    )
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert output.count("best of stock") == len(models)
    for model in models:
        rows = {row["backend"]: row for row in results if row["model"] == model}
        assert list(rows) == [
            "none",
            "barrier",
            "shm",
            "gloo-view",
            "gloo",
            "stock",
            "stock-view",
            "stock-static",
        ]
        for row in rows.values():
            assert row["efficiency"] == rows["none"]["step_seconds"] / row["step_seconds"]
            assert row["samples_per_second"] == 4 / row["step_seconds"]


@pytest.mark.slow
def test_the_c_trainer_ends_at_the_weights_that_mpi_gives(tmp_path):
    if not (mpi := find_mpi()):
        pytest.skip("needs Open MPI")
    flags = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--cflags", "--libs")[0])
    source, program = TRAIN.with_name("train_plain.c"), tmp_path / "train_plain"
    compiler = Path(mpi.mpirun).with_name("mpicc")
    run(compiler, "-O2", "-Wall", "-Werror", "-DROUNDS=3", source, "-o", program, *flags, "-lm")
    assert "2 ranks, 25450 parameters" in run(*mpi.command(2, uses_tcp=False), program)[0]


@pytest.mark.slow
def test_model_parallel_programs_give_gloos_results_and_are_timed():
    program = TRAIN.with_name("model_parallel.py")
    output, _ = run(*RUN, "--nproc-per-node", 2, program, "--rounds", 1, "--seconds", 0)
    names = [line.partition(":")[0] for line in output.splitlines() if " us" in line]
    pipeline = [] if torch.__version__.startswith("2.9.") else ["pipeline"]
    assert names == ["decoding", *pipeline, "blocking_call", "functional_call"]


@pytest.mark.slow
def test_stores_and_starts_are_timed_beside_stock():
    output, _ = run(sys.executable, TRAIN.with_name("stores.py"))
    rows = [line.split()[0] for line in output.splitlines()]
    assert [rows.count(kind) for kind in ("TCPStore", "FileStore", "HashStore")] == [16] * 3
    assert rows[-4:] == ["torchrun,", "ddpffi", "ddpffi", "ddpffi"]
