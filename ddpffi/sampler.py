"""Giving each rank its own share of a data set."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils import data
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from ddpffi._core.calls import CData, check, new_options, result, to_int64
from ddpffi._core.default_group import world
from ddpffi._core.native import ffi, lib
from ddpffi.errors import InvalidArgumentError


@dataclass
class _Pass:
    """How far one iteration over the sampler has come."""

    start: int
    length: int
    handed_out: int = 0
    #: Whether more was asked for after the last sample.
    is_exhausted: bool = False
    #: The attributes of the loader's iterator, if that has workers and so fetches ahead.
    loader: dict[str, Any] | None = None

    def taken(self) -> int:
        """Return how many of this rank's samples the program has asked for.

        Asking past the end counts as one more, since ranks with a longer share gave a sample then.
        """
        if self.loader is None:
            return self.handed_out + self.is_exhausted
        batches = self.loader["_index_sampler"]
        size = getattr(batches, "batch_size", None) if self.loader["_auto_collation"] else 1
        if not isinstance(size, int):
            raise InvalidArgumentError(
                "the loader has fetched ahead, in batches of an unknown size: give state_dict the "
                "number of samples that all ranks together have trained on in this epoch"
            )
        taken = int(self.loader["_num_yielded"]) * size
        return taken + bool(taken == self.length and self.loader["_shutdown"])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "loader": None}


def _prefetching_loader() -> dict[str, Any] | None:
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_code is _MultiProcessingDataLoaderIter._try_put_index.__code__:
            # Holding the iterator itself would keep its workers running after it is dropped.
            attributes: dict[str, Any] = vars(frame.f_locals["self"])
            return attributes
    return None


class DistributedSampler(data.DistributedSampler[int]):
    """Gives what torch's sampler does, and can go on in mid-epoch with other ranks.

    A pass that follows a finished one is the next epoch, unless `set_epoch` or `resume` came
    between. A missing rank and count are those of ddpffi's default group. With `uneven`, no sample
    is repeated or dropped to give all ranks as many.
    """

    # Defaults stand here so that a sampler which an earlier release pickled still opens.
    uneven = False
    start = 0
    _pass: _Pass | None = None
    # Whether `set_epoch` or a pass has chosen the epoch that `start` belongs to.
    _is_epoch_chosen = False
    # Whether `load_state_dict` has just loaded the end of an epoch, so that the next epoch follows.
    _has_loaded_end = False

    def __init__(
        self,
        dataset: data.Dataset[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool | None = None,
        *,
        uneven: bool | None = None,
    ) -> None:
        if drop_last and uneven:
            raise InvalidArgumentError("give drop_last or uneven, not both")
        super().__init__(dataset, *_place(num_replicas, rank), shuffle, seed, bool(drop_last))
        extra = -self._count() % self.num_replicas
        if extra and not shuffle and drop_last is None and uneven is None:
            raise InvalidArgumentError(
                f"{self._count()} samples do not divide among {self.num_replicas} ranks, and "
                f"repeating {extra} would skew a validation: pass uneven=True to take each once, "
                "drop_last=True to leave the last out, or uneven=False to repeat"
            )
        self.uneven = bool(uneven)
        self._cut(0, self.num_replicas, self.rank)

    def resume(self, start: int, num_replicas: int | None = None, rank: int | None = None) -> None:
        """Deal out what is left of an epoch once all ranks together have taken `start` samples.

        It holds for one epoch, which `set_epoch` may name before or after this call. A missing rank
        and count are those of the default group, or without one the present ones. They stay for
        later epochs. `start` must not count the samples that a loader has only fetched ahead.
        """
        if not world.initialized:
            num_replicas = self.num_replicas if num_replicas is None else num_replicas
            rank = self.rank if rank is None else rank
        self._cut(start, *_place(num_replicas, rank))
        if self._has_finished_pass:
            # If less than a sample a rank is left, `start` refers to the epoch that has just ended.
            self._is_epoch_chosen = self._count() - start < self.num_replicas
        self._pass, self._has_loaded_end = None, False

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass."""
        if self._has_finished_pass or (self._is_epoch_chosen and epoch != self.epoch):
            self._cut(0, self.num_replicas, self.rank)
        # After `resume`, a loop may name the earlier epochs too, only to skip them.
        self._is_epoch_chosen = self._is_epoch_chosen or self.start == 0
        self.epoch, self._pass, self._has_loaded_end = epoch, None, False

    def state_dict(self, start: int | None = None) -> dict[str, int]:
        """Return the epoch and the place in it, which `load_state_dict` takes on any ranks.

        Call it between two steps. `start` is as for `resume`, and by default is what a `DataLoader`
        or any other caller has delivered so far.
        """
        if start is None and self._pass is not None:
            start = self._pass.start + self._pass.taken() * self.num_replicas
            if self.drop_last and self._pass.taken() >= self._pass.length:
                start = self._count()
        place = self.start if start is None else min(to_int64(start, "start"), self._count())
        return {"epoch": self.epoch, "start": place, **self._order()}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Go on where `state_dict` was taken, with this sampler's rank and number of ranks.

        A state from a sampler with another seed, `shuffle` or number of samples is refused.
        """
        for name, own in self._order().items():
            if state_dict[name] != own:
                raise InvalidArgumentError(
                    f"the saved sampler had {name}={state_dict[name]}, but this one has {own}"
                )
        epoch = to_int64(state_dict["epoch"], "epoch")
        self._cut(state_dict["start"], self.num_replicas, self.rank)
        self.epoch, self._is_epoch_chosen = epoch, True
        self._pass, self._has_loaded_end = None, self.start >= self._count()

    def __iter__(self) -> Iterator[int]:
        if self._has_finished_pass or self._has_loaded_end:
            self.set_epoch(self.epoch + 1)
        shard = self._shard(self.start, self.num_replicas, self.rank)
        length = result("int64_t", lib.ddpffi_shard_length, *shard)
        indices = ffi.new("int64_t[]", length)
        check(lib.ddpffi_shard_indices(*shard, length, indices))
        return self._hand_out(ffi.unpack(indices, length), _Pass(self.start, length))

    def _hand_out(self, indices: list[int], progress: _Pass) -> Iterator[int]:
        # A loader makes iterators that it never starts, and those do not count.
        progress.loader = _prefetching_loader()
        self._pass, self._is_epoch_chosen = progress, True
        for progress.handed_out, index in enumerate(indices, 1):
            yield index
        progress.is_exhausted = True

    def __len__(self) -> int:
        if self._has_finished_pass or self._has_loaded_end:
            return self._length(0, self.num_replicas, self.rank)
        return self.num_samples

    @property
    def _has_finished_pass(self) -> bool:
        return self._pass is not None and self._pass.handed_out == self._pass.length

    def _cut(self, start: int, size: int, rank: int) -> None:
        length = self._length(start, size, rank)
        self.start, self.num_replicas, self.rank, self.num_samples = start, size, rank, length
        self.total_size = max(self._count() - start, 0) if self.uneven else length * size

    def _length(self, start: int, size: int, rank: int) -> int:
        return int(result("int64_t", lib.ddpffi_shard_length, *self._shard(start, size, rank)))

    def _count(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def _order(self) -> dict[str, int]:
        return {"samples": self._count(), "shuffle": bool(self.shuffle), "seed": self.seed}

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
