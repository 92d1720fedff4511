"""How an installed package finds or builds its torch plug-in.

Most tests swap the carried sources for a one-line plug-in whose build they can hold up and count.
test_install.py builds the real one.
"""

import concurrent.futures
import contextlib
import os
import pty
import shlex
import shutil
import signal
import subprocess
import time
import zipfile
from pathlib import Path

import pytest
from building import HAS_SYSTEM_GLOO
from installing import ROOT, TORCH, Environment, build_wheel, machine_paths_in, run

from ddpffi._build.library import find_plugin
from ddpffi._build.meson import _environment
from ddpffi._build.sources import PLUGIN, SONAME
from ddpffi._build.torch_install import BuildError, find_cuda_headers, read_torch

USE = "-c", "import ddpffi; print(ddpffi.distributed.is_gloo_available())"
TAG = TORCH.plugin_tag(cuda=not find_cuda_headers(TORCH).obstacle)

SMALL_BUILD = f"""
custom_target(output: '{PLUGIN}', command: ['sh', files('build.sh'), '@OUTPUT@'],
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
    # The build folder is as deep as the checkout's own, so that a compiler cache serves both.
    settings = "setup-args=-Dtorch=disabled", f"build-dir={ROOT / 'build/wheel-without-torch'}"
    options = (f"--config-settings={setting}" for setting in settings)
    return build_wheel(tmp_path_factory.mktemp("wheel"), "--no-build-isolation", *options)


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


def pack_plugin(environment, tag):
    shutil.copy(find_plugin(TORCH), environment.package)
    (environment.package / "libddpffi-torch.tag").write_text(tag)


def plugin_beside(printed):
    """Return the text of the plug-in beside the library whose path a command has printed."""
    return Path(printed.strip()).with_name(PLUGIN).read_text()


def test_wheel_carries_the_sources_and_nothing_of_this_machine(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = [*(ROOT / "cshim").rglob("*.cpp"), *(ROOT / "cshim").rglob("*.h")]
    assert {f"ddpffi/_source/{file.relative_to(ROOT)}" for file in sources} <= names
    assert {str(file.relative_to(ROOT)) for file in (ROOT / "ddpffi").rglob("*.py")} <= names
    libraries = ["_cffi.abi3.so", "libddpffi.so", SONAME, "libddpffi-core.so"]
    libraries += ["libddpffi-gloo.so"] if HAS_SYSTEM_GLOO else []
    assert {name for name in names if ".so" in name or ".pyc" in name} == {
        f"ddpffi/{name}" for name in libraries
    }
    assert machine_paths_in(wheel) == []


def test_a_packaged_plugin_is_used_only_for_its_own_torch(installed):
    pack_plugin(installed, TAG)
    assert installed.run(*USE, DDPFFI_NO_BUILD=1).stdout == "True\n"
    assert not installed.cache.exists()
    for other in (
        TAG.replace(TORCH.release, "2.10.7"),
        TAG.replace(TORCH.commit, "0123abcd"),
        TAG.replace(TAG.split("-")[2], "cu11"),
    ):
        (installed.package / "libddpffi-torch.tag").write_text(other)
        refused = installed.run(*USE, DDPFFI_NO_BUILD=1, check=False)
        assert refused.returncode == 1
        assert "DDPFFI_NO_BUILD forbids that now: run `ddpffi build`" in refused.stderr


@pytest.mark.parametrize(
    ("name", "complaint"), [(SONAME, "cannot load"), (PLUGIN, "cannot load the torch plug-in")]
)
def test_a_damaged_library_is_named(installed, name, complaint):
    pack_plugin(installed, TAG)
    (installed.package / name).write_text("damaged")
    assert f"{complaint} {installed.package / name}" in installed.run(*USE, check=False).stderr


def test_processes_that_start_together_build_once_and_say_so_once(small, tmp_path):
    builds = build_three_at_once(small, tmp_path)
    (library,) = {build.stdout.strip() for build in builds}
    assert plugin_beside(library) == "whole\n"
    (line,) = "".join(build.stderr for build in builds).splitlines()
    assert line.startswith(
        f"ddpffi: building the plug-in for torch {TORCH.release} in {small.cache}"
    )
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
        assert plugin_beside(build.communicate()[0].decode()) == "whole\n"
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as rest:
        while more := rest.read(4096):
            shown += more
    announcement, line = shown.decode().split("\n")
    assert announcement.startswith("ddpffi: building the plug-in")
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
    assert plugin_beside(small.ddpffi("build").stdout) == "whole\n"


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
    assert "must build the plug-in" in refused.stderr
    assert plugin_beside(small.ddpffi("build").stdout) == "whole\n"
    assert starts(tmp_path) == 2


def test_ctrl_c_in_a_build_that_a_call_started_raises_from_that_call(small, tmp_path):
    (tmp_path / "hold").touch()
    script = """
