"""CMake and pkg-config find the library that `ddpffi config` names."""

import shlex
import shutil
import sys

import pytest
from installing import TORCH, run, run_through_cmake

import ddpffi
from ddpffi._build import package_files
from ddpffi._build.library import standalone_library

PROGRAM = r"""
#include <ddpffi.h>
#include <stdio.h>

int main(void) {
  const char* version = NULL;
  return ddpffi_check_torch() || ddpffi_info("version", &version) || puts(version) < 0;
}
"""
needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")


def config(option):
    return run(sys.executable, "-m", "ddpffi", "config", option).stdout.strip()


def run_through_pkg_config(folder, tmp_path):
    flags = run("pkg-config", "--cflags", "--libs", "ddpffi", PKG_CONFIG_PATH=folder).stdout
    (tmp_path / "program.c").write_text(PROGRAM)
    run("cc", "program.c", "-o", "program", *shlex.split(flags), cwd=tmp_path)
    return run(tmp_path / "program").stdout


@needs_cmake
def test_cmake_finds_the_library_and_heeds_its_version(tmp_path):
    place, version = f"-Dddpffi_DIR={config('--cmake-dir')}", ddpffi.__version__
    for wanted in ("", "0.1", f"{version} EXACT", f"0...{version}"):
        assert run_through_cmake(PROGRAM, tmp_path, place, version=wanted) == f"{version}\n"
    for wanted in ("999", f"0...<{version}", "0...0.0.1"):
        with pytest.raises(AssertionError, match="considered but not accepted"):
            run_through_cmake(PROGRAM, tmp_path, place, version=wanted)


def test_pkg_config_finds_the_library(tmp_path):
    folder = config("--pkg-config-dir")
    assert run_through_pkg_config(folder, tmp_path) == f"{ddpffi.__version__}\n"
    torch_dir = run("pkg-config", "--variable=torch_dir", "ddpffi", PKG_CONFIG_PATH=folder).stdout
    assert shlex.split(torch_dir) == [str(TORCH.folder)]


@needs_cmake
def test_a_folder_may_have_an_awkward_name(tmp_path, monkeypatch):
    awkward = tmp_path / "Ann's files #1"
    awkward.symlink_to(standalone_library(TORCH).parent)
    monkeypatch.setattr(package_files, "IN_CHECKOUT", False)
    monkeypatch.setenv("DDPFFI_CACHE_DIR", str(tmp_path / "cache"))
    folder = package_files.package_folder(awkward / "libddpffi.so.1", TORCH)
    expected = ddpffi.__version__
    assert run_through_pkg_config(folder, tmp_path).strip() == expected
    assert run_through_cmake(PROGRAM, tmp_path, f"-Dddpffi_DIR={folder}").strip() == expected
