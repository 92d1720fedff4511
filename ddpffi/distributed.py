"""torch.distributed's functions over a default ddpffi group.

Names, argument order and meanings are torch's: `src` and `dst` are ranks of the default group, and
`group_src` and `group_dst` are ranks of `group`. Stock torch.distributed stays uninitialised.
"""

from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ddpffi._arguments import AnyReduceOp, Arguments
from ddpffi._calls import Timeout
from ddpffi._tensors import TensorLike
from ddpffi._world import world
from ddpffi.errors import InvalidArgumentError, UnsupportedError
from ddpffi.process_group import Device
from ddpffi.process_group import ProcessGroup as ProcessGroup
from ddpffi.reduce_op import ReduceOp as ReduceOp
from ddpffi.store import FileStore as FileStore
from ddpffi.store import HashStore as HashStore
from ddpffi.store import PrefixStore as PrefixStore
from ddpffi.store import Store as Store
from ddpffi.store import TCPStore as TCPStore
from ddpffi.work import Work as Work

#: None for the default group, or what `new_group` returned. A rank outside a subgroup may pass
#: its `GroupMember.NON_GROUP_MEMBER` to a collective, which then does nothing.
Group: TypeAlias = ProcessGroup | int | None


class _GroupMember:
    """`WORLD` is the default group; `NON_GROUP_MEMBER` is what `new_group` gives outsiders."""

    NON_GROUP_MEMBER = -100

    @property
    def WORLD(self) -> ProcessGroup | None:
        return world.group


GroupMember = group = _GroupMember()


def _member_of(group: Group) -> ProcessGroup | None:
    if group is None:
        return world.default()
    if isinstance(group, ProcessGroup):
        return group
    if group != GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"expected a ddpffi process group, not {type(group).__qualname__}")
    return None


def _required(group: Group) -> ProcessGroup:
    if (found := _member_of(group)) is None:
        raise InvalidArgumentError("this rank is not in the group")
    return found


def _peer(group: ProcessGroup, rank: int | None, group_rank: int | None) -> int | None:
    if rank is not None and group_rank is not None:
        raise InvalidArgumentError("give a rank or a group rank, not both")
    if rank is None or group is world.group:
        return group_rank if rank is None else rank
    return get_group_rank(group, rank)


def _required_peer(group: ProcessGroup, rank: int | None, group_rank: int | None) -> int:
    if (peer := _peer(group, rank, group_rank)) is None:
        raise InvalidArgumentError("a source or destination rank is needed")
    return peer


def _root(
    group: ProcessGroup, rank: int | None, group_rank: int | None, default: int | None = None
) -> int:
    with Arguments(group):
        chosen = default if rank is None and group_rank is None else rank
        return _required_peer(group, chosen, group_rank)


def is_available() -> bool:
    """Return True: importing this module has loaded the library."""
    return True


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
) -> None:
    """Form the default group through `store`, or at `init_method` ("env://" if neither is given).

    `group_name` is ignored, as in torch. See `ProcessGroup` for the rest.
    """
    if world.initialized:
        raise InvalidArgumentError("the default process group exists already: destroy it first")
    if store is not None and init_method is not None:
        raise InvalidArgumentError("give init_method or store, not both")
    if pg_options is not None:
        raise UnsupportedError("pg_options are not supported")
    options: dict[str, Any] = {"check": check, "join_stock": join_stock, "device_id": device_id}
    if store is None:
        url = init_method or "env://"
        world.group = ProcessGroup.from_url(url, rank, world_size, backend, timeout, **options)
    else:
        world.group = ProcessGroup(store, rank, world_size, backend, timeout, **options)


def destroy_process_group(group: Group = None) -> None:
    """Close a subgroup, or the default group and all its subgroups."""
    found = _member_of(group)
    if found is world.group:
        for subgroup in world.subgroups:
            subgroup.close()
        world.group = None
    if found is not None:
        found.close()
    world.subgroups = [subgroup for subgroup in world.subgroups if not subgroup.closed]


def _keep(subgroup: ProcessGroup | None) -> ProcessGroup | None:
    if subgroup is not None:
        world.subgroups.append(subgroup)
    return subgroup


