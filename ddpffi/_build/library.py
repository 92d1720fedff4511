"""Finds the library that matches the installed torch, and builds it if there is none."""

import contextlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ddpffi._build.meson import locked_build, purpose, require_tools
from ddpffi._build.sources import IN_CHECKOUT, PACKAGE, ROOT, digest, source_digest
from ddpffi._build.torch_install import BuildError, Torch, find_cuda_headers

SONAME = "libddpffi.so.1"
# An installed library finds libtorch as a neighbour in site-packages, so it holds no path.
_NEIGHBOURING_TORCH = "../torch/lib"
_NO_TORCH = "without-torch"


def cache_folder() -> Path:
    """Return where built libraries are kept."""
    if chosen := os.environ.get("DDPFFI_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    caches = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(caches):
        caches = os.path.expanduser("~/.cache")
    if not os.path.isabs(caches):
        raise BuildError("this user has no home folder: set DDPFFI_CACHE_DIR to a writable folder")
    return Path(caches, "ddpffi")


def _require_permission(torch: Torch | None, asked: bool) -> None:
    if not asked and os.environ.get("DDPFFI_NO_BUILD", "0") not in ("", "0"):
        place, flag = (f" ({torch.folder})", "") if torch else ("", " --without-torch")
        raise BuildError(
            f"ddpffi has no library {purpose(torch)}{place}, and "
            f"DDPFFI_NO_BUILD forbids building one now: run `ddpffi build{flag}` first"
        )
    require_tools(torch)


@contextlib.contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "set DDPFFI_CACHE_DIR to a writable folder"
        if IN_CHECKOUT:
            advice = "make the checkout writable, or install it without -e"
        raise BuildError(f"ddpffi cannot put its library in {folder} ({error}): {advice}") from None


def _holds(stamp: Path, text: str) -> bool:
    try:
        return stamp.read_text(encoding="utf-8").strip() == text
    except OSError:
        return False


def _checkout_library(torch: Torch, asked: bool, options: Sequence[str]) -> Path:
    """Bring the checkout's build for this environment up to date, cffi module included."""
    tag = torch.library_tag(cuda=not find_cuda_headers(torch).obstacle)
    folder = ROOT / "build" / f"{tag}-{digest(torch.folder, sys.prefix, sys.version)[:6]}"
    library, stamp, sources = folder / "cshim" / SONAME, folder / "built-from", source_digest()

    def is_current() -> bool:
        return not options and _holds(stamp, sources) and library.exists()

    if is_current():
        return library
    _require_permission(torch, asked)
    with _writing_to(folder), locked_build(folder, torch) as build:
        if not is_current():
            build.start(f"building libddpffi for torch {torch.release} in {folder}")
            stamp.unlink(missing_ok=True)
            if not (folder / "build.ninja").exists():
                rpath = f"-Dtorch_rpath={torch.folder / 'lib'}"
                build.set_up(["-Dpython=true", rpath, *options])
            elif options:
                build.configure(options)
            build.compile()
            stamp.write_text(sources, encoding="utf-8")
    return library


def _cache_entry(tag: str) -> Path:
    # A home folder may be shared by machines of several kinds.
    machine = platform.machine(), platform.libc_ver()
    return cache_folder() / f"{tag}-{digest(source_digest(), machine)}"


def _existing_library(tag: str) -> Path | None:
    if _holds(PACKAGE / "libddpffi.stamp", tag):
        return PACKAGE / SONAME
    cached = _cache_entry(tag) / SONAME
    return cached if os.path.isfile(cached) else None


def _build_into_cache(torch: Torch | None, tag: str) -> Path:
    entry = _cache_entry(tag)
    folder = entry / "build"
    with _writing_to(entry), locked_build(folder, torch) as build:
        if not (entry / SONAME).is_file():
            build.start(f"building libddpffi {purpose(torch)} in {entry} (once; minutes)")
            build.set_up([f"-Dtorch_rpath=$ORIGIN/{_NEIGHBOURING_TORCH}"] if torch else [])
            build.compile()
            with open(folder / "cshim" / SONAME, "rb") as library:
                os.fsync(library.fileno())
            if torch is None:
                # Programs link to it where it lies.
                (entry / "libddpffi.so").write_text(f"INPUT({SONAME})\n", encoding="utf-8")
            (folder / "cshim" / SONAME).replace(entry / SONAME)
            shutil.rmtree(folder, ignore_errors=True)
    return entry / SONAME


def find_library(torch: Torch, *, asked: bool = False, options: Sequence[str] = ()) -> Path:
    """Return the library for this torch. `asked` says that the user asked for a build."""
    if IN_CHECKOUT:
        return _checkout_library(torch, asked, options)
    cpu_tag, cuda_tag = torch.library_tag(cuda=False), torch.library_tag(cuda=True)
    # A CUDA library needs no headers to run.
    if torch.cuda_major and (found := _existing_library(cuda_tag)):
        return found
    wanted = cpu_tag if find_cuda_headers(torch).obstacle else cuda_tag
    if wanted == cpu_tag and (found := _existing_library(cpu_tag)):
        return found
    try:
        _require_permission(torch, asked)
    except BuildError:
        if not asked and (found := _existing_library(cpu_tag)):
            return found
        raise
    return _build_into_cache(torch, wanted)


def library_without_torch(*, asked: bool = False) -> Path:
    """Return the library that needs no torch, which is for programs in other languages."""
    if found := _existing_library(_NO_TORCH):
        return found
    _require_permission(None, asked)
    return _build_into_cache(None, _NO_TORCH)


def standalone_library(torch: Torch) -> Path:
    """Return the library at a place from which it finds libtorch with no help from Python."""
    library = find_library(torch)
    neighbour = (library.parent / _NEIGHBOURING_TORCH).resolve()
    if IN_CHECKOUT or neighbour == (torch.folder / "lib").resolve():
        return library
    # One cached library serves every environment with this torch, so each gets its own neighbour.
    place = cache_folder() / f"linked-{digest(library, library.stat().st_mtime_ns, torch.folder)}"

    def link(draft: Path) -> None:
        (draft / "lib").mkdir()
        (draft / "torch").symlink_to(torch.folder)
        (draft / "lib/libddpffi.so").symlink_to(SONAME)
        shutil.copy(library, draft / "lib")

    return made_once(place, link) / "lib" / SONAME


def made_once(place: Path, fill: Callable[[Path], None]) -> Path:
    """Return a folder, which `fill` makes if it is not there. No process sees it half made."""
    if not os.path.isdir(place):
        with _writing_to(place):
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
