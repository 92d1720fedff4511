"""The package's front door: lazy names, the command, and the check of torch's release."""

import ast
import os
import shlex
import sys
from pathlib import Path

import pytest
from installing import ROOT, TORCH, run

import ddpffi
from ddpffi._build.torch_install import read_torch

# Opens libraries privately, as many runtimes do, and makes one call that needs torch.
PRIVATE_LOADER = """
import ctypes, sys
library = [ctypes.CDLL(path, ctypes.RTLD_LOCAL) for path in sys.argv[1:]][-1]
library.ddpffi_check_torch.restype = ctypes.c_void_p
library.Error_message.restype = ctypes.c_char_p
error = library.ddpffi_check_torch()
print(library.Error_message(ctypes.c_void_p(error)).decode() if error else "works")
"""


def command(*arguments, **options):
    return run(sys.executable, "-m", "ddpffi", *arguments, **options)


@pytest.fixture(scope="module")
def library():
    return command("config", "--library").stdout.strip()


def test_type_checkers_see_the_same_names_as_programs():
    stub = ast.parse(Path(ddpffi.__file__).with_suffix(".pyi").read_text())
    typed = {alias.name for line in stub.body for alias in line.names}
    for name in typed:
        assert getattr(ddpffi, name) is not None
    assert typed <= set(dir(ddpffi))
    assert "TimeoutError" not in ddpffi.__all__
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = ddpffi.no_such_name


def test_the_plugin_loads_without_importing_torch_and_torch_still_works():
    script = """
import sys, ddpffi, ddpffi._tools.cli
assert ddpffi.lib.ddpffi_abi_version() == ddpffi.lib.DDP_ABI_VERSION
assert "libtorch" not in open("/proc/self/maps").read()
assert not ddpffi.lib.ddpffi_check_torch()
assert "libtorch" in open("/proc/self/maps").read()
assert "torch" not in sys.modules
import torch
x = torch.ones(2, requires_grad=True)
(3 * x).sum().backward()
print(x.grad.tolist())
"""
    assert run(sys.executable, "-c", script, PATH="/nowhere").stdout == "[3.0, 3.0]\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "required: COMMAND"),
        (["frobnicate"], "invalid choice: 'frobnicate'"),
        (["config"], "give at least one of --cflags"),
        (["config", "--nonsense"], "unrecognized arguments: --nonsense"),
    ],
)
def test_a_bad_command_line_gets_its_usage(arguments, complaint):
    refused = command(*arguments, check=False)
    assert refused.returncode == 2
    assert complaint in refused.stderr


def test_config_flags_build_a_c_program(tmp_path):
    (tmp_path / "version.c").write_text(
        """
#include <ddpffi.h>
#include <stdio.h>
int main(void) {
  const char* version;
  return ddpffi_check_torch() || ddpffi_info("version", &version) || puts(version) < 0;
}
"""
    )
    flags = shlex.split(command("config", "--cflags", "--libs").stdout)
    run("cc", "version.c", "-o", "version", *flags, cwd=tmp_path)
    assert run(tmp_path / "version").stdout == (ROOT / "VERSION").read_text()
    assert command("--version").stdout == "ddpffi " + (ROOT / "VERSION").read_text()
    assert command("config", "--torch-dir").stdout == f"{TORCH.folder}\n"


def test_the_release_check_sees_a_privately_opened_torch(library):
    assert run(sys.executable, "-c", PRIVATE_LOADER, library).stdout == "works\n"


def test_the_library_refuses_a_torch_that_reports_another_release(library, tmp_path):
    (tmp_path / "other.c").write_text(
        "unsigned long long aoti_torch_abi_version(void) { return 2ULL << 56 | 99ULL << 48; }"
    )
    run("cc", "-shared", "-fPIC", "other.c", "-o", "other.so", cwd=tmp_path)
    refusal = f"built for torch {TORCH.release}, but the loaded torch is 2.99.0"
    preload = {"LD_PRELOAD": tmp_path / "other.so"}
    assert refusal in run(sys.executable, "-c", PRIVATE_LOADER, library, **preload).stdout
    in_python = run(
        sys.executable, "-c", "import ddpffi; ddpffi.cuda.device_count()", check=False, **preload
    )
    assert refusal in in_python.stderr


@pytest.mark.skipif("DDPFFI_TEST_OTHER_TORCH" not in os.environ, reason="`make matrix` runs it")
def test_the_library_never_runs_on_a_real_other_release(library):
    other = read_torch(Path(os.environ["DDPFFI_TEST_OTHER_TORCH"]))
    if other.release == TORCH.release:
        pytest.skip("the other torch is the same release")
    done = run(sys.executable, "-c", PRIVATE_LOADER, other.folder / "lib/libtorch_cpu.so", library)
    # Where a function has gone from libtorch, the loader refuses before the plug-in can.
    refusal = f"built for torch {TORCH.release}, but the loaded torch is {other.release}"
    assert refusal in done.stdout or "undefined symbol" in done.stdout


def test_info_reports_the_installation_and_runs_two_ranks(library):
    facts = dict(map(str.strip, line.split(":", 1)) for line in command("info").stdout.splitlines())
    assert facts["library"] == library
    assert facts["torch"].startswith(TORCH.release)
    assert facts["backends"].split(", ")[:2] in (["shm", "gloo"], ["gloo", "shm"])
    assert facts["CUDA"].startswith("built in" if "nccl" in facts["backends"] else "not built: ")
    assert facts["shared memory"] == "yes"
    assert facts["self-test"] == "passed (two ranks all-reduced on shm and gloo)"


def test_info_fails_when_its_ranks_die(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif '-c' in sys.orig_argv:\n    os._exit(7)\n"
    )
    failed = command("info", check=False, PYTHONPATH=tmp_path)
    assert failed.returncode == 1
    assert "FAILED on gloo: a rank ended with status 7" in failed.stdout