def new_group(
    ranks: Sequence[int] | None = None, timeout: Timeout = None, backend: str | None = None
) -> ProcessGroup | int:
    """Form a group of `ranks`. Every rank calls; the others get `GroupMember.NON_GROUP_MEMBER`."""
    members = range(get_world_size()) if ranks is None else sorted(ranks)
    subgroup = _keep(world.default().new_group(members, backend, timeout))
    return subgroup or GroupMember.NON_GROUP_MEMBER


def split_group(
    parent_pg: ProcessGroup | None = None,
    split_ranks: Sequence[Sequence[int]] = (),
    timeout: Timeout = None,
) -> ProcessGroup | None:
    """Form a group of each list of the parent's ranks, and return this rank's, if it has one."""
    parent = _required(parent_pg)
    with Arguments(parent):
        listed = [rank for ranks in split_ranks for rank in ranks]
        if not listed or len(set(listed) & set(range(parent.size))) != len(listed):
            raise InvalidArgumentError(f"split_ranks must hold distinct ranks below {parent.size}")
    for color, ranks in enumerate(split_ranks):
        if parent.rank in ranks:
            return _keep(parent.split(color, ranks.index(parent.rank), timeout=timeout))
    return parent.split(None, timeout=timeout)


def get_rank(group: Group = None) -> int:
    """Return this rank's number in `group`, or -1 if it is not a member."""
    return found.rank if (found := _member_of(group)) else -1


def get_world_size(group: Group = None) -> int:
    """Return the number of ranks in `group`, or -1 if this rank is not a member."""
    return found.size if (found := _member_of(group)) else -1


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


