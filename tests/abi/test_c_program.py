"""A plain C program, built as a user would build it."""

import shlex
import sys
from pathlib import Path

import pytest
from launching import RUN, run


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "allreduce"
    flags = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--cflags", "--libs")[0])
    source = Path(__file__).with_name("allreduce.c")
    run("cc", "-std=c99", "-pedantic", "-Wall", "-Werror", source, "-o", path, *flags)
    return path


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_it_all_reduces_with_no_python_in_its_process(program, backend):
    output, _ = run(*RUN, "--nproc-per-node", 2, "--no-python", program, backend)
    assert output.count(f"{backend}: 5 5 5 5\n") == 2
    mapped = {line.rpartition("/")[2] for line in output.splitlines() if "/" in line}
    assert "libddpffi.so.1" in mapped
    assert ("libtorch_cpu.so" in mapped) == (backend == "gloo")
    assert not [name for name in mapped if "python" in name]
