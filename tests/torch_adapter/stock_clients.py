"""Clients of stock torch.distributed that know nothing of ddpffi, for three ranks of torchrun.

usage: stock_clients.py BACKEND FOLDER CLIENT...

Each rank saves what each client computed, or its traceback, in FOLDER.
"""

import importlib
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

SIZE = 3


def values(*shape, seed=0):
    """Small whole numbers, whose sums are exact, and which differ between ranks."""
    generator = torch.Generator().manual_seed(1000 * seed + dist.get_rank())
    return torch.randint(1, 9, shape, generator=generator).float()


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(12, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 48)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(48, 6))


def train(model, steps=5, batch=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(steps):
        optimizer.zero_grad()
        output = model(values(8, 12, seed=step) / 8 if batch is None else batch)
        (output - 1).square().mean().backward()
        optimizer.step()
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in model.state_dict().items()
    }


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (SIZE,))


def collectives():
    rank, results = dist.get_rank(), {}
    for async_op in (False, True):

        def call(name, result, function, *arguments, async_op=async_op, **options):
            work = function(*arguments, async_op=async_op, **options)
            if async_op:
                work.wait()
            results[name, async_op] = result

        def blanks(*shape):
            return [torch.zeros(shape) for _ in range(SIZE)]

        parts = [values(2, 2, seed=seed) for seed in range(SIZE)]
        for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
            x = values(5).int()
            call(name, x, dist.all_reduce, x, getattr(dist.ReduceOp, name))
        for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.uint8):
            x = values(100_000).to(dtype)
            call(str(dtype), x, dist.all_reduce, x)
        x = values(4)
        call("broadcast", x, dist.broadcast, x, 2)
        x = values(4)
        call("reduce", x if rank == 1 else None, dist.reduce, x, 1)
        out = blanks(2, 2)
        call("all_gather", out, dist.all_gather, out, parts[0])
        out = torch.zeros(6, 2)
        call("all_gather_into_tensor", out, dist.all_gather_into_tensor, out, parts[0])
        out = blanks(2, 2) if rank == 1 else None
        call("gather", out, dist.gather, parts[0], out, 1)
        out = torch.zeros(2, 2)
        call("scatter", out, dist.scatter, out, parts if rank == 2 else None, 2)
        out = torch.zeros(2, 2)
        call("reduce_scatter", out, dist.reduce_scatter, out, [x.clone() for x in parts])
        out = torch.zeros(2, 2)
        call("reduce_scatter_tensor", out, dist.reduce_scatter_tensor, out, torch.cat(parts))
        out = torch.zeros(6, 2)
        call("all_to_all_single", out, dist.all_to_all_single, out, torch.cat(parts))
        out = torch.zeros(rank * SIZE, 2)
        call("uneven", out, dist.all_to_all_single, out, values(3, 2), [rank] * SIZE, [0, 1, 2])
        out = blanks(2, 2)
        if dist.get_backend() == "gloo":
            # Not every release's Gloo has the form with lists.
            out = torch.zeros(SIZE, 2, 2)
            call("all_to_all", list(out), dist.all_to_all_single, out, torch.stack(parts))
        else:
            call("all_to_all", out, dist.all_to_all, out, parts)
        call("barrier", None, dist.barrier)
    sparse = torch.sparse_coo_tensor([[rank, 3]], values(2), (5,), check_invariants=True)
    dist.all_reduce(sparse)
    return results | {"sparse": sparse.to_dense()}


def coalesced_collectives():
    reduced = [values(3), values(2, 2)]
    with dist._coalescing_manager():
        for x in reduced:
            dist.all_reduce(x)
    gathered = [torch.zeros(6), torch.zeros(3)]
    with dist._coalescing_manager(async_ops=True) as manager:
        for out in gathered:
            dist.all_gather_into_tensor(out, values(len(out) // SIZE))
    manager.wait()
    scattered = [torch.zeros(2), torch.zeros(1)]
    with dist._coalescing_manager():
        for out in scattered:
            dist.reduce_scatter_tensor(out, values(len(out) * SIZE))
    lists = [[torch.zeros(2), torch.zeros(4)] for _ in range(SIZE)]
    dist.group.WORLD.allgather_coalesced(lists, [values(2), values(4, seed=1)]).wait()
    return reduced, gathered, scattered, lists


def shapes_that_differ_between_ranks():
    shape = [(6,), (2, 3), (1, 6)][dist.get_rank()]
    reduced, copied, scalar = values(*shape), values(*shape), values(*[1] * dist.get_rank())
    dist.all_reduce(reduced)
    dist.broadcast(copied, 1)
    dist.all_reduce(scalar)
    gathered = [torch.zeros(shape) for _ in range(SIZE)]
    dist.all_gather(gathered, values(*shape))
    return reduced, copied, scalar, gathered


def point_to_point():
    rank = dist.get_rank()
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    small, large, batched, anyone = (torch.zeros(count) for count in (3, 200_000, 5, 2))
    works = [dist.irecv(large, before, tag=7), dist.irecv(small, before, tag=8)]
    works += [dist.isend(values(3), after, tag=8), dist.isend(values(200_000), after, tag=7)]
    works += dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, values(5), before), dist.P2POp(dist.irecv, batched, after)]
    )
    for work in works:
        work.wait()
    sender = dist.recv(anyone) if rank == 0 else None
    if rank == 2:
        dist.send(values(2), 0)
    return small, large, batched, anyone, sender, len(works)


