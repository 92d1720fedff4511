"""Calls of the C ABI that must succeed."""

from ddpffi import ffi, lib


def check(error):
    assert not error, ffi.string(lib.Error_message(error))


def result(c_type, function, *arguments):
    """Call a function whose last parameter receives a `c_type`, and return that."""
    received = ffi.new(f"{c_type}*")
    check(function(*arguments, received))
    return received[0]
