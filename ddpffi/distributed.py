"""torch.distributed's functions over a default ddpffi group.

Names, argument order and meanings are torch's: `src` and `dst` are ranks of the default group, and
`group_src` and `group_dst` are ranks of `group`. Any name that is not defined here is torch's own.

A `group` may be ddpffi's or torch's, but a subgroup belongs to the module that made it. A
collective here first waits for torch.distributed's pending ones, even if it is asynchronous. Under
`torch.compile`, calls become torch's functional collectives, so they do not compile after
`also_torch=False`. `group_desc` is ignored.
"""

from collections.abc import Callable, MutableSequence, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ddpffi._core.arguments import AnyReduceOp, Arguments
from ddpffi._core.calls import Timeout
from ddpffi._core.default_group import Group as Group
from ddpffi._core.default_group import GroupMember as GroupMember
from ddpffi._core.default_group import destroy_process_group as destroy_process_group
from ddpffi._core.default_group import (
    get_default_backend_for_device as get_default_backend_for_device,
)
from ddpffi._core.default_group import get_node_local_rank as get_node_local_rank
from ddpffi._core.default_group import group as group
from ddpffi._core.default_group import init_process_group as init_process_group
from ddpffi._core.default_group import is_available as is_available
from ddpffi._core.default_group import is_backend_available as is_backend_available
from ddpffi._core.default_group import is_gloo_available as is_gloo_available
from ddpffi._core.default_group import is_mpi_available as is_mpi_available
from ddpffi._core.default_group import is_nccl_available as is_nccl_available
from ddpffi._core.default_group import member_of as _member_of
from ddpffi._core.default_group import new_group as new_group
from ddpffi._core.default_group import new_subgroups as new_subgroups
from ddpffi._core.default_group import new_subgroups_by_enumeration as new_subgroups_by_enumeration
from ddpffi._core.default_group import required_member_of as _required_member_of
from ddpffi._core.default_group import split_group as split_group
from ddpffi._core.default_group import traceable_member_of as _traceable_member_of
from ddpffi._core.default_group import world as _world
from ddpffi._core.tensors import Device, TensorLike
from ddpffi._core.torch_import import import_torch_if_installed as _import_torch
from ddpffi.errors import InvalidArgumentError
from ddpffi.process_group import ProcessGroup as ProcessGroup
from ddpffi.reduce_op import ReduceOp as ReduceOp
from ddpffi.store import FileStore as FileStore
from ddpffi.store import HashStore as HashStore
from ddpffi.store import PrefixStore as PrefixStore
from ddpffi.store import Store as Store
from ddpffi.store import TCPStore as TCPStore
from ddpffi.work import Work as Work


class Backend(str):
    """The names of the backends."""

    AUTO = "auto"
    SHM = "shm"
    GLOO = "gloo"
    NCCL = "nccl"

    def __new__(cls, name: str) -> "Backend":
        """Return the name in lower case."""
        return super().__new__(cls, name.lower())


def is_initialized() -> bool:
    """Return whether there is a default group."""
    return _world.initialized


def get_rank(group: Group = None) -> int:
    """Return this rank's number in `group`, or -1 if it is not a member."""
    return found.rank if (found := _traceable_member_of(group)) else -1


def get_world_size(group: Group = None) -> int:
    """Return the number of ranks in `group`, or -1 if this rank is not a member."""
    return found.size if (found := _traceable_member_of(group)) else -1


def get_backend(group: Group = None) -> str:
    """Return the backend that `group` chose."""
    return _required_member_of(group).backend


def get_process_group_ranks(group: Group) -> list[int]:
    """Return the ranks of `group`, as numbered in the default group."""
    return _required_member_of(group).global_ranks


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


def _peer_in(group: ProcessGroup, rank: int | None, group_rank: int | None) -> int | None:
    if rank is not None and group_rank is not None:
        raise InvalidArgumentError("give a rank or a group rank, not both")
    if rank is None or group is _world.group:
        return group_rank if rank is None else rank
    return get_group_rank(group, rank)


def _required_peer(group: ProcessGroup, rank: int | None, group_rank: int | None) -> int:
    if (peer := _peer_in(group, rank, group_rank)) is None:
        raise InvalidArgumentError("a source or destination rank is needed")
    return peer


def _root_in(
    group: ProcessGroup, rank: int | None, group_rank: int | None, default: int | None = None
) -> int:
    with Arguments(group) if isinstance(group, ProcessGroup) else nullcontext():
        chosen = default if rank is None and group_rank is None else rank
        return _required_peer(group, chosen, group_rank)


