"""A training job that goes on when ranks are lost, and takes in new ones."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ddpffi import errors
from ddpffi._core.calls import Timeout, result, to_int64, to_milliseconds
from ddpffi._core.native import lib
from ddpffi._core.resource import Closing
from ddpffi._core.store_urls import JOIN_VARIABLE, store_at
from ddpffi._core.tensors import Device
from ddpffi._torch.state import Stateful as Stateful
from ddpffi._torch.state import broadcast_state
from ddpffi.parallel.distributed import DistributedDataParallel
from ddpffi.process_group import ProcessGroup
from ddpffi.store import Store

_LOSSES = (errors.PeerLostError, errors.TimeoutError, errors.AbortedError)
_POLL_SECONDS = 0.02
# A failure that loses no rank may be a passing network fault, which a retry mends. It may also be a
# deadlock in the program, so the retries are limited.
_MAX_RETRIES = 3


class _Progress(NamedTuple):
    """How good a rank's state is. The best is the greatest."""

    # False for a newcomer that has not received the job's state yet.
    has_state: bool
    step: int
    # False if an optimizer has stepped in an attempt that then failed.
    is_between_steps: bool = True
    # Whether it is known to equal that of every other rank that got as far.
    is_shared: bool = False


def _warn(message: str) -> None:
    warnings.warn(f"ElasticJob: {message}", RuntimeWarning, stacklevel=2)


