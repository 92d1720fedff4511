"""Times what `ElasticJob` adds to a step, and how long it takes to give a newcomer the state."""

import argparse
import copy
import gc
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import ddpffi

STEPS_IN_A_TURN = 50


def seconds_of(action: Callable[[], object], repeats: int = 1) -> float:
    """Return the mean time of a call."""
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return (time.perf_counter() - start) / repeats


def time_steps(rank: int, width: int, turns: int) -> str:
    """Train two copies of a model by turns, one in a job and one under plain DDP."""
    torch.set_num_threads(1)
    net = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    twin, inputs = copy.deepcopy(net), torch.randn(64, width)
    optimizer, twins_optimizer = (torch.optim.Adam(each.parameters()) for each in (net, twin))

    def take_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    with ddpffi.ElasticJob(net, optimizer) as job:
        plain = ddpffi.DistributedDataParallel(twin, process_group=job.group)

        def take_elastic_step() -> None:
            with job.attempt():
                take_step(job.model, optimizer)

        steps = take_elastic_step, lambda: take_step(plain, twins_optimizer)
        times = [[seconds_of(step, STEPS_IN_A_TURN) for step in steps] for _ in range(turns + 2)][
            2:
        ]
        asking = seconds_of(job.group.grow, 20_000)
    base = statistics.median(second for _, second in times)
    extra = statistics.median(first / second for first, second in times) - 1
    return f"step of {base * 1e3:.2f} ms: {extra:+.1%} in a job; grow(): {asking * 1e6:.1f} us"


def time_transfer(rank: int, mebibytes: int, tensors: int, backend: str) -> str:
    """Rank 1 joins a job of rank 0, and then receives as many bytes in one message."""
    torch.set_num_threads(1)
    net, whole = nn.Linear(1, 1), torch.ones(mebibytes << 20, dtype=torch.uint8)
    net.parts = nn.ParameterList(nn.Parameter(part.clone(), False) for part in whole.chunk(tensors))
    loading: list[float] = []
    # The newcomer lists its tensors just before the first arrives, and loads them after the last.
    net.register_state_dict_post_hook(lambda *_: loading.append(time.perf_counter()))  # type: ignore[no-untyped-call]
    net.register_load_state_dict_post_hook(lambda *_: loading.append(time.perf_counter()))  # type: ignore[no-untyped-call]
    # The first full collection after importing torch takes longer than the transfer.
    gc.collect()
    with ddpffi.ProcessGroup.from_env(backend) as group:
        port = torch.zeros(1, dtype=torch.int64)
        server = ddpffi.TCPStore("127.0.0.1", 0, is_master=True)
        group.broadcast(port.fill_(server.port))
        with server, ddpffi.TCPStore("127.0.0.1", int(port)) as store:
            place = (None, None) if rank else (0, 1)
            ddpffi.ElasticJob(
                net, store=store, rank=place[0], world_size=place[1], min_size=2, backend=backend
            ).close()
            group.barrier()
        send = (lambda: group.recv(whole, 0)) if rank else (lambda: group.send(whole, 1))
        plain = min(seconds_of(send) for _ in range(3))
    transfer = loading[1] - loading[0] if rank else 0
    times = f"{transfer * 1e3:.0f} ms, and {plain * 1e3:.0f} ms as one message"
    return f"{mebibytes} MiB in {tensors} tensors on {backend}: {times}"


def main() -> None:
    """Read the command line, and print a line for each measurement."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="*", default=[64, 256, 512, 1024])
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--mebibytes", type=int, default=200)
    args = parser.parse_args()
    for width in args.widths:
        print(ddpffi.spawn(time_steps, (width, args.turns), nprocs=2)[0], flush=True)
    for backend in "shm", "gloo":
        for tensors in 8, 400:
            print(
                ddpffi.spawn(time_transfer, (args.mebibytes, tensors, backend), nprocs=2)[1],
                flush=True,
            )


if __name__ == "__main__":
    main()
