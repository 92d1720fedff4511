"""The library that links no libtorch."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from launching import RUN, run

pytestmark = pytest.mark.timeout(900)

# Rank 0 runs the first program, and rank 1 the second.
ONE_EACH = ["sh", "-c", 'if [ "$RANK" = 0 ]; then exec "$0" "$2"; else exec "$1" "$2"; fi']


def config(*flags):
    # It may build the library, which takes longer than `run` waits.
    command = [sys.executable, "-m", "ddpffi", "config", *flags]
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    made = []
    for variant in (["--without-torch"], []):
        made.append(tmp_path_factory.mktemp("c") / "allreduce")
        flags = shlex.split(config("--cflags", "--libs", *variant))
        run("cc", Path(__file__).with_name("allreduce.c"), "-o", made[-1], *flags)
    return made


def test_it_has_the_same_symbols():
    def exported(*variant):
        listed = run("nm", "--dynamic", "--defined-only", config("--library", *variant))[0]
        return {line.split()[-1] for line in listed.splitlines()}

    assert "PG_allreduce" in " ".join(exported())
    assert exported("--without-torch") == exported()


def test_a_rank_is_small_and_loads_no_torch(programs):
    output, _ = run(*RUN, "--nproc-per-node", 2, "--no-python", programs[0], "auto")
    assert output.count("shm: 5 5 5 5\n") == 2
    assert "libtorch" not in output
    assert "libc10" not in output
    peaks = [int(line.split()[1]) for line in output.splitlines() if line.startswith("VmHWM:")]
    assert len(peaks) == 2
    assert max(peaks) * 1024 < 15e6


def test_it_shares_a_job_with_the_full_library(programs):
    output, _ = run(*RUN, "--nproc-per-node", 2, "--no-python", *ONE_EACH, *programs, "auto")
    assert output.count("shm: 5 5 5 5\n") == 2
    assert "libtorch_cpu.so" in output


def test_gloo_is_refused_with_the_reason(programs):
    _, error = run(*RUN, "--no-python", programs[0], "gloo", code=1)
    assert "gloo backend needs torch, but this libddpffi was built without it" in error
