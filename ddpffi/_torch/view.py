"""One of our groups as a `torch.distributed.ProcessGroup`. It uses torch's private registry."""

import itertools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as stock

from ddpffi._core.calls import Timeout, check, to_milliseconds
from ddpffi._core.native import lib
from ddpffi._core.resource import Resource
from ddpffi._core.tensors import device_index
from ddpffi._torch import backend as our_backend
from ddpffi._torch import patches
from ddpffi._torch.store_adapter import TorchStore
from ddpffi.errors import Error, UnsupportedError
from ddpffi.store import Store

_LONGEST_MILLISECONDS = 10 * 365 * 86_400_000

_c10d: Any = stock.distributed_c10d
_numbers = itertools.count()
# A view keeps its group open, since the program may hold only the view.
_owners: dict[stock.ProcessGroup, Resource] = {}


def owner_of(group: stock.ProcessGroup) -> Any:
    """Return the group of ours that a stock group is the view of, or None."""
    return _owners.get(group)


def may_become_default() -> bool:
    """Return whether torch has no default group, and this is not a rank that is a mere thread."""
    return not stock.is_initialized() and threading.current_thread() is threading.main_thread()


def _register_backend() -> None:
    our_backend.register_once()
    patches.treat_backend_like_gloo()


def _backend_name() -> str:
    # Unlike is_available(), counting leaves CUDA usable in a child that is forked later.
    return "cpu:ddpffi,cuda:ddpffi" if torch.cuda.device_count() else "ddpffi"


class _NoStore:
    """Stands in for the store in which stock would form groups of its own."""

    timeout = timedelta(0)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        def refuse(*arguments: object) -> NoReturn:
            raise UnsupportedError(
                "torch.distributed cannot form a group here, since its default group is a ddpffi "
                "group's as_torch(): use that group's new_group(...).as_torch(), or start with "
                "ddpffi.distributed.init_process_group()"
            )

        return refuse


class TorchView:
    """A stock group whose backend is one of our groups. Making one sends nothing."""

    def __init__(self, group: Any, owner: Resource, store: TorchStore) -> None:
        self.group: stock.ProcessGroup = group
        # Torch keeps only the C++ half of a store that is written in Python alive.
        self._store = store
        _owners[group] = owner

    @classmethod
    def register(
        cls,
        owner: Resource,
        rank: int,
        job_ranks: Sequence[int],
        is_default: bool,
        own_store: Store | None = None,
    ) -> "TorchView":
        """`job_ranks` are the ranks' numbers in stock's default group, if there is one.

        Stock can form subgroups only with `own_store`.
        """
        _register_backend()
        store = TorchStore(own_store or _NoStore())  # type: ignore[arg-type]
        group: Any = stock.ProcessGroup(store, rank, len(job_ranks))
        name, backend = f"ddpffi-{next(_numbers)}", _backend_name()
        _c10d._register_process_group(name, group)
        try:
            check(lib.PG_attach_to_torch(owner.handle, name.encode()))
        except BaseException:
            _c10d._unregister_process_group(name)
            raise
        if "cuda" in backend:
            ours = group._get_backend(torch.device("cpu"))
            group._register_backend(torch.device("cuda"), group.BackendType.CUSTOM, ours)
        group._set_group_name(name)
        group._set_group_desc("ddpffi")

        world = _c10d._world
        world.pg_map[group], world.pg_names[group] = (backend, store), name
        world.pg_backend_config[group] = str(_c10d.BackendConfig(backend))
        world.pg_to_tag[group] = f"ptd:{name}"
        for tag in ("", f"ptd:{name}"):
            world.tags_to_pg.setdefault(tag, []).append(group)
        if is_default:
            _c10d._update_default_pg(group)
        # If torch's default group gives this process another rank, `job_ranks` are not its numbers.
        # An empty table then makes torch refuse to translate ranks.
        knows_ranks = not stock.is_initialized() or stock.get_rank() == job_ranks[rank]
        world.pg_group_ranks[group] = dict(zip(job_ranks, itertools.count())) if knows_ranks else {}
        return cls(group, owner, store)

    @classmethod
    def initialize(cls, owner: Any, store: Store, timeout: Timeout, device_id: Any) -> "TorchView":
        """Make stock's default group, whose subgroups rendezvous in `store`."""
        _register_backend()
        as_stock = TorchStore(store)
        milliseconds = min(to_milliseconds(timeout), _LONGEST_MILLISECONDS)
        device = None if device_id is None else torch.device(device_id)
        gpu = (
            torch.device("cuda", device_index(device)) if device and device.type == "cuda" else None
        )
        has_nccl = owner.backend == "nccl" or gpu is not None
        before = our_backend.existing_group.set(owner)
        try:
            stock.init_process_group(
                "cpu:ddpffi,cuda:nccl" if has_nccl else _backend_name(),
                timeout=timedelta(milliseconds=milliseconds) if milliseconds else None,
                world_size=owner.size,
                rank=owner.rank,
                store=as_stock,
                device_id=gpu,
            )
        finally:
            our_backend.existing_group.reset(before)
        return cls(stock.group.WORLD, owner, as_stock)

    @property
    def is_destroyed(self) -> bool:
        """Whether `torch.distributed.destroy_process_group` has ended it."""
        return self.group not in _c10d._world.pg_map

    def close(self) -> None:
        _owners.pop(self.group, None)
        if self.is_destroyed:
            return
        try:
            stock.destroy_process_group(self.group)
        except Error:
            # The backend reported lost work, which stopped torch halfway. The backend is closed
            # now, so a second attempt gets past it.
            self.close()
            raise
