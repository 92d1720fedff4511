"""A package's exports, listed once in its `__init__.pyi`, where type checkers see them too."""

import builtins
import importlib
from typing import Any


def export_lazily(namespace: dict[str, Any]) -> None:
    """Make a package import each name of its stub on first use. `namespace` is its `globals()`."""
    package = namespace["__name__"]
    with open(f"{namespace['__path__'][0]}/__init__.pyi", encoding="utf-8") as stub:
        imports = [line.split() for line in stub if line.startswith("from ")]
    modules = {name: module for _, module, _, name, *_ in imports}

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if modules[name] == package:
            return importlib.import_module(f"{package}.{name}")
        namespace[name] = getattr(importlib.import_module(modules[name]), name)
        return namespace[name]

    namespace["__getattr__"] = load
    namespace["__dir__"] = lambda: sorted({*namespace, *modules})
    # A star import must not hide the built-in exceptions.
    namespace["__all__"] = [n for n in modules if not hasattr(builtins, n) and n[0] != "_"]