def subgroups():
    ends, alone = dist.new_group([0, 2]), dist.new_group([1])
    group = alone if dist.get_rank() == 1 else ends
    reduced, copied = values(4), values(4)
    dist.all_reduce(reduced, group=group)
    dist.broadcast(copied, dist.get_process_group_ranks(group)[-1], group=group)
    dist.destroy_process_group(group)
    # Gloo's own split sometimes hangs as it connects.
    split = dist.new_group([0, 1]) if dist.get_backend() == "gloo" else None
    if dist.get_rank() == 2:
        return reduced, copied
    if split is None:
        split = dist.group.WORLD.split_group([0, 1])
    in_split = values(4)
    split.allreduce([in_split]).wait()
    return reduced, copied, in_split, split.rank(), split.size()


def objects():
    rank = dist.get_rank()
    mine = {"rank": rank, "text": "x" * 10**rank}
    everyone, copied, share, received = [None] * SIZE, [mine, rank], [None], [None]
    gathered = [None] * SIZE if rank == 1 else None
    dist.all_gather_object(everyone, mine)
    dist.broadcast_object_list(copied, 2)
    dist.gather_object(mine, gathered, 1)
    dist.scatter_object_list(share, ["a", ("b",), {"c": 1}] if rank == 0 else None, 0)
    if rank == 0:
        dist.send_object_list([mine], 2)
    if rank == 2:
        dist.recv_object_list(received, 0)
    return repr((everyone, copied, gathered, share, received))


def monitored_barrier():
    (FOLDER / f"arrived-{dist.get_rank()}").touch()
    # Some releases allow the function of this name for "gloo" only.
    dist.group.WORLD.monitored_barrier(timedelta(minutes=2), wait_all_ranks=True)
    return len(list(FOLDER.glob("arrived-*")))


def futures():
    first = dist.all_reduce(values(4), async_op=True).get_future()
    return first.then(
        lambda done: dist.all_reduce(done.value()[0] * 2, async_op=True).get_future().wait()
    ).wait()


def ddp():
    model = nn.Sequential(nn.BatchNorm1d(12), network())
    model.unused = nn.Identity()
    model.unused.weight = nn.Parameter(torch.ones(2))
    wrapped = nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=0.004, find_unused_parameters=True
    )
    return train(wrapped)


def ddp_fp16_hook():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=0.004)
    model.register_comm_hook(None, fp16_compress_hook)
    return train(model)


def ddp_power_sgd_hook():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd

    model = nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=0.004)
    state = power_sgd.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)

    def one_bucket_at_a_time(state, bucket):
        future = power_sgd.powerSGD_hook(state, bucket)
        future.wait()
        return future

    # Gloo mixes up the collectives of buckets that overlap.
    on_gloo = dist.get_backend() == "gloo"
    model.register_comm_hook(state, one_bucket_at_a_time if on_gloo else power_sgd.powerSGD_hook)
    return train(model, steps=12), len(state.p_memory_dict)


def tensor_parallelism():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network(), mesh(), plan)
    return train(model, batch=torch.linspace(-1, 1, 96).view(8, 12))


def dtensor_redistribution():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    grid = dist.device_mesh.init_device_mesh("cpu", (1, SIZE))
    rows = distribute_tensor(values(7, 5), grid, [Replicate(), Shard(0)])
    columns = rows.redistribute(placements=[Replicate(), Shard(1)])
    return rows.to_local(), columns.to_local(), (columns @ columns.T).full_tensor()


def sharded_network():
    from torch.distributed.fsdp import fully_shard

    model, devices = network(), mesh()
    for layer in model[::2]:
        fully_shard(layer, mesh=devices)
    return fully_shard(model, mesh=devices)


def fsdp2():
    return train(sharded_network())


def checkpoints():
    from torch.distributed import checkpoint

    saved, loaded = sharded_network(), sharded_network()
    trained = train(saved, steps=1)
    checkpoint.save(saved.state_dict(), checkpoint_id=FOLDER / "checkpoint")
    state = loaded.state_dict()
    checkpoint.load(state, checkpoint_id=FOLDER / "checkpoint")
    restored = {name: value.full_tensor() for name, value in state.items()}
    torch.testing.assert_close(restored, trained, rtol=0, atol=0)
    return restored


def compiled(compiler):
    from torch.distributed import _functional_collectives as functional

    def step(x, group):
        total = functional.all_reduce(x * 2, "sum", group)
        gathered = functional.all_gather_tensor(total + x, 0, group)
        part = functional.reduce_scatter_tensor(gathered * 3, "sum", 0, group)
        return functional.all_to_all_single(part + x, None, None, group) + 1

    return torch.compile(step, backend=compiler, fullgraph=True)(values(6, 2), dist.group.WORLD)


def compiled_with_aot_eager():
    return compiled("aot_eager")


def compiled_with_inductor():
    return compiled("inductor")


if __name__ == "__main__":
    backend, folder, *clients = sys.argv[1:]
    FOLDER = Path(folder)
    if backend != "gloo":
        importlib.import_module(f"{backend}.torch_backend")
    dist.init_process_group(backend, timeout=timedelta(minutes=3))
    outcomes = {"backend": dist.group.WORLD._get_backend(torch.device("cpu")).name()}
    for client in clients:
        try:
            outcomes[client] = globals()[client]()
        except Exception:
            outcomes[client] = RuntimeError(traceback.format_exc())
    torch.save(outcomes, FOLDER / f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
