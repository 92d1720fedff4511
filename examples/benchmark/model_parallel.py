"""Time tensor-parallel decoding, pipeline-parallel training, and the small calls that they make.

A stock torch.distributed program, in which Gloo and the ddpffi backend take turns. It first
checks that both give the same result, and that ddpffi's turn makes no call on Gloo. DTensor takes
two meshes with the same ranks and dimension names for one, so each backend's has its own names.

usage: ddpffi run --nproc-per-node 2 model_parallel.py [--rounds N] [--seconds S]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ddpffi.torch_backend  # noqa: F401 (it registers the backend)

WIDTH, LAYERS, MICROBATCHES = 256, 4, 8
# Returns a tensor, which must be the same on either backend.
Step = Callable[[], torch.Tensor]


def feed_forward() -> nn.Sequential:
    """Return the part of a transformer's layer that tensor parallelism splits."""
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.SiLU(), nn.Linear(4 * WIDTH, WIDTH))


def decoding(group: Any) -> Step:
    """One token through layers that are split among the ranks, as DTensors."""
    # DTensor's cache takes meshes of the same ranks and names for one, whatever their backends.
    mesh = DeviceMesh.from_group(group, "cpu", mesh_dim_names=(dist.get_backend(group),))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    layers = [parallelize_module(feed_forward(), mesh, plan) for _ in range(LAYERS)]
    start = torch.randn(1, WIDTH)

    @torch.no_grad()
    def step() -> torch.Tensor:
        token = start
        for layer in layers:
            token = token + layer(token)
        return token

    return step


def pipeline(group: Any) -> Step:
    """Forward and backward of small batches through a stage on each rank."""
    module, rank, size = feed_forward(), group.rank(), group.size()
    stage = PipelineStage(module, rank, size, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    batch = torch.randn(2 * MICROBATCHES, WIDTH)

    def step() -> torch.Tensor:
        module.zero_grad()
        schedule.step(*[batch] * (rank == 0), target=batch if rank == size - 1 else None)
        return next(module.parameters()).grad  # type: ignore[return-value]

    return step


def blocking_call(group: Any) -> Step:
    """An all-reduce of 1 KiB."""
    tensor = torch.zeros(256)
    return lambda: dist.all_reduce(tensor, group=group) or tensor


def functional_call(group: Any) -> Step:
    """The same as a functional collective, which is what DTensor makes."""
    tensor = torch.ones(256)
    return lambda: functional.wait_tensor(functional.all_reduce(tensor, "sum", group))


def check_steps(steps: dict[str, Step], gloo: Any) -> None:
    """Raise unless ddpffi's step gives Gloo's result, and does so without Gloo."""
    expected = steps["gloo"]().clone()
    calls = gloo._get_sequence_number_for_group()
    torch.testing.assert_close(steps["ddpffi"]().clone(), expected)
    if gloo._get_sequence_number_for_group() != calls:
        raise RuntimeError("ddpffi's step ran on Gloo")


def time_steps(step: Step, count: int) -> float:
    """Return the seconds that a step takes on the slowest rank."""
    step()  # Untimed, to line the ranks up.
    start = time.perf_counter()
    for _ in range(count):
        step()
    seconds = torch.tensor((time.perf_counter() - start) / count)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def main() -> None:
    """Print a row for each program."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns; the median is shown")
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of a turn")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("ddpffi")
    groups = {name: dist.new_group(backend=name) for name in ("gloo", "ddpffi")}
    # What torch itself costs, with nobody to talk to.
    alone = {"ddpffi, group of one": dist.new_subgroups(1, backend="ddpffi")[0]}
    for program in (decoding, pipeline, blocking_call, functional_call):
        if program is pipeline and torch.__version__.startswith("2.9."):
            continue  # Its first message is longer than its receive, so Gloo aborts.
        steps = {}
        for name, group in (groups | (alone if "call" in program.__name__ else {})).items():
            torch.manual_seed(0)
            steps[name] = program(group)
        check_steps(steps, groups["gloo"])
        counts = {
            name: 1 + int(options.seconds / time_steps(step, 3)) for name, step in steps.items()
        }
        turns = [
            {name: time_steps(step, counts[name]) for name, step in steps.items()}
            for _ in range(max(1, options.rounds))
        ]
        if dist.get_rank() == 0:
            medians = {name: statistics.median(turn[name] for turn in turns) for name in steps}
            times = "; ".join(f"{name} {each * 1e6:,.1f} us" for name, each in medians.items())
            print(f"{program.__name__}: {times}: {medians['gloo'] / medians['ddpffi']:.2f}x")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
