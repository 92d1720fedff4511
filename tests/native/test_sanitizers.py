"""The library without torch, under ThreadSanitizer and AddressSanitizer with UBSan."""

import functools
import os
import re
import shutil
import subprocess

import pytest
from building import ROOT, build, needs_system_gloo
from topologies import hosts_or_skip

SANITIZERS = {"address": "address,undefined", "thread": "thread"}
# Each sanitizer compiles the whole library, and CI has time for one.
EACH_SANITIZER = ["address", pytest.param("thread", marks=pytest.mark.slow)]
PROGRAMS = ["tests/native/threaded_ranks", "tests/native/gpu_ranks"]
FUZZ_INPUTS = sorted((ROOT / "tests/fuzz/inputs").iterdir())

pytestmark = pytest.mark.timeout(900)


@functools.cache
def programs(sanitizer, source=ROOT):
    options = ["-Dtorch=disabled", "-Doptimization=0", f"-Db_sanitize={SANITIZERS[sanitizer]}"]
    options.append("-Dcpp_args=-fno-sanitize-recover=all")
    fuzz_targets = [f"tests/fuzz/{each.name}" for each in FUZZ_INPUTS if sanitizer == "address"]
    targets = PROGRAMS + fuzz_targets
    folder = build(f"{sanitizer}-sanitizer", *options, targets=targets, source=source)
    return [folder / each for each in targets]


def program(sanitizer, source=ROOT):
    return programs(sanitizer, source)[0]


def run(program, scenario, ranks, cores, reads_peers=0, hosts=()):
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
    environment["DDPFFI_READ_PEER_MEMORY"] = str(reads_peers)
    command = [program, scenario, str(ranks), str(cores), *(host.path for host in hosts)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)


# The engine works in other pieces when ranks outnumber cores.
@pytest.mark.parametrize(("ranks", "cores", "reads_peers"), [(2, 2, 0), (3, 1, 0), (3, 3, 1)])
@pytest.mark.parametrize("scenario", ["collectives", "in_place", "mismatch", "abort"])
@pytest.mark.parametrize("sanitizer", EACH_SANITIZER)
def test_the_engine_is_clean(sanitizer, scenario, ranks, cores, reads_peers):
    done = run(program(sanitizer), scenario, ranks, cores, reads_peers)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")


@pytest.mark.parametrize(("ranks", "cores"), [(2, 2), (3, 1)])
@pytest.mark.parametrize(
    "scenario", ["sequencer", "messages", "c10d_queue", "failure", "store", "training"]
)
@pytest.mark.parametrize("sanitizer", EACH_SANITIZER)
def test_groups_and_stores_are_clean(sanitizer, scenario, ranks, cores):
    done = run(program(sanitizer), scenario, ranks, cores)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")


@pytest.fixture(scope="module")
def hosts():
    with hosts_or_skip(3) as made:
        yield made


@needs_system_gloo
@pytest.mark.parametrize("topology", [(0, 1), (0, 1, 2), (0, 1, 0)], ids=str)
@pytest.mark.parametrize(
    "scenario", ["collectives", "mismatch", "abort", "sequencer", "messages", "failure", "training"]
)
@pytest.mark.parametrize("sanitizer", EACH_SANITIZER)
def test_the_paths_between_hosts_are_clean(sanitizer, scenario, topology, hosts):
    places = [hosts[number] for number in topology]
    done = run(program(sanitizer), scenario, len(places), 2, hosts=places)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")