import signal, ddpffi
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    ddpffi.ProcessGroup(ddpffi.HashStore(), 0, 2, backend="gloo")
except KeyboardInterrupt:
    print("interrupted")
"""
    env = {**os.environ, "DDPFFI_CACHE_DIR": str(small.cache)}
    command = [small.python, "-c", script]
    try:
        with subprocess.Popen(command, env=env, cwd="/", stdout=subprocess.PIPE) as rank:
            wait_until(lambda: starts(tmp_path) == 1)
            rank.send_signal(signal.SIGINT)
            assert rank.communicate()[0] == b"interrupted\n"
    finally:
        (tmp_path / "hold").unlink()


def test_environments_share_a_build_until_the_sources_differ(small, wheel, tmp_path):
    other = Environment(tmp_path / "other", cache=small.cache)
    other.unpack(wheel)
    use_small_sources(other, tmp_path)
    # The variable forbids only builds that no one asked for.
    small.ddpffi("build", DDPFFI_NO_BUILD=1)
    for environment in small, other:
        printed = environment.ddpffi("config", "--library").stdout
        assert plugin_beside(printed) == "whole\n"
        assert (Path(printed).parents[1] / "torch").readlink() == TORCH.folder
    assert starts(tmp_path) == 1
    (other.package / "build-id").write_text("another\n")
    other.ddpffi("build")
    assert starts(tmp_path) == 2


def test_finding_a_cached_plugin_reads_no_source(small):
    small.ddpffi("build")
    script = """
import sys
sys.addaudithook(lambda event, arguments: event == "open" and print(arguments[0]))
from ddpffi._build import library, torch_install
library.find_plugin(torch_install.installed_torch())
"""
    opened = small.run("-c", script).stdout.splitlines()
    assert [Path(name).name for name in opened if "/_source/" in name] == ["VERSION"]


def test_another_compiler_or_other_flags_get_a_build_of_their_own(small, tmp_path):
    compiler = tmp_path / "bin/c++"
    compiler.parent.mkdir()
    path = {"PATH": f"{compiler.parent}:{os.environ['PATH']}", "CXX": ""}
    for count, (release, flags) in enumerate([(1, ""), (2, ""), (2, "-march=native")], 1):
        compiler.write_text(f"#!/bin/sh\necho {release}\n")
        compiler.chmod(0o755)
        for _ in range(2):
            small.ddpffi("build", CXXFLAGS=flags, **path)
        assert starts(tmp_path) == count


@pytest.mark.parametrize("obstacle", [{"PATH": "/nowhere", "CXX": ""}, {"DDPFFI_NO_BUILD": 1}])
def test_a_machine_that_cannot_build_uses_another_compilers_plugin(small, obstacle):
    small.ddpffi("build", CXXFLAGS="-O1")
    assert plugin_beside(small.ddpffi("config", "--library", **obstacle).stdout) == "whole\n"


@pytest.mark.parametrize(("gibibytes", "quota", "jobs"), [(2, 16, 1), (64, 1, 1), (64, 16, 2)])
def test_a_build_heeds_a_containers_limits(small, tmp_path, gibibytes, quota, jobs):
    unshare = "unshare", "--map-root-user", "--mount"
    if run(*unshare, "true", check=False).returncode:
        pytest.skip("needs the privilege to make a mount namespace")
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two cores")
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "mountinfo").write_text(f"36 27 0:32 / {tmp_path} rw - cgroup2 cgroup2 rw\n")
    (tmp_path / "cpu.max").write_text(f"{quota}00 100")
    (tmp_path / "memory.max").write_text(str(gibibytes << 30))
    # Only this one process sees the made-up cgroup.
    overlay = 'for n in cgroup mountinfo; do mount --bind "$0/$n" /proc/$$/$n; done; exec "$@"'
    script = """
