"""The libraries under test, each reduced to a function and its arguments for one common loop."""

import contextlib
import importlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as stock
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import ddpffi
from ddpffi import comm_hooks
from ddpffi._tools.bench.plan import Case, Plan
from ddpffi._tools.bench.workload import Allocator, Buffers, Call

# A value is rounded twice, and the error of the step before is added each time.
_TOLERANCES = {comm_hooks.int8_compress_hook: 2.5 / 127, comm_hooks.int4_compress_hook: 2.5 / 7}


class Contender(NamedTuple):
    """`prepare` returns None for a case that the library cannot do."""

    allocator: Allocator
    prepare: Callable[[Case, Buffers], Call | None]


def _torch_empty(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype)


def _numpy_empty(count: int, dtype: torch.dtype) -> torch.Tensor:
    # NumPy allocates the memory, because it asks for huge pages, as it would in a real program.
    memory = importlib.import_module("numpy").empty(max(count, 1) * dtype.itemsize, "u1")
    return torch.from_numpy(memory).view(dtype)[:count]


def _as_arrays(case: Case, buffers: Buffers) -> tuple[Any, ...] | None:
    is_half = case.dtype in ("float16", "bfloat16")
    if case.collective == "ddp_step" or (is_half and "reduce" in case.collective):
        return None
    return tuple((each.view(torch.int16) if is_half else each).numpy() for each in buffers)


def _ping_pong(send: Any, receive: Any, data: object, rank: int, ranks: int) -> Call:
    peer = rank ^ 1
    first, second = (receive, send) if rank % 2 else (send, receive)

    def there_and_back() -> None:
        first(data, peer)
        second(data, peer)

    return Call(there_and_back if peer < ranks else int, ())


