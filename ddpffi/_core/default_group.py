"""The default group, and torch.distributed's functions that make, find and number groups."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

import torch
from torch.compiler import is_dynamo_compiling

from ddpffi import _torch_view
from ddpffi._ffi.arguments import Arguments
from ddpffi._ffi.calls import Timeout, result
from ddpffi._ffi.native import ffi, lib
from ddpffi._stock_calls import StockCalls
from ddpffi.errors import InvalidArgumentError, UnsupportedError
from ddpffi.process_group import Device, ProcessGroup
from ddpffi.store import Store, _store_at

#: None for the default group, what `new_group` returned, or a stock group. A rank outside a
#: subgroup may pass its `GroupMember.NON_GROUP_MEMBER` to a collective, which then does nothing.
Group: TypeAlias = ProcessGroup | torch.distributed.ProcessGroup | int | None


@dataclass
class _World:
    group: ProcessGroup | None = None
    subgroups: list[ProcessGroup] = field(default_factory=list)

    @property
    def initialized(self) -> bool:
        # Also in a forked child, which may ask for the rank and the size.
        return self.group is not None and bool(self.group._owner)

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
    if isinstance(group, ProcessGroup | StockCalls):
        return group
    if isinstance(group, torch.distributed.ProcessGroup):
        owner = None if is_dynamo_compiling() else _torch_view.owner_of(group)
        return cast(ProcessGroup, owner or StockCalls(group))
    if group != GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"expected a process group, not {type(group).__qualname__}")
    return None


def traceable_member_of(group: Group, async_op: bool = False) -> ProcessGroup | None:
    """As `member_of`, for the calls that torch.compile can trace in torch.distributed."""
    found = (group is None and world.group) or member_of(group)
    if is_dynamo_compiling() and not async_op and isinstance(found, ProcessGroup) and found._view:
        return cast(ProcessGroup, StockCalls(found._view.group))
    return found


def _required(group: Group) -> ProcessGroup:
    if (found := traceable_member_of(group)) is None:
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
    with Arguments(group) if isinstance(group, ProcessGroup) else contextlib.nullcontext():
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

    It becomes stock torch.distributed's default group too, for libraries that call that, unless
    there is one already or `also_torch` is False. If it is True, an existing one is an error.

    `group_name` is ignored, as in torch. See `ProcessGroup` for the rest.
    """
    if world.group is not None and world.group.closed:
        # It may be a parent process's.
        destroy_process_group()
    if world.initialized:
        raise InvalidArgumentError("the default process group exists already: destroy it first")
    if store is not None and init_method is not None:
        raise InvalidArgumentError("give init_method or store, not both")
    _refuse_options(pg_options)
    if also_torch and join_stock:
        raise InvalidArgumentError("also_torch cannot be combined with join_stock")
    if also_torch and torch.distributed.is_initialized():
        raise InvalidArgumentError(
            "also_torch is set, but torch.distributed is initialised already"
        )
    options: dict[str, Any] = {"check": check, "join_stock": join_stock, "device_id": device_id}
    has_view = not join_stock and (also_torch is None or also_torch)
    with contextlib.ExitStack() as cleanup:
        if has_view and not torch.distributed.is_initialized():
            if store is None:
                store, rank, world_size = _store_at(init_method, rank, world_size, timeout)
                cleanup.enter_context(store)
            ours = ProcessGroup(store, rank, world_size, backend, timeout, **options)
            with contextlib.ExitStack() as on_error:
                on_error.enter_context(ours)
                ours._view = _torch_view.TorchView.initialize(
                    ours, store, timeout, device_id, cleanup
                )
                on_error.pop_all()
        elif store is None:
            url = init_method or "env://"
            ours = ProcessGroup.from_url(url, rank, world_size, backend, timeout, **options)
        else:
            ours = ProcessGroup(store, rank, world_size, backend, timeout, **options)
    ours._may_be_torchs_default = has_view
    if has_view:
        ours.as_torch()
    world.group = ours


def destroy_process_group(group: Group = None) -> None:
    """Close a subgroup, or the default group and all its subgroups: see `ProcessGroup.close`."""
    found = member_of(group)
    with contextlib.ExitStack() as closing:
        if found is not None:
            closing.callback(found.close)
        if found is world.group:
            world.group = None
            for subgroup in world.subgroups:
                closing.callback(subgroup.close)
        world.subgroups = [each for each in world.subgroups if world.group and each is not found]


def _keep(subgroup: ProcessGroup | None) -> ProcessGroup | None:
    if subgroup is not None:
        world.subgroups.append(subgroup)
        # Compiled code cannot make one.
        if world.default()._view is not None:
            subgroup.as_torch()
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
    return found.rank if (found := traceable_member_of(group)) else -1


def get_world_size(group: Group = None) -> int:
    """Return the number of ranks in `group`, or -1 if this rank is not a member."""
    return found.size if (found := traceable_member_of(group)) else -1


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
