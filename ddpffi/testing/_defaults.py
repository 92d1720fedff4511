"""The default groups that a pool's rank provides to the code under test."""

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as stock

from ddpffi import distributed, errors, torch_backend
from ddpffi._core import default_group
from ddpffi._core.default_group import world
from ddpffi.process_group import ProcessGroup
from ddpffi.reduce_op import ReduceOp
from ddpffi.testing._blame import discard

# The state of a rank's default groups: reusable, to be replaced, or made by the code under test.
# All ranks act on the greatest state that any of them has.
_USABLE, _STALE, _FOREIGN = range(3)


class DefaultGroups:
    """`ddpffi.distributed` gets the run's group, and torch.distributed one of the same ranks.

    While the code under test has a default group of its own, neither is provided.
    """

    def __init__(self) -> None:
        self._ours: ProcessGroup | None = None
        self._stock: Any = None
        self._stock_count = 0
        for public, private in (distributed, default_group), (stock, stock.distributed_c10d):
            initialise = self._after_uninstalling(public.init_process_group)
            public.init_process_group = private.init_process_group = initialise  # type: ignore[attr-defined]

    def install(self, group: ProcessGroup, check: bool, path: str, timeout: float) -> None:
        """Every rank calls this before a run. `path` is a new file for the rendezvous."""
        state = torch.tensor(self._state_for(group))
        group.all_reduce(state, ReduceOp.MAX)
        if state == _USABLE:
            self._stock.barrier().wait()
            return
        self._uninstall()
        if state == _FOREIGN:
            return
        stock.init_process_group(
            "ddpffi",
            timeout=timedelta(seconds=timeout),
            world_size=group.size,
            rank=group.rank,
            store=stock.FileStore(path, group.size),  # type: ignore[attr-defined]
            pg_options=torch_backend.Options(backend=group.backend, check=check),
        )
        self._stock, self._stock_count = stock.group.WORLD, stock.get_pg_count()
        self._ours = world.group = group

    def refuse_next_call(self) -> None:
        """Fail the peers' next collective on stock's group, unless they do the same."""
        if self._has_stock():
            with contextlib.suppress(errors.Error):
                # An output whose elements overlap is invalid, so this call is refused.
                self._stock.allreduce([torch.empty(1).expand(2)])

    def abort(self) -> None:
        if self._has_stock():
            self._stock.abort()

    def leave(self) -> None:
        """Close stock's groups and our subgroups in good order."""
        if self._has_stock():
            with contextlib.suppress(errors.Error):
                stock.destroy_process_group()
        while world.group is self._ours and world.subgroups:
            with contextlib.suppress(errors.Error):
                world.subgroups.pop().close()

    def destroy_foreign(self) -> None:
        """Destroy default groups that the code under test has left, whatever state they are in."""
        if world.initialized and world.group is not self._ours:
            for group in [world.default(), *world.subgroups]:
                discard(group)
            world.group, world.subgroups = None, []
        if stock.is_initialized() and not self._has_stock():
            with contextlib.suppress(RuntimeError):
                stock.group.WORLD.abort()  # type: ignore[union-attr]
            with contextlib.suppress(RuntimeError):
                stock.destroy_process_group()

    def _has_stock(self) -> bool:
        return self._stock is not None and stock.group.WORLD is self._stock

    def _state_for(self, group: ProcessGroup) -> int:
        if stock.is_initialized() and not self._has_stock():
            return _FOREIGN
        if world.initialized and world.group is not self._ours:
            return _FOREIGN
        # Subgroups would pile up from run to run.
        has_subgroups = world.subgroups or stock.get_pg_count() != self._stock_count
        return (
            _USABLE if self._has_stock() and world.group is group and not has_subgroups else _STALE
        )

    def _uninstall(self) -> None:
        if self._has_stock():
            # Without the abort, destroying would wait for the call that `refuse_next_call` left.
            self.abort()
            with contextlib.suppress(errors.Error):
                stock.destroy_process_group()
        if self._ours is not None and world.group is self._ours:
            world.group = None
            while world.subgroups:
                discard(world.subgroups.pop())
        self._ours = self._stock = None

    def _after_uninstalling(self, function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> None:
            self._uninstall()
            function(*args, **kwargs)

        return call
