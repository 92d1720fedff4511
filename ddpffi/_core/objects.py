"""The methods of `ProcessGroup` that send pickled objects, through the C ABI's calls on bytes."""

import pickle
from collections.abc import Iterable, MutableSequence, Sequence
from typing import Any, Protocol

from ddpffi._core.arguments import Arguments, HasHandle
from ddpffi._core.calls import CData, check, take_bytes, to_int64
from ddpffi._core.native import ffi, lib
from ddpffi.errors import InvalidArgumentError


class _Group(HasHandle, Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...


class _Pickles:
    """An array of `DdpSlice`, and the bytes that they point to."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._parts = [ffi.from_buffer(pickle.dumps(item)) for item in objects]
        self.count = len(self._parts)
        self.slices = ffi.new("DdpSlice[]", [(part, len(part)) for part in self._parts])


def _require_length(items: Sequence[object] | None, length: int, name: str) -> None:
    if items is None or len(items) != length:
        found = "is missing" if items is None else f"has {len(items)}"
        raise InvalidArgumentError(f"{name} needs {length} items, but {found}")


def _require_list(items: object, name: str) -> None:
    if not hasattr(items, "__setitem__"):
        raise TypeError(f"{name} must be a list, not {type(items).__name__}")


def _receive(count: int, function: Any, *arguments: object) -> list[Any]:
    """Call a function whose last parameter receives `count` values, and unpickle them."""
    handles: CData = ffi.new("DdpBytes*[]", count)
    check(function(*arguments, handles))
    return take_bytes(handles, pickle.loads)


def broadcast_object_list(group: _Group, object_list: MutableSequence[Any], src: int = 0) -> None:
    """Replace the items of `object_list` with rank `src`'s. For trusted peers only."""
    with Arguments(group):
        root, count = to_int64(src, "src"), len(object_list)
        mine = _Pickles(object_list[i] for i in range(count)) if group.rank == root else None
        if mine is None:
            _require_list(object_list, "object_list")
    rest = count, root, ffi.NULL
    if mine is None:
        object_list[:] = _receive(count, lib.PG_broadcast_bytes, group.handle, ffi.NULL, *rest)
    else:
        check(lib.PG_broadcast_bytes(group.handle, mine.slices, *rest, ffi.NULL))


def send_object_list(group: _Group, object_list: Sequence[object], dst: int, tag: int = 0) -> None:
    """Send the items of `object_list` to rank `dst`, and wait until it has received."""
    place = to_int64(dst, "the other rank"), to_int64(tag, "the tag")
    with Arguments(group, True, *place):
        mine = _Pickles(object_list)
    check(lib.PG_send_bytes(group.handle, mine.slices, mine.count, *place, ffi.NULL))


def recv_object_list(
    group: _Group, object_list: MutableSequence[Any], src: int | None = None, tag: int = 0
) -> int:
    """Replace the items with `src`'s, or any rank's. Return the sender. Trusted peers only."""
    source = lib.DDP_ANY_SOURCE if src is None else to_int64(src, "the other rank")
    place, sender = (source, to_int64(tag, "the tag")), ffi.new("int64_t*")
    with Arguments(group, False, *place):
        _require_list(object_list, "object_list")
        count = len(object_list)
    arguments = group.handle, count, *place, ffi.NULL, sender
    object_list[:] = _receive(count, lib.PG_recv_bytes, *arguments)
    return int(sender[0])


def all_gather_object(group: _Group, object_list: MutableSequence[Any], obj: object) -> None:
    """Set `object_list[r]` to rank r's `obj`. For trusted peers only."""
    size = group.size
    with Arguments(group):
        _require_length(object_list, size, "object_list")
        _require_list(object_list, "object_list")
        mine = _Pickles([obj])
    object_list[:] = _receive(
        size, lib.PG_allgather_bytes, group.handle, mine.slices, size, ffi.NULL
    )


def gather_object(
    group: _Group, obj: object, object_gather_list: MutableSequence[Any] | None = None, dst: int = 0
) -> None:
    """Set rank `dst`'s `object_gather_list[r]` to rank r's `obj`. For trusted peers only."""
    with Arguments(group):
        root = to_int64(dst, "dst")
        count = group.size if group.rank == root else 0
        if count:
            _require_length(object_gather_list, count, "object_gather_list")
            _require_list(object_gather_list, "object_gather_list")
        mine = _Pickles([obj])
    received = _receive(
        count, lib.PG_gather_bytes, group.handle, mine.slices, count, root, ffi.NULL
    )
    if count and object_gather_list is not None:
        object_gather_list[:] = received


def scatter_object_list(
    group: _Group,
    scatter_object_output_list: MutableSequence[Any],
    scatter_object_input_list: Sequence[object] | None = None,
    src: int = 0,
) -> None:
    """Put item r of `src`'s input list first in rank r's output list. Trusted peers only."""
    with Arguments(group):
        root = to_int64(src, "src")
        if not scatter_object_output_list:
            raise InvalidArgumentError("scatter_object_output_list needs room for one item")
        _require_list(scatter_object_output_list, "scatter_object_output_list")
        if group.rank == root:
            _require_length(scatter_object_input_list, group.size, "scatter_object_input_list")
        mine = _Pickles(scatter_object_input_list or () if group.rank == root else ())
    arguments = group.handle, mine.slices, mine.count, root, ffi.NULL
    (scatter_object_output_list[0],) = _receive(1, lib.PG_scatter_bytes, *arguments)
