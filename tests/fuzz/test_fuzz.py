"""The parsers of outside bytes under libFuzzer, each for DDPFFI_TEST_FUZZ_SECONDS.

`inputs/` holds a few valid inputs of each target, and every input that has shown a fault, named
after its cause. tests/native/test_sanitizers.py replays them all, with no need for clang.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from building import build

INPUTS = Path(__file__).with_name("inputs")
TARGETS = sorted(folder.name for folder in INPUTS.iterdir())
SECONDS = int(os.environ.get("DDPFFI_TEST_FUZZ_SECONDS", "60"))

pytestmark = pytest.mark.timeout(900 + SECONDS)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_libfuzzer_finds_nothing(target, tmp_path, monkeypatch):
    found = (shutil.which(f"clang++-{version}") for version in range(16, 30))
    if not (compiler := next(filter(None, found), None)):
        pytest.skip("needs clang++-16 or newer")
    monkeypatch.setenv("CXX", compiler)
    options = ["-Dtorch=disabled", "-Doptimization=1", "-Db_sanitize=address,undefined"]
    flags = "-fsanitize=fuzzer-no-link -fno-sanitize-recover=all -gline-tables-only"
    options += ["-Db_lundef=false", f"-Dcpp_args={flags} -D_GLIBCXX_ASSERTIONS"]
    program = f"tests/fuzz/{target}"
    folder = build("fuzz", *options, targets=[program])
    limits = [f"-max_total_time={SECONDS}", "-max_len=4096", "-timeout=20"]
    command = [
        folder / program,
        *limits,
        f"-artifact_prefix={tmp_path}/",
        tmp_path,
        INPUTS / target,
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-8000:]
