"""Each rank's share of each batch of a data set, for any number of ranks and from any step."""

import functools
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from ddpffi._core.calls import check, new_options, to_int64
from ddpffi._core.native import ffi, lib
from ddpffi._torch.attempts import Attempts
from ddpffi._torch.stop_signal import STOP_SIGNALS
from ddpffi._torch.training_state import TrainingState
from ddpffi.errors import InvalidArgumentError, MismatchError, PeerLostError

# Each would change which samples a step has.
_REFUSED_OPTIONS = ("sampler", "batch_sampler", "in_order")


class Order(NamedTuple):
    """What decides which samples each step has. All ranks must have the same."""

    sample_count: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.sample_count, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def share(self, step: int, rank: int, size: int) -> range:
        """Return the places in the epoch's order of a rank's samples for a step."""
        start = step % self.steps_per_epoch * self.batch_size
        return range(start + rank, min(start + self.batch_size, self.sample_count), size)

    def require_same(self, other: Iterable[int]) -> None:
        for name, mine, theirs in zip(self._fields, self, other, strict=True):
            if mine != theirs:
                raise MismatchError(
                    f"the {name} of these batches is {mine}, but the job's is {theirs}"
                )

    def of_epoch(self, epoch: int) -> Any:
        indices = ffi.new("int64_t[]", self.sample_count)
        options = new_options(
            "DdpShardOptions", seed=self.seed, epoch=epoch, skip_shuffle=not self.shuffle
        )
        check(
            lib.ddpffi_shard_indices(self.sample_count, 0, 1, options, self.sample_count, indices)
        )
        return indices


def _end_on_parents_sigterm(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)


def _start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_end_on_parents_sigterm, args=[os.getppid()], daemon=True).start()
    if users:
        users(worker)


class Batches:
    """A loop over a data set. With `outlives_sigterm`, workers go on until the rank has saved."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        epochs: int,
        shuffle: bool,
        seed: int,
        options: dict[str, Any],
        outlives_sigterm: bool,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise InvalidArgumentError(
                "batches needs a data set that can be indexed, not an IterableDataset"
            )
        if to_int64(batch_size, "batch_size") < 1 or to_int64(epochs, "epochs") < 0:
            raise InvalidArgumentError("batch_size must be 1 or more, and epochs 0 or more")
        for name in _REFUSED_OPTIONS:
            if name in options:
                raise InvalidArgumentError(
                    f"batches chooses the samples itself, so takes no {name}"
                )
        self._dataset, self._options = dataset, dict(options)
        drop_last = bool(self._options.pop("drop_last", False))
        self.order = Order(
            len(dataset), int(batch_size), bool(shuffle), to_int64(seed, "seed"), drop_last
        )
        self.steps = int(epochs) * self.order.steps_per_epoch
        if outlives_sigterm:
            self._options["worker_init_fn"] = functools.partial(
                _start_worker, options.get("worker_init_fn")
            )
        self._of_epoch = functools.lru_cache(1)(self.order.of_epoch)
        # So that bad options are refused now.
        self._loader(iter(()), 0)

    def loop(self, number: int, attempts: Attempts, state: TrainingState) -> Iterator[Any]:
        """Yield the batch for the job's next step, if the job is in its loop with that number."""

        def compare_orders() -> None:
            mine = torch.tensor(self.order, device="cpu")
            orders = mine.new_empty(attempts.group.size, len(mine))
            attempts.group.all_gather_into_tensor(orders, mine)
            for other in orders.tolist():
                self.order.require_same(other)

        # The loop and its first step are part of the state, so that a newcomer finds its place.
        if state.extras.get("loop", 0) < number:
            # A job that was given a step to start from is that far into its first loop.
            is_at_start = number == 1 and attempts.job.step == state.extras["start"]
            first = 0 if is_at_start else attempts.job.step
            state.extras |= {"loop": number, "first": first, "order": list(self.order)}
        loader: Iterator[Any] = iter(())
        group, expected = None, -1
        try:
            while (loop := state.extras.get("loop", 0)) == number:
                if (step := attempts.job.step - state.extras["first"]) != expected:
                    self.order.require_same(state.extras["order"])
                if step >= self.steps:
                    return
                # Only now is it certain that this loop goes on, so that a newcomer can enter it.
                if not attempts.is_open:
                    attempts.admit()
                if attempts.job.step - state.extras["first"] != step:
                    continue  # A loss during the admission has taken the job back.
                has_changed = attempts.group is not group
                if has_changed or step != expected:
                    group, rank, size = attempts.group, attempts.group.rank, attempts.group.size
                    del loader  # Its workers end before the new ones start.
                    loader = self._load(step, rank, size)
                batch, expected, count = next(loader), step + 1, attempts.count
                sample_count = len(self.order.share(step, rank, size))
                attempts.expect_batch(sample_count, compare_orders if has_changed else None)
                yield batch
                if attempts.count != count + 1:
                    raise InvalidArgumentError(
                        "each of the job's batches needs exactly one attempt()"
                    )
            if loop < number:
                raise PeerLostError(
                    "a loss has taken the job back into an earlier loop over batches"
                )
        finally:
            attempts.expect_no_batch()

    def _load(self, first_step: int, rank: int, size: int) -> Iterator[Any]:
        """Return a rank's batches from a step on. If its share is empty, it gets one filler."""
        return iter(
            self._loader(
                self._indices(first_step, rank, size), hash((self.order.seed, first_step, rank))
            )
        )

    def _loader(self, indices: Iterator[list[int]], seed: int) -> "DataLoader[Any]":
        # With a generator of its own, starting a loader leaves the program's random numbers alone.
        options = {"generator": torch.Generator().manual_seed(seed), **self._options}
        return DataLoader(self._dataset, batch_sampler=indices, **options)

    def _indices(self, first_step: int, rank: int, size: int) -> Iterator[list[int]]:
        for step in range(first_step, self.steps):
            indices = self._of_epoch(step // self.order.steps_per_epoch)
            places = self.order.share(step, rank, size) or self.order.share(step, 0, size)[:1]
            yield [indices[place] for place in places]
