"""Times a kill until the next finished step: `--on-failure continue` beside a torchrun restart."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FATAL_STEP = 5
LAUNCHERS = {
    "ddpffi": ["ddpffi", "run", "--on-failure", "continue"],
    "torchrun": ["torch.distributed.run", "--standalone", "--max-restarts", "3"],
}


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, step: int, folder: Path) -> None:
    """Train, except that rank 1 dies once. Note the time of that, and of the step's end."""
    if step == FATAL_STEP and os.environ["RANK"] == "1" and not (folder / "killed").exists():
        (folder / "killed").write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    model(torch.randn(16, 512)).square().mean().backward()
    optimizer.step()
    if step == FATAL_STEP and os.environ["RANK"] == "0":
        (folder / "recovered").write_text(str(time.monotonic()))


def be_rank(launcher: str, folder: Path) -> None:
    """Train until the fatal step has been finished."""
    net = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    if launcher == "ddpffi":
        import ddpffi  # So that torchrun's ranks do not pay for it.

        with ddpffi.ElasticJob(net, optimizer) as job:
            while job.step <= FATAL_STEP:
                with job.attempt():
                    take_step(job.model, optimizer, job.step, folder)
        return

    # A store of its own for each restart, since Gloo would read the dead ranks' addresses.
    store = folder / f"store{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    first, checkpoint = 0, folder / "checkpoint"
    if checkpoint.exists():
        first, weights, momentum = torch.load(checkpoint)
        net.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    model = nn.parallel.DistributedDataParallel(net)
    for step in range(first, FATAL_STEP + 1):
        take_step(model, optimizer, step, folder)
        if rank == 0:
            torch.save([step + 1, net.state_dict(), optimizer.state_dict()], checkpoint)
        dist.barrier()
    dist.destroy_process_group()


def measure(launcher: str, ranks: int) -> float:
    """Run one job, and return the seconds that its recovery took."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", *LAUNCHERS[launcher], "--nproc-per-node", str(ranks)]
        command += [__file__, "--as-rank", launcher, folder]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stderr)
        killed, recovered = (float(Path(folder, n).read_text()) for n in ("killed", "recovered"))
        return recovered - killed


def main() -> None:
    """Read the command line, and print each launcher's median."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3, choices=range(2, 65), metavar="2..64")
    parser.add_argument("--runs", type=int, default=3, choices=range(1, 101), metavar="1..100")
    parser.add_argument("--as-rank", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank:
        be_rank(args.as_rank[0], Path(args.as_rank[1]))
        return
    for launcher in LAUNCHERS:
        times = [measure(launcher, args.ranks) for _ in range(args.runs)]
        print(f"{launcher}: median {statistics.median(times):.3f} s, worst {max(times):.3f} s")


if __name__ == "__main__":
    main()
