"""A training job that goes on when ranks are lost, and takes in new ones."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ddpffi import errors
from ddpffi._core import exiting
from ddpffi._core.arguments import GroupOptions
from ddpffi._core.calls import CData, Timeout, to_int64
from ddpffi._core.job import NativeJob
from ddpffi._core.joining import is_joining
from ddpffi._core.native import lib
from ddpffi._core.resource import Closing
from ddpffi._core.store_timeout import waiting_on_store
from ddpffi._core.store_urls import store_at
from ddpffi._core.tensors import Device
from ddpffi._torch.attempts import LOSSES, Attempts
from ddpffi._torch.batches import Batches
from ddpffi._torch.job_call import Call
from ddpffi._torch.job_default_group import JobDefaultGroup
from ddpffi._torch.state import Stateful as Stateful
from ddpffi._torch.stop_signal import StopSignal
from ddpffi._torch.training_state import TrainingState
from ddpffi.parallel._reducer import reducer_options
from ddpffi.parallel.distributed import DistributedDataParallel
from ddpffi.process_group import ProcessGroup
from ddpffi.store import PrefixStore, Store

_Result = TypeVar("_Result")


def _wrapper_settings(model: nn.Module, options: dict[str, Any]) -> dict[str, object]:
    """Return what wrapping compares across ranks, so that a newcomer can be refused sooner."""
    given = inspect.signature(DistributedDataParallel).bind(model, **options).arguments
    if "process_group" in given or "device_mesh" in given:
        raise errors.InvalidArgumentError("an ElasticJob chooses its model's process group itself")
    buffers = given.get("forward_sync_buffers", given.get("broadcast_buffers"))
    caps = given.get("bucket_cap_mb_list") or [given.get("bucket_cap_mb")]
    settings = reducer_options(
        max(caps),
        buffers in (None, True),
        False,
        given.get("on_divergence"),
        given.get("gradient_as_bucket_view", False),
    )
    return {**settings, "devices": sorted({each.device.type for each in model.parameters()})}


class ElasticJob(Closing):
    """Forms a job that trains `model`, or joins a running one and takes its state from a peer.

    `state` is whatever else changes from step to step, such as the optimizer. `step` is where a job
    that is being formed starts. No step runs with fewer than `min_size` ranks. With `checkpoint`, a
    folder, the job saves there every `checkpoint_every` steps and when a signal stops it, and
    resumes from it.
    `store`, `rank` and `world_size` default to the launcher's; with a `store` and no `rank`, this
    process joins. `backend`, `timeout` and `device_id` are as for a `ProcessGroup`. Other keywords
    go to `DistributedDataParallel`.

    When a job starts, all ranks take rank 0's state, except that a random generator of torch, NumPy
    or `random` stays as each rank has seeded it. A newcomer also gets the frozen layers, the
    modules' training modes, resized buffers and the optimizers' parameter groups. While the job is
    below `min_size`, it waits for a newcomer's transfer however long that takes.

    After a signal, a job with `checkpoint` raises `SystemExit` with 128 plus the signal's number,
    or `KeyboardInterrupt` for SIGINT, on the ranks that got it. A second SIGINT raises at once. The
    workers of `batches` outlive the signal, but those of your own loader do not.

    The default groups are left alone if the program has one of other ranks, or makes the job
    outside the main thread. If the ranks have changed, the job's last group stays the default after
    the job has closed.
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
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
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
            if hasattr(item, "consolidate_state_dict"):
                raise errors.UnsupportedError(
                    f"{type(item).__name__} shares its state out among the ranks, so a lost rank "
                    "would take its share with it: give an ElasticJob an ordinary optimizer"
                )
        if to_int64(step, "step") < 0 or to_int64(min_size, "min_size") < 1:
            raise errors.InvalidArgumentError("step must be 0 or more, and min_size 1 or more")
        if checkpoint_every is not None and to_int64(checkpoint_every, "checkpoint_every") < 1:
            raise errors.InvalidArgumentError("checkpoint_every must be 1 or more")
        if store is not None and (rank is None) != (world_size is None):
            raise errors.InvalidArgumentError("give rank and world_size, or neither to join")
        settings = _wrapper_settings(model, wrapper_options)
        self._module = model
        self._state = TrainingState(model, state, not settings["skip_buffer_broadcast"])
        self._state.extras["start"] = int(step)
        # The ranks have the same parameters already, and the wrapper's own broadcast would corrupt
        # them if its source died midway.
        self._wrapper_options = {**wrapper_options, "init_sync": False}
        self._group_count = 0
        self._has_checkpoints = checkpoint is not None
        self._stop_signal: StopSignal | None = None

        self._attempts = Attempts((model, *state), self._stop_if_asked)
        self._loops = 0

        with contextlib.ExitStack() as cleanup:
            place = None if rank is None or world_size is None else (rank, world_size)
            joins = place is None
            if store is None:
                store, *found = store_at(
                    "env://", -1 if rank is None else rank, world_size or -1, timeout
                )
                place, joins = (found[0], found[1]), is_joining()
                cleanup.enter_context(store)
            elif not isinstance(store, Store):
                raise TypeError(f"expected a ddpffi store, not {type(store).__qualname__}")
            if place and not 0 <= to_int64(place[0], "rank") < to_int64(place[1], "world_size"):
                raise errors.InvalidArgumentError(f"there is no rank {place[0]} among {place[1]}")
            self._store, self._is_newcomer = store, joins
            # It outlasts `store`, which the program may close.
            self._default = JobDefaultGroup(
                cleanup.enter_context(PrefixStore("torch", store)), place
            )
            cleanup.callback(self._leave)
            group_options = GroupOptions(backend, timeout, device_id=device_id)
            runtime: Any = SimpleNamespace(
                save=self._state.save, load=self._state.load, on_group=self._move_to
            )
            with waiting_on_store():
                self._job = self._attempts.job = NativeJob(
                    runtime,
                    group=group_options.struct,
                    store=store.handle,
                    rank=0 if joins or not place else place[0],
                    size=0 if joins or not place else place[1],
                    step=step,
                    min_size=min_size,
                    checkpoint=None if checkpoint is None else os.fspath(checkpoint),
                    checkpoint_every=checkpoint_every or 0,
                    settings="\n".join(f"{key} = {value}" for key, value in settings.items()),
                    reports_changes=True,
                )
            cleanup.callback(self._job.close)
            cleanup.enter_context(register_optimizer_step_pre_hook(self._attempts.note_update))
            if checkpoint is not None:
                self._stop_signal = StopSignal(self._request_stop)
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
        return self._job.step

    @property
    def weight(self) -> float:
        """How much this rank's gradients count in the step's mean.

        `batches` sets it to the rank's number of samples, and otherwise it is 1. Set it before
        backward, as to a number of tokens. A filler's weight stays 0.
        """
        return self._attempts.weight

    @weight.setter
    def weight(self, weight: float) -> None:
        self._attempts.set_weight(weight)

    def attempt(self) -> contextlib.AbstractContextManager[None]:
        """Run one step in a `with` block, count it, and admit newcomers.

        If a rank is lost, the block ends early and the others regroup. The step is then applied
        whole or not at all, and `step` says which one comes next. The job notices the step of any
        torch optimizer, and changes to the tensors and attributes of its state.

        Work that follows the block's last collective may take 30 minutes, or `timeout` if that is
        longer, unless another rank is lost meanwhile.

        To share out data without `batches`, read `step`, `rank` and `size` inside the block, where
        they do not change. Call a `DistributedSampler`'s `resume` whenever `group` has changed.
        """
        return self._attempts

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        **loader_options: Any,
    ) -> Iterator[Any]:
        """Yield this rank's share of the next step's batch, for one `attempt()` each.

        `batch_size` counts the samples of all ranks. A step that is redone gets its batch again. A
        rank with no sample gets a filler of weight 0. Other keywords go to torch's `DataLoader`,
        whose workers start again whenever the ranks change.

        An epoch has the order of torch's `DistributedSampler` with that seed and epoch. Its last
        batch may be short, unless you pass `drop_last=True`. Loops over `batches` may follow each
        other. A newcomer or a resumed job skips those that are finished, and the calls of
        `on_one_rank` between them.
        """
        batches = Batches(
            dataset, batch_size, epochs, shuffle, seed, loader_options, self._has_checkpoints
        )
        self._loops += 1
        return batches.loop(self._loops, self._attempts, self._state)

    def on_one_rank(self, function: Callable[[], _Result]) -> _Result:
        """Call `function` on one rank, for however long it takes, and return its result on all.

        Every rank calls this. If that rank is lost, another calls the function again. If the
        function raises, all ranks raise. The result or the exception travels pickled. A newcomer
        gets None until its first step, since the others have passed those calls.
        """
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}")
        if 0 < self._loops < self._state.extras.get("loop", 0):
            return cast(_Result, None)  # The job made this call before it entered a later loop.
        call = Call(function)
        outcome: _Result = call.finish(self._job.on_one_rank(call.make))
        return outcome

    def close(self) -> None:
        """Leave the job, and unwrap the model. Any other ranks go on."""
        try:
            self._cleanup.close()
        finally:
            if self._stop_signal is not None:
                self._stop_signal.close()

    def _leave(self) -> None:
        if hasattr(self, "model"):
            self.model.close()
        # The program's own default group has lost ranks, or never had any.
        has_changed = self._group_count > 1 or self._is_newcomer
        if has_changed and not exiting.is_error(sys.exc_info()[1]) and self._default.hand_over():
            return
        self._close_group()

    def _close_group(self) -> None:
        self._default.withdraw()
        if self._group_count:
            self.group.close()

    def _move_to(self, handle: CData) -> None:
        group = ProcessGroup._formed_in(self._store, handle)
        try:
            # The old group's work belongs to a step that has failed or is done.
            with contextlib.suppress(*LOSSES):
                self._close_group()
        finally:
            self.group = self._attempts.group = group
            self._group_count += 1
        self._default.install(group)
        if hasattr(self, "model"):
            self.model.set_process_group(group)
        else:
            self.model = self._attempts.model = DistributedDataParallel(
                self._module, process_group=group, **self._wrapper_options
            )

    def _request_stop(self) -> None:
        lib.Error_Free(lib.Job_request_stop(self._job.handle))

    def _stop_if_asked(self) -> None:
        if self._stop_signal is not None and self._stop_signal.pending:
            stop = self._stop_signal.take_exception()
            self._default.withdraw()
            self.close()
            raise stop from None
