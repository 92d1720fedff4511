"""What a reduction should give, worked out by plain torch in one process."""

import functools
from collections.abc import Callable, Sequence

import torch

from ddpffi.reduce_op import ReduceOp
from ddpffi.testing._values import COMPLEXES, FLOATS, INTEGERS, bytes_of

_BITWISE = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
_ORDERING = (ReduceOp.MIN, ReduceOp.MAX)
_COMBINE: dict[ReduceOp, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
_Factors = Sequence[float] | None


def is_reducible(dtype: torch.dtype, op: ReduceOp) -> bool:
    """Return whether `op` has a meaning for `dtype`."""
    if dtype is torch.bool:
        return op not in (ReduceOp.AVG, ReduceOp.PREMUL_SUM)
    if dtype in COMPLEXES:
        return op not in _BITWISE + _ORDERING
    return dtype in INTEGERS or (dtype in FLOATS and op not in _BITWISE)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in INTEGERS:
        return tensor.to(torch.int64)
    if tensor.dtype is torch.bool:
        return tensor
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _fold(terms: list[torch.Tensor], op: ReduceOp, factors: _Factors) -> torch.Tensor:
    if op is ReduceOp.PREMUL_SUM:
        number = int if terms[0].dtype is torch.int64 else float
        terms = [term * number(factor) for term, factor in zip(terms, factors or (), strict=True)]
    total = functools.reduce(_COMBINE.get(op, torch.add), terms)
    return total / len(terms) if op is ReduceOp.AVG else total


def _integer_mean(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first, count = tensors[0], len(tensors)
    if first.itemsize < 8:
        total = _fold([_widen(tensor) for tensor in tensors], ReduceOp.SUM, None)
        return total.div(count, rounding_mode="trunc").to(first.dtype)
    totals = map(sum, zip(*(tensor.reshape(-1).tolist() for tensor in tensors), strict=True))
    means = [total // count if total > 0 else -(-total // count) for total in totals]
    return torch.tensor(means, dtype=first.dtype).reshape(first.shape)


def expected_reduction(
    tensors: Sequence[torch.Tensor], op: ReduceOp = ReduceOp.SUM, factors: _Factors = None
) -> torch.Tensor:
    """Reduce `tensors`, floats in double precision. `PREMUL_SUM` needs a factor for each."""
    dtype = tensors[0].dtype
    if not is_reducible(dtype, op):
        raise ValueError(f"{op.name} is not defined for {dtype}")
    if op is ReduceOp.AVG and dtype in INTEGERS:
        return _integer_mean(tensors)
    terms = [_widen(tensor) for tensor in tensors]
    if op in _ORDERING and dtype is torch.uint64:
        # Flipping the top bit makes signed comparison order unsigned numbers.
        return (_fold([term ^ -(2**63) for term in terms], op, None) ^ -(2**63)).to(dtype)
    return _fold(terms, op, factors).to(dtype, copy=True)


def _differences(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor | None:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{each.dtype}{list(each.shape)}" for each in (actual, expected))
        raise AssertionError(f"expected {wanted}, but found {found}")
    ours, theirs = bytes_of(actual), bytes_of(expected)
    if torch.equal(ours, theirs):
        return None
    differs = (ours != theirs).any(-1)
    return differs & ~(actual.isnan() & expected.isnan()) if actual.dtype in FLOATS else differs


def _require_none(wrong: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if wrong.any():
        index = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; at {index}, "
            f"expected {expected[index].item()} but found {actual[index].item()}"
        )


def assert_same(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Require equal dtypes, shapes and bits. Any NaN counts as equal to any other."""
    if (wrong := _differences(actual, expected)) is not None:
        _require_none(wrong, actual, expected)


def assert_reduced(
    actual: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    op: ReduceOp = ReduceOp.SUM,
    factors: _Factors = None,
) -> None:
    """Require `actual` to be the reduction of `tensors`.

    A float sum or product may be off by what any order of its terms can lose, in float32 for the
    half types. All else must be exact.
    """
    expected = expected_reduction(tensors, op, factors)
    if (wrong := _differences(actual, expected)) is None:
        return
    if op in _ORDERING:
        wrong &= actual != expected
    elif actual.dtype in FLOATS + COMPLEXES:
        terms = [_widen(tensor) for tensor in tensors]
        exact, stored = _fold(terms, op, factors), torch.finfo(actual.dtype)
        scale = _fold([term.abs() for term in terms], op, [abs(f) for f in factors or ()])
        accumulated = 2 * len(terms) * min(stored.eps, torch.finfo(torch.float32).eps) * scale
        allowed = accumulated + stored.eps / 2 * (exact.abs() + 2 * stored.smallest_normal)
        wrong &= ~(exact.isfinite() & ((_widen(actual) - exact).abs() <= allowed))
    _require_none(wrong, actual, expected)
