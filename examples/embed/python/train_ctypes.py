"""One rank through ctypes, with neither the ddpffi package nor torch's Python.

DDPFFI_LIBRARY gives the library's path, if the loader needs it.
"""

import contextlib
import ctypes
import os
import sys
from array import array
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_void_p

import softmax

DDP_FLOAT32, DDP_AVG = 0x12002, 1

lib = ctypes.CDLL(os.environ.get("DDPFFI_LIBRARY", "libddpffi.so.1"))
lib.Error_message.restype = c_char_p


class DdpError(RuntimeError):
    """A failure that the library reported."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("kind", c_int32),
        ("flags", c_int32),
        ("data", c_void_p),
        ("dtype", c_int32),
        ("ndim", c_int32),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("device_type", c_int32),
        ("device_id", c_int32),
    )


class _GroupOptions(ctypes.Structure):
    # A struct may stop short of the library's: the rest takes its defaults.
    _fields_ = (("struct_size", c_int64), ("timeout_ms", c_int64), ("backend", c_char_p))


def call(name: str, *arguments: object) -> None:
    """Call a function and raise its error. Wrap each int64_t in c_int64: a bare int is 32 bits."""
    function = lib[name]
    function.restype = c_void_p
    if error := c_void_p(function(*arguments)):
        code, message = lib.Error_code(error), lib.Error_message(error)
        lib.Error_Free(error)
        raise DdpError(f"ddpffi error {code}: {message.decode(errors='replace')}")


@contextlib.contextmanager
def group_from_env(backend: str) -> Iterator[c_void_p]:
    """Join the job that a launcher started this process in."""
    group = c_void_p()
    options = _GroupOptions(ctypes.sizeof(_GroupOptions), backend=backend.encode())
    call("PG_NewFromEnv", byref(options), byref(group))
    try:
        yield group
    finally:
        call("PG_Free", group)


def describe(values: "array[float]") -> object:
    """Return a descriptor of an array of floats, as an argument."""
    data, count = values.buffer_info()
    return byref(_Tensor(data=data, dtype=DDP_FLOAT32, ndim=1, shape=(c_int64 * 1)(count)))


def main() -> None:
    """Train this rank."""
    digits, output_folder, backend = softmax.read_arguments()
    with group_from_env(backend) as group:
        rank, size, chosen, one = c_int64(), c_int64(), c_char_p(), c_int64(1)
        call("PG_rank", group, byref(rank))
        call("PG_size", group, byref(size))
        call("PG_backend", group, byref(chosen))
        weights = softmax.train(
            digits,
            rank.value,
            size.value,
            lambda x: call("PG_broadcast", group, describe(x), one, c_int64(0), None, None),
            lambda x: call("PG_allreduce", group, describe(x), one, DDP_AVG, None, None),
        )
    who = f"ctypes rank {rank.value} of {size.value} on {ctypes.string_at(chosen).decode()}"
    softmax.report(who, digits, weights, output_folder / f"rank-{rank.value}.f32")


if __name__ == "__main__":
    try:
        main()
    except DdpError as failure:
        sys.exit(str(failure))
