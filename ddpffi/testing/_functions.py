"""Sending a rank the functions that it cannot import: closures, lambdas and the main script's.

cloudpickle copies such a function, but leaves out its file's name, and gives it new globals each
time. Here the copies from one module share globals that last as long as the rank.
"""

import functools
import hashlib
import linecache
import marshal
import os
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from ddpffi._launch.pickling import to_bytes

# Both are filled in a rank. The first has each module's globals. The second has a digest of each
# global as the test's process last sent it.
_namespaces: dict[object, dict[str, Any]] = {}
_digests: dict[tuple[int, str], bytes] = {}


def _load_code(marshalled: bytes, lines: list[str]) -> Any:
    code = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = 0, None, lines, code.co_filename
    return code


def _make_function(make: Callable[..., Any], key: object, code: CodeType, *rest: Any) -> Any:
    return make(code, _namespaces.setdefault(key, rest[0]), *rest[1:])


def _fill_function(function: FunctionType, state: tuple[Any, Any, dict[str, bytes]]) -> None:
    fill, (attributes, slots), digests = state
    for name, digest in digests.items():
        key = id(function.__globals__), name
        if _digests.get(key) == digest:
            del slots["__globals__"][name]
        _digests[key] = digest
    fill(function, (attributes, slots))


def _digest(value: object) -> bytes:
    return hashlib.blake2b(cloudpickle.dumps(value)).digest()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # A notebook's cell has no file, so its text travels too.
            file = value.co_filename
            lines = [] if os.path.exists(file) else linecache.getlines(file)
            return _load_code, (marshal.dumps(value), lines)
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, FunctionType):
            return reduced
        make, arguments, state, _, _, fill = reduced
        key = value.__globals__.get("__name__"), id(value.__globals__)
        digests = {
            name: _digest(each)
            for name, each in state[1]["__globals__"].items()
            if not isinstance(each, FunctionType | ModuleType | type)
        }
        maker = functools.partial(_make_function, make, key)
        return maker, arguments, (fill, state, digests), None, None, _fill_function


def pickle_call(fn: Callable[..., object], args: tuple[object, ...]) -> bytes:
    """Return what `from_bytes` turns into `(fn, args)` in a rank.

    There a global keeps its value from run to run, unless it has changed in this process.
    """
    return to_bytes((fn, args), SimpleNamespace(__name__=__name__, Pickler=_Pickler))
