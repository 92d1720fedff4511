"""Every function of the ABI with bad arguments. The cases are in abi_probe/."""

import os
import re
import subprocess
import sys

import pytest
from building import ROOT, build, build_tool
from launching import reserved_port, run


def config(option):
    return run(sys.executable, "-m", "ddpffi", "config", option)[0].strip()


def probe(library, **variables):
    with reserved_port() as port:
        job = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        variables |= {"PYTHONPATH": str(ROOT / "tools"), "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(
            [sys.executable, "-X", "faulthandler", ROOT / "tests/abi_probe", library],
            env=os.environ | job | variables,
            capture_output=True,
            text=True,
        )
    lines = done.stdout.splitlines()
    report = [*(line for line in lines if line.startswith("FAILED")), *lines[-1:], done.stderr]
    assert done.returncode == 0, "\n".join(report)
    assert re.fullmatch(r"\d+ functions, \d{4,} cases, 0 failures", lines[-1])
    return done.stderr


def test_each_call_gives_an_error_or_the_right_result():
    assert probe(config("--library")) == ""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_each_call_is_clean_under_address_sanitizer(tmp_path):
    options = ["-Db_sanitize=address", "-Doptimization=0", "-Dcuda=disabled", "-Dlibdir=lib"]
    places = [f"-Dtorch_dir={config('--torch-dir')}", f"--prefix={tmp_path}"]
    build_tool("meson", "install", "-C", build("sanitized", *options, *places))
    library = tmp_path / "lib/libddpffi.so.1"
    assert "__asan_report_load" in run("nm", "--dynamic", library)[0]

    # The sanitizer must come first, and must find the C++ runtime to follow exceptions.
    runtimes = (
        run("c++", f"-print-file-name={n}")[0].strip() for n in ("libasan.so", "libstdc++.so")
    )
    error = probe(library, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
    assert "Sanitizer" not in error
