"""The block that runs one step of an elastic job."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ddpffi import errors
from ddpffi._core.calls import check
from ddpffi._core.job import NativeJob
from ddpffi._core.native import lib
from ddpffi._torch.step_changes import StepChanges
from ddpffi.process_group import ProcessGroup

LOSSES = (errors.PeerLostError, errors.TimeoutError, errors.AbortedError)


class Attempts:
    """A context manager for each step in turn. It tells the native job what the step changes.

    `on_interrupt` runs before an `InterruptedError` is raised, and may raise something else.
    """

    #: The owner sets these two, and keeps them up to date.
    group: ProcessGroup
    model: Any

    def __init__(self, items: Sequence[object], on_interrupt: Callable[[], None]) -> None:
        self.job: NativeJob
        self._changes, self._on_interrupt = StepChanges(items), on_interrupt
        self.count = 0
        self._is_open = False
        self._thread = 0
        self._has_updated = False
        # The state changes before a collective, and no optimizer announces that.
        self._changes_early = False
        self.weight: float = 1
        self._sent_weight: float = 1
        # Set from a batch until the end of its attempt.
        self._batch_group: ProcessGroup | None = None
        self._check: Callable[[], None] | None = None
        self._is_filler = self._has_batch = False

    def expect_batch(self, sample_count: int, first_check: Callable[[], None] | None) -> None:
        """Prepare for a batch of the present group. `first_check` may make collective calls."""
        self._batch_group, self._check, self._is_filler = self.group, first_check, False
        self.set_weight(sample_count)
        self._is_filler, self._has_batch = sample_count == 0, True

    def expect_no_batch(self) -> None:
        self._batch_group = self._check = None
        self._is_filler = self._has_batch = False
        self.weight = 1

    def set_weight(self, weight: float) -> None:
        number = float(weight)
        if not 0 <= number < math.inf:
            raise errors.InvalidArgumentError(
                f"a weight must be finite and 0 or more, not {weight}"
            )
        self.weight = 0 if self._is_filler else int(number) if number.is_integer() else number
        if self._is_open:
            self._send_weight()

    def _send_weight(self) -> None:
        if self.weight != self._sent_weight:
            check(lib.DDP_set_weight(self.model.handle, self.weight))
            self._sent_weight = self.weight

    def note_update(self, *arguments: object) -> None:
        """A hook for the start of every optimizer's step."""
        if self._is_open and threading.get_ident() == self._thread:
            self._has_updated = True
            lib.Job_mark_changed(self.job.handle)

    def __enter__(self) -> None:
        if self._is_open:
            raise errors.InvalidArgumentError("an attempt cannot start inside another")
        self._call(self.job.begin_step)
        self._changes.begin()
        self._is_open = True
        self.count += 1
        self._thread, self._has_updated = threading.get_ident(), False
        if self._changes_early:
            lib.Job_mark_changed(self.job.handle)
        elif self.count > 1 and self.count.bit_count() == 1:
            # Looking costs time, so only steps 2, 4, 8 and so on do.
            self.model._on_presync = self._look_for_change
        self._send_weight()
        if self._check is not None or self._batch_group not in (None, self.group):
            self._check_batch()

    def _check_batch(self) -> None:
        first_check, self._check = self._check, None
        try:
            if self._batch_group is not self.group:
                # It was cut for other ranks, so this attempt must fail.
                self.group.abort()
            elif first_check is not None:
                first_check()
        except LOSSES:
            pass  # The block's first collective fails too.
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def _look_for_change(self) -> None:
        if self._is_open and not self._has_updated and self._changes.has_changed():
            self._changes_early = True
            lib.Job_mark_changed(self.job.handle)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        changes, self._is_open = self._changes, False
        if self.model._on_presync is not None:
            self.model._on_presync = None
            if error is None and not self._has_updated and changes.has_changed():
                # No optimizer says when that was, so a call after the sync may have followed it.
                last_call = self.group.stats()["history"][-1]["name"]
                self._changes_early |= not last_call.startswith("DDP")
        if error is None and self._batch_group not in (None, self.group):
            error = errors.AbortedError("the ranks changed between a batch and its attempt")
        if error is not None and not self.job.closed:
            changes.undo()
            if changes.has_changed():
                self._changes_early |= not self._has_updated
                lib.Job_mark_changed(self.job.handle)
        elif self._is_filler and not self.model.broadcast_buffers:
            changes.restore_buffers()
        self._batch_group = None
        if not self._has_batch:
            self.weight = 1
        has_recovered: bool = self._call(self.job.end_step, error)
        # The program may read the rank and size before its next attempt. Batches admit later.
        if has_recovered and not self._has_batch:
            self.admit()
        return has_recovered

    def admit(self) -> None:
        self._call(self.job.admit)

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        try:
            return method(*arguments)
        except errors.InterruptedError:
            self._on_interrupt()
            raise

    @property
    def is_open(self) -> bool:
        return self._is_open
