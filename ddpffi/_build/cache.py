"""The cache of torch plug-ins that an installed package has built."""

import contextlib
import glob
import os
import platform
import shlex
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from ddpffi._build.meson import (
    compiler,
    is_writable,
    job_count,
    locked_build,
    require_permission,
    writing_to,
)
from ddpffi._build.sources import CORE, PACKAGE, PLUGIN, SONAME, build_id, digest
from ddpffi._build.torch_install import BuildError, Torch, find_cuda_headers

# An installed plug-in finds libtorch as a neighbour in site-packages, so it holds no path.
NEIGHBOURING_TORCH = "../torch/lib"


def _chosen_cache() -> Path | None:
    if chosen := os.environ.get("DDPFFI_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    caches = os.environ.get("XDG_CACHE_HOME", "")
    return Path(caches, "ddpffi") if os.path.isabs(caches) else None


def _home_cache() -> Path:
    # Without a home folder the "~" stays, and nothing can be made under the null device.
    return Path(os.devnull, os.path.expanduser("~/.cache/ddpffi"))


def _temporary_cache() -> Path:
    """Return a folder of this user's alone, since the code in it gets loaded."""
    folder = Path(tempfile.gettempdir(), f"ddpffi-cache-{os.geteuid()}")
    with writing_to(folder):
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o022:
        raise BuildError(
            f"the home folder cannot be written, and other users can write to {folder}: set "
            "DDPFFI_CACHE_DIR to a writable folder"
        )
    return folder


def cache_folder() -> Path:
    """Return where built plug-ins are put."""
    return _chosen_cache() or (_home_cache() if is_writable(_home_cache()) else _temporary_cache())


def _find_cached(pattern: str) -> Path | None:
    """Return a cached plug-in. A home folder that cannot be written may have one too."""

    def look_in(folder: Path) -> Path | None:
        with contextlib.suppress(OSError):
            return min(folder.glob(f"{pattern}/{PLUGIN}"), default=None)
        return None

    return look_in(_chosen_cache() or _home_cache()) or look_in(cache_folder())


def _entry_prefix(tag: str, *, is_native: bool) -> str:
    """Name what a machine must share with the one that built a plug-in, to run it."""
    machine: list[object] = [platform.machine(), platform.libc_ver()]
    if is_native:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
        machine.append(next((x for x in lines if x.startswith(("flags", "Features"))), ""))
    return f"{tag}-{digest(build_id(), machine)}"


def _entry_name(tag: str) -> str:
    """Name the folder for the plug-in that this process would build."""
    command = shlex.join(compiler())
    version = command and subprocess.getoutput(f"LC_ALL=C {command} --version")
    flags = [os.environ.get(name, "") for name in ("CXX", "CPPFLAGS", "CXXFLAGS", "LDFLAGS")]
    prefix = _entry_prefix(tag, is_native="=native" in " ".join(flags))
    return f"{prefix}-{digest(version, flags)}"


def _packaged(tag: str) -> Path | None:
    label = PACKAGE / "libddpffi-torch.tag"
    return PACKAGE / PLUGIN if label.exists() and label.read_text("utf-8").strip() == tag else None


def _from_any_compiler(tag: str) -> Path | None:
    patterns = (f"{_entry_prefix(tag, is_native=native)}-*" for native in (True, False))
    return next(filter(None, map(_find_cached, patterns)), None)


def installed_plugin(torch: Torch, asked: bool) -> Path:
    """Return the package's own plug-in if it suits this torch, and else one from the cache."""
    cpu_tag, cuda_tag = torch.plugin_tag(cuda=False), torch.plugin_tag(cuda=True)
    # A CUDA plug-in is preferred even where the headers to build one are missing.
    tags = [cuda_tag, cpu_tag] if find_cuda_headers(torch).obstacle else [cuda_tag]
    for tag in tags if torch.cuda_major else [cpu_tag]:
        if found := _packaged(tag):
            return found
        if found := _find_cached(glob.escape(name := _entry_name(tag))):
            return found
    what = f"the plug-in for torch {torch.release}"
    try:
        require_permission(what, asked)
    except BuildError:
        # An image or a compute node may have the cache but not the compiler that filled it.
        for tag in cuda_tag, cpu_tag:
            if not asked and (found := _packaged(tag) or _from_any_compiler(tag)):
                return found
        raise
    entry = cache_folder() / name
    folder = entry / "build"
    with writing_to(entry), locked_build(folder, torch) as build:
        if not (entry / PLUGIN).is_file():
            build.start(what, entry)
            build.set_up(f"-Dcore={PACKAGE / CORE}", f"-Dtorch_rpath=$ORIGIN/{NEIGHBOURING_TORCH}")
            build.compile(job_count(PACKAGE / SONAME))
            with open(folder / "cshim" / PLUGIN, "rb") as plugin:
                os.fsync(plugin.fileno())
            (folder / "cshim" / PLUGIN).replace(entry / PLUGIN)
            shutil.rmtree(folder, ignore_errors=True)
    return entry / PLUGIN


def made_once(place: Path, fill: Callable[[Path], None]) -> Path:
    """Return a folder, which `fill` makes if it is not there. No process sees it half made."""
    if not os.path.isdir(place):
        with writing_to(place):
            place.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=place.parent) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                fill(draft)
                try:
                    draft.rename(place)
                except OSError:
                    if not place.is_dir():
                        raise
    return place
