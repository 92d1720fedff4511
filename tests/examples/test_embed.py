"""The programs in examples/embed, against one process of plain torch. `make embed` runs these."""

import functools
import re
import shutil
import sys
from pathlib import Path

import embedding
import numpy as np
import pytest
import torch
from launching import RUN, finish, reserved_port, run, started
from torch import nn

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples/embed"
BUILT = ROOT / "build/embed"
DIGITS = BUILT / "digits.bin"
MIXED = EXAMPLES / "mixed.sh"
LANGUAGES = {
    "c": "C",
    "cpp": "C++",
    "ctypes": "ctypes",
    "go": "Go",
    "node": "Node",
    "ruby": "Ruby",
    "rust": "Rust",
}
NAMES = LANGUAGES | {"python": "Python", "stock": "stock", "c-join-stock": "C"}


@pytest.fixture(scope="module")
def env():
    """Build the programs, and return the variables that they run with."""
    embedding.make(EXAMPLES, f"PYTHON={sys.executable}")
    # Go collects all the time.
    own = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "GOGC": "1"}
    return embedding.library_variables() | own


def regression():
    weights = (torch.arange(7850) % 7 / 1024).double().view(10, 785).requires_grad_()
    return [weights], lambda pixels: pixels @ weights[:, :784].T + weights[:, 784], 0.25


def network():
    model = nn.Sequential(nn.Linear(784, 32), nn.Tanh(), nn.Linear(32, 10)).double()
    start = (torch.arange(32 * 785 + 10 * 33) ** 2 % 1009 - 504) / 4096
    nn.utils.vector_to_parameters(start.double(), model.parameters())
    return list(model.parameters()), model, 0.5


