"""Finds the library and its torch plug-in, and builds whichever is missing or out of date."""

import contextlib
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ddpffi._build.cache import NEIGHBOURING_TORCH, cache_folder, installed_plugin, made_once
from ddpffi._build.meson import job_count, locked_build, require_permission, writing_to
from ddpffi._build.sources import CORE, IN_CHECKOUT, PACKAGE, PLUGIN, ROOT, SONAME, build_id, digest
from ddpffi._build.torch_install import BuildError, Torch, find_cuda_headers, find_torch


def _built_in_checkout(name: str, asked: bool, options: Sequence[str] = ()) -> Path:
    """Bring the library (with the cffi module) or the plug-in up to date for this environment."""
    torch, tag = None, "without-torch"
    # An unsupported torch must not stop a program that does not use it.
    with contextlib.suppress(BuildError):
        if torch := find_torch():
            tag = torch.plugin_tag(cuda=not find_cuda_headers(torch).obstacle)
    folder = ROOT / "build" / f"{tag}-{digest(torch and torch.folder, sys.prefix, sys.version)[:6]}"
    built, stamp = folder / "cshim" / name, folder / f"{name}.built-from"

    def is_current() -> bool:
        with contextlib.suppress(OSError):
            return not options and stamp.read_text("utf-8").strip() == build_id() and built.exists()
        return False

    if is_current():
        return built
    require_permission(name, asked)
    with writing_to(folder), locked_build(folder, torch) as build:
        if not is_current():
            build.start(name, folder)
            for outdated in folder.glob("*.built-from") if name == SONAME else [stamp]:
                outdated.unlink(missing_ok=True)
            if not (folder / "build.ninja").exists():
                rpath = [f"-Dtorch_rpath={torch.folder / 'lib'}"] if torch else []
                build.set_up("-Dpython=true", *rpath, *options)
            elif options:
                build.configure(options)
            if name == SONAME:
                build.compile(job_count(None), "ddpffi/_cffi.abi3.so")
            else:
                build.compile(job_count(built.with_name(SONAME)))
            shutil.copy(folder / "cshim/build-id", stamp)
    return built


def find_library(*, asked: bool = False, options: Sequence[str] = ()) -> Path:
    """Return libddpffi.so.1. `asked` says that the user asked for a build."""
    return _built_in_checkout(SONAME, asked, options) if IN_CHECKOUT else PACKAGE / SONAME


def find_plugin(torch: Torch, *, asked: bool = False) -> Path:
    """Return the plug-in for the installed torch."""
    if not IN_CHECKOUT:
        return installed_plugin(torch, asked)
    find_library(asked=asked)
    return _built_in_checkout(PLUGIN, asked)


def standalone_library(torch: Torch, *, asked: bool = False) -> Path:
    """Return the library at a place where it finds the plug-in and libtorch without Python."""
    plugin = find_plugin(torch, asked=asked)
    has_neighbour = (PACKAGE / NEIGHBOURING_TORCH).resolve() == (torch.folder / "lib").resolve()
    if IN_CHECKOUT or (plugin.parent == PACKAGE and has_neighbour):
        return plugin.with_name(SONAME)
    # One cached plug-in serves every environment with this torch, so each gets its own neighbour.
    files = [PACKAGE / SONAME, PACKAGE / CORE, plugin, *PACKAGE.glob("libddpffi-gloo.so")]
    name = digest([(file, file.stat().st_mtime_ns) for file in files], torch.folder)

    def link(draft: Path) -> None:
        (draft / "lib").mkdir()
        (draft / "torch").symlink_to(torch.folder)
        (draft / "lib/libddpffi.so").symlink_to(SONAME)
        for file in files:
            shutil.copy(file, draft / "lib")

    return made_once(cache_folder() / f"linked-{name}", link) / "lib" / SONAME
