"""How pickled objects travel as tensors.

The tensors are those that torch.distributed sends, so this works beside stock ranks.
"""

import contextlib
import itertools
import pickle
from array import array
from collections.abc import MutableSequence, Sequence
from typing import TYPE_CHECKING, Any

from ddpffi._ffi.arguments import Arguments
from ddpffi.errors import InvalidArgumentError, MismatchError

if TYPE_CHECKING:
    from ddpffi.process_group import ProcessGroup


def _require_length(items: Sequence[object] | None, length: int, name: str) -> None:
    if items is None or len(items) != length:
        found = "is missing" if items is None else f"has {len(items)}"
        raise InvalidArgumentError(f"{name} needs {length} items, but {found}")


def _zeros(count: int) -> "array[int]":
    return array("q", [0]) * count


def _pack(objects: Sequence[object]) -> tuple["array[int]", bytes]:
    parts = [pickle.dumps(item) for item in objects]
    return array("q", map(len, parts)), b"".join(parts)


def _unpack(sizes: Sequence[int], data: bytearray) -> list[Any]:
    spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [pickle.loads(memoryview(data)[start:end]) for start, end in spans]


def broadcast(group: "ProcessGroup", object_list: MutableSequence[Any], src: int) -> None:
    with Arguments(group):
        items = list(object_list)
        sizes, data = _pack(items) if group.rank == src else (_zeros(len(items)), b"")
    group.broadcast(sizes, src)
    if group.rank == src:
        group.broadcast(data, src)
        return
    received = bytearray(sum(sizes))
    group.broadcast(received, src)
    object_list[:] = _unpack(sizes, received)


def send(group: "ProcessGroup", object_list: Sequence[object], dst: int, tag: int) -> None:
    sizes, data = _pack(object_list)
    group.send(sizes, dst, tag)
    group.send(data, dst, tag)


def recv(
    group: "ProcessGroup", object_list: MutableSequence[Any], src: int | None, tag: int
) -> int:
    sizes = _zeros(len(object_list))
    try:
        sender = group.recv(sizes, src, tag)
    except MismatchError as error:
        # The lists differ in length. Drop the objects too, or the sender would wait.
        with contextlib.suppress(MismatchError):
            group.recv(bytearray(), error.ranks[0], tag)
        raise
    received = bytearray(sum(sizes))
    group.recv(received, sender, tag)
    object_list[:] = _unpack(sizes, received)
    return sender


def all_gather(group: "ProcessGroup", object_list: MutableSequence[Any], obj: object) -> None:
    with Arguments(group):
        _require_length(object_list, group.size, "object_list")
        data = pickle.dumps(obj)
    data = _padded(group, data)
    received = [bytearray(len(data)) for _ in range(group.size)]
    group.all_gather(received, data)
    object_list[:] = [pickle.loads(part) for part in received]


def gather(
    group: "ProcessGroup", obj: object, object_gather_list: MutableSequence[Any] | None, dst: int
) -> None:
    with Arguments(group):
        if group.rank == dst:
            _require_length(object_gather_list, group.size, "object_gather_list")
        data = pickle.dumps(obj)
    data = _padded(group, data)
    received = [bytearray(len(data)) for _ in range(group.size) if group.rank == dst]
    group.gather(data, received, dst)
    if group.rank == dst and object_gather_list is not None:
        object_gather_list[:] = [pickle.loads(part) for part in received]


def scatter(
    group: "ProcessGroup",
    scatter_object_output_list: MutableSequence[Any],
    scatter_object_input_list: Sequence[object] | None,
    src: int,
) -> None:
    parts = []
    with Arguments(group):
        if not scatter_object_output_list:
            raise InvalidArgumentError("scatter_object_output_list needs room for one item")
        if group.rank == src:
            _require_length(scatter_object_input_list, group.size, "scatter_object_input_list")
            parts = [pickle.dumps(item) for item in scatter_object_input_list or ()]
    longest = array("q", [max(map(len, parts), default=0)])
    group.broadcast(longest, src)
    received, size = bytearray(longest[0]), _zeros(1)
    group.scatter(received, [part.ljust(longest[0]) for part in parts], src)
    group.scatter(size, [array("q", [len(part)]) for part in parts], src)
    scatter_object_output_list[0] = pickle.loads(memoryview(received)[: size[0]])


def _padded(group: "ProcessGroup", data: bytes) -> bytes:
    """Return `data` at the length of the longest rank's. Unpickling ignores the padding."""
    sizes = _zeros(group.size)
    group.all_gather_into_tensor(sizes, array("q", [len(data)]))
    return data.ljust(max(sizes))
