"""Opens the library and the cffi module over it, and tells the library where its plug-in is."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
import threading
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ddpffi._build.library import find_library, find_plugin
from ddpffi._build.sources import IN_CHECKOUT, PACKAGE
from ddpffi._build.torch_install import BuildError, find_torch
from ddpffi._core.torch_import import when_torch_is_imported


def _open_libtorch(folder: Path) -> None:
    """Load libtorch as `import torch` would, but without the second or more that that takes."""
    if "torch" in sys.modules:
        return
    try:
        ctypes.CDLL(str(folder / "libtorch_global_deps.so"), os.RTLD_GLOBAL)
        ctypes.CDLL(str(folder / "libtorch.so"))
    except OSError:
        # torch knows other places to look for its CUDA libraries.
        importlib.import_module("torch")


@functools.cache
def _locate_plugin() -> bytes | None:
    """Return the plug-in's path. Caching it keeps the text alive while the library reads it."""
    if (torch := find_torch()) is None:
        return None
    plugin = find_plugin(torch)
    _open_libtorch(torch.folder / "lib")
    return os.fsencode(plugin)


def _import_extension(name: str) -> ModuleType:
    folder = library_path.parents[1] / "ddpffi" if IN_CHECKOUT else PACKAGE
    loader = ExtensionFileLoader(name, str(folder / "_cffi.abi3.so"))
    module = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=loader.path))
    loader.exec_module(module)
    return module


def _require(error: Any) -> None:
    if error:
        message = ffi.string(lib.Error_message(error))
        lib.Error_Free(error)
        raise BuildError(os.fsdecode(message))


def _load_plugin_early() -> None:
    # Otherwise the first group would load it while other ranks wait. If this fails, the first call
    # that needs the plug-in raises the error.
    with contextlib.suppress(BuildError):
        _locate_plugin()
        _require(lib.ddpffi_check_torch())


def _handle_signals() -> None:
    _require(lib.glue_handle_signals(threading.main_thread().ident))


library_path = find_library()
try:
    # The cffi module asks for the library by its SONAME, and so gets this one.
    _library = ctypes.CDLL(str(library_path))
except OSError as error:
    advice = "delete it to have it rebuilt" if IN_CHECKOUT else "reinstall ddpffi"
    raise BuildError(f"ddpffi cannot load {library_path} ({error}): {advice}") from None
_module = _import_extension("ddpffi._cffi")

ffi: Any = _module.ffi
lib: Any = _module.lib
#: See _calls.c.
quick: Any = _import_extension("ddpffi._calls")

_require(lib.glue_locate_plugins(id(_locate_plugin)))
_require(lib.glue_route_warnings())
_handle_signals()
os.register_at_fork(after_in_child=_handle_signals)
when_torch_is_imported(_load_plugin_early)