def all_reduce(
    tensor: TensorLike, op: AnyReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """See `ProcessGroup.all_reduce`."""
    return pg.all_reduce(tensor, op, async_op) if (pg := _member_of(group)) else None


def all_reduce_coalesced(
    tensors: Sequence[TensorLike],
    op: AnyReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.all_reduce_coalesced`."""
    return pg.all_reduce_coalesced(tensors, op, async_op) if (pg := _member_of(group)) else None


def broadcast(
    tensor: TensorLike,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """See `ProcessGroup.broadcast`."""
    pg = _member_of(group)
    return pg.broadcast(tensor, _root(pg, src, group_src), async_op) if pg else None


def broadcast_coalesced(
    tensors: Sequence[TensorLike],
    buffer_size: int = 0,
    src: int = 0,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.broadcast_coalesced`."""
    pg = _member_of(group)
    return (
        pg.broadcast_coalesced(tensors, buffer_size, _root(pg, src, None), async_op) if pg else None
    )


def reduce(
    tensor: TensorLike,
    dst: int | None = None,
    op: AnyReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """See `ProcessGroup.reduce`."""
    pg = _member_of(group)
    return pg.reduce(tensor, _root(pg, dst, group_dst), op, async_op) if pg else None


def all_gather(
    tensor_list: Sequence[TensorLike],
    tensor: TensorLike,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.all_gather`."""
    return pg.all_gather(tensor_list, tensor, async_op) if (pg := _member_of(group)) else None


def all_gather_into_tensor(
    output_tensor: TensorLike, input_tensor: TensorLike, group: Group = None, async_op: bool = False
) -> Work | None:
    """See `ProcessGroup.all_gather_into_tensor`."""
    pg = _member_of(group)
    return pg.all_gather_into_tensor(output_tensor, input_tensor, async_op) if pg else None


def gather(
    tensor: TensorLike,
    gather_list: Sequence[TensorLike] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """See `ProcessGroup.gather`."""
    pg = _member_of(group)
    return pg.gather(tensor, gather_list, _root(pg, dst, group_dst, 0), async_op) if pg else None


def scatter(
    tensor: TensorLike,
    scatter_list: Sequence[TensorLike] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """See `ProcessGroup.scatter`."""
    pg = _member_of(group)
    return pg.scatter(tensor, scatter_list, _root(pg, src, group_src, 0), async_op) if pg else None


def reduce_scatter(
    output: TensorLike,
    input_list: Sequence[TensorLike],
    op: AnyReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.reduce_scatter`."""
    return (
        pg.reduce_scatter(output, input_list, op, async_op) if (pg := _member_of(group)) else None
    )


def reduce_scatter_tensor(
    output: TensorLike,
    input: TensorLike,
    op: AnyReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.reduce_scatter_tensor`."""
    pg = _member_of(group)
    return pg.reduce_scatter_tensor(output, input, op, async_op) if pg else None


def all_to_all(
    output_tensor_list: Sequence[TensorLike],
    input_tensor_list: Sequence[TensorLike],
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.all_to_all`."""
    pg = _member_of(group)
    return pg.all_to_all(output_tensor_list, input_tensor_list, async_op) if pg else None


def all_to_all_single(
    output: TensorLike,
    input: TensorLike,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.all_to_all_single`."""
    pg, splits = _member_of(group), (output_split_sizes, input_split_sizes)
    return pg.all_to_all_single(output, input, *splits, async_op) if pg else None


def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: Timeout = None,
) -> Work | None:
    """See `ProcessGroup.barrier`. It needs no device, so `device_ids` is ignored."""
    return pg.barrier(async_op, timeout=timeout) if (pg := _member_of(group)) else None


def monitored_barrier(
    group: Group = None, timeout: Timeout = None, wait_all_ranks: bool = False
) -> None:
    """The same as `barrier`, which always names every late rank."""
    barrier(group, timeout=timeout)


def send(
    tensor: TensorLike,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> None:
    """See `ProcessGroup.send`."""
    if pg := _member_of(group):
        pg.send(tensor, _required_peer(pg, dst, group_dst), tag)


def isend(
    tensor: TensorLike,
    dst: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> Work | None:
    """See `ProcessGroup.isend`."""
    pg = _member_of(group)
    return pg.isend(tensor, _required_peer(pg, dst, group_dst), tag) if pg else None


def recv(
    tensor: TensorLike,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    """See `ProcessGroup.recv`. Returns the sender's rank in the default group."""
    pg = _member_of(group)
    return get_global_rank(pg, pg.recv(tensor, _peer(pg, src, group_src), tag)) if pg else -1


def irecv(
    tensor: TensorLike,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work | None:
    """See `ProcessGroup.irecv`."""
    return pg.irecv(tensor, _peer(pg, src, group_src), tag) if (pg := _member_of(group)) else None


@dataclass
class P2POp:
    """One `isend` or `irecv` for `batch_isend_irecv`."""

    op: Callable[..., Work | None]
    tensor: TensorLike
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Work]:
    """Start the sends and receives, and return their work."""
    if any(each.op not in (isend, irecv) for each in p2p_op_list):
        raise InvalidArgumentError("a P2POp's op must be isend or irecv")
    works = [p.op(p.tensor, p.peer, p.group, p.tag, p.group_peer) for p in p2p_op_list]
    return [work for work in works if work is not None]


def broadcast_object_list(
    object_list: MutableSequence[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
) -> None:
    """See `ProcessGroup.broadcast_object_list`. It needs no device. For trusted peers only."""
    if pg := _member_of(group):
        pg.broadcast_object_list(object_list, _root(pg, src, group_src, 0))


def all_gather_object(object_list: MutableSequence[Any], obj: object, group: Group = None) -> None:
    """See `ProcessGroup.all_gather_object`. For trusted peers only."""
    if pg := _member_of(group):
        pg.all_gather_object(object_list, obj)


def gather_object(
    obj: object,
    object_gather_list: MutableSequence[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    """See `ProcessGroup.gather_object`. For trusted peers only."""
    if pg := _member_of(group):
        pg.gather_object(obj, object_gather_list, _root(pg, dst, group_dst, 0))


def scatter_object_list(
    scatter_object_output_list: MutableSequence[Any],
    scatter_object_input_list: Sequence[object] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """See `ProcessGroup.scatter_object_list`. For trusted peers only."""
    if pg := _member_of(group):
        root = _root(pg, src, group_src, 0)
        pg.scatter_object_list(scatter_object_output_list, scatter_object_input_list, root)