@functools.cache
def one_process(size, make):
    """Return the weights and accuracy from training on all ranks' batches at once."""
    digits = torch.from_numpy(np.fromfile(DIGITS, np.uint8)).view(5000, 785)
    labels, pixels = digits[:, 0].long(), digits[:, 1:].double() / 255
    parameters, model, rate = make()
    optimizer = torch.optim.SGD(parameters, lr=rate)
    for batch in (torch.arange(80 * 25 * size) % 4000).view(80, -1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
        optimizer.step()
    correct = model(pixels).argmax(1) == labels
    weights = nn.utils.parameters_to_vector(parameters).detach().numpy()
    return weights, 100 * correct[4000:].double().mean().item()


def check_job(output, folder, languages, backend, make=regression):
    size = len(languages)
    expected, accuracy = one_process(size, make)
    assert accuracy > 85
    weights = [np.fromfile(folder / f"rank-{rank}.f32", np.float32) for rank in range(size)]
    for rank, language in enumerate(languages):
        who = re.escape(f"{NAMES[language]} rank {rank} of {size} on {backend}")
        printed = re.search(rf"{who}: accuracy ([\d.]+)%", output)
        assert printed, output
        assert float(printed[1]) == pytest.approx(accuracy, abs=0.11)
        assert weights[rank].tobytes() == weights[0].tobytes(), f"rank {rank} differs from rank 0"
    np.testing.assert_allclose(weights[0], expected, rtol=0, atol=1e-5)
    furthest = abs(weights[0] - expected).max()
    print(f"\n{output}the same weights on all ranks, within {furthest:.0e} of one process's")


def launch(env, folder, languages, *arguments):
    rank = [MIXED, ",".join(languages), DIGITS, folder, *arguments]
    return run(*RUN, "--nproc-per-node", len(languages), "--no-python", *rank, env=env)[0]


@pytest.mark.parametrize("language", LANGUAGES)
def test_two_ranks_of_one_language(env, tmp_path, language):
    output = launch(env, tmp_path, [language] * 2)
    check_job(output, tmp_path, [language] * 2, "shm")
    if language == "cpp":
        buckets = re.findall(r"(\d+) buckets through the hook", output)
        assert len(buckets) == 2
        assert all(int(count) >= 80 for count in buckets)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_ranks_as_goroutines(env, tmp_path, backend):
    command = BUILT / "train-go", "-goroutines", 3, DIGITS, tmp_path, backend
    # With one processor, a blocked call that kept it would stop the job.
    output, _ = run(*command, env=env | {"GOMAXPROCS": "1"})
    check_job(output, tmp_path, ["go"] * 3, backend)


@pytest.mark.parametrize(
    ("languages", "backend"),
    [("python,c,go,ruby", "shm"), ("rust,ruby,go,c,node,ctypes,python", "gloo")],
)
def test_a_mixed_job(env, tmp_path, languages, backend):
    languages = languages.split(",")
    check_job(launch(env, tmp_path, languages, backend), tmp_path, languages, backend)


@pytest.mark.parametrize(
    ("languages", "backend"),
    [("c,c", "shm"), ("go,go", "shm"), ("rust,python,c,go", "shm"), ("python,go,rust,c", "gloo")],
)
def test_a_network_under_the_reducer(env, tmp_path, languages, backend):
    languages = languages.split(",")
    output = launch(env, tmp_path, [f"{language}-network" for language in languages], backend)
    check_job(output, tmp_path, languages, backend, network)


def test_a_c_rank_joins_stock_ranks_under_torchrun(env, tmp_path):
    languages = ["stock", "c-join-stock", "stock"]
    with reserved_port() as port:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
        place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        rank = [MIXED, ",".join(languages), DIGITS, tmp_path]
        output, _ = run(*torchrun, *place, "--no-python", *rank, env=env)
    check_job(output, tmp_path, languages, "gloo")


def rank_variables(rank, port):
    return {
        "RANK": str(rank),
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def test_a_c_rank_hosts_the_store_for_a_stock_rank(env, tmp_path):
    languages = ["c-join-stock", "stock"]
    command = MIXED, ",".join(languages), DIGITS, tmp_path
    with (
        reserved_port() as port,
        started(*command, env=env | rank_variables(0, port)) as first,
        started(*command, env=env | rank_variables(1, port)) as second,
    ):
        output = finish(second)[0] + finish(first)[0]
    check_job(output, tmp_path, languages, "gloo")


@pytest.mark.parametrize("language", LANGUAGES)
def test_failures_name_their_cause(env, tmp_path, language):
    whole = DIGITS.read_bytes()
    (tmp_path / "cut.bin").write_bytes(whole[:-785])
    (tmp_path / "bad-label.bin").write_bytes(b"\x0a" + whole[1:])

    def complaint(digits, *backend):
        return run(MIXED, language, digits, tmp_path, *backend, env=env | {"RANK": "0"}, code=1)[1]

    for name in ("cut.bin", "bad-label.bin"):
        assert f"{tmp_path / name}: truncated, or not a file of" in complaint(tmp_path / name)
    assert str(tmp_path / "absent.bin") in complaint(tmp_path / "absent.bin")
    assert "unknown backend 'pigeon'" in complaint(DIGITS, "pigeon")
    assert not list(tmp_path.glob("rank-*"))


def run_node(env, script):
    """Run two ranks, and return the lines that they printed."""
    variables = env | {"NODE_PATH": f"{BUILT / 'node_modules'}:{EXAMPLES / 'node'}"}
    command = "--nproc-per-node", 2, "--no-python", "node", "-e", script
    return sorted(run(*RUN, *command, env=variables)[0].splitlines())


def test_node_runs_its_timers_while_calls_are_pending(env):
    script = """
        require("ddpffi").Group.fromEnv().then(async (group) => {
          let ticks = 0;
          const timer = setInterval(() => ticks++, 10);
          if (group.rank === 1) await new Promise((wake) => setTimeout(wake, 1000));
          const sums = await Promise.all([1, 2, 3].map((n) => group.allReduce([n], "sum")));
          const error = await group.allReduce(Array(group.rank + 1).fill(0), "sum").catch((e) => e);
          clearInterval(timer);
          console.log(`${sums} ${error.code} ${ticks > 3}`);
          const unmatched = group.rank === 0 && group.broadcast([0], 1).catch((e) => e.ranks);
          await group.close();
          if (unmatched) console.log(`${(await unmatched).length} rank blamed`);
        });
    """
    assert run_node(env, script) == ["1 rank blamed", "2,4,6 4 true", "2,4,6 4 true"]


def test_node_may_free_a_group_whose_callback_waits_for_the_main_thread(env):
    script = """
        const koffi = require("koffi"), lib = koffi.load(process.env.DDPFFI_LIBRARY);
        const call = (name, types, ...given) => {
          if (lib.func(`void *${name}(${types})`)(...given)) throw new Error(name);
        };
        const Callback = koffi.pointer(koffi.proto("void Callback(void *, void *)"));
        const group = [null], work = [null], alive = setInterval(() => {}, 1000);
        call("PG_NewFromEnv", "void *, _Out_ void **", null, group);
        if (process.env.RANK === "1") require("child_process").execFileSync("sleep", ["0.5"]);
        call("PG_barrier", "void *, void *, _Out_ void **", group[0], null, work);
        const ended = koffi.register(() => (console.log("ended"), clearInterval(alive)), Callback);
        call("Work_on_completion", "void *, Callback *, str, str", work[0], ended, null, null);
        call("Work_wait", "void *, int64_t", work[0], 0);
        call("PG_Free", "void *", group[0]);
    """
    assert run_node(env, script) == ["ended", "ended"]


@pytest.mark.parametrize(
    ("command", "package"),
    [
        ("cc", "gcc"),
        ("g++", "g++"),
        ("go", "golang-go"),
        ("cargo", "cargo"),
        ("node", "nodejs"),
        ("ruby", "ruby"),
    ],
)
def test_make_embed_names_a_missing_toolchain(tmp_path, command, package):
    tools = {"make", "find", "cc", "g++", "go", "cargo", "pkg-config", "node", "npm", "ruby"}
    for tool in tools - {command}:
        (tmp_path / tool).symlink_to(shutil.which(tool))
    variables = {"PATH": str(tmp_path), "CC": None, "CXX": None, "MAKEFLAGS": None}
    _, error = run("make", "-C", ROOT, "embed", f"VENV={tmp_path}/venv", env=variables, code=2)
    assert f"apt install {package}\n" in error
    assert not (tmp_path / "venv").exists()
