"""Giving each rank its own share of a data set."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from ddpffi._default_group import world
from ddpffi._ffi.calls import CData, check, new_options, result, to_int64
from ddpffi._ffi.native import ffi, lib
from ddpffi.errors import InvalidArgumentError


class DistributedSampler(data.DistributedSampler[int]):
    """Gives what torch's sampler does, and can go on in mid-epoch with other ranks.

    A missing rank and count are those of ddpffi's default group. With `uneven`, no sample is
    repeated or dropped to give all ranks as many.
    """

    # For an object that was pickled without them.
    uneven = False
    start = 0

    def __init__(
        self,
        dataset: data.Dataset[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        uneven: bool = False,
    ) -> None:
        if drop_last and uneven:
            raise InvalidArgumentError("give drop_last or uneven, not both")
        super().__init__(dataset, *_place(num_replicas, rank), shuffle, seed, drop_last)
        self.uneven = uneven
        self._cut(0, self.num_replicas, self.rank)

    def resume(self, start: int, num_replicas: int | None = None, rank: int | None = None) -> None:
        """Deal out what is left of this epoch once all ranks together have taken `start` samples.

        A missing rank and count are those of the default group, or without one the present ones.
        They stay for later epochs, which start at their beginning.
        """
        if not world.initialized:
            num_replicas = self.num_replicas if num_replicas is None else num_replicas
            rank = self.rank if rank is None else rank
        self._cut(start, *_place(num_replicas, rank))

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. Naming the present epoch again keeps a `resume`."""
        if epoch != self.epoch:
            self._cut(0, self.num_replicas, self.rank)
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        shard = self._shard(self.start, self.num_replicas, self.rank)
        length = result("int64_t", lib.ddpffi_shard_length, *shard)
        indices = ffi.new("int64_t[]", length)
        check(lib.ddpffi_shard_indices(*shard, length, indices))
        unpacked: list[int] = ffi.unpack(indices, length)
        return iter(unpacked)

    def _cut(self, start: int, size: int, rank: int) -> None:
        length = result("int64_t", lib.ddpffi_shard_length, *self._shard(start, size, rank))
        self.start, self.num_replicas, self.rank, self.num_samples = start, size, rank, length
        self.total_size = max(self._count() - start, 0) if self.uneven else length * size

    def _count(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def _shard(self, start: int, size: int, rank: int) -> tuple[int, int, int, CData]:
        tail = lib.DDP_TAIL_DROP if self.drop_last else lib.DDP_TAIL_PAD
        options = new_options(
            "DdpShardOptions",
            # torch's seeds go up to 2^64, and only their low bits count.
            seed=int(self.seed + self.epoch) % 2**32 if self.shuffle else 0,
            start=to_int64(start, "start"),
            skip_shuffle=not self.shuffle,
            tail=lib.DDP_TAIL_UNEVEN if self.uneven else tail,
        )
        return self._count(), to_int64(rank, "rank"), to_int64(size, "num_replicas"), options


def _place(size: int | None, rank: int | None) -> tuple[int, int]:
    return (
        world.default().size if size is None else size,
        world.default().rank if rank is None else rank,
    )
