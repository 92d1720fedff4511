"""The default group, and torch.distributed's functions that make, find and number groups."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from ddpffi import _also_torch
from ddpffi._ffi.arguments import Arguments
from ddpffi._ffi.calls import Timeout, result
from ddpffi._ffi.native import ffi, lib
from ddpffi.errors import InvalidArgumentError, UnsupportedError
from ddpffi.process_group import Device, ProcessGroup
from ddpffi.store import Store, _store_at

#: None for the default group, or what `new_group` returned. A rank outside a subgroup may pass
#: its `GroupMember.NON_GROUP_MEMBER` to a collective, which then does nothing.
Group: TypeAlias = ProcessGroup | int | None


@dataclass
class _World:
    group: ProcessGroup | None = None
    subgroups: list[ProcessGroup] = field(default_factory=list)
    in_stock: _also_torch.StockDefault | None = None

    @property
    def initialized(self) -> bool:
        # A forked child inherits the parent's group as a closed one, and may make its own.
        return self.group is not None and not self.group.closed

    def default(self) -> ProcessGroup:
        if self.group is None:
            raise InvalidArgumentError(
                "there is no default process group: call ddpffi.distributed.init_process_group()"
            )
        return self.group


world = _World()


class _GroupMember:
    """`WORLD` is the default group; `NON_GROUP_MEMBER` is what `new_group` gives outsiders."""

    NON_GROUP_MEMBER = -100

    @property
    def WORLD(self) -> ProcessGroup | None:
        return world.group


GroupMember = group = _GroupMember()


class Backend(str):
    """The names of the backends. `Backend("GLOO")` gives the name in lower case."""

    AUTO = "auto"
    SHM = "shm"
    GLOO = "gloo"
    NCCL = "nccl"

    def __new__(cls, name: str) -> "Backend":
        return super().__new__(cls, name.lower())


def member_of(group: Group) -> ProcessGroup | None:
    if group is None:
        return world.default()
    if isinstance(group, ProcessGroup):
        return group
    if group != GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"expected a ddpffi process group, not {type(group).__qualname__}")
    return None


def _required(group: Group) -> ProcessGroup:
    if (found := member_of(group)) is None:
        raise InvalidArgumentError("this rank is not in the group")
    return found


def peer_in(group: ProcessGroup, rank: int | None, group_rank: int | None) -> int | None:
    if rank is not None and group_rank is not None:
        raise InvalidArgumentError("give a rank or a group rank, not both")
    if rank is None or group is world.group:
        return group_rank if rank is None else rank
    return get_group_rank(group, rank)


def required_peer(group: ProcessGroup, rank: int | None, group_rank: int | None) -> int:
    if (peer := peer_in(group, rank, group_rank)) is None:
        raise InvalidArgumentError("a source or destination rank is needed")
    return peer


def root_in(
    group: ProcessGroup, rank: int | None, group_rank: int | None, default: int | None = None
) -> int:
    with Arguments(group):
        chosen = default if rank is None and group_rank is None else rank
        return required_peer(group, chosen, group_rank)


def is_available() -> bool:
    """Return True: importing this module has loaded the library."""
    return True


def is_backend_available(backend: str) -> bool:
    """Return whether this build has the backend."""
    built = ffi.string(result("const char*", lib.ddpffi_info, b"backends")).decode()
    return backend.lower() in ("auto", *built.split(","))


def is_gloo_available() -> bool:
    """Return whether this build has Gloo."""
    return is_backend_available("gloo")


def is_nccl_available() -> bool:
    """Return whether this build has NCCL."""
    return is_backend_available("nccl")


def is_mpi_available() -> bool:
    """Return False: ranks that mpirun starts use the other backends."""
    return is_backend_available("mpi")


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """Return this rank's number on its host: the launcher's, the group's, or `fallback_rank`."""
    for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"):
        if name in os.environ:
            return int(os.environ[name])
    if world.initialized:
        with contextlib.suppress(UnsupportedError):
            return world.default().local_rank
    if fallback_rank is None:
        raise InvalidArgumentError("LOCAL_RANK is not set, and there is no fallback_rank")
    return fallback_rank


