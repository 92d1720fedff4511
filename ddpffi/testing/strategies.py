"""Hypothesis strategies for arguments and faults. All shrink toward the plainest case."""

from collections.abc import Iterable
from typing import Any

import torch
from hypothesis import strategies as st

from ddpffi import errors
from ddpffi.reduce_op import ReduceOp
from ddpffi.testing._faults import KINDS, Fault, FaultKind
from ddpffi.testing._oracle import is_reducible
from ddpffi.testing._values import DTYPES, Layout


def dtypes(op: ReduceOp | None = None) -> st.SearchStrategy[torch.dtype]:
    """Draw a dtype that `op` can reduce, or any dtype."""
    return st.sampled_from([dtype for dtype in DTYPES if op is None or is_reducible(dtype, op)])


def reduce_ops(dtype: torch.dtype | None = None) -> st.SearchStrategy[ReduceOp]:
    """Draw an operation that can reduce `dtype`, or any. `PREMUL_SUM` comes without its factor."""
    return st.sampled_from([op for op in ReduceOp if dtype is None or is_reducible(dtype, op)])


def shapes(max_dims: int = 4, max_side: int = 6) -> st.SearchStrategy[tuple[int, ...]]:
    """Draw a shape. Now and then it is empty, or has no dimensions."""
    sides = [*range(1, max_side + 1)] * 3 + [0]
    return st.lists(st.sampled_from(sides), max_size=max_dims).map(tuple)


def layouts(*, numpy: bool = False) -> st.SearchStrategy[Layout]:
    """Draw a `Layout`. With `numpy`, some are NumPy arrays, whose strides may be negative."""

    def per_axis(*choices: int) -> st.SearchStrategy[tuple[int, ...]]:
        return st.lists(st.sampled_from(choices), min_size=1, max_size=3).map(tuple)

    offsets = st.sampled_from([0, 16, 8, 4, 2, 1, 3])
    seldom = st.sampled_from([False, False, False, True])
    arrays = st.booleans() if numpy else st.just(False)
    steps = per_axis(1, 2, 3, *([-1, -2] if numpy else []))
    return st.one_of(
        st.just(Layout()),
        st.builds(Layout, offset=offsets, conj=seldom, neg=seldom, numpy=arrays),
        st.builds(
            Layout, per_axis(0, 1, 2), steps, per_axis(0, 1), offsets, seldom, seldom, arrays
        ),
    )


def faults(ranks: int, calls: int, kinds: Iterable[FaultKind] = KINDS) -> st.SearchStrategy[Fault]:
    """Draw a `Fault` for one of the first `ranks` ranks, before one of its first `calls` calls.

    It shrinks toward the first call, the lowest rank and the first of `kinds`.
    """
    listed: list[Any] = [kinds] if isinstance(kinds, str) else list(kinds)
    if ranks < 1 or calls < 1 or not listed:
        raise errors.InvalidArgumentError("a fault needs at least one rank, one call and one kind")
    checked = [Fault(0, 1, kind).kind for kind in listed]
    # Hypothesis shrinks the earliest draw first.
    drawn = st.tuples(st.integers(1, calls), st.integers(0, ranks - 1), st.sampled_from(checked))
    return drawn.map(lambda each: Fault(rank=each[1], call=each[0], kind=each[2]))