class _Buffers:
    """A model's buffers as they are now. A forward pass may change, resize or replace them."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module._buffers.items()
        ]

    def restore(self) -> None:
        for module, name, buffer, values in self._saved:
            module._buffers[name] = buffer
            if buffer is None or values is None:
                continue
            if buffer.shape == values.shape:
                buffer.data.copy_(values)
            else:
                buffer.data = values


class ElasticJob(Closing):
    """Forms a job that trains `model`, or joins a running one and takes its state from a peer.

    `state` is whatever else changes from step to step, such as the optimizer. `step` is where a job
    that is being formed starts. No step runs with fewer than `min_size` ranks. `store`, `rank` and
    `world_size` default to the launcher's; with a `store` and no `rank`, this process joins. Other
    keywords go to `DistributedDataParallel`. Ranks must trust each other: state travels pickled.
    """

    #: The wrapped model.
    model: DistributedDataParallel
    #: The present group, which is replaced, and closed, when the ranks change.
    group: ProcessGroup

    def __init__(
        self,
        model: nn.Module,
        *state: Stateful,
        step: int = 0,
        min_size: int = 1,
        backend: str | None = "auto",
        timeout: Timeout = None,
        device_id: Device = None,
        store: Store | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **wrapper_options: Any,
    ) -> None:
        if not isinstance(model, nn.Module) or isinstance(
            model, nn.parallel.DistributedDataParallel
        ):
            raise TypeError(f"expected a torch.nn.Module to wrap, not {type(model).__name__}")
        for item in state:
            if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
                raise TypeError(f"{type(item).__name__} needs state_dict and load_state_dict")
        if to_int64(step, "step") < 0 or to_int64(min_size, "min_size") < 1:
            raise errors.InvalidArgumentError("step must be 0 or more, and min_size 1 or more")
        if store is not None and (rank is None) != (world_size is None):
            raise errors.InvalidArgumentError("give rank and world_size, or neither to join")
        self._module, self._state, self._min_size = model, (model, *state), min_size
        self._timeout_seconds = to_milliseconds(timeout) / 1000 or 30 * 60
        # The wrapper's own broadcast works in place, so it would corrupt every rank's parameters if
        # its source died midway.
        self._wrapper_options = {**wrapper_options, "init_sync": False}
        self._is_wrapped = self._is_attempting = False
        self._retries = 0

        with contextlib.ExitStack() as cleanup:
            if store is None:
                store, rank, world_size = store_at(
                    "env://", -1 if rank is None else rank, world_size or -1, timeout
                )
                cleanup.enter_context(store)
                rank = None if os.environ.get(JOIN_VARIABLE, "").strip() == "1" else rank
            self._store = store
            if rank is None or world_size is None:
                self.group = ProcessGroup.join(store, backend, timeout, device_id=device_id)
            else:
                self.group = ProcessGroup(
                    store, rank, world_size, backend, timeout, device_id=device_id
                )
            cleanup.callback(self._leave)
            self._progress = _Progress(rank is not None, step)
            for item in state:
                if isinstance(item, torch.optim.Optimizer):
                    cleanup.enter_context(item.register_step_post_hook(self._note_update))
            self._reach_agreement(has_changed=True)
            self._cleanup = cleanup.pop_all()

    @property
    def rank(self) -> int:
        """This process's number in the present group."""
        return self.group.rank

    @property
    def size(self) -> int:
        """The number of ranks in the present group."""
        return self.group.size

    @property
    def step(self) -> int:
        """The number of steps that the job has finished."""
        return self._progress.step

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Run one step, count it, and admit newcomers.

        If a rank is lost, the block ends early and the others regroup. `step` then says which step
        comes next: the same one, unless some rank had finished it.
        """
        if self.group.closed:
            raise errors.ClosedError("the ElasticJob has been closed")
        if self._is_attempting:
            raise errors.InvalidArgumentError("an attempt cannot start inside another")
        buffers = _Buffers(self._module)
        self._progress = self._progress._replace(is_between_steps=True)
        self._is_attempting = True
        try:
            yield
        except _LOSSES as error:
            if not self._can_regroup_after(error):
                raise
            if self._progress.is_between_steps:
                buffers.restore()
            self._module.zero_grad()
            self._regroup_after(error)
            has_changed = True
        else:
            self._progress = _Progress(True, self.step + 1, is_shared=True)
            self._retries = 0
            has_changed = False
        finally:
            self._is_attempting = False
        self._reach_agreement(has_changed)

    def close(self) -> None:
        """Leave the job, and unwrap the model. Any other ranks go on."""
        self._cleanup.close()

    def _leave(self) -> None:
        if self._is_wrapped:
            self.model.close()
        self.group.close()

    def _note_update(self, *arguments: object) -> None:
        self._progress = self._progress._replace(is_between_steps=False)

    def _can_regroup_after(self, error: errors.Error) -> bool:
        # `grow` may have tried to shrink already.
        return error.operation != "shrink" and bool(
            result("int32_t", lib.PG_has_failed, self.group.handle)
        )

    def _regroup_after(self, error: errors.Error) -> None:
        self._move_to(self.group.shrink())
        self._retries = 0 if self.group.lost_ranks else self._retries + 1
        if self._retries > _MAX_RETRIES:
            raise error
        if self._retries:
            _warn(f"no rank was lost; retry {self._retries} of {_MAX_RETRIES} after: {error}")

    def _move_to(self, group: ProcessGroup) -> None:
        old, self.group = self.group, group
        old.close()

    def _reach_agreement(self, has_changed: bool) -> None:
        """Return once there are enough ranks, and all have one state."""
        give_up_at = math.inf
        while True:
            try:
                if has_changed:
                    self._share_state()
                    has_changed = False
                if grown := self.group.grow(self._store):
                    self._move_to(grown)
                    has_changed = True
                    continue
            except _LOSSES as error:
                if not self._can_regroup_after(error):
                    raise
                self._regroup_after(error)
                has_changed = True
                continue
            if self.size >= self._min_size:
                return
            give_up_at = min(give_up_at, time.monotonic() + self._timeout_seconds)
            if time.monotonic() >= give_up_at:
                raise errors.TimeoutError(
                    f"the job has {self.size} of the {self._min_size} ranks of min_size, and no "
                    f"more came within {self._timeout_seconds:g} s"
                )
            time.sleep(_POLL_SECONDS)

    def _describe_state(self) -> list[str]:
        tensors = [*self._module.named_parameters(), *self._module.named_buffers()]
        return [
            *(f"{name} of {tuple(tensor.shape)} and {tensor.dtype}" for name, tensor in tensors),
            *(type(item).__qualname__ for item in self._state[1:]),
            "nothing more",
        ]

    def _share_state(self) -> None:
        mine = self._describe_state()
        claims: list[Any] = [None] * self.size
        self.group.all_gather_object(claims, (self._progress, mine))
        source = max(range(self.size), key=lambda rank: claims[rank][0])
        best, theirs = claims[source]
        if not best.has_state:
            raise errors.PeerLostError("every rank that had the job's state was lost")
        for own, other in zip(mine, theirs, strict=False):
            if own != other:
                message = f"rank {self.rank} has {own}, but the job has {other}"
                raise errors.MismatchError(message, [self.rank])

        if not best.is_shared or any(progress != best for progress, _ in claims):
            broadcast_state(self.group, dict(enumerate(self._state)), source)
        # An optimizer's update cannot be undone, so its step counts.
        if not best.is_between_steps:
            _warn(f"step {best.step} counts, but its attempt was cut short after the update")
        self._progress = _Progress(True, best.step + (not best.is_between_steps), is_shared=True)

        if self._is_wrapped:
            self.model.set_process_group(self.group)
        else:
            self.model = DistributedDataParallel(
                self._module, process_group=self.group, **self._wrapper_options
            )
            self._is_wrapped = True
