"""NumPy's dtypes as the C ABI's. Nothing here imports NumPy unless its dtypes are asked for."""

import importlib
import sys
import zlib
from typing import Any

from ddpffi._core.native import lib
from ddpffi.errors import UnsupportedError

_OWN = ["bool", "float16", "float32", "float64", "complex64", "complex128"]
_OWN += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# In the order of DLPack's type codes, which start at 7.
_FLOAT8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
# The names that are not NumPy's own are ml_dtypes'.
_NUMBERS = {name: getattr(lib, f"DDP_{name.upper()}") for name in [*_OWN, "bfloat16"]} | {
    f"float8_{name}": 0x10800 | code for code, name in enumerate(_FLOAT8, 7)
}
_NAMES = {number: name for name, number in _NUMBERS.items()}


def number_of(dtype: Any) -> int | None:
    """Return the ABI's number for a NumPy dtype, or None if it can only be moved as bytes."""
    if dtype.hasobject:
        raise UnsupportedError(f"{dtype} is not supported, since its elements hold pointers")
    return _NUMBERS.get(dtype.name) if dtype.isnative else None


def numpy_dtype(number: int) -> Any:
    """Return the NumPy dtype for one of the ABI's numbers."""
    name = _NAMES.get(number)
    if name is None or (name not in _OWN and "ml_dtypes" not in sys.modules):
        advice = ": import ml_dtypes first" if name else ""
        raise UnsupportedError(f"NumPy has no dtype for this tensor{advice}")
    return importlib.import_module("numpy").dtype(name)


def _leaves_out_fields(array: Any) -> bool:
    """Return whether it is a view such as `records[["x", "z"]]`, whose gaps hold other fields."""
    dtype, whole = array.dtype, getattr(array.base, "dtype", None)
    if not dtype.names or whole is None or not whole.names or whole.itemsize != dtype.itemsize:
        return False
    own, all_fields = (sum(each[name].itemsize for name in each.names) for each in (dtype, whole))
    return bool(own < all_fields)


def view_as_numbers(value: Any) -> tuple[Any, int] | None:
    """Return a view that the buffer protocol can describe, and the ABI's number for its elements.

    The result is None if `value` is not NumPy's, or if its dtype is not what stands in the way.
    """
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray | numpy.generic):
        return None
    array, dtype = numpy.asarray(value), value.dtype
    if dtype.hasobject or (dtype.isnative and dtype.name in _OWN):
        return None
    if _leaves_out_fields(value):
        raise UnsupportedError(
            "a view of only some fields is not supported: pass each field by itself, or copy them "
            "with numpy.lib.recfunctions.repack_fields"
        )
    if number := number_of(dtype):
        view = array.view(f"u{dtype.itemsize}")
    else:
        # With the tag, ranks notice dtypes that differ only in their fields, unit or byte order.
        identity = repr(dtype.descr) if dtype.names else f"{dtype.str} {dtype.name}"
        number = lib.DDP_TAGGED_BYTE | zlib.crc32(identity.encode()) >> 9 << 8
        view = array[..., None].view(numpy.uint8)
    if isinstance(value, numpy.generic):
        view.flags.writeable = False
    return view, number
