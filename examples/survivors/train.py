"""Keeps training when ranks are killed, and takes in their replacements."""

import argparse
import os
import signal

import torch
from torch import nn

import ddpffi

BATCH_SIZE = 96


def new_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    """Return the untrained model and its optimizer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a step's inputs and targets, which are the same however many ranks share them."""
    inputs = torch.randn(BATCH_SIZE, 8, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.sin().mean(dim=1, keepdim=True)


def main() -> None:
    """Read the command line, and train."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--steps", type=int, default=200)
    add("--min-size", type=int, default=1, help="wait for replacements below so many ranks")
    add("--backend", default="auto", choices=["auto", "shm", "gloo"])
    add("--kill", type=int, nargs=2, action="append", default=[], metavar=("RANK", "STEP"))
    add("--save", help="where to write the trained parameters")
    args = parser.parse_args()

    model, optimizer = new_model()
    with ddpffi.ElasticJob(model, optimizer, min_size=args.min_size, backend=args.backend) as job:
        first_step, size = job.step, 0
        while job.step < args.steps:
            if job.rank == 0 and job.size != size:
                print(f"step {job.step}: training on {job.size} ranks", flush=True)
            size = job.size
            if job.step > first_step and [int(os.environ["RANK"]), job.step] in args.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            with job.attempt():
                inputs, targets = (whole[job.rank :: job.size] for whole in batch(job.step))
                optimizer.zero_grad()
                loss = (job.model(inputs) - targets).square().sum() * job.size / BATCH_SIZE
                loss.backward()
                optimizer.step()
        if job.rank == 0 and args.save:
            torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
