"""Opens the library that matches the installed torch, and the cffi module over it."""

import ctypes
import importlib
import importlib.util
import os
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ddpffi._builder import ensure_built
from ddpffi._torch_install import torch_folder

if TYPE_CHECKING:
    import cffi


def _open_libtorch() -> None:
    """Load libtorch as `import torch` would, but without the second or more that that takes."""
    if "torch" in sys.modules:
        return
    folder = torch_folder() / "lib"
    try:
        ctypes.CDLL(str(folder / "libtorch_global_deps.so"), os.RTLD_GLOBAL)
        ctypes.CDLL(str(folder / "libtorch.so"))
    except OSError:
        # torch knows other places to look for its CUDA libraries.
        importlib.import_module("torch")


def _import_cffi_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("ddpffi._cffi", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {path}")
    flags = sys.getdlopenflags()
    sys.setdlopenflags(os.RTLD_LAZY)
    module = importlib.util.module_from_spec(spec)
    sys.setdlopenflags(flags)
    spec.loader.exec_module(module)
    return module


def _require(error: Any) -> None:
    if error:
        message = ffi.string(lib.Error_message(error))
        lib.Error_Free(error)
        raise ImportError(os.fsdecode(message))


def _watch_signals() -> None:
    _require(lib.glue_watch_signals(threading.main_thread().ident))


library_path, _module_path = ensure_built()
_open_libtorch()
# The cffi module asks for the library by its SONAME, and so gets this one.
_library = ctypes.CDLL(str(library_path))
_module = _import_cffi_module(_module_path)

ffi: "cffi.FFI" = _module.ffi
lib: Any = _module.lib

if hasattr(_library, "ddpffi_check_torch"):
    _require(lib.ddpffi_check_torch())
    _watch_signals()
    os.register_at_fork(after_in_child=_watch_signals)
