"""The default group, and torch.distributed's functions that make, find and number groups."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from ddpffi._core.arguments import Arguments
from ddpffi._core.calls import Timeout, result
from ddpffi._core.joining import is_joining, is_launchers_place, refuse_collective
from ddpffi._core.native import ffi, lib
from ddpffi._core.store_urls import store_at
from ddpffi._core.tensors import Device
from ddpffi._core.torch_import import (
    import_torch_if_installed,
    imported_torch,
    when_torch_is_imported,
)
from ddpffi.errors import InvalidArgumentError, UnsupportedError
from ddpffi.process_group import ProcessGroup
from ddpffi.store import PrefixStore, Store

if TYPE_CHECKING:
    import torch

#: None for the default group, what `new_group` returned, or a stock group. A rank outside a
#: subgroup may pass its `GroupMember.NON_GROUP_MEMBER` to a collective, which then does nothing.
Group: TypeAlias = "ProcessGroup | torch.distributed.ProcessGroup | int | None"


# With slots, every call of ddpffi.distributed reads these fields faster.
@dataclass(slots=True)
class _World:
    group: ProcessGroup | None = None
    #: Closed ones are removed once the list is `prune_at` long, which keeps the cost linear.
    subgroups: list[ProcessGroup] = field(default_factory=list)
    prune_at: int = 0
    #: Gives torch.distributed its views of the groups, if they were made before torch was imported.
    make_views: Callable[[], None] | None = None
    # `_connect_to_torch` replaces these two.
    is_compiling: Callable[[], bool] = lambda: False
    calls_for: Callable[[object], ProcessGroup | None] = lambda group: None

    @property
    def initialized(self) -> bool:
        # Unlike `not closed`, this holds in a forked child, which may ask for the rank and size.
        return self.group is not None and bool(self.group._owner)

    def default(self) -> ProcessGroup:
        if self.group is None:
            raise InvalidArgumentError(
                "there is no default process group: call ddpffi.distributed.init_process_group()"
            )
        return self.group


world = _World()


def _connect_to_torch() -> None:
    from ddpffi._torch.c10d_calls import calls_for

    world.is_compiling, world.calls_for = imported_torch().compiler.is_dynamo_compiling, calls_for
    make_views, world.make_views = world.make_views, None
    if make_views and world.group and not world.group.closed:
        make_views()


when_torch_is_imported(_connect_to_torch)


class _JoiningGroup(ProcessGroup):
    """The default group of a process that is to join a running job, until it has done so."""

    _warns_if_dropped = False

    def __init__(self, rank: int, size: int) -> None:
        self._place, self._owner = (rank, size), [os.getpid()]

    def _refuse(self) -> NoReturn:
        refuse_collective()

    rank = property(lambda self: self._place[0])
    size = property(lambda self: self._place[1])
    _address = _handle = property(_refuse)

    def barrier(self, async_op: bool = False, *, timeout: Timeout = None) -> None:
        """Return at once, since the other ranks have passed this point."""
        if async_op:
            refuse_collective()

    def _free_with(self, function: Any) -> None:
        self._owner = None


class _GroupMember:
    """`WORLD` is the default group; `NON_GROUP_MEMBER` is what `new_group` gives outsiders."""

    NON_GROUP_MEMBER = -100

    @property
    def WORLD(self) -> ProcessGroup | None:
        return world.group


GroupMember = group = _GroupMember()


def member_of(group: Group) -> ProcessGroup | None:
    if group is None:
        return world.default()
    if isinstance(group, ProcessGroup):
        return group
    if found := world.calls_for(group):
        return found
    if group != GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"expected a process group, not {type(group).__qualname__}")
    return None


def traceable_member_of(group: Group, async_op: bool = False) -> ProcessGroup | None:
    """As `member_of`, for the calls that torch.compile can trace in torch.distributed."""
    found = (group is None and world.group) or member_of(group)
    if world.is_compiling() and not async_op and isinstance(found, ProcessGroup) and found._view:
        return world.calls_for(found._view.group)
    return found


def required_member_of(group: Group) -> ProcessGroup:
    if (found := traceable_member_of(group)) is None:
        raise InvalidArgumentError("this rank is not in the group")
    return found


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
    local_rank = int(result("int64_t", lib.ddpffi_local_rank))
    if world.initialized and not os.environ.get("LOCAL_RANK", "").strip():
        # The processes that one task of srun or mpirun starts all inherit that task's number.
        is_inherited = result("int64_t", lib.ddpffi_world_size) < world.default().size
        if local_rank < 0 or is_inherited:
            with contextlib.suppress(UnsupportedError):
                return world.default().local_rank
    if local_rank >= 0:
        return local_rank
    if fallback_rank is None:
        raise InvalidArgumentError("LOCAL_RANK is not set, and there is no fallback_rank")
    return fallback_rank


def get_default_backend_for_device(device: "str | torch.device") -> str:
    """Return the backend to give `init_process_group` for a device: "auto" or "nccl"."""
    import torch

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
    there is one already or `also_torch` is False. If it is True, an existing one is an error. If
    torch is not imported yet, this happens when it is. It does not happen with `join_stock`. If the
    group uses NCCL or has a `device_id`, stock's group gets stock's NCCL for CUDA tensors.

    With a `device_id`, TORCH_DIST_INIT_BARRIER=1 or TORCH_DISTRIBUTED_DEBUG=DETAIL, torch's own
    start needs all ranks, so this call imports torch at once.

    `group_name` is ignored, as in torch. See `ProcessGroup` for the rest.
    """
    if world.group is not None and world.group.closed:
        # A group that a forked child has inherited counts as closed too.
        destroy_process_group()
    if world.initialized:
        raise InvalidArgumentError("the default process group exists already: destroy it first")
    if store is not None and init_method is not None:
        raise InvalidArgumentError("give init_method or store, not both")
    _refuse_options(pg_options)
    if also_torch and join_stock:
        raise InvalidArgumentError("also_torch cannot be combined with join_stock")
    has_view = not join_stock and (also_torch is None or also_torch)
    if is_joining() and store is None and (init_method or "env://") == "env://":
        found, rank, world_size = store_at(init_method, rank, world_size, timeout)
        found.close()
        if is_launchers_place(rank, world_size):
            _stand_in(rank, world_size, has_view)
            return
    needs_torch_now = has_view and _stock_init_communicates(device_id)
    torch = import_torch_if_installed() if needs_torch_now else imported_torch()
    stock_has_default = torch is not None and torch.distributed.is_initialized()
    if also_torch and stock_has_default:
        raise InvalidArgumentError(
            "also_torch is set, but torch.distributed is initialised already"
        )
    options: dict[str, Any] = {"check": check, "join_stock": join_stock, "device_id": device_id}
    with contextlib.ExitStack() as on_error:
        stores, stock_store = on_error.enter_context(contextlib.ExitStack()), None
        becomes_stock_default = has_view and not stock_has_default
        if store is None and becomes_stock_default:
            store, rank, world_size = store_at(init_method, rank, world_size, timeout)
            stores.enter_context(store)
        if store is None:
            url = init_method or "env://"
            ours = ProcessGroup.from_url(url, rank, world_size, backend, timeout, **options)
        else:
            ours = ProcessGroup(store, rank, world_size, backend, timeout, **options)
        on_error.enter_context(ours)
        ours._may_be_torchs_default, ours._own_stores = has_view, stores
        if store is not None and becomes_stock_default:
            # Stock uses the same keys every time, and the store may have served an earlier group.
            prefix = f"torch-{result('int64_t', lib.PG_id, ours.handle)}"
            stock_store = stores.enter_context(PrefixStore(prefix, store))
        make_views = partial(_make_views, ours, stock_store, timeout, device_id)
        if has_view and torch:
            make_views()
        on_error.pop_all()
    world.group = ours
    if has_view and not torch:
        world.make_views = make_views
        # Another thread may have imported torch during the rendezvous.
        when_torch_is_imported(_connect_to_torch)


