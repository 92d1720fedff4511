"""An endless mix of calls whose results every rank can work out alone."""

import random
from collections.abc import Callable
from contextlib import ExitStack

import torch

from ddpffi.parallel import DistributedDataParallel
from ddpffi.process_group import ProcessGroup

# Element counts, from an inline payload to more than the staging and socket buffers hold.
_COUNTS = (1, 1_000, 1_000, 40_000, 300_000, 1_500_000)
_PATTERN = (torch.arange(max(_COUNTS), dtype=torch.int32) % 251).float()
_FEATURES = 64


class WrongResultError(Exception):
    """A call returned, but with the wrong values."""


class Workload:
    """Makes the same calls on every rank. Whatever it opens is closed by `resources`."""

    def __init__(self, group: ProcessGroup, seed: int, resources: ExitStack) -> None:
        self._whole = group
        self._rng = random.Random(seed)
        self._resources = resources
        self._model: DistributedDataParallel | None = None
        self._step = 0
        self.group = group
        """The group of the call in progress."""
        self.outputs: list[torch.Tensor] = []
        """What the blocking call in progress writes to."""

    def step(self) -> None:
        """Make the next call, and check its result."""
        self._step += 1
        self.outputs = []
        calls: list[Callable[[int], None]] = [
            self._all_reduce,
            self._all_reduce_shared,
            self._broadcast,
            self._all_gather,
            self._reduce_scatter,
            self._all_to_all,
            self._overlapped,
            self._exchange,
            self._subgroup,
            self._train,
        ]
        self._rng.choice(calls)(self._rng.choice(_COUNTS))

    def _values(self, rank: int, count: int) -> torch.Tensor:
        return _PATTERN[:count] + (rank * 1000 + self._step % 1000)

    def _total(self, count: int) -> torch.Tensor:
        size = self.group.size
        return self._values(0, count) * size + 1000 * sum(range(size))

    def _output(self, tensor: torch.Tensor) -> torch.Tensor:
        self.outputs = [tensor]
        return tensor

    def _expect(self, call: str, found: torch.Tensor | None, expected: torch.Tensor) -> None:
        if found is None or not torch.equal(found, expected):
            raise WrongResultError(f"{call} of {expected.numel()} elements in step {self._step}")

    def _all_reduce(self, count: int) -> None:
        tensor = self._output(self._values(self.group.rank, count))
        self.group.all_reduce(tensor)
        self._expect("all_reduce", tensor, self._total(count))

    def _all_reduce_shared(self, count: int) -> None:
        tensor = self.group.empty(count).copy_(self._values(self.group.rank, count))
        self.group.all_reduce(tensor)
        self._expect("all_reduce in shared memory", tensor, self._total(count))

    def _broadcast(self, count: int) -> None:
        root = self._rng.randrange(self.group.size)
        tensor = self._output(self._values(self.group.rank, count))
        self.group.broadcast(tensor, root)
        self._expect("broadcast", tensor, self._values(root, count))

    def _all_gather(self, count: int) -> None:
        size = self.group.size
        count = -(-count // size)
        output = self._output(torch.empty(size * count))
        self.group.all_gather_into_tensor(output, self._values(self.group.rank, count))
        self._expect("all_gather", output, torch.cat([self._values(r, count) for r in range(size)]))

    def _reduce_scatter(self, count: int) -> None:
        rank, size = self.group.rank, self.group.size
        part = max(1, count // size)
        output = self._output(torch.empty(part))
        self.group.reduce_scatter_tensor(output, self._values(rank, part * size))
        self._expect("reduce_scatter", output, self._total(part * size).view(size, part)[rank])

    def _all_to_all(self, count: int) -> None:
        rank, size = self.group.rank, self.group.size
        part = max(1, count // size)
        output = self._output(torch.empty(part * size))
        self.group.all_to_all_single(output, self._values(rank, part * size))
        parts = [self._values(peer, part * size).view(size, part)[rank] for peer in range(size)]
        self._expect("all_to_all", output, torch.cat(parts))

    def _overlapped(self, count: int) -> None:
        tensors = [self._values(self.group.rank, count) for _ in range(2)]
        pending = [self.group.all_reduce(tensor, async_op=True) for tensor in tensors]
        self.group.barrier()
        for work, tensor in zip(pending, tensors, strict=True):
            assert work is not None
            work.wait()
            self._expect("asynchronous all_reduce", tensor, self._total(count))

    def _exchange(self, count: int) -> None:
        rank = self.group.rank
        mine = self._values(rank, count)
        received = {peer: torch.empty(count) for peer in range(self.group.size) if peer != rank}
        pending = [self.group.irecv(tensor, peer) for peer, tensor in received.items()]
        pending += [self.group.isend(mine, peer) for peer in received]
        for work in pending:
            work.wait()
        for peer, tensor in received.items():
            self._expect("recv", tensor, self._values(peer, count))

    def _subgroup(self, count: int) -> None:
        size = self.group.size
        members = self._rng.sample(range(size), self._rng.randint(2, size))
        subgroup = self.group.new_group(members)
        if subgroup is not None:
            self.group = self._resources.enter_context(subgroup)
            self._all_reduce(count)
            self.group = self._whole
            subgroup.close()

    def _train(self, _: int) -> None:
        if self._model is None:
            layers = [torch.nn.Linear(_FEATURES, _FEATURES, bias=False) for _ in range(3)]
            for layer in layers:
                torch.nn.init.eye_(layer.weight)
            # A bucket for each layer, so that some are in flight while backward goes on.
            model = DistributedDataParallel(
                torch.nn.Sequential(*layers), process_group=self.group, bucket_cap_mb=0.01
            )
            self._model = self._resources.enter_context(model)
        self._model.zero_grad()
        self._model(self._values(self.group.rank, _FEATURES)).sum().backward()
        mean = (self._total(_FEATURES) / self.group.size).expand(_FEATURES, _FEATURES)
        for parameter in self._model.parameters():
            gradient = parameter.grad
            rounded = gradient if gradient is None else gradient.round()
            self._expect("the gradient", rounded, mean)