class _Weights(torch.nn.Module):
    """A model with next to no arithmetic, whose gradients are what backward is given."""

    def __init__(self, parts: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(map(torch.zeros_like, parts))

    def forward(self, _: None) -> list[torch.Tensor]:
        return [weight.view(-1) for weight in self.weights]


def _ddp_step(
    wrap: Callable[[torch.nn.Module], Any], hook: Any, case: Case, data: torch.Tensor
) -> Call | None:
    is_float = case.dtype in ("float32", "float64")
    if case.collective != "ddp_step" or not is_float or case.layout != "contiguous":
        return None
    gradients = data.chunk(8)
    model = wrap(_Weights(gradients))
    if hook:
        model.register_comm_hook(model.process_group, hook)

    def step() -> None:
        model.zero_grad()
        torch.autograd.backward(model(None), gradients)

    def deliver() -> None:
        data.copy_(torch.cat([each.grad for each in model.parameters()]).mul(case.ranks).round())

    return Call(step, (), deliver, _TOLERANCES.get(hook, 0))


def _ours(group: Any, variant: str) -> Contender:
    hook = getattr(comm_hooks, f"{variant}_compress_hook", None)

    def prepare(case: Case, buffers: Buffers) -> Call | None:
        if (both := _as_arrays(case, buffers) if variant == "numpy" else buffers[:]) is None:
            return None
        source = both[1]
        if case.collective == "ddp_step" or hook:
            wrap = partial(ddpffi.DistributedDataParallel, process_group=group)
            return _ddp_step(wrap, hook, case, source)
        return {
            "all_reduce": Call(group.all_reduce, (source,)),
            "broadcast": Call(group.broadcast, (source, 0)),
            "all_gather": Call(group.all_gather_into_tensor, both),
            "reduce_scatter": Call(group.reduce_scatter_tensor, both),
            "all_to_all": Call(group.all_to_all_single, both),
            "barrier": Call(group.barrier, ()),
            "all_reduce_async": Call(lambda: group.all_reduce(source, async_op=True).wait(), ()),
            "ping_pong": _ping_pong(group.send, group.recv, source, group.rank, case.ranks),
        }[case.collective]

    return Contender(
        {"empty": group.empty, "numpy": _numpy_empty}.get(variant, _torch_empty), prepare
    )


def _stock(group: Any, hook: Any) -> Contender:
    # Newer releases of torch have renamed these two, and warn at each use of the old names.
    all_gather = getattr(stock, "all_gather_single", stock.all_gather_into_tensor)
    reduce_scatter = getattr(stock, "reduce_scatter_single", stock.reduce_scatter_tensor)

    send, receive = partial(stock.send, group=group), partial(stock.recv, group=group)
    start: Any = partial(stock.all_reduce, group=group, async_op=True)

    def prepare(case: Case, buffers: Buffers) -> Call | None:
        if case.collective == "ddp_step" or hook:
            wrap = partial(
                torch.nn.parallel.DistributedDataParallel,
                process_group=group,
                gradient_as_bucket_view=True,
            )
            return _ddp_step(wrap, hook, case, buffers.source)
        return {
            "all_reduce": Call(stock.all_reduce, (buffers.source, stock.ReduceOp.SUM, group)),
            "broadcast": Call(stock.broadcast, (buffers.source, 0, group)),
            "all_gather": Call(all_gather, (*buffers, group)),
            "reduce_scatter": Call(reduce_scatter, (*buffers, stock.ReduceOp.SUM, group)),
            "all_to_all": Call(stock.all_to_all_single, (*buffers, None, None, group)),
            "barrier": Call(stock.barrier, (group,)),
            "all_reduce_async": Call(lambda: start(buffers.source).wait(), ()),
            "ping_pong": _ping_pong(send, receive, buffers.source, group.rank(), case.ranks),
        }[case.collective]

    return Contender(_torch_empty, prepare)


def _through_copies(contender: Contender, takes_transposed: Sequence[str] = ()) -> Contender:
    """Copy to and from contiguous buffers, as a program must for a library that needs them."""

    def prepare(case: Case, buffers: Buffers) -> Call | None:
        is_taken = case.layout == "transposed" and case.collective in takes_transposed
        if case.layout == "contiguous" or is_taken:
            return contender.prepare(case, buffers)
        source = buffers.source.contiguous()
        output = source if buffers.output is buffers.source else buffers.output.contiguous()
        if (inner := contender.prepare(case, Buffers(output, source))) is None:
            return None

        def call() -> None:
            source.copy_(buffers.source)
            inner.function(*inner.arguments)
            buffers.output.copy_(output)

        return Call(call, ())

    return Contender(contender.allocator, prepare)


def _mpi(ranks: int) -> Contender:
    mpi = importlib.import_module("mpi4py.MPI")
    world = mpi.COMM_WORLD
    if world.size != ranks:
        raise RuntimeError("mpi4py uses another MPI than the mpirun that started it")

    def prepare(case: Case, buffers: Buffers) -> Call | None:
        if (both := _as_arrays(case, buffers)) is None:
            return None
        output, source = both
        return {
            "all_reduce": Call(world.Allreduce, (mpi.IN_PLACE, source)),
            "broadcast": Call(world.Bcast, (source, 0)),
            "all_gather": Call(world.Allgather, (source, output)),
            "reduce_scatter": Call(world.Reduce_scatter_block, (source, output)),
            "all_to_all": Call(world.Alltoall, (source, output)),
            "barrier": Call(world.Barrier, ()),
            "all_reduce_async": Call(lambda: world.Iallreduce(mpi.IN_PLACE, source).Wait(), ()),
            "ping_pong": _ping_pong(world.Send, world.Recv, source, world.rank, case.ranks),
        }[case.collective]

    return Contender(_numpy_empty, prepare)


def _deepspeed(rank: int, ranks: int, store: ddpffi.TCPStore) -> Contender:
    # DeepSpeed names its files in /dev/shm after these variables, and never removes the files.
    place = {"MASTER_ADDR": "ddpffi-bench", "MASTER_PORT": str(store.port)}
    os.environ.update(place, LOCAL_SIZE=str(ranks), DS_ACCELERATOR="cpu")
    builders = importlib.import_module("deepspeed.ops.op_builder")
    builders.ShareMemCommBuilder().load(verbose=False).initialize(ranks, rank)
    with ddpffi.ProcessGroup(store, rank, ranks):
        for file in Path("/dev/shm").glob(f"deepspeed_*_{'_'.join(place.values())}_{rank}"):
            file.unlink()

    def prepare(case: Case, buffers: Buffers) -> Call | None:
        if case.collective != "all_reduce" or case.dtype not in ("float32", "float16", "bfloat16"):
            return None
        return Call(torch.ops.deepspeed.inference_all_reduce_.default, (buffers.source,))

    return Contender(_torch_empty, prepare)


def open_contenders(
    plan: Plan, rank: int, host: str, port: int, cleanup: contextlib.ExitStack
) -> dict[str, Contender]:
    """Form a group for each of the plan's backends. Every rank calls with a store's address."""
    store = cleanup.enter_context(ddpffi.TCPStore(host, port))
    contenders = {}
    for name in plan.backends:
        if name == "mpi":
            contenders[name] = _through_copies(_mpi(plan.ranks))
        elif name == "deepspeed":
            contenders[name] = _through_copies(_deepspeed(rank, plan.ranks, store))
        elif name.startswith("torch-"):
            if not stock.is_initialized():
                stock.init_process_group(
                    "gloo",
                    store=torch._C._distributed_c10d.TCPStore(host, port),
                    rank=rank,
                    world_size=plan.ranks,
                )
                cleanup.callback(stock.destroy_process_group)
            if name == "torch-ddpffi":
                importlib.import_module("ddpffi.torch_backend")
            torch_group: Any = stock.new_group(backend=name.split("-")[1])
            hook = fp16_compress_hook if name.endswith("-fp16") else None
            contenders[name] = _stock(torch_group, hook)
            if name != "torch-ddpffi":
                if torch_group._get_backend(torch.device("cpu")).name() != "gloo":
                    raise ddpffi.UnsupportedError(
                        f"{name} would be ddpffi here: unset DDPFFI_REPLACE_GLOO"
                    )
                # Gloo reads these tensors' memory in its own order, which all ranks share here.
                in_place = ("all_reduce", "all_reduce_async", "broadcast")
                contenders[name] = _through_copies(contenders[name], in_place)
        else:
            backend, _, variant = name.partition("-")
            group = ddpffi.ProcessGroup(
                store, rank, plan.ranks, backend=backend, check=variant != "unchecked"
            )
            cleanup.enter_context(group)
            contenders[name] = _ours(group, variant)
    return contenders
