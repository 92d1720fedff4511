"""Time training steps with ddpffi's DDP, with stock DDP, and with no communication at all.

All of them run in the same processes and take turns, with every rank working at once. Efficiency
is the time of a step with no communication divided by the time of the step with it.
"""

import argparse
import contextlib
import copy
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as stock
from models import ARCHITECTURES
from torch import nn

import ddpffi

BASELINE = "none"
# It only waits for the slower rank in each step, as any DDP must.
BARRIER = "barrier"
# Which of these is fastest depends on the model, so all run and the best is marked.
STOCK_SETTINGS: dict[str, dict[str, Any]] = {
    "stock": {},
    "stock-view": {"gradient_as_bucket_view": True},
    "stock-static": {"gradient_as_bucket_view": True, "static_graph": True},
}
# Ours with this suffix have gradient_as_bucket_view. Stock DDP runs on the last one's backend.
VIEW = "-view"
BACKENDS = {"cpu": ["shm", "gloo-view", "gloo"], "cuda": ["nccl-view", "nccl"]}


def positive(text: str) -> int:
    """Parse a count."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_options() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    add("--device", choices=BACKENDS, default="cpu", help="with cuda, each rank takes a GPU")
    add("--backends", nargs="+", choices=[*BACKENDS["cpu"], *BACKENDS["cuda"], *STOCK_SETTINGS])
    add("--ranks", nargs="+", type=positive, default=[2], help="group sizes (default: 2)")
    add("--batch-sizes", nargs="+", type=positive, help="on each rank (default: the model's own)")
    add("--steps", type=positive, help="steps in a turn (default: enough for 0.2 s, at least 3)")
    add("--warmup", type=positive, default=5, help="steps before any is timed (default: 5)")
    add("--rounds", type=positive, default=7, help="turns; the median is shown (default: 7)")
    add("--threads", type=positive, default=1, help="torch's threads in each rank (default: 1)")
    add("--json", type=Path, metavar="FILE", help="write the results")
    options = parser.parse_args()
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"cannot write a file at {options.json}")
    if options.device == "cuda" and max(options.ranks) > torch.cuda.device_count():
        parser.error(
            f"{max(options.ranks)} ranks need as many GPUs, not {torch.cuda.device_count()}"
        )
    chosen = options.backends or [*BACKENDS[options.device], *STOCK_SETTINGS]
    options.backends = list(dict.fromkeys(chosen))
    return options


def make_step(
    model: nn.Module,
    inputs: torch.Tensor,
    targets: torch.Tensor,
    after_backward: Callable[[], object] | None,
) -> Callable[[], None]:
    """Return a function that makes one step of SGD."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()  # type: ignore[no-untyped-call]
        if after_backward:
            after_backward()
        optimizer.step()

    return step


def wait_for_gpu() -> None:
    """Return once the GPU, if one is in use, has done what was queued."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def time_steps(step: Callable[[], None], count: int, control: ddpffi.ProcessGroup) -> float:
    """Return the seconds that a step takes on the slowest rank."""
    step()  # Untimed, to bring the model back into the caches.
    wait_for_gpu()
    control.barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait_for_gpu()
    seconds = torch.tensor((time.perf_counter() - start) / count, dtype=torch.float64)
    control.all_reduce(seconds, ddpffi.ReduceOp.MAX)
    return float(seconds)


def check_in_step(name: str, model: nn.Module, control: ddpffi.ProcessGroup) -> None:
    """Raise unless this rank's weights are rank 0's, which they are if gradients were averaged."""
    mine = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    first = mine.clone()
    control.broadcast(first, 0)
    if not torch.equal(mine, first):
        raise RuntimeError(f"with {name}, the ranks' weights differ or are not numbers")


def measure(
    architecture: str,
    batch_size: int,
    groups: dict[str, ddpffi.ProcessGroup],
    options: argparse.Namespace,
) -> dict[str, list[float]]:
    """Return each backend's seconds a step in each round."""
    control = groups["auto"]
    torch.manual_seed(0)
    network = ARCHITECTURES[architecture].make().to(options.device)
    torch.manual_seed(1 + control.rank)
    inputs = torch.randn(
        batch_size, *ARCHITECTURES[architecture].sample_shape, device=options.device
    )
    targets = torch.randn_like(network(inputs))

    with contextlib.ExitStack() as cleanup:
        models: dict[str, nn.Module] = {}
        for name in options.backends:
            own = copy.deepcopy(network)
            if name in STOCK_SETTINGS:
                models[name] = nn.parallel.DistributedDataParallel(own, **STOCK_SETTINGS[name])
            else:
                wrapped = ddpffi.DistributedDataParallel(
                    own, process_group=groups[name], gradient_as_bucket_view=name.endswith(VIEW)
                )
                models[name] = cleanup.enter_context(wrapped)
        steps = {
            name: make_step(model, inputs, targets, control.barrier if name == BARRIER else None)
            for name, model in {BASELINE: network, BARRIER: network, **models}.items()
        }
        warm = {name: time_steps(step, options.warmup, control) for name, step in steps.items()}
        counts = {name: options.steps or max(3, round(0.2 / warm[name])) for name in steps}

        times: dict[str, list[float]] = {name: [] for name in steps}
        order = list(steps)
        for _ in range(options.rounds):
            for name in order:
                times[name].append(time_steps(steps[name], counts[name], control))
            order = order[1:] + order[:1]
        for name, model in models.items():
            check_in_step(name, model, control)
    return times


