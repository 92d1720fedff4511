"""Compares the loss that training reaches with each hook, on two simulated hosts. Needs root.

usage: compression.py [SEEDS]
"""

import runpy
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import ddpffi
from ddpffi._tools.simulated_hosts import Host, simulated_hosts

MNIST = Path(__file__).parents[1] / "examples" / "mnist"
HOOKS = ("allreduce_hook", "int8_compress_hook", "int4_compress_hook")
CONTEXT = 64
# A model, its optimizer, the inputs and targets of all samples, a rank's batch size, and the steps.
Task = tuple[nn.Module, torch.optim.Optimizer, Tensor, Tensor, int, int]


class Transformer(nn.Module):
    """Predicts each next byte of a text."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(width, 256)

    def forward(self, text: Tensor) -> Tensor:
        """Return the logits, with the classes in dimension 1."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.layers(self.tokens(text) + self.positions.weight, mask, is_causal=True)
        logits: Tensor = self.head(hidden)
        return logits.transpose(1, 2)


def mnist() -> Task:
    """The MNIST example's network and digits."""
    sys.path.insert(0, str(MNIST))
    digits = runpy.run_path(str(MNIST / "digits.py"))
    images, labels = digits["load_bundled"]()[0].tensors
    model = runpy.run_path(str(MNIST / "network.py"))["make_network"]()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    return model, optimizer, digits["normalize"](images), labels, 32, 180


def transformer() -> Task:
    """A small language model, on the text of Python's own help."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    rows = text.unfold(0, CONTEXT + 1, CONTEXT)
    model = Transformer()
    return model, torch.optim.AdamW(model.parameters(), 3e-3), rows[:, :-1], rows[:, 1:], 8, 600


def losses(group: ddpffi.ProcessGroup, make: Callable[[], Task], hook: str) -> Iterator[Tensor]:
    """Train, and yield the mean loss of all ranks in each step."""
    model, optimizer, inputs, targets, batch_size, steps = make()
    with ddpffi.DistributedDataParallel(model, process_group=group) as ddp:
        ddp.register_comm_hook(None, getattr(ddpffi.comm_hooks, hook))
        for batch in torch.randint(len(inputs), (steps, batch_size)):
            optimizer.zero_grad()
            loss = cross_entropy(ddp(inputs[batch]), targets[batch])
            torch.autograd.backward(loss)
            optimizer.step()
            group.all_reduce(mean := loss.detach().clone(), ddpffi.ReduceOp.AVG)
            yield mean


def compare(rank: int, hosts: list[Host], seeds: int) -> None:
    """Print the mean loss over the last third of the steps, for each seed."""
    hosts[rank].enter()
    torch.set_num_threads(1)
    with ddpffi.ProcessGroup.from_url(f"tcp://{hosts[0].address}:29500", rank, 2) as group:
        for make in (mnist, transformer):
            for hook in HOOKS:
                finals = []
                for seed in range(seeds):
                    torch.manual_seed(2 * seed + rank)
                    steps = torch.stack(list(losses(group, make, hook)))
                    finals.append(float(steps[-len(steps) // 3 :].mean()))
                if rank == 0:
                    each = ", ".join(f"{final:.4f}" for final in finals)
                    print(f"{make.__name__} {hook}: {statistics.mean(finals):.4f} ({each})")


if __name__ == "__main__":
    with simulated_hosts(2) as made:
        count = int(sys.argv[1]) if sys.argv[1:] else 3
        ddpffi.spawn(compare, (made, count), nprocs=2, start_method="fork")
