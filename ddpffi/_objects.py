"""The collectives of a process group that move pickled objects.

They send the same tensors as torch.distributed does, so they work beside stock ranks.
"""

import contextlib
import itertools
import pickle
from array import array
from collections.abc import MutableSequence, Sequence
from typing import Any

from ddpffi._collectives import Collectives
from ddpffi._ffi.arguments import Arguments
from ddpffi._ffi.calls import result
from ddpffi._ffi.native import lib
from ddpffi.errors import InvalidArgumentError, MismatchError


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


class ObjectCollectives(Collectives):
    """For trusted peers only: unpickling runs whatever code the sender chose."""

    @property
    def rank(self) -> int:
        """This process's or thread's number in the group, from 0."""
        return int(result("int64_t", lib.PG_rank, self._handle))

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return int(result("int64_t", lib.PG_size, self._handle))

    def broadcast_object_list(self, object_list: MutableSequence[Any], src: int = 0) -> None:
        """Replace the items of `object_list` with rank `src`'s. For trusted peers only."""
        with Arguments(self):
            items = list(object_list)
            sizes, data = _pack(items) if self.rank == src else (_zeros(len(items)), b"")
        self.broadcast(sizes, src)
        if self.rank == src:
            self.broadcast(data, src)
            return
        received = bytearray(sum(sizes))
        self.broadcast(received, src)
        object_list[:] = _unpack(sizes, received)

    def send_object_list(self, object_list: Sequence[object], dst: int, tag: int = 0) -> None:
        """Send the items of `object_list` to rank `dst`, and wait until it has received."""
        sizes, data = _pack(object_list)
        self.send(sizes, dst, tag)
        self.send(data, dst, tag)

    def recv_object_list(
        self, object_list: MutableSequence[Any], src: int | None = None, tag: int = 0
    ) -> int:
        """Replace the items with `src`'s, or any rank's. Return the sender. Trusted peers only."""
        sizes = _zeros(len(object_list))
        try:
            sender = self.recv(sizes, src, tag)
        except MismatchError as error:
            # The lists differ in length. Drop the objects too, or the sender would wait.
            with contextlib.suppress(MismatchError):
                self.recv(bytearray(), error.ranks[0], tag)
            raise
        received = bytearray(sum(sizes))
        self.recv(received, sender, tag)
        object_list[:] = _unpack(sizes, received)
        return sender

    def all_gather_object(self, object_list: MutableSequence[Any], obj: object) -> None:
        """Set `object_list[r]` to rank r's `obj`. For trusted peers only."""
        with Arguments(self):
            _require_length(object_list, self.size, "object_list")
            data = pickle.dumps(obj)
        data = self._padded(data)
        received = [bytearray(len(data)) for _ in range(self.size)]
        self.all_gather(received, data)
        object_list[:] = [pickle.loads(part) for part in received]

    def gather_object(
        self, obj: object, object_gather_list: MutableSequence[Any] | None = None, dst: int = 0
    ) -> None:
        """Set rank `dst`'s `object_gather_list[r]` to rank r's `obj`. For trusted peers only."""
        with Arguments(self):
            if self.rank == dst:
                _require_length(object_gather_list, self.size, "object_gather_list")
            data = pickle.dumps(obj)
        data = self._padded(data)
        received = [bytearray(len(data)) for _ in range(self.size) if self.rank == dst]
        self.gather(data, received, dst)
        if self.rank == dst and object_gather_list is not None:
            object_gather_list[:] = [pickle.loads(part) for part in received]

    def scatter_object_list(
        self,
        scatter_object_output_list: MutableSequence[Any],
        scatter_object_input_list: Sequence[object] | None = None,
        src: int = 0,
    ) -> None:
        """Put item r of `src`'s input list first in rank r's output list. Trusted peers only."""
        parts = []
        with Arguments(self):
            if not scatter_object_output_list:
                raise InvalidArgumentError("scatter_object_output_list needs room for one item")
            if self.rank == src:
                _require_length(scatter_object_input_list, self.size, "scatter_object_input_list")
                parts = [pickle.dumps(item) for item in scatter_object_input_list or ()]
        longest = array("q", [max(map(len, parts), default=0)])
        self.broadcast(longest, src)
        received, size = bytearray(longest[0]), _zeros(1)
        self.scatter(received, [part.ljust(longest[0]) for part in parts], src)
        self.scatter(size, [array("q", [len(part)]) for part in parts], src)
        scatter_object_output_list[0] = pickle.loads(memoryview(received)[: size[0]])

    def _padded(self, data: bytes) -> bytes:
        """Return `data` at the length of the longest rank's. Unpickling ignores the padding."""
        sizes = _zeros(self.size)
        self.all_gather_into_tensor(sizes, array("q", [len(data)]))
        return data.ljust(max(sizes))
