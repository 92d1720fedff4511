"""How an installed package finds or builds its library.

Most tests swap the carried sources for a one-line library whose build they can hold up and count.
test_install.py builds the real one.
"""

import concurrent.futures
import contextlib
import os
import pty
import shutil
import signal
import subprocess
import time
import zipfile
from pathlib import Path

import pytest
from installing import ROOT, TORCH, Environment, build_wheel, machine_paths_in

from ddpffi._build.library import SONAME, find_library
from ddpffi._build.torch_install import BuildError, find_cuda_headers, read_torch

USE = "-c", "import ddpffi; print(ddpffi.lib.ddpffi_abi_version())"
TAG = TORCH.library_tag(cuda=not find_cuda_headers(TORCH).obstacle)

SMALL_BUILD = f"""
custom_target(output: '{SONAME}', command: ['sh', files('build.sh'), '@OUTPUT@'],
              build_by_default: true)
"""
SMALL_SCRIPT = """
echo half > "$1"
echo started >> {folder}/starts
while [ -e {folder}/hold ]; do sleep 0.05; done
if [ -e {folder}/fail ]; then echo 'x.cpp:1: error: it broke'; exit 1; fi
echo whole > "$1"
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return build_wheel(
        folder, "--no-build-isolation", "--config-settings=setup-args=-Dlibrary=false"
    )


@pytest.fixture
def installed(wheel, tmp_path):
    environment = Environment(tmp_path / "a venv", cache=tmp_path / "the cache")
    environment.unpack(wheel)
    return environment


def use_small_sources(environment, folder):
    source = environment.package / "_source"
    shutil.rmtree(source / "cshim")
    (source / "cshim").mkdir()
    (source / "meson.build").write_text("project('small')\nsubdir('cshim')\n")
    (source / "cshim/meson.build").write_text(SMALL_BUILD)
    (source / "cshim/build.sh").write_text(SMALL_SCRIPT.format(folder=folder))


@pytest.fixture
def small(installed, tmp_path):
    use_small_sources(installed, tmp_path)
    return installed


def starts(folder):
    log = folder / "starts"
    return len(log.read_text().splitlines()) if log.exists() else 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def lock_waiters(environment):
    inodes = [f":{lock.stat().st_ino} " for lock in environment.cache.glob("*/build.lock")]
    lines = Path("/proc/locks").read_text().splitlines()
    return sum("->" in line and inode in line for line in lines for inode in inodes)


def build_three_at_once(environment, folder):
    (folder / "hold").touch()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        builds = [pool.submit(environment.ddpffi, "build", check=False) for _ in range(3)]
        try:
            wait_until(lambda: starts(folder) == 1 and lock_waiters(environment) == 2)
        finally:
            (folder / "hold").unlink()
    return [build.result() for build in builds]


def pack_library(environment, tag):
    shutil.copy(find_library(TORCH), environment.package / SONAME)
    (environment.package / "libddpffi.stamp").write_text(tag)


def test_wheel_carries_the_sources_and_nothing_of_this_machine(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = [*(ROOT / "cshim").rglob("*.cpp"), *(ROOT / "cshim").rglob("*.h")]
    assert {f"ddpffi/_source/{file.relative_to(ROOT)}" for file in sources} <= names
    assert {str(file.relative_to(ROOT)) for file in (ROOT / "ddpffi").rglob("*.py")} <= names
    assert [name for name in names if ".so" in name or ".pyc" in name] == ["ddpffi/_cffi.abi3.so"]
    assert machine_paths_in(wheel) == []


def test_a_packaged_library_is_used_only_for_its_own_torch(installed):
    pack_library(installed, TAG)
    assert installed.run(*USE, DDPFFI_NO_BUILD=1).stdout.strip().isdecimal()
    assert not installed.cache.exists()
    for other in (
        TAG.replace(TORCH.release, "2.10.7"),
        TAG.replace("-cxx11", "-precxx11"),
        TAG.replace(TAG.split("-")[2], "cu11"),
    ):
        (installed.package / "libddpffi.stamp").write_text(other)
        refused = installed.run(*USE, DDPFFI_NO_BUILD=1, check=False)
        assert refused.returncode == 1
        assert "DDPFFI_NO_BUILD forbids building one now: run `ddpffi build`" in refused.stderr


def test_a_damaged_library_is_named(installed):
    pack_library(installed, TAG)
    (installed.package / SONAME).write_text("damaged")
    assert f"cannot load {installed.package / SONAME}" in installed.run(*USE, check=False).stderr


def test_processes_that_start_together_build_once_and_say_so_once(small, tmp_path):
    builds = build_three_at_once(small, tmp_path)
    (library,) = {build.stdout.strip() for build in builds}
    assert Path(library).read_text() == "whole\n"
    (line,) = "".join(build.stderr for build in builds).splitlines()
    assert line.startswith(f"ddpffi: building libddpffi for torch {TORCH.release} in {small.cache}")
    assert small.ddpffi("build").stderr == ""
    assert starts(tmp_path) == 1


def test_a_terminal_shows_progress_on_one_line_while_the_build_runs(small, tmp_path):
    with (small.package / "_source/cshim/meson.build").open("a") as file:
        file.write("custom_target(output: 'quick', command: ['touch', '@OUTPUT@'], ")
        file.write("build_by_default: true)\n")
    (tmp_path / "hold").touch()
    screen, terminal = pty.openpty()
    settings = {"DDPFFI_CACHE_DIR": str(small.cache), "MAX_JOBS": "2", "NINJA_STATUS": "%p "}
    command = [small.python, "-m", "ddpffi", "build"]
    streams = {"stdout": subprocess.PIPE, "stderr": terminal}
    with subprocess.Popen(command, env=os.environ | settings, cwd="/", **streams) as build:
        os.close(terminal)
        shown = b""
        try:
            while b"1 of 2" not in shown:
                shown += os.read(screen, 4096)
        finally:
            (tmp_path / "hold").unlink()
        assert Path(build.communicate()[0].decode().strip()).read_text() == "whole\n"
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as rest:
        while more := rest.read(4096):
            shown += more
    announcement, line = shown.decode().split("\n")
    assert announcement.startswith("ddpffi: building libddpffi")
    frames = [frame for frame in line.split("\r") if frame]
    assert frames == ["ddpffi: built 1 of 2", "ddpffi: built 2 of 2", " " * len(frames[1])]


def test_a_failed_build_is_shown_to_all_who_waited_and_tried_again_later(small, tmp_path):
    (tmp_path / "fail").touch()
    for build in build_three_at_once(small, tmp_path):
        assert build.returncode == 1
        assert "x.cpp:1: error: it broke" in build.stderr
        assert "Traceback" not in build.stderr
    assert starts(tmp_path) == 1
    (tmp_path / "fail").unlink()
    assert Path(small.ddpffi("build").stdout.strip()).read_text() == "whole\n"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_build_leaves_no_lock_and_no_half_library(small, tmp_path, how):
    (tmp_path / "hold").touch()
    env = {**os.environ, "DDPFFI_CACHE_DIR": str(small.cache)}
    try:
        with subprocess.Popen(
            [small.python, "-m", "ddpffi", "build"],
            env=env,
            cwd="/",
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as build:
            wait_until(lambda: starts(tmp_path) == 1)
            build.send_signal(how)
        refused = small.ddpffi("config", "--library", DDPFFI_NO_BUILD=1, check=False)
    finally:
        (tmp_path / "hold").unlink()
    assert "has no library" in refused.stderr
    assert Path(small.ddpffi("build").stdout.strip()).read_text() == "whole\n"
    assert starts(tmp_path) == 2


def test_environments_share_a_build_until_the_sources_differ(small, wheel, tmp_path):
    other = Environment(tmp_path / "other", cache=small.cache)
    other.unpack(wheel)
    use_small_sources(other, tmp_path)
    # The variable forbids only builds that no one asked for.
    first = small.ddpffi("build", DDPFFI_NO_BUILD=1).stdout
    assert other.ddpffi("build").stdout == first
    for environment in small, other:
        library = Path(environment.ddpffi("config", "--library").stdout.strip())
        assert library.read_text() == "whole\n"
        assert (library.parents[1] / "torch").readlink() == TORCH.folder
    assert starts(tmp_path) == 1
    (other.package / "_source/cshim/new.h").touch()
    assert other.ddpffi("build").stdout != first


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"PATH": "/nowhere", "CXX": ""}, "cannot find a C++ compiler. Install g++"),
        ({"CXX": "no-such-compiler -m64"}, "the C++ compiler no-such-compiler (from CXX)"),
        ({"DDPFFI_CACHE_DIR": "/dev/null/cache"}, "set DDPFFI_CACHE_DIR to a writable folder"),
        ({"DDPFFI_CACHE_DIR": "", "XDG_CACHE_HOME": "/dev/null"}, "in /dev/null/ddpffi/torch-"),
    ],
)
def test_a_build_that_cannot_start_says_what_to_do(installed, variables, advice):
    refused = installed.run(*USE, check=False, **variables)
    assert refused.returncode == 1
    assert advice in refused.stderr.splitlines()[-1]


def test_without_torch_the_tools_start_and_say_what_is_missing(installed):
    (installed.borrowed / "torch").unlink()
    assert "ddpffi.h" in os.listdir(installed.package / "_source/cshim/include")
    assert "_source/cshim/include" in installed.ddpffi("config", "--cflags").stdout
    refused = installed.ddpffi("build", check=False)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "pip install torch" in refused.stderr


def test_a_torch_is_read_from_its_files(tmp_path):
    import torch

    assert TORCH.release == torch.__version__.partition("+")[0]
    assert TORCH.commit == torch.version.git_version[:8]
    assert TORCH.cxx11_abi == torch.compiled_with_cxx11_abi()
    assert str(TORCH.cuda_major) == str(torch.version.cuda).partition(".")[0]

    with pytest.raises(BuildError, match="not a torch folder"):
        read_torch(tmp_path)
    # The C++ distribution has these two folders, and no Python files.
    for name in "include", "lib":
        (tmp_path / name).symlink_to(TORCH.folder / name)
    assert read_torch(tmp_path).release == TORCH.release
    (tmp_path / "version.py").write_text("__version__ = '2.8.0+cpu'\n")
    with pytest.raises(BuildError, match=r"needs torch 2\.9 or newer, but .* is 2\.8\.0"):
        read_torch(tmp_path)
