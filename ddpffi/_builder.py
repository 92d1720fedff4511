"""Finds the library that matches the installed torch, and builds it if there is none."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from ddpffi._torch_install import torch_folder, torch_identity

_ROOT = Path(__file__).resolve().parents[1]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _checkout_state() -> str:
    files = [_ROOT / name for name in ("meson.build", "meson.options", "tools/generate_cffi.py")]
    files += [_ROOT / "ddpffi/meson.build", _ROOT / "ddpffi/_glue.c"]
    files += sorted((_ROOT / "cshim").rglob("*.*"))
    return _digest([(file, file.stat().st_mtime_ns) for file in files])


def _run(command: list[str], lock: int) -> None:
    import ninja

    folders = [sysconfig.get_path("scripts"), ninja.BIN_DIR, os.environ.get("PATH", os.defpath)]
    done = subprocess.run(
        command,
        env={**os.environ, "PATH": os.pathsep.join(folders)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[lock],
        text=True,
    )
    if done.returncode != 0:
        raise ImportError(f"building libddpffi failed:\n{done.stdout}")


def include_folder() -> Path:
    """Return the folder that holds ddpffi.h."""
    return _ROOT / "cshim/include"


def ensure_built() -> tuple[Path, Path]:
    """Return the paths of the library and the cffi module."""
    torch = torch_folder()
    identity = torch_identity(torch)
    folder = _ROOT / "build" / f"torch-{identity}-{_digest(torch, sys.prefix)[:6]}"
    stamp = folder / "built-from"
    built = folder / "cshim/libddpffi.so.1", folder / "ddpffi/_cffi.abi3.so"
    state = _checkout_state()
    if stamp.exists() and stamp.read_text() == state:
        return built
    folder.parent.mkdir(exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == state:
            return built
        print(f"ddpffi: building libddpffi in {folder}", file=sys.stderr)
        stamp.unlink(missing_ok=True)
        if not (folder / "build.ninja").exists():
            shutil.rmtree(folder, ignore_errors=True)
            setup = [sys.executable, "-m", "mesonbuild.mesonmain", "setup", str(folder), str(_ROOT)]
            options = ["-Dpython=true", f"-Dtorch_dir={torch}", f"-Dtorch_rpath={torch}/lib"]
            _run([*setup, *options, "-Dwerror=true"], lock.fileno())
        jobs = len(os.sched_getaffinity(0))
        _run(["ninja", "-C", str(folder), f"-j{jobs}"], lock.fileno())
        stamp.write_text(state)
    return built
