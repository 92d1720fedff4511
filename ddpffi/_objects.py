"""The collectives of a process group that move pickled objects."""

import pickle
from array import array
from collections.abc import MutableSequence, Sequence
from typing import Any

from ddpffi._arguments import Arguments
from ddpffi._calls import result
from ddpffi._collectives import Collectives
from ddpffi._native import lib
from ddpffi.errors import InvalidArgumentError, MismatchError


def _require_length(items: Sequence[object] | None, length: int, name: str) -> None:
    if items is None or len(items) != length:
        found = "is missing" if items is None else f"has {len(items)}"
        raise InvalidArgumentError(f"{name} needs {length} items, but {found}")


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
            data = pickle.dumps(items) if self.rank == src else b""
        size = array("q", [len(data)])
        self.broadcast(size, src)
        if self.rank == src:
            self.broadcast(data, src)
            return
        received = bytearray(size[0])
        self.broadcast(received, src)
        self._fill(object_list, received, src)

    def send_object_list(self, object_list: Sequence[object], dst: int, tag: int = 0) -> None:
        """Send the items of `object_list` to rank `dst`, and wait until it has received."""
        data = pickle.dumps(list(object_list))
        self.send(array("q", [len(data)]), dst, tag)
        self.send(data, dst, tag)

    def recv_object_list(
        self, object_list: MutableSequence[Any], src: int | None = None, tag: int = 0
    ) -> int:
        """Replace the items with `src`'s, or any rank's. Return the sender. Trusted peers only."""
        size = array("q", [0])
        sender = self.recv(size, src, tag)
        received = bytearray(size[0])
        self.recv(received, sender, tag)
        self._fill(object_list, received, sender)
        return sender

    def all_gather_object(self, object_list: MutableSequence[Any], obj: object) -> None:
        """Set `object_list[r]` to rank r's `obj`. For trusted peers only."""
        with Arguments(self):
            _require_length(object_list, self.size, "object_list")
            data = pickle.dumps(obj)
        received = [bytearray(size) for size in self._sizes_of(data)]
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
        received = [bytearray(size) for size in self._sizes_of(data) if self.rank == dst]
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
        size = array("q", [0])
        self.scatter(size, [array("q", [len(part)]) for part in parts], src)
        received = bytearray(size[0])
        self.scatter(received, parts, src)
        scatter_object_output_list[0] = pickle.loads(received)

    def _sizes_of(self, data: bytes) -> Sequence[int]:
        sizes = array("q", [0]) * self.size
        self.all_gather_into_tensor(sizes, array("q", [len(data)]))
        return sizes

    def _fill(self, object_list: MutableSequence[Any], pickled: bytearray, sender: int) -> None:
        objects = pickle.loads(pickled)
        if len(objects) != len(object_list):
            message = f"rank {sender} sent {len(objects)} objects to a list of {len(object_list)}"
            raise MismatchError(message, [self.rank])
        object_list[:] = objects
