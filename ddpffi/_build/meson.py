"""Running the build, one process at a time."""

import contextlib
import ctypes
import fcntl
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from ddpffi._build.progress import Progress
from ddpffi._build.sources import IN_CHECKOUT, ROOT
from ddpffi._build.torch_install import NEWEST_RELEASE, BuildError, Torch

_MESON = (sys.executable, "-m", "mesonbuild.mesonmain")
_BYTES_PER_JOB = 3 << 29
_LOG_LINES_SHOWN = 60


def _search_path() -> str:
    # A program run by its path, as in .venv/bin/python, has no environment activated.
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    with contextlib.suppress(ImportError):
        folders.append(importlib.import_module("ninja").BIN_DIR)
    return os.pathsep.join(filter(None, folders))


def is_writable(folder: Path) -> bool:
    """Return whether files can be made in a folder, which need not exist yet."""
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK)


def _environment() -> dict[str, str]:
    environment = {**os.environ, "PATH": _search_path(), "NINJA_STATUS": Progress.NINJA_STATUS}
    # Meson uses ccache unasked, and ccache fails if it cannot make its folder.
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if "CCACHE_DIR" not in environment and not is_writable(Path(caches).absolute()):
        environment["CCACHE_DISABLE"] = "1"
    return environment


def job_count(library: Path | None) -> int:
    """Return how many compilers to run at once. The library knows a container's limits."""
    if (asked := os.environ.get("MAX_JOBS", "")).isdecimal() and int(asked) > 0:
        return int(asked)
    if library is None:
        # The library itself is to be built, and its compilers need far less memory.
        return min(len(os.sched_getaffinity(0)), 4)
    cores, memory = ctypes.c_int64(), ctypes.c_int64()
    if ctypes.CDLL(str(library)).ddpffi_resource_limits(ctypes.byref(cores), ctypes.byref(memory)):
        return 1
    return max(1, min(cores.value, memory.value // _BYTES_PER_JOB))


def compiler() -> list[str]:
    """Return the C++ compiler's command as meson will choose it, or nothing if there is none."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if program := shutil.which(command[0], path=_search_path()):
            return [program, *command[1:]]
    return []


def require_permission(what: str, asked: bool) -> None:
    """Refuse to start a build that is forbidden, or that lacks its tools."""
    need = f"ddpffi must build {what}, but"
    if not asked and os.environ.get("DDPFFI_NO_BUILD", "0") not in ("", "0"):
        raise BuildError(f"{need} DDPFFI_NO_BUILD forbids that now: run `ddpffi build` first")
    if not compiler():
        chosen = os.environ.get("CXX", "").split()
        which = f"the C++ compiler {chosen[0]} (from CXX)" if chosen else "a C++ compiler"
        raise BuildError(
            f"{need} cannot find {which}. Install g++ 12 or newer (apt install g++), set CXX to "
            "one, or install a wheel that was built against this torch."
        )
    if not importlib.util.find_spec("mesonbuild") or not shutil.which("ninja", path=_search_path()):
        raise BuildError(f"{need} lacks its build tools: run pip install meson ninja")


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failure to write into an error that says what to do."""
    try:
        yield
    except OSError as error:
        advice = "set DDPFFI_CACHE_DIR to a writable folder"
        if IN_CHECKOUT:
            advice = "make the checkout writable, or install it without -e"
        raise BuildError(f"ddpffi cannot write to {folder} ({error}): {advice}") from None


def _time_of_failure(folder: Path) -> int | None:
    # Compare it only with itself: a file server's clock may differ from this host's.
    with contextlib.suppress(OSError):
        return os.stat(f"{folder}.failed").st_mtime_ns
    return None


class Build:
    """A meson build folder whose lock this process holds."""

    def __init__(
        self, folder: Path, torch: Torch | None, lock: int, old_failure: int | None
    ) -> None:
        self._folder = folder
        self._torch = torch
        self._lock = lock
        self._old_failure = old_failure
        self._log = Path(f"{folder}.log")
        self._failure = Path(f"{folder}.failed")

    def start(self, what: str, place: Path) -> None:
        """Say that a build begins, unless the one that this process waited for has just failed."""
        if _time_of_failure(self._folder) not in (None, self._old_failure):
            raise BuildError(self._failure.read_text(encoding="utf-8"))
        self._what = what
        self._failure.unlink(missing_ok=True)
        self._log.write_bytes(b"")
        if sys.stderr is not None:
            print(f"ddpffi: building {what} in {place}", file=sys.stderr, flush=True)

    def set_up(self, *options: str) -> None:
        """Start the folder afresh."""
        shutil.rmtree(self._folder, ignore_errors=True)
        torch = f"-Dtorch_dir={self._torch.folder}" if self._torch else "-Dtorch=disabled"
        self._run([*_MESON, "setup", str(self._folder), str(ROOT), torch, *options])

    def configure(self, options: Sequence[str]) -> None:
        """Change options, which then stay."""
        self._run([*_MESON, "configure", str(self._folder), *options])

    def compile(self, jobs: int, *targets: str) -> None:
        """Bring these targets up to date, or all."""
        self._run(["ninja", "-C", str(self._folder), f"-j{jobs}", *targets])

    def _run(self, command: list[str]) -> None:
        with self._log.open("ab") as log, contextlib.closing(Progress()) as progress:
            process = subprocess.Popen(
                command,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                # Through a pipe, so that the tool ends at its next line if this process is killed.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                # Until it has ended, no one else may enter the folder.
                pass_fds=[self._lock],
            )
            with process:
                try:
                    for line in process.stdout or ():
                        log.write(line)
                        progress.follow(line)
                except BaseException:
                    process.terminate()
                    process.wait()
                    raise
        if process.returncode != 0:
            message = self._explain_failure()
            self._failure.write_text(message, encoding="utf-8")
            raise BuildError(message)

    def _explain_failure(self) -> str:
        log = self._log.read_text(encoding="utf-8", errors="replace")
        lines = re.sub(r"\x1b\[[0-9;]*[mK]", "", log).splitlines()
        first = next((i for i, line in enumerate(lines) if line.startswith("FAILED:")), None)
        shown = lines[-_LOG_LINES_SHOWN:] if first is None else lines[first:][:_LOG_LINES_SHOWN]
        advice = "It needs a C++20 compiler, such as g++ 12; CXX chooses one."
        if self._torch and self._torch.series > NEWEST_RELEASE:
            advice = "The newest torch that this ddpffi supports is {}.{}.".format(*NEWEST_RELEASE)
        elif self._torch and self._torch.cuda_major:
            advice += " DDPFFI_NO_CUDA=1 leaves CUDA out."
        heading = f"ddpffi could not build {self._what}. {advice}"
        return "\n".join([heading, *(line[:400] for line in shown), f"The whole log: {self._log}"])


@contextlib.contextmanager
def locked_build(folder: Path, torch: Torch | None) -> Iterator[Build]:
    """Wait for a build folder. The kernel holds the lock, so a killed build leaves none."""
    old_failure = _time_of_failure(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield Build(folder, torch, lock.fileno(), old_failure)
        finally:
            # A compiler cache's server may have inherited the descriptor.
            fcntl.flock(lock, fcntl.LOCK_UN)
