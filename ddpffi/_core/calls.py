"""Calling the library: errors become exceptions, and timeouts become milliseconds."""

import math
import operator
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any, SupportsIndex, TypeAlias, TypeVar

from ddpffi import errors
from ddpffi._core.native import ffi, lib, quick

CData: TypeAlias = Any
Timeout: TypeAlias = float | timedelta | None
_Value = TypeVar("_Value")

_CLASSES = {cls.code: cls for cls in errors.Error.__subclasses__() if cls.code}
_INT64_MAX = 2**63 - 1
_FREE_FUNCTIONS = {
    "DdpBytes*": "Bytes_Free",
    "DdpGroup*": "PG_Free",
    "DdpJob*": "Job_Free",
    "DdpOwnedTensor*": "OwnedTensor_Free",
    "DdpReducer*": "DDP_Free",
    "DdpStore*": "Store_Free",
}


def address_of(pointer: CData) -> int:
    """Return a pointer or a handle as a number."""
    return int(ffi.cast("uintptr_t", pointer))


def make_error(
    code: int,
    message: str,
    ranks: list[int],
    operation: str,
    is_bystander: bool,
    errno: int,
    address: int = 0,
) -> BaseException:
    """Return the exception for an error: the one that Python code raised, if that is its cause."""
    cause: BaseException | None = quick.cause_of(address, code)
    if cause is not None:
        return cause
    error = _CLASSES.get(code, errors.InternalError)(message, ranks)
    error.operation, error.is_bystander = operation, is_bystander
    if isinstance(error, errors.SystemCallError) and errno:
        error.errno = errno
    return error


def read_error(error: CData) -> BaseException:
    """Return the exception for a `DdpError*`, without freeing it."""
    message = ffi.string(lib.Error_message(error)).decode(errors="replace")
    ranks = [lib.Error_rank(error, index) for index in range(lib.Error_rank_count(error))]
    operation = ffi.string(lib.Error_operation(error)).decode()
    fields = operation, bool(lib.Error_is_bystander(error)), lib.Error_errno(error)
    return make_error(lib.Error_code(error), message, ranks, *fields, address_of(error))


def to_error(exception: BaseException) -> CData:
    """Return a new `DdpError*` that stands for an exception."""
    if isinstance(exception, errors.Error) and exception.code:
        code, text = exception.code, str(exception)
    else:
        is_failure = isinstance(exception, Exception)
        code = lib.DDP_ERROR_CALLBACK if is_failure else lib.DDP_ERROR_INTERRUPTED
        text = f"{type(exception).__name__}: {exception}"
    return lib.Error_New(code, text.replace("\0", " ").encode(errors="replace"))


def check(error: CData) -> None:
    """Raise and free a `DdpError*`, unless it is NULL."""
    if error:
        try:
            raise read_error(error)
        finally:
            lib.Error_Free(error)


def result(c_type: str, function: Any, *arguments: object) -> Any:
    """Call a function whose last parameter receives a `c_type`, and return that."""
    received = ffi.new(f"{c_type}*")
    try:
        check(function(*arguments, received))
    except BaseException:
        # A signal handler may raise just after the call has succeeded. The new handle must then be
        # freed, or the peers would wait for ever on a group that nobody uses.
        if c_type in _FREE_FUNCTIONS and received[0]:
            lib.Error_Free(getattr(lib, _FREE_FUNCTIONS[c_type])(received[0]))
        raise
    return received[0]


def to_int64(value: SupportsIndex, name: str) -> int:
    """Return an integer argument, refusing what C could not hold."""
    number = operator.index(value)
    if not -_INT64_MAX - 1 <= number <= _INT64_MAX:
        raise errors.InvalidArgumentError(f"{name} does not fit in 64 bits: {number}")
    return number


def to_text(value: str | bytes, name: str) -> bytes:
    """Return a text argument as a C string, which a NUL would silently cut short."""
    if not isinstance(value, str | bytes):
        raise TypeError(f"{name} must be a str, not {type(value).__name__}")
    encoded = value.encode(errors="surrogateescape") if isinstance(value, str) else value
    if b"\0" in encoded:
        raise errors.InvalidArgumentError(f"{name} contains a NUL character: {value!r}")
    return encoded


def to_milliseconds(timeout: Timeout) -> int:
    """Return a timeout for the ABI, where 0 means the default; zero seconds become 1 ms."""
    if timeout is None:
        return 0
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not seconds >= 0:
        raise errors.InvalidArgumentError(f"a timeout must be 0 or more seconds, but is {timeout}")
    return max(1, math.ceil(min(seconds * 1000, _INT64_MAX)))


def new_options(c_type: str, **fields: object) -> CData:
    """Return an options struct. The caller keeps alive whatever its pointers refer to."""
    return ffi.new(f"{c_type}*", {"struct_size": ffi.sizeof(c_type), **fields})


def take_bytes(handles: Collection[CData], read: Callable[[Any], _Value]) -> list[_Value]:
    """Return what `read` makes of each `DdpBytes*`, lent as a buffer, and free them all."""
    view, values = ffi.new("DdpSlice*"), []
    try:
        for handle in handles:
            check(lib.Bytes_view(handle, view))
            values.append(read(ffi.buffer(view.data, view.size)))
    finally:
        for handle in handles:
            lib.Error_Free(lib.Bytes_Free(handle))
    return values


quick.connect(
    to_int64=to_int64,
    to_text=to_text,
    to_milliseconds=to_milliseconds,
    timedelta_type=timedelta,
    raise_error=lambda address: check(ffi.cast("DdpError*", address)),
)