def is_initialized() -> bool:
    """Return whether there is a default group."""
    return world.initialized


def get_default_backend_for_device(device: str | torch.device) -> str:
    """Return the backend to give `init_process_group` for a device: "auto" or "nccl"."""
    kind = torch.device(device).type
    if kind not in ("cpu", "cuda"):
        raise UnsupportedError(f"no backend serves the device type {kind!r}")
    return "auto" if kind == "cpu" else "nccl"


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Timeout = None,
    world_size: int = -1,
    rank: int = -1,
    store: Store | None = None,
    group_name: str = "",
    pg_options: None = None,
    device_id: Device = None,
    *,
    check: bool = True,
    join_stock: bool = False,
    also_torch: bool | None = None,
) -> None:
    """Form the default group through `store`, or at `init_method` ("env://" if neither is given).

    `also_torch=True` makes it stock torch.distributed's default group too, for libraries that call
    that. False says that it is meant to stay uninitialised.

    `group_name` is ignored, as in torch. See `ProcessGroup` for the rest.
    """
    if world.initialized:
        raise InvalidArgumentError("the default process group exists already: destroy it first")
    if store is not None and init_method is not None:
        raise InvalidArgumentError("give init_method or store, not both")
    _refuse_options(pg_options)
    options: dict[str, Any] = {"check": check, "join_stock": join_stock, "device_id": device_id}
    if also_torch:
        _also_torch.require_possible(join_stock)
        with contextlib.ExitStack() as cleanup:
            if store is None:
                store, rank, world_size = _store_at(init_method, rank, world_size, timeout)
                cleanup.enter_context(store)
            ours = ProcessGroup(store, rank, world_size, backend, timeout, **options)
            cleanup.enter_context(ours)
            world.in_stock = _also_torch.StockDefault(ours, store, timeout, device_id, cleanup)
            world.group = ours
    elif store is None:
        url = init_method or "env://"
        world.group = ProcessGroup.from_url(url, rank, world_size, backend, timeout, **options)
    else:
        world.group = ProcessGroup(store, rank, world_size, backend, timeout, **options)
    _also_torch.reminder.watch(also_torch is None and world.group.size > 1)


def destroy_process_group(group: Group = None) -> None:
    """Close a subgroup, or the default group and all its subgroups."""
    found = member_of(group)
    if found is world.group:
        for subgroup in world.subgroups:
            subgroup.close()
        world.group = None
        in_stock, world.in_stock = world.in_stock, None
        if in_stock:
            in_stock.close()
        _also_torch.reminder.check()
        _also_torch.reminder.watch(False)
    if found is not None:
        found.close()
    world.subgroups = [subgroup for subgroup in world.subgroups if not subgroup.closed]


def _keep(subgroup: ProcessGroup | None) -> ProcessGroup | None:
    if subgroup is not None:
        world.subgroups.append(subgroup)
    return subgroup


def _refuse_options(pg_options: object) -> None:
    if pg_options is not None:
        raise UnsupportedError("pg_options are not supported")


def new_group(
    ranks: Sequence[int] | None = None,
    timeout: Timeout = None,
    backend: str | None = None,
    pg_options: None = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: Device = None,
    sort_ranks: bool = True,
) -> ProcessGroup | int:
    """Form a group of `ranks`. Every rank calls; the others get `GroupMember.NON_GROUP_MEMBER`.

    `group_desc` and `device_id` are ignored: a subgroup is bound to its parent's device.
    """
    parent = world.default()
    with Arguments(parent):
        _refuse_options(pg_options)
        members = list(range(parent.size) if ranks is None else ranks)
        members = sorted(members) if sort_ranks else members
    if use_local_synchronization:
        # The other ranks may not be calling, so this takes no turn.
        raise UnsupportedError("use_local_synchronization is not supported: every rank must call")
    return _keep(parent.new_group(members, backend, timeout)) or GroupMember.NON_GROUP_MEMBER