@pytest.mark.parametrize("inputs", FUZZ_INPUTS, ids=lambda folder: folder.name)
def test_the_inputs_kept_from_fuzzing_are_harmless(inputs):
    (target,) = (each for each in programs("address") if each.name == inputs.name)
    done = subprocess.run([target, *inputs.iterdir()], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def run_on_stand_in(sanitizer, scenario, backend, ranks, folder):
    command = [programs(sanitizer)[1], scenario, backend, str(ranks), folder / "store"]
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(
    ("scenario", "backend", "statuses"),
    [
        ("collectives", "nccl", [0, 0, 0]),
        ("collectives", "shm", [0, 0, 0]),
        ("streams", "nccl", [0, 0, 0]),
        ("streams", "shm", [0, 0]),
        ("two_groups", "auto", [0, 0, 0]),
        ("shared_gpu", "auto", [0, 0, 0, 0]),
        ("sharing_allowed", "auto", [0, 0]),
        ("blocked_driver", "nccl", [0, 0]),
        pytest.param("blocked_receive", "nccl", [0, 0], marks=pytest.mark.slow),
        ("stalled_connection", "nccl", [0, 0]),
        ("mean_of_float16", "nccl", [0, 0, 0]),
        ("nccl_fails_before_a_death", "nccl", [0, -9]),
        pytest.param("nccl_fails", "nccl", [0, 0], marks=pytest.mark.slow),
        pytest.param("blocking_connection", "nccl", [0, 0], marks=pytest.mark.slow),
        ("threads_as_ranks", "nccl", [0]),
        ("threads_as_ranks", "shm", [0]),
        ("behind_a_stuck_kernel", "nccl", [0, 0]),
        ("plain_training", "nccl", [0]),
        ("plain_training", "nccl", [0, 0, 0]),
        ("plain_training", "shm", [0, 0]),
        ("busy_training", "nccl", [0, 0, 0]),
        ("after_stocks_first_call", "nccl", [0, 0]),
        ("stocks_asynchronous_call", "nccl", [0, 0]),
        ("open_group", "nccl", [0, 0]),
        ("nested_backward", "nccl", [0, 0, 0]),
        ("message_behind_buckets", "nccl", [0, 0]),
        ("work_per_step", "nccl", [0, 0, 0]),
        ("work_beside_joined_ranks", "nccl", [0, 0]),
        ("two_streams", "nccl", [0, 0]),
        ("stale_buckets", "nccl", [0, 0]),
        ("syncs_in_reverse", "nccl", [0, 0, 0]),
        ("raising_backward", "nccl", [0, 0, 0]),
        ("killed_rank", "nccl", [0, -9, 0]),
        ("changing_ranks", "nccl", [0, 0, 0, -9]),
        ("changing_ranks", "shm", [0, 0, 0, -9]),
        ("interrupted_sync", "nccl", [0, 0, 0]),
        ("interrupted_wrapping", "nccl", [0, 0]),
        # With gradient_as_bucket_view.
        ("plain_training+views", "nccl", [0, 0, 0]),
        ("plain_training+views", "shm", [0, 0]),
        ("work_per_step+views", "nccl", [0, 0, 0]),
        ("work_beside_joined_ranks+views", "nccl", [0, 0]),
        ("busy_training+views", "nccl", [0, 0, 0]),
        ("nested_backward+views", "nccl", [0, 0, 0]),
        ("stale_buckets+views", "nccl", [0, 0]),
        ("stale_buckets+views", "shm", [0, 0]),
        ("syncs_in_reverse+views", "nccl", [0, 0, 0]),
        ("raising_backward+views", "nccl", [0, 0, 0]),
        ("two_streams+views", "nccl", [0, 0]),
        ("changing_ranks+views", "nccl", [0, 0, 0, -9]),
    ],
)
@pytest.mark.parametrize("sanitizer", EACH_SANITIZER)
def test_gpu_tensors_on_a_stand_in_for_cuda(sanitizer, scenario, backend, statuses, tmp_path):
    done = run_on_stand_in(sanitizer, scenario, backend, len(statuses), tmp_path)
    assert (done.stderr, done.stdout.split()) == ("", list(map(str, statuses)))


def test_the_stand_in_catches_buckets_that_keep_no_order_with_stocks_calls(tmp_path):
    done = run_on_stand_in("address", "unordered_training", "nccl", 2, tmp_path)
    assert "the ranks' NCCL calls differ in order" in done.stdout


@pytest.mark.parametrize(
    ("quota", "cores", "limit"),
    [("max", 8, "none"), ("300000", 8, "none"), ("150000", 8, "quota"), ("250000", 2, "cores")],
)
def test_waiters_know_what_limits_three_ranks(quota, cores, limit):
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs the privilege to make a mount namespace")
    # Made-up cgroup files, which only this process sees.
    script = """mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir cpu &&
        echo "$0 100000" > cpu.max && ln cpu.max cpu/cpu.max && exec "$@" """
    command = ["unshare", "--mount", "sh", "-c", script, quota, program("address")]
    done = subprocess.run(
        [*command, "oversubscription", "3", str(cores)], capture_output=True, text=True
    )
    assert done.stdout.split() == [limit, "passed"], done.stderr


@pytest.mark.slow
def test_a_weakened_ordering_is_caught(tmp_path):
    for folder in ("cshim", "ddpffi", "tests/native", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("meson.build", "meson.options", "VERSION"):
        shutil.copy(ROOT / file, tmp_path)
    board = tmp_path / "cshim/transport/shm/segment.cpp"
    text, count = re.subn(
        r"round\.load\(\)", "round.load(std::memory_order_relaxed)", board.read_text()
    )
    assert count > 0
    board.write_text(text)
    done = run(program("thread", tmp_path), "collectives", 2, 2)
    assert "ThreadSanitizer: data race" in done.stderr
