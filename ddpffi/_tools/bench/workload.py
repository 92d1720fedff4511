"""The data of a case, and what a correct call makes of it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ddpffi._tools.bench.plan import SUMS_IN_PLACE, Case

# A prime, so that data in the wrong place does not happen to look right.
_PATTERN_LENGTH = 1009

Allocator = Callable[[int, torch.dtype], torch.Tensor]


class Call(NamedTuple):
    """A collective, ready to be made."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    # Puts the result in the output, if the call itself does not. It is not timed.
    deliver: Callable[[], object] = int
    # How far a compressed result may be from the exact one, as a part of the largest value.
    tolerance: float = 0


class Buffers(NamedTuple):
    """A call's tensors, which are one and the same if it works in place."""

    output: torch.Tensor
    source: torch.Tensor


class Workload:
    """One rank's input for a case, and the output that plain torch computes for it."""

    def __init__(self, case: Case, rank: int) -> None:
        self._case = case
        self._dtype: torch.dtype = getattr(torch, case.dtype)
        self._input = self._input_of(rank)
        inputs = (self._input_of(source) for source in range(case.ranks))
        if case.collective in ("reduce_scatter", "all_to_all"):
            inputs = (each.chunk(case.ranks)[rank].clone() for each in inputs)
        self._expected = next(inputs)
        if case.collective == "ping_pong":
            # Each even rank's values go to the next rank, and come back.
            self._expected = self._input_of(rank - rank % 2)
        elif case.collective in (*SUMS_IN_PLACE, "reduce_scatter"):
            for each in inputs:
                self._expected += each
        elif case.collective in ("all_gather", "all_to_all"):
            self._expected = torch.cat([self._expected, *inputs])

    def allocate(self, allocator: Allocator) -> Buffers:
        """Return buffers for the case."""
        source = self._in_layout(allocator, len(self._input))
        if self._case.collective in (*SUMS_IN_PLACE, "broadcast", "barrier", "ping_pong"):
            return Buffers(source, source)
        return Buffers(self._in_layout(allocator, len(self._expected)), source)

    def _in_layout(self, allocator: Allocator, count: int) -> torch.Tensor:
        case = self._case
        if case.layout == "strided":
            return allocator(2 * count, self._dtype)[::2]
        if case.layout == "transposed":
            # About square, with whole rows for each rank.
            part = math.gcd(case.elements, case.elements // case.ranks)
            columns = math.gcd(part, 1 << part.bit_length() // 2)
            return allocator(count, self._dtype).view(columns, -1).t()
        return allocator(count, self._dtype)

    def is_correct(self, buffers: Buffers, call: Call) -> bool:
        """Make the call once and check it. The buffers are left fit for any number of calls."""
        buffers.output.fill_(127)
        buffers.source.copy_(self._input.view(buffers.source.shape))
        call.function(*call.arguments)
        call.deliver()
        output = buffers.output.flatten()
        correct = torch.equal(output, self._expected)
        if call.tolerance:
            error = (output - self._expected).abs().max()
            correct = bool(error <= call.tolerance * self._expected.max())
        if self._case.collective in SUMS_IN_PLACE:
            # Any other value would overflow when summed in place again and again.
            buffers.source.zero_()
        return correct

    def _input_of(self, rank: int) -> torch.Tensor:
        case = self._case
        count = case.elements // case.ranks if case.collective == "all_gather" else case.elements
        # Small whole numbers, whose sum is exact in every dtype and in any order.
        generator = torch.Generator().manual_seed(rank)
        pattern = torch.randint(
            1, 1 + max(1, 120 // case.ranks), (_PATTERN_LENGTH,), generator=generator
        )
        return pattern.to(self._dtype).repeat(count // _PATTERN_LENGTH + 1)[:count]
