"""A stock group with the methods of a `ProcessGroup`, for `ddpffi.distributed` to call."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as stock
from torch.compiler import is_dynamo_compiling

from ddpffi._torch.view import owner_of
from ddpffi.process_group import ProcessGroup
from ddpffi.reduce_op import PremulSum, ReduceOp

# Our methods take ranks of the group, for which torch's functions have these parameters.
_STOCK_NAMES = {"src": "group_src", "dst": "group_dst"}
_REDUCE_OPS = {op: getattr(stock.ReduceOp, op.name) for op in ReduceOp}


def _stock_op(op: Any) -> Any:
    if isinstance(op, PremulSum):
        return stock._make_nccl_premul_sum(op.factor)  # type: ignore[attr-defined]
    return _REDUCE_OPS[op] if isinstance(op, ReduceOp) else op


def _forwarding(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    parameters = [_STOCK_NAMES.get(each, each) for each in inspect.signature(method).parameters][1:]

    def call(self: "StockCalls", *arguments: Any) -> Any:
        # Torch 2.9's compiler takes strict=False for strict=True.
        named = dict(zip(parameters[: len(arguments)], arguments, strict=True))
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


def calls_for(group: object) -> Any:
    """Return an object with `ProcessGroup`'s methods for a stock group, and None for any other."""
    if not isinstance(group, stock.ProcessGroup):
        return group if isinstance(group, StockCalls) else None
    return (not is_dynamo_compiling() and owner_of(group)) or StockCalls(group)


# Every other method goes to torch's function of the same name, if there is one.
for _name, _method in inspect.getmembers(ProcessGroup, inspect.isfunction):
    if _name in vars(stock) and not hasattr(StockCalls, _name):
        setattr(StockCalls, _name, _forwarding(_name, _method))