def report(case: dict[str, Any], times: dict[str, list[float]]) -> list[dict[str, Any]]:
    """Print the table of one case, and return its rows."""
    medians = {name: statistics.median(rounds) for name, rounds in times.items()}
    best_stock = min(medians.keys() & STOCK_SETTINGS, key=medians.__getitem__, default=None)
    print("\n{model}, batch {batch_size} on each of {ranks} ranks".format(**case))
    print(f"  {'backend':<14}{'step (ms)':>10}{'samples/s':>12}{'efficiency':>12}")
    rows = []
    for name, seconds in medians.items():
        rate, efficiency = case["batch_size"] * case["ranks"] / seconds, medians[BASELINE] / seconds
        note = "  best of stock" if name == best_stock else ""
        print(
            f"  {name:<14}{seconds * 1e3:>10.3f}{rate:>12,.0f}{efficiency:>12.3f}{note}", flush=True
        )
        rows.append(
            {
                **case,
                "backend": name,
                "step_seconds": seconds,
                "round_step_seconds": times[name],
                "samples_per_second": rate,
                "efficiency": efficiency,
                "best_of_stock": name == best_stock,
            }
        )
    return rows


def run_rank(
    rank: int, size: int, folder: Path, options: argparse.Namespace
) -> list[dict[str, Any]]:
    """Measure every case at one group size. Rank 0 returns the rows."""
    torch.set_num_threads(options.threads)
    if options.device == "cuda":
        torch.cuda.set_device(rank)
    rows = []
    with contextlib.ExitStack() as cleanup:
        store = cleanup.enter_context(ddpffi.FileStore(str(folder / "ddpffi"), size))
        groups = {
            name: cleanup.enter_context(
                ddpffi.ProcessGroup(store, rank, size, backend=name.removesuffix(VIEW))
            )
            for name in ["auto", *options.backends]
            if name not in STOCK_SETTINGS
        }
        backend, address = BACKENDS[options.device][-1], (folder / "stock").as_uri()
        stock.init_process_group(backend, address, rank=rank, world_size=size)
        cleanup.callback(stock.destroy_process_group)
        for model in options.models:
            for batch_size in options.batch_sizes or [ARCHITECTURES[model].batch_size]:
                times = measure(model, batch_size, groups, options)
                if rank == 0:
                    rows += report({"model": model, "batch_size": batch_size, "ranks": size}, times)
    return rows


def main() -> int:
    """Run the benchmark."""
    options = parse_options()
    print(f"torch {torch.__version__}, median of {options.rounds} interleaved rounds", flush=True)
    rows = []
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            rows += ddpffi.spawn(run_rank, (size, Path(folder), options), nprocs=size)[0]
    if options.json:
        document = {"torch": torch.__version__, "threads": options.threads, "results": rows}
        options.json.write_text(json.dumps(document, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