def _stand_in(rank: int, size: int, has_view: bool) -> None:
    world.group = _JoiningGroup(rank, size)
    if (
        has_view
        and (torch := import_torch_if_installed())
        and not torch.distributed.is_initialized()
    ):
        from ddpffi._torch import patches

        patches.stand_in_if_joining()
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)


def _stock_init_communicates(device_id: Device) -> bool:
    """Return whether stock's `init_process_group` waits for other ranks, so cannot be put off."""
    return (
        device_id is not None
        or os.environ.get("TORCH_DIST_INIT_BARRIER", "0") != "0"
        or os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
    )


def _make_views(
    ours: ProcessGroup, stock_store: Store | None, timeout: Timeout, device_id: Device
) -> None:
    """Show the default group and its subgroups to torch. With a store, as torch's default group."""
    from ddpffi._torch.view import TorchView

    if stock_store is not None:
        ours._view = TorchView.initialize(ours, stock_store, timeout, device_id)
    for each in (ours, *world.subgroups):
        if not each.closed:
            each.as_torch()


def destroy_process_group(group: Group = None) -> None:
    """Close a subgroup, or the default group and all its subgroups: see `ProcessGroup.close`."""
    found = member_of(group)
    with contextlib.ExitStack() as closing:
        if found is not None:
            closing.callback(found.close)
        if found is world.group:
            world.group = world.make_views = None
            for subgroup in world.subgroups:
                closing.callback(subgroup.close)
            world.subgroups = []


def _keep(subgroup: ProcessGroup | None) -> ProcessGroup | None:
    if subgroup is not None:
        if len(world.subgroups) >= world.prune_at:
            world.subgroups = [each for each in world.subgroups if not each.closed]
            world.prune_at = 2 * len(world.subgroups) + 16
        world.subgroups.append(subgroup)
        # Compiled code needs the view, and cannot make it.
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
        # The other ranks may not be calling, so they are not told of this refusal.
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
    parent = required_member_of(parent_pg)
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
        _colors_of(ranks_per_subgroup_list, world.default().size)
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
    if group_size is None:
        import torch

        group_size = torch.cuda.device_count()
    ranks = required_member_of(group).global_ranks
    with Arguments(world.default()):
        if group_size < 1 or len(ranks) % group_size != 0:
            raise InvalidArgumentError(f"group_size must divide {len(ranks)}, but is {group_size}")
    runs = [ranks[start : start + group_size] for start in range(0, len(ranks), group_size)]
    return new_subgroups_by_enumeration(runs, timeout, backend, pg_options)
