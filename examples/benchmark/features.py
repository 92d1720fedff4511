"""Times the calls that `ddpffi bench` leaves out, at a usual size and at ten times that.

Each runs through stock torch.distributed on Gloo, through the same on ddpffi's backend, and through
`ddpffi.distributed`. Run it with `ddpffi run --nproc-per-node 2`.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as stock

import ddpffi.distributed as ours

Call = Callable[[], object]


def calls(dist: Any, group: Any, backend: str | None, scale: int) -> Iterator[tuple[str, Call]]:
    """Yield the name of each case, and a function that runs it once."""
    rank, size = stock.get_rank(), stock.get_world_size()
    on = {"group": group}

    def each_rank(value: object) -> list[object]:
        return [value] * size

    def on_root(value: object) -> list[object] | None:
        return each_rank(value) if rank == 0 else None

    def pass_on(send: Any, receive: Any) -> None:
        (send if rank == 0 else receive)(1 - rank, **on) if rank < 2 else None

    def objects(name: str, item: object) -> Iterator[tuple[str, Call]]:
        yield f"all_gather_object, {name}", lambda: dist.all_gather_object(each_rank(0), item, **on)
        yield f"broadcast_object_list, {name}", lambda: dist.broadcast_object_list([item], 0, **on)
        yield f"gather_object, {name}", lambda: dist.gather_object(item, on_root(0), 0, **on)
        yield (
            f"scatter_object_list, {name}",
            lambda: dist.scatter_object_list([0], on_root(item), 0, **on),
        )
        ends = dist.send_object_list, dist.recv_object_list
        yield (
            f"send_object_list, {name}",
            lambda: pass_on(*(functools.partial(end, [item]) for end in ends)),
        )

    yield from objects("a dict", dict.fromkeys(range(20 * scale)))
    yield from objects("bytes", bytes(scale << 20))

    large, many = torch.zeros(scale << 18), [torch.zeros(100) for _ in range(100 * scale)]
    parts = [large.clone() for _ in range(size)]
    yield "reduce", lambda: dist.reduce(large, 0, **on)
    yield "gather", lambda: dist.gather(large, parts if rank == 0 else None, 0, **on)
    yield "scatter", lambda: dist.scatter(large, parts if rank == 0 else None, 0, **on)
    yield "all_gather into a list", lambda: dist.all_gather(parts, large, **on)
    yield "all_reduce_coalesced", lambda: dist.all_reduce_coalesced(many, **on)
    yield "monitored_barrier", lambda: dist.monitored_barrier(**on)

    def wait_for(start: Callable[[torch.Tensor], Any], tensors: list[torch.Tensor]) -> None:
        for work in [start(tensor) for tensor in tensors]:
            work.wait()

    reduce = functools.partial(dist.all_reduce, async_op=True, **on)
    yield "many pending all-reduces", lambda: wait_for(reduce, many)
    message = dist.isend if rank == 0 else dist.irecv
    yield (
        "many pending messages",
        lambda: wait_for(lambda tensor: message(tensor, 1 - rank, **on), many if rank < 2 else []),
    )

    rows = torch.arange(rank, 2000 * scale, 2)
    sparse = torch.sparse_coo_tensor(
        rows[None], torch.ones(len(rows), 16), (100_000, 16), check_invariants=True
    )
    yield "sparse all_reduce", lambda: dist.all_reduce(sparse.clone(), **on)

    def make_and_close() -> None:
        for made in [dist.new_group(backend=backend) for _ in range(3 * scale)]:
            dist.destroy_process_group(made)

    yield "making and closing groups", make_and_close


def measure(call: Call) -> tuple[float, float]:
    """Return the slowest rank's microseconds for a call, and the processor time of all."""
    call()
    found, repeats = [], 1
    while len(found) < 3:
        ours.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(repeats):
            call()
        times = torch.tensor([time.perf_counter() - wall, time.process_time() - cpu])
        ours.all_reduce(times[:1], ours.ReduceOp.MAX)
        ours.all_reduce(times[1:])
        if times[0] < 0.01:
            repeats *= 4
        else:
            found.append((times * 1e6 / repeats).tolist())
    walls, cpus = zip(*found, strict=True)
    return statistics.median(walls), statistics.median(cpus)


def main() -> None:
    """Print a row for each case whose name contains the argument."""
    torch.set_num_threads(1)
    ours.init_process_group()
    ways = [(stock, stock.new_group(backend=name), name) for name in ("gloo", "ddpffi")]
    show = print if stock.get_rank() == 0 else lambda *_: None
    show("microseconds (processor time): Gloo | the ddpffi backend | ddpffi.distributed")
    for scale in (1, 10):
        for row in zip(*(calls(*way, scale) for way in [*ways, (ours, None, None)]), strict=True):
            if "".join(sys.argv[1:]) in (name := row[0][0]):
                cells = ("{:10,.0f} ({:9,.0f})".format(*measure(call)) for _, call in row)
                show(f"{name:32} x{scale:<2}", " |".join(cells))
    ours.destroy_process_group()


if __name__ == "__main__":
    main()
