"""Opens the library that matches the installed torch, and the cffi module over it."""

import ctypes
import importlib
import importlib.util
import os
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from ddpffi._build.library import find_library
from ddpffi._build.sources import IN_CHECKOUT, PACKAGE
from ddpffi._build.torch_install import BuildError, installed_torch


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


def _open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        advice = "reinstall ddpffi" if path.parent == PACKAGE else "delete it to have it rebuilt"
        raise BuildError(f"ddpffi cannot load {path} ({error}): {advice}") from None


def _import_extension(name: str) -> ModuleType:
    folder = library_path.parents[1] / "ddpffi" if IN_CHECKOUT else PACKAGE
    path = folder / "_cffi.abi3.so"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {path}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _require(error: Any) -> None:
    if error:
        message = ffi.string(lib.Error_message(error))
        lib.Error_Free(error)
        raise BuildError(os.fsdecode(message))


def _watch_signals() -> None:
    _require(lib.glue_watch_signals(threading.main_thread().ident))


def forward_divergence(message: Any) -> None:
    # Only a program that has a reducer needs that module, which imports torch.
    reducer = importlib.import_module("ddpffi.parallel._reducer")
    reducer.warn_of_divergence(ffi.string(message).decode(errors="replace"))


_torch = installed_torch()
library_path = find_library(_torch)
_open_libtorch(_torch.folder / "lib")
# The cffi module asks for the library by its SONAME, and so gets this one.
_library = _open_library(library_path)
_module = _import_extension("ddpffi._cffi")

ffi: Any = _module.ffi
lib: Any = _module.lib
#: See _calls.c.
quick: Any = _import_extension("ddpffi._calls")

_require(lib.ddpffi_check_torch())
ffi.def_extern(name="py_warn_of_divergence")(forward_divergence)
_require(lib.glue_route_warnings())
_watch_signals()
os.register_at_fork(after_in_child=_watch_signals)