def all_reduce(
    tensor: TensorLike, op: AnyReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """See `ProcessGroup.all_reduce`."""
    # A further Python call would add 3% to the time of a small all-reduce.
    pg = _world.group if group is None and not _world.is_compiling() else None
    pg = pg or _traceable_member_of(group, async_op)
    return pg.all_reduce(tensor, op, async_op) if pg else None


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
    return pg.broadcast(tensor, _root_in(pg, src, group_src), async_op) if pg else None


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
        pg.broadcast_coalesced(tensors, buffer_size, _root_in(pg, src, None), async_op)
        if pg
        else None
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
    return pg.reduce(tensor, _root_in(pg, dst, group_dst), op, async_op) if pg else None


def all_gather(
    tensor_list: Sequence[TensorLike],
    tensor: TensorLike,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.all_gather`."""
    pg = _traceable_member_of(group, async_op)
    return pg.all_gather(tensor_list, tensor, async_op) if pg else None


def all_gather_into_tensor(
    output_tensor: TensorLike, input_tensor: TensorLike, group: Group = None, async_op: bool = False
) -> Work | None:
    """See `ProcessGroup.all_gather_into_tensor`."""
    pg = _traceable_member_of(group, async_op)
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
    return pg.gather(tensor, gather_list, _root_in(pg, dst, group_dst, 0), async_op) if pg else None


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
    return (
        pg.scatter(tensor, scatter_list, _root_in(pg, src, group_src, 0), async_op) if pg else None
    )


def reduce_scatter(
    output: TensorLike,
    input_list: Sequence[TensorLike],
    op: AnyReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.reduce_scatter`."""
    pg = _member_of(group)
    return pg.reduce_scatter(output, input_list, op, async_op) if pg else None


def reduce_scatter_tensor(
    output: TensorLike,
    input: TensorLike,
    op: AnyReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """See `ProcessGroup.reduce_scatter_tensor`."""
    pg = _traceable_member_of(group, async_op)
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
    pg, splits = _traceable_member_of(group, async_op), (output_split_sizes, input_split_sizes)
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
    return get_global_rank(pg, pg.recv(tensor, _peer_in(pg, src, group_src), tag)) if pg else -1


def irecv(
    tensor: TensorLike,
    src: int | None = None,
    group: Group = None,
    tag: int = 0,
    group_src: int | None = None,
) -> Work | None:
    """See `ProcessGroup.irecv`."""
    pg = _member_of(group)
    return pg.irecv(tensor, _peer_in(pg, src, group_src), tag) if pg else None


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
        pg.broadcast_object_list(object_list, _root_in(pg, src, group_src, 0))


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
        pg.gather_object(obj, object_gather_list, _root_in(pg, dst, group_dst, 0))


def scatter_object_list(
    scatter_object_output_list: MutableSequence[Any],
    scatter_object_input_list: Sequence[object] | None = None,
    src: int | None = None,
    group: Group = None,
    group_src: int | None = None,
) -> None:
    """See `ProcessGroup.scatter_object_list`. For trusted peers only."""
    if pg := _member_of(group):
        root = _root_in(pg, src, group_src, 0)
        pg.scatter_object_list(scatter_object_output_list, scatter_object_input_list, root)


def send_object_list(
    object_list: Sequence[object],
    dst: int | None = None,
    group: Group = None,
    device: Device = None,
    group_dst: int | None = None,
    use_batch: bool = False,
) -> None:
    """See `ProcessGroup.send_object_list`. It needs no device and no batch."""
    if pg := _member_of(group):
        pg.send_object_list(object_list, _required_peer(pg, dst, group_dst))


def recv_object_list(
    object_list: MutableSequence[Any],
    src: int | None = None,
    group: Group = None,
    device: Device = None,
    group_src: int | None = None,
    use_batch: bool = False,
) -> int:
    """See `ProcessGroup.recv_object_list`. Returns the sender's rank in the default group."""
    if (pg := _member_of(group)) is None:
        return -1
    return get_global_rank(pg, pg.recv_object_list(object_list, _peer_in(pg, src, group_src)))


# torch has two names for each of these.
all_gather_single = all_gather_into_tensor
reduce_scatter_single = reduce_scatter_tensor


def __getattr__(name: str) -> Any:
    torch = None if name.startswith("__") else _import_torch()
    if torch is None or not hasattr(torch.distributed, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(torch.distributed, name)


def __dir__() -> list[str]:
    stock_names = dir(torch.distributed) if (torch := _import_torch()) else []
    return sorted({*globals(), *(name for name in stock_names if not name.startswith("__"))})
