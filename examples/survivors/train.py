"""Keeps training when workers are killed: the survivors form a smaller group and go on."""

import argparse
import itertools
import json
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch import nn

import ddpffi

BATCH_SIZE = 96
# A worker that dies before it has come to a meeting can only be noticed by this running out.
MEETING_SECONDS = 30


def new_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    """Return the untrained model and its optimizer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a step's inputs and targets, which are the same however many workers share them."""
    inputs = torch.randn(BATCH_SIZE, 8, generator=torch.Generator().manual_seed(step))
    return inputs, inputs.sin().mean(dim=1, keepdim=True)


class Worker:
    """A process's training state, which outlives each group that it is a rank of."""

    def __init__(self, name: int, args: argparse.Namespace) -> None:
        self.name, self.args = name, args
        self.model, self.optimizer = new_model()
        self.step = 0

    def run(self, store: ddpffi.Store) -> None:
        """Train in one group after another, until the last step."""
        for generation in itertools.count():
            members = json.loads(store.get(f"members/{generation}"))
            try:
                with (
                    ddpffi.PrefixStore(f"group/{generation}", store) as keys,
                    ddpffi.ProcessGroup(
                        keys,
                        members.index(self.name),
                        len(members),
                        self.args.backend,
                        MEETING_SECONDS,
                    ) as group,
                ):
                    self.catch_up(group)
                    if group.rank == 0:
                        print(f"step {self.step}: training on workers {members}", flush=True)
                    self.train(group)
                    return
            except (ddpffi.PeerLostError, ddpffi.TimeoutError) as error:
                print(f"step {self.step}: worker {self.name} saw that {error}", flush=True)

    def catch_up(self, group: ddpffi.ProcessGroup) -> None:
        """Take the newest state: some survivors may have finished the step that failed others."""
        steps = [0] * group.size
        group.all_gather_object(steps, self.step)
        state = [self.model.state_dict(), self.optimizer.state_dict()]
        group.broadcast_object_list(state, src=steps.index(max(steps)))
        self.model.load_state_dict(state[0])
        self.optimizer.load_state_dict(state[1])
        self.step = max(steps)

    def train(self, group: ddpffi.ProcessGroup) -> None:
        """Take the remaining steps. One whose backward raises leaves the state as it was."""
        with ddpffi.DistributedDataParallel(self.model, process_group=group) as model:
            while self.step < self.args.steps:
                if [self.name, self.step] in self.args.kill:
                    os.kill(os.getpid(), signal.SIGKILL)
                inputs, targets = (whole[group.rank :: group.size] for whole in batch(self.step))
                self.optimizer.zero_grad()
                loss = (model(inputs) - targets).square().sum() * group.size / BATCH_SIZE
                loss.backward()
                self.optimizer.step()
                self.step += 1
        if group.rank == 0:
            inputs, targets = batch(self.step)
            loss = nn.functional.mse_loss(self.model(inputs), targets)
            print(f"step {self.step}: finished with loss {loss.item():.4f}", flush=True)
            if self.args.save:
                torch.save(self.model.state_dict(), self.args.save)


def work(worker: Worker, port: int) -> None:
    """Be one worker."""
    with ddpffi.TCPStore("127.0.0.1", port) as store:
        worker.run(store)


def supervise(args: argparse.Namespace) -> bool:
    """Host the store, list the living workers whenever one ends, and return whether any finished.

    No worker hosts the store, so any of them may die.
    """
    finished = False
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as store:
        fork = multiprocessing.get_context("fork")
        living = {
            name: fork.Process(target=work, args=(Worker(name, args), store.port), daemon=True)
            for name in range(args.workers)
        }
        for name, process in living.items():
            process.start()
            print(f"worker {name} is process {process.pid}", flush=True)
        generation = 0
        while living:
            store.set(f"members/{generation}", json.dumps(list(living)))
            generation += 1
            ended = wait([process.sentinel for process in living.values()])
            for name in [name for name in living if living[name].sentinel in ended]:
                process = living.pop(name)
                process.join()
                finished = finished or process.exitcode == 0
    return finished


def main() -> None:
    """Read the command line, and train."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--backend", default="auto", choices=["auto", "shm", "gloo"])
    parser.add_argument(
        "--kill",
        type=int,
        nargs=2,
        action="append",
        default=[],
        metavar=("WORKER", "STEP"),
        help="have a worker send itself SIGKILL at a step; may be repeated",
    )
    parser.add_argument("--save", type=Path, help="where to write the trained parameters")
    # Before any fork, which would lose a pool of threads.
    torch.set_num_threads(1)
    if not supervise(parser.parse_args()):
        sys.exit("no worker survived")


if __name__ == "__main__":
    main()
