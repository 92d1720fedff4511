"""The commands that do not concern torch neither load it nor need it installed."""

import ctypes.util
import json
import os
import re
import sys
from pathlib import Path

import pytest
from launching import RUN, finish, reserved_port, run, started

# Prints how many of the launcher's mappings are of torch. Rank 0 fails at its first attempt.
RANK_PROGRAM = [
    *["--no-python", "sh", "-c"],
    'grep -c libtorch /proc/$PPID/maps; test "$RANK $TORCHELASTIC_RESTART_COUNT" != "0 0"',
]
HAS_GPU_DRIVER = ctypes.util.find_library("cuda") or Path("/dev/kfd").exists()


@pytest.fixture(params=["installed", "absent"])
def env(request, tmp_path):
    """The variables for a Python in which torch is installed, or cannot be found."""
    if request.param == "installed":
        return {}
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}


@pytest.mark.parametrize("words", ["--help", "run --help", "status", "status --json"])
def test_a_command_imports_no_torch(env, words):
    _, imports = run(sys.executable, "-X", "importtime", "-m", "ddpffi", *words.split(), env=env)
    modules = re.findall(r"(?m)\| +(\S+)$", imports)
    assert "ddpffi" in modules
    assert "torch" not in modules


@pytest.mark.parametrize(("action", "code"), [("restart", 0), ("replace", 0), ("continue", 1)])
def test_the_launcher_loads_no_torch(env, action, code):
    flags = ["--on-failure", action, "--max-restarts", 1]
    assert set(run(*RUN, *flags, *RANK_PROGRAM, env=env, code=code)[0].split()) == {"0"}


def test_the_launchers_of_two_nodes_load_no_torch(env):
    with reserved_port() as port:
        command = [*RUN, "--nnodes", 2, "--master-port", port, "--max-restarts", 1, *RANK_PROGRAM]
        with started(*command, env=env) as first, started(*command, env=env) as second:
            assert [set(finish(node)[0].split()) for node in (first, second)] == [{"0"}] * 2


@pytest.mark.skipif(bool(HAS_GPU_DRIVER), reason="torch counts the GPUs of a host with a driver")
def test_a_host_with_no_gpu_is_counted_without_torch(env):
    program = 'echo "[$WORLD_SIZE, $(grep -c libtorch /proc/$PPID/maps)]"'
    output, _ = run(
        *[*RUN, "--nproc-per-node", "auto", "--numa-binding", "node"],
        *["--no-python", "sh", "-c", program],
        env=env,
        preexec_fn=lambda: os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}),
    )
    assert json.loads(output) == [1, 0]
    run(*RUN, "--nproc-per-node", "gpu", "--no-python", "true", env=env, code=2)
