"""Each way to install ends in a working job. These compile the library, and download packages."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from building import HAS_SYSTEM_GLOO
from installing import (
    ROOT,
    TORCH,
    Environment,
    build_wheel,
    machine_paths_in,
    run,
    run_through_cmake,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

JOB = """
import torch
import ddpffi

with ddpffi.ProcessGroup.from_env() as group:
    values = torch.tensor([group.rank + 1.0])
    group.all_reduce(values)
    print(f"sum {values.item()} with torch {torch.__version__.partition('+')[0]}")
"""

C_PROGRAM = r"""
#include <ddpffi.h>
#include <stdio.h>
#include <string.h>

int main(void) {
  DdpStore* store;
  DdpGroup* group;
  char line[4096];
  FILE* maps;
  if (Store_NewHash(NULL, &store) || PG_NewGloo(store, 0, 1, NULL, &group)) return 1;
  if (PG_barrier(group, NULL, NULL) || PG_Free(group) || Store_Free(store)) return 2;
  maps = fopen("/proc/self/maps", "r");
  while (fgets(line, sizeof line, maps)) {
    if (strstr(line, "libpython") || strstr(line, "libtorch_python")) return 3;
  }
  puts("no Python here");
  return 0;
}
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def environment(tmp_path, cache):
    return Environment(tmp_path / "venv", cache=cache)


@pytest.fixture
def build_folder(tmp_path):
    """A folder as deep in the checkout as its own build, so that a compiler cache serves both."""
    folder = ROOT / "build" / tmp_path.name
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def run_job(environment, tmp_path, **variables):
    (tmp_path / "job.py").write_text(JOB)
    command = environment.folder / "bin/ddpffi", "run", "--nproc-per-node", 2, tmp_path / "job.py"
    job = run(*command, DDPFFI_CACHE_DIR=environment.cache, **variables)
    assert job.stdout.count("sum 3.0 with torch") == 2
    return job


def run_c_program(tmp_path, flags):
    (tmp_path / "program.c").write_text(C_PROGRAM)
    run("cc", "-std=c99", "program.c", "-o", "program", *flags.split(), cwd=tmp_path)
    assert run(tmp_path / "program").stdout == "no Python here\n"


def test_first_use_after_pip_install_builds_once(environment, tmp_path, build_folder):
    environment.run("-m", "pip", "install", f"--config-settings=build-dir={build_folder}", ROOT)
    # From here the sources have the same relative paths as in the checkout, for a compiler cache.
    environment.cache = environment.package / "_source"
    job = run_job(environment, tmp_path)
    assert job.stderr.count("ddpffi: building") == 1
    assert f"with torch {TORCH.release}" in job.stdout
    assert not (environment.site / "torch").exists()
    assert "ddpffi: building" not in run_job(environment, tmp_path, DDPFFI_NO_BUILD=1).stderr
    run_c_program(tmp_path, environment.ddpffi("config", "--cflags", "--libs").stdout)
    cmake_dir = environment.ddpffi("config", "--cmake-dir").stdout.strip()
    output = run_through_cmake(C_PROGRAM, tmp_path / "cmake", f"-Dddpffi_DIR={cmake_dir}")
    assert output == "no Python here\n"

    # A program that ships with all its libraries in one folder.
    shipped = tmp_path / "shipped"
    shipped.mkdir()
    library = Path(environment.ddpffi("config", "--library").stdout.strip())
    for file in library.parent.glob("libddpffi*"):
        shutil.copy(file, shipped)
    for companion in (TORCH.folder / "lib").iterdir():
        (shipped / companion.name).symlink_to(companion)
    flags = environment.ddpffi("config", "--cflags").stdout
    run_c_program(shipped, f"{flags} libddpffi.so.1 -Wl,-rpath,$ORIGIN")
    assert f"{shipped}/libtorch_cpu.so" in run("ldd", shipped / "libddpffi-torch.so").stdout


def test_without_isolation_the_plugin_comes_built(environment, tmp_path, build_folder):
    options = "--no-build-isolation", f"--config-settings=build-dir={build_folder}"
    environment.run("-m", "pip", "install", *options, ROOT)
    assert environment.ddpffi("build").stderr == ""
    run_job(environment, tmp_path, DDPFFI_NO_BUILD=1)


def test_wheel_with_the_plugin(environment, tmp_path, build_folder):
    wheel = build_wheel(
        tmp_path, "--no-build-isolation", f"--config-settings=build-dir={build_folder}"
    )
    assert machine_paths_in(wheel) == []
    libraries = {name for name in zipfile.ZipFile(wheel).namelist() if ".so" in name}
    assert "ddpffi/libddpffi-torch.so" in libraries
    environment.run("-m", "pip", "install", wheel)
    (environment.site / "torch").symlink_to(TORCH.folder)
    run_job(environment, tmp_path, DDPFFI_NO_BUILD=1)
    flags = environment.ddpffi("config", "--cflags", "--libs").stdout
    assert f"-L{environment.package} " in flags
    run_c_program(tmp_path, flags)


def test_sdist(environment, tmp_path):
    make_sdist = "import build_backend, sys; build_backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", make_sdist, tmp_path, cwd=ROOT, PYTHONPATH=ROOT / "tools")
    (sdist,) = tmp_path.glob("*.tar.gz")
    environment.run("-m", "pip", "install", sdist)
    run_job(environment, tmp_path)


def test_git_url(environment, tmp_path):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).stdout.strip()
    environment.run("-m", "pip", "install", f"git+{ROOT.as_uri()}@{commit}")
    run_job(environment, tmp_path)


def test_with_no_torch_present(tmp_path, cache):
    environment = Environment(tmp_path / "venv", cache=cache, borrow=False)
    try:
        environment.run("-m", "pip", "install", "--no-compile", ROOT)
        run_job(environment, tmp_path)
    finally:
        shutil.rmtree(environment.folder)  # Several gigabytes.


def test_the_library_alone(tmp_path, build_folder):
    prefix = tmp_path / "prefix"
    options = f"--prefix={prefix}", "--libdir=lib", f"-Dtorch_dir={TORCH.folder}"
    run("meson", "setup", build_folder, ROOT, *options)
    run("meson", "install", "-C", build_folder)
    assert {str(file.relative_to(prefix)) for file in prefix.rglob("*.*")} == {
        "include/ddpffi.h",
        "lib/cmake/ddpffi/ddpffi-config.cmake",
        "lib/cmake/ddpffi/ddpffi-config-version.cmake",
        "lib/libddpffi-core.so",
        *(["lib/libddpffi-gloo.so"] if HAS_SYSTEM_GLOO else []),
        "lib/libddpffi-torch.so",
        "lib/libddpffi.so",
        "lib/libddpffi.so.1",
        "lib/pkgconfig/ddpffi.pc",
    }
    shutil.rmtree(build_folder)
    ask = "pkg-config", "--cflags", "--libs", "ddpffi"
    flags = run(*ask, PKG_CONFIG_PATH=prefix / "lib/pkgconfig").stdout
    assert "torch" not in flags
    run_c_program(tmp_path, f"{flags} -Wl,-rpath,{prefix}/lib")
    moved = prefix.rename(tmp_path / "moved prefix")
    output = run_through_cmake(C_PROGRAM, tmp_path / "cmake", f"-DCMAKE_PREFIX_PATH={moved}")
    assert output == "no Python here\n"
