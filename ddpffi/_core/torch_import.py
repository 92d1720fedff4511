"""Runs the code that connects ddpffi to torch when the program imports torch, if it ever does.

This is an import hook, because torch's own entry points can be turned off by a variable.
"""

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_torch: ModuleType | None = None
_callbacks: list[Callable[[], None]] = []
# Without it, a callback that is added while another thread imports torch could be missed.
_lock = threading.Lock()


def imported_torch() -> Any:
    """Return the module `torch` if the program has imported it, and otherwise None."""
    return _torch


def import_torch_if_installed() -> Any:
    """Import and return the module `torch`, or return None if it is not installed."""
    try:
        return _torch or importlib.import_module("torch")
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        return None


def when_torch_is_imported(callback: Callable[[], None]) -> None:
    """Call `callback` now if torch is imported, and otherwise at the end of `import torch`.

    It must not communicate, since ranks import torch at different moments, or never. If it imports
    a module of `_torch/`, other code must import torch before it imports that module, or the
    callback would find that module half initialised.
    """
    with _lock:
        if _torch is None:
            return _callbacks.append(callback)
    callback()


class _TorchFinder:
    """Finds torch through the other finders, and makes its loader run the callbacks afterwards."""

    _is_searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        # Python holds its import lock here, so no other thread sees the flag.
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            global _torch
            execute(module)
            # One loader may serve many modules.
            if module.__name__ == name:
                with _lock:
                    _torch = module
                while _callbacks:
                    _callbacks.pop(0)()

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _TorchFinder())
# Wait for another thread's import of torch, which may have begun before the finder was in place.
importlib._bootstrap._lock_unlock_module("torch")  # type: ignore[attr-defined]
_torch = sys.modules.get("torch")