import sys, ddpffi._tools.cli
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and print(*arguments[1]))
ddpffi._tools.cli.main(["build"])
"""
    python = "taskset", "-c", f"{cores[0]},{cores[1]}", small.python, "-c", script
    settings = {"DDPFFI_CACHE_DIR": small.cache, "MAX_JOBS": ""}
    assert (
        f" -j{jobs}\n" in run(*unshare, "sh", "-c", overlay, tmp_path, *python, **settings).stdout
    )


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"PATH": "/nowhere", "CXX": ""}, "cannot find a C++ compiler. Install g++"),
        ({"CXX": "no-such-compiler -m64"}, "the C++ compiler no-such-compiler (from CXX)"),
        ({"DDPFFI_CACHE_DIR": "/dev/null/cache"}, "set DDPFFI_CACHE_DIR to a writable folder"),
        ({"DDPFFI_CACHE_DIR": "", "XDG_CACHE_HOME": "/dev/null"}, "to /dev/null/ddpffi/torch-"),
    ],
)
def test_a_build_that_cannot_start_says_what_to_do(installed, variables, advice):
    refused = installed.run(*USE, check=False, **variables)
    assert refused.returncode == 1
    assert advice in refused.stderr.splitlines()[-1]


def test_a_home_that_cannot_be_written_leaves_a_private_temporary_cache(small, tmp_path):
    home = {"HOME": "/dev/null/home", "XDG_CACHE_HOME": "", "DDPFFI_CACHE_DIR": ""}
    library = small.ddpffi("build", TMPDIR=tmp_path, **home).stdout
    cache = tmp_path / f"ddpffi-cache-{os.geteuid()}"
    assert plugin_beside(library) == "whole\n"
    assert library.startswith(str(cache))
    cache.chmod(0o777)
    refused = small.ddpffi("build", TMPDIR=tmp_path, check=False, **home)
    assert f"other users can write to {cache}" in refused.stderr


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_ccache_does_not_fail_a_build_for_lack_of_a_home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("CCACHE_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", "/dev/null/home")
    (tmp_path / "empty.cpp").touch()
    subprocess.run(
        ["ccache", "c++", "-c", "empty.cpp"], cwd=tmp_path, env=_environment(), check=True
    )
    assert (tmp_path / "empty.o").exists()


NUMPY_RANK = """
import numpy as np, ddpffi
with ddpffi.ProcessGroup.from_env() as group:
    weight, gradient = np.full(4, group.rank + 5.0), np.zeros(4)
    with ddpffi.ArrayDataParallel({"w": weight}, {"w": gradient}, process_group=group) as model:
        gradient[:] = group.rank
        model.mark_ready("w")
        model.sync()
    status = dict(line.split(":") for line in open("/proc/self/status"))
    print(weight[0], gradient[0], int(status["VmHWM"].split()[0]) <= 60 * 1024, flush=True)
    try:
        group.new_group([0, 1], backend="gloo")
    except ddpffi.UnsupportedError as error:
        print(error)
"""


def test_with_no_torch_and_no_compiler_a_numpy_job_trains_in_60_mib(installed, tmp_path):
    (installed.borrowed / "torch").unlink()
    (installed.package / "libddpffi-gloo.so").unlink(missing_ok=True)
    (tmp_path / "rank.py").write_text(NUMPY_RANK)
    job = installed.ddpffi("run", "--nproc-per-node", 2, tmp_path / "rank.py", PATH="/nowhere")
    assert job.stdout.count("5.0 0.5 True\n") == 2
    assert job.stdout.count("a Python program needs `pip install torch`") == 2
    assert not installed.cache.exists()


def test_with_no_torch_c_programs_link_and_a_build_says_what_is_missing(installed, tmp_path):
    (installed.borrowed / "torch").unlink()
    flags = installed.ddpffi("config", "--cflags", "--libs", "--without-torch", DDPFFI_NO_BUILD=1)
    program = tmp_path / "allreduce"
    run("cc", ROOT / "tests/abi/allreduce.c", "-o", program, *shlex.split(flags.stdout))
    job = installed.ddpffi("run", "--nproc-per-node", 2, "--no-python", program, "auto")
    assert job.stdout.count("shm: 5 5 5 5\n") == 2
    refused = installed.ddpffi("build", check=False)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "pip install torch" in refused.stderr


def test_a_torch_is_read_from_its_files(tmp_path):
    import torch

    assert TORCH.release == torch.__version__.partition("+")[0]
    assert TORCH.commit == torch.version.git_version[:8]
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