def split_group(
    parent_pg: ProcessGroup | None = None,
    split_ranks: Sequence[Sequence[int]] | None = None,
    timeout: Timeout = None,
    pg_options: None = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> ProcessGroup | None:
    """Form a group of each list of the parent's ranks, and return this rank's, if it has one.

    Ranks keep their order in the parent. `group_desc` is ignored.
    """
    parent = _required(parent_pg)
    with Arguments(parent):
        _refuse_options(pg_options)
        colors = _colors_of(split_ranks or (), parent.size)
    return _keep(parent.split(colors.get(parent.rank), 0, backend, timeout))


def _colors_of(lists: Sequence[Sequence[int]], size: int) -> dict[int, int]:
    colors = {rank: color for color, ranks in enumerate(lists) for rank in ranks}
    if not colors or len(colors.keys() & range(size)) != sum(map(len, lists)):
        raise InvalidArgumentError(f"expected lists of distinct ranks below {size}, not {lists}")
    return colors


def new_subgroups_by_enumeration(
    ranks_per_subgroup_list: Sequence[Sequence[int]],
    timeout: Timeout = None,
    backend: str | None = None,
    pg_options: None = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | None, list[ProcessGroup | int]]:
    """Call `new_group` for each list. Return this rank's group, if any, and all the results."""
    with Arguments(world.default()):
        _colors_of(ranks_per_subgroup_list, get_world_size())
    groups = [new_group(ranks, timeout, backend, pg_options) for ranks in ranks_per_subgroup_list]
    return next((own for own in groups if isinstance(own, ProcessGroup)), None), groups


def new_subgroups(
    group_size: int | None = None,
    group: Group = None,
    timeout: Timeout = None,
    backend: str | None = None,
    pg_options: None = None,
    group_desc: str | None = None,
) -> tuple[ProcessGroup | None, list[ProcessGroup | int]]:
    """As `new_subgroups_by_enumeration`, in runs of `group_size` (default: the GPU count)."""
    size = torch.cuda.device_count() if group_size is None else group_size
    ranks = get_process_group_ranks(group)
    with Arguments(world.default()):
        if size < 1 or len(ranks) % size != 0:
            raise InvalidArgumentError(f"group_size must divide {len(ranks)}, but is {size}")
    runs = [ranks[start : start + size] for start in range(0, len(ranks), size)]
    return new_subgroups_by_enumeration(runs, timeout, backend, pg_options)


def get_rank(group: Group = None) -> int:
    """Return this rank's number in `group`, or -1 if it is not a member."""
    return found.rank if (found := member_of(group)) else -1


def get_world_size(group: Group = None) -> int:
    """Return the number of ranks in `group`, or -1 if this rank is not a member."""
    return found.size if (found := member_of(group)) else -1


def get_backend(group: Group = None) -> str:
    """Return the backend that `group` chose."""
    return _required(group).backend


def get_process_group_ranks(group: Group) -> list[int]:
    """Return the ranks of `group`, as numbered in the default group."""
    return _required(group).global_ranks


def get_global_rank(group: Group, group_rank: int) -> int:
    """Return the default group's number for a rank of `group`."""
    ranks = get_process_group_ranks(group)
    if not 0 <= group_rank < len(ranks):
        raise InvalidArgumentError(f"a group of {len(ranks)} has no rank {group_rank}")
    return ranks[group_rank]


def get_group_rank(group: Group, global_rank: int) -> int:
    """Return the number in `group` of a rank of the default group."""
    ranks = get_process_group_ranks(group)
    if global_rank not in ranks:
        raise InvalidArgumentError(f"rank {global_rank} is not in the group of ranks {ranks}")
    return ranks.index(global_rank)
