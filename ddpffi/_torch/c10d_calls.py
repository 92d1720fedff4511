"""A stock group with the methods of a `ProcessGroup`, for `ddpffi.distributed` to call."""

from collections.abc import Callable
from typing import Any

import torch.distributed as stock

from ddpffi.reduce_op import PremulSum, ReduceOp

# Each method, and the names that torch's function of that name has for its arguments.
_PARAMETERS = {
    "all_reduce": ("tensor", "op", "async_op"),
    "all_reduce_coalesced": ("tensors", "op", "async_op"),
    "broadcast": ("tensor", "group_src", "async_op"),
    "reduce": ("tensor", "group_dst", "op", "async_op"),
    "all_gather": ("tensor_list", "tensor", "async_op"),
    "all_gather_into_tensor": ("output_tensor", "input_tensor", "async_op"),
    "gather": ("tensor", "gather_list", "group_dst", "async_op"),
    "scatter": ("tensor", "scatter_list", "group_src", "async_op"),
    "reduce_scatter": ("output", "input_list", "op", "async_op"),
    "reduce_scatter_tensor": ("output", "input", "op", "async_op"),
    "all_to_all": ("output_tensor_list", "input_tensor_list", "async_op"),
    "all_to_all_single": ("output", "input", "output_split_sizes", "input_split_sizes", "async_op"),
    "send": ("tensor", "group_dst", "tag"),
    "isend": ("tensor", "group_dst", "tag"),
    "recv": ("tensor", "group_src", "tag"),
    "irecv": ("tensor", "group_src", "tag"),
    "broadcast_object_list": ("object_list", "group_src"),
    "all_gather_object": ("object_list", "obj"),
    "gather_object": ("obj", "object_gather_list", "group_dst"),
    "scatter_object_list": ("scatter_object_output_list", "scatter_object_input_list", "group_src"),
    "send_object_list": ("object_list", "group_dst"),
    "recv_object_list": ("object_list", "group_src"),
}
_REDUCE_OPS = {op: getattr(stock.ReduceOp, op.name) for op in ReduceOp}


def _stock_op(op: Any) -> Any:
    if isinstance(op, PremulSum):
        return stock._make_nccl_premul_sum(op.factor)  # type: ignore[attr-defined]
    return _REDUCE_OPS[op] if isinstance(op, ReduceOp) else op


def _forwarding(name: str) -> Callable[..., Any]:
    parameters = _PARAMETERS[name]

    def call(self: "StockCalls", *arguments: Any) -> Any:
        named = dict(zip(parameters, arguments, strict=True))
        if "op" in named:
            named["op"] = _stock_op(named["op"])
        outcome = getattr(stock, name)(**named, group=self.group)
        return stock.get_group_rank(self.group, outcome) if name.startswith("recv") else outcome

    return call


class StockCalls:
    """Serves a device mesh's groups, and compiled code, which can trace only torch's functions."""

    def __init__(self, group: stock.ProcessGroup) -> None:
        self.group = group

    @property
    def rank(self) -> int:
        return stock.get_rank(self.group)

    @property
    def size(self) -> int:
        return stock.get_world_size(self.group)

    @property
    def backend(self) -> str:
        return stock.get_backend(self.group)

    @property
    def global_ranks(self) -> list[int]:
        return stock.get_process_group_ranks(self.group)

    def barrier(self, async_op: bool, timeout: Any) -> Any:
        if timeout is None:
            return stock.barrier(self.group, async_op)
        return stock.monitored_barrier(self.group, timeout)

    def close(self) -> None:
        stock.destroy_process_group(self.group)


for _name in _PARAMETERS:
    setattr(StockCalls, _name, _forwarding(_name))
