"""The libraries under test, each reduced to a function and its arguments for one common loop."""

import contextlib
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as stock

import ddpffi
from ddpffi._bench.plan import Case, Plan
from ddpffi._bench.workload import Allocator, Buffers, Call


class Contender(NamedTuple):
    """`prepare` returns None for a case that the library cannot do."""

    allocator: Allocator
    prepare: Callable[[Case, Buffers], Call | None]


def _torch_empty(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype)


def _ours(group: Any, *, in_group_memory: bool) -> Contender:
    def group_empty(count: int, dtype: torch.dtype) -> torch.Tensor:
        tensor: torch.Tensor = group.empty((count,), dtype=dtype)
        return tensor

    def prepare(case: Case, buffers: Buffers) -> Call:
        return {
            "all_reduce": Call(group.all_reduce, (buffers.source,)),
            "broadcast": Call(group.broadcast, (buffers.source, 0)),
            "all_gather": Call(group.all_gather_into_tensor, buffers[:]),
            "reduce_scatter": Call(group.reduce_scatter_tensor, buffers[:]),
            "all_to_all": Call(group.all_to_all_single, buffers[:]),
            "barrier": Call(group.barrier, ()),
        }[case.collective]

    return Contender(group_empty if in_group_memory else _torch_empty, prepare)


def _stock(group: Any) -> Contender:
    # Newer releases have renamed these two, and the old names go through a warning.
    all_gather = getattr(stock, "all_gather_single", stock.all_gather_into_tensor)
    reduce_scatter = getattr(stock, "reduce_scatter_single", stock.reduce_scatter_tensor)

    def prepare(case: Case, buffers: Buffers) -> Call:
        return {
            "all_reduce": Call(stock.all_reduce, (buffers.source, stock.ReduceOp.SUM, group)),
            "broadcast": Call(stock.broadcast, (buffers.source, 0, group)),
            "all_gather": Call(all_gather, (*buffers, group)),
            "reduce_scatter": Call(reduce_scatter, (*buffers, stock.ReduceOp.SUM, group)),
            "all_to_all": Call(stock.all_to_all_single, (*buffers, None, None, group)),
            "barrier": Call(stock.barrier, (group,)),
        }[case.collective]

    return Contender(_torch_empty, prepare)


def _mpi(ranks: int) -> Contender:
    mpi, numpy = importlib.import_module("mpi4py.MPI"), importlib.import_module("numpy")
    world = mpi.COMM_WORLD
    if world.size != ranks:
        raise RuntimeError("mpi4py uses another MPI than the mpirun that started it")

    def numpy_empty(count: int, dtype: torch.dtype) -> torch.Tensor:
        # NumPy's own memory, for which it asks for huge pages, as an mpi4py program would have.
        return torch.from_numpy(numpy.empty(max(count, 1) * dtype.itemsize, "u1")).view(dtype)[
            :count
        ]

    def prepare(case: Case, buffers: Buffers) -> Call | None:
        is_half = case.dtype in ("float16", "bfloat16")
        if is_half and case.collective in ("all_reduce", "reduce_scatter"):
            return None
        output, source = ((x.view(torch.int16) if is_half else x).numpy() for x in buffers)
        return {
            "all_reduce": Call(world.Allreduce, (mpi.IN_PLACE, source)),
            "broadcast": Call(world.Bcast, (source, 0)),
            "all_gather": Call(world.Allgather, (source, output)),
            "reduce_scatter": Call(world.Reduce_scatter_block, (source, output)),
            "all_to_all": Call(world.Alltoall, (source, output)),
            "barrier": Call(world.Barrier, ()),
        }[case.collective]

    return Contender(numpy_empty, prepare)


def open_contenders(
    plan: Plan, rank: int, store: ddpffi.Store, folder: Path, cleanup: contextlib.ExitStack
) -> dict[str, Contender]:
    """Form a group for each of the plan's backends. Every rank calls."""
    contenders = {}
    for name in plan.backends:
        if name == "mpi":
            contenders[name] = _mpi(plan.ranks)
        elif name.startswith("torch-"):
            if not stock.is_initialized():
                address = (folder / "stock-store").as_uri()
                stock.init_process_group("gloo", address, rank=rank, world_size=plan.ranks)
                cleanup.callback(stock.destroy_process_group)
            if name == "torch-ddpffi":
                importlib.import_module("ddpffi.torch_backend")
            contenders[name] = _stock(stock.new_group(backend=name.removeprefix("torch-")))
        else:
            backend, _, variant = name.partition("-")
            group = ddpffi.ProcessGroup(
                store, rank, plan.ranks, backend=backend, check=variant != "unchecked"
            )
            cleanup.enter_context(group)
            contenders[name] = _ours(group, in_group_memory=variant == "empty")
    return contenders
