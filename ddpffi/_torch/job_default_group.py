"""Making an elastic job's present group the default one, in ddpffi and in torch.distributed."""

import contextlib
import threading
from typing import Any

import torch.distributed as stock

from ddpffi._core.calls import result
from ddpffi._core.default_group import world
from ddpffi._core.native import lib
from ddpffi._torch import patches
from ddpffi._torch.view import TorchView
from ddpffi.process_group import ProcessGroup
from ddpffi.store import PrefixStore, Store

_c10d: Any = stock.distributed_c10d


class JobDefaultGroup:
    """Takes the place of the program's default groups for as long as a job lasts.

    `place` is the rank and size with which the process was started, if it has any. A default group
    of other ranks is not the job's, and is left alone.
    """

    def __init__(self, store: Store, place: tuple[int, int] | None) -> None:
        self._store = store
        self._theirs, self._their_count = stock.group.WORLD, _c10d._world.group_count
        self._ours, self._our_subgroups = (
            world.group if world.initialized else None,
            world.subgroups,
        )
        places = [(each.rank(), each.size()) for each in [self._theirs] if each is not None]
        places += [(each.rank, each.size) for each in [self._ours] if each is not None]
        is_main = threading.current_thread() is threading.main_thread()
        self._applies = is_main and all(each == place for each in places)
        self._group: ProcessGroup | None = None

    def install(self, group: ProcessGroup) -> None:
        """Call this with each new group, after `withdraw` and after closing the one before."""
        if not self._applies:
            return
        patches.stop_standing_in()
        # Torch names a new group after this count, which a newcomer could not know.
        number = result("int64_t", lib.PG_id, group.handle)
        _c10d._world.group_count = number
        group._own_stores = store = PrefixStore(str(number), self._store)
        _c10d._update_default_pg(None)
        group._view = TorchView.register(group, group.rank, range(group.size), True, store)
        world.group, world.subgroups, self._group = group, [], group

    def withdraw(self) -> None:
        """Put the program's groups back, and close the subgroups that it made of the job's."""
        if self._group is None:
            return
        subgroups, self._group = world.subgroups, None
        # The program may have destroyed the default group, and with it all others.
        exists = self._theirs in _c10d._world.pg_map
        _c10d._update_default_pg(self._theirs if exists else None)
        _c10d._world.group_count = self._their_count
        world.group, world.subgroups = self._ours, self._our_subgroups
        with contextlib.ExitStack() as closing:
            for subgroup in subgroups:
                closing.callback(subgroup.close)

    def hand_over(self) -> bool:
        """Leave the job's last group to a program that had its own. Return whether it had."""
        if self._group is None or (self._theirs is None and self._ours is None):
            return False
        if self._ours is not None:
            world.subgroups += [self._ours, *self._our_subgroups]
        self._group._warns_if_dropped, self._group = False, None
        return True
