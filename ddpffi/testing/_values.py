"""Seeded tensors, and the many ways in which one can lie in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ddpffi._core.tensors import TensorLike

INTEGERS = (
    *(torch.int32, torch.int64, torch.int8, torch.int16),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
COMPLEXES = (torch.complex64, torch.complex128, torch.complex32)
#: The dtypes that can be reduced, and two that can only be moved.
DTYPES = (*FLOATS, *INTEGERS, torch.bool, *COMPLEXES, torch.float8_e4m3fn, torch.float8_e5m2)

_NOT_IN_NUMPY = (torch.bfloat16, torch.complex32, torch.float8_e4m3fn, torch.float8_e5m2)
_NEGATABLE = (*FLOATS, *COMPLEXES[:2], *INTEGERS[:5])
_GUARD_BYTES = 64
_GUARD_VALUE = 0xA5


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values as uint8, with a last axis for the bytes of an element."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).reshape(*tensor.shape, tensor.itemsize)


def random_tensor(
    shape: Sequence[int], dtype: torch.dtype, seed: int, *, special: bool = False
) -> torch.Tensor:
    """Return values that depend on the arguments alone, so that any rank can know any other's.

    Integers cover their whole range, and floats lie near zero. With `special`, about a quarter of
    a real float's values are NaN, infinite or a signed zero.
    """
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape)
    if dtype is torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype in COMPLEXES:
        parts = random_tensor((count * 2,), dtype.to_real(), seed)
        return parts.view(dtype).reshape(shape)
    if dtype not in FLOATS:
        words = torch.empty(count * dtype.itemsize // 8 + 2, dtype=torch.int64)
        return words.random_(-(2**63), None, generator=generator).view(dtype)[:count].reshape(shape)
    values = torch.empty(shape, dtype=torch.promote_types(dtype, torch.float32))
    values.uniform_(-4, 4, generator=generator)
    if special:
        choices = torch.randint(20, tuple(shape), generator=generator)
        for choice, value in enumerate([math.nan, math.inf, -math.inf, 0.0, -0.0]):
            values.masked_fill_(choices == choice, value)
    return values.to(dtype)


@dataclass(frozen=True)
class Layout:
    """How a tensor of any shape and dtype lies in memory. The default is dense and row-major.

    The tuples repeat over the axes, and a setting that a dtype does not support is ignored.
    """

    #: Axes with lower numbers are further out in memory.
    order: tuple[int, ...] = (0,)
    #: As in the slice `::step`. A negative step needs `numpy`.
    steps: tuple[int, ...] = (1,)
    #: Unused elements after each run of an axis.
    gaps: tuple[int, ...] = (0,)
    #: Bytes past an aligned address. One that is no multiple of the item size misaligns.
    offset: int = 0
    #: Whether it is a lazily conjugated or negated view.
    conj: bool = False
    neg: bool = False
    #: Whether it is a NumPy array, which has no lazy views.
    numpy: bool = False

    def strides(self, shape: Sequence[int]) -> tuple[list[int], int]:
        """Return the strides for `shape` without their signs, and the elements that they span."""
        strides, span = [0] * len(shape), 1
        for axis in sorted(range(len(shape)), key=lambda axis: (-_at(self.order, axis), -axis)):
            strides[axis] = span * abs(_at(self.steps, axis))
            span = strides[axis] * max(shape[axis], 1) + _at(self.gaps, axis)
        return strides, span


def _at(numbers: tuple[int, ...], axis: int) -> int:
    return numbers[axis % len(numbers)]


class Guarded:
    """A copy of `values` in some layout, with guard bytes around and between its elements.

    It is on the device of `values`. On a GPU it is always a torch tensor, and aligned.
    """

    def __init__(self, values: torch.Tensor, layout: Layout | None = None) -> None:
        layout = layout or Layout()
        dtype, shape, size = values.dtype, values.shape, values.itemsize
        as_array = layout.numpy and values.is_cpu and dtype not in _NOT_IN_NUMPY
        self._dtype = dtype
        self._conj = layout.conj and not as_array and dtype in COMPLEXES[:2]
        self._neg = layout.neg and not as_array and dtype in _NEGATABLE
        self._flips = [a for a in range(len(shape)) if as_array and _at(layout.steps, a) < 0]

        strides, span = layout.strides(shape)
        start = _GUARD_BYTES + (layout.offset if values.is_cpu else layout.offset // size * size)
        end = start + span * size
        self._memory = values.new_full((end + _GUARD_BYTES,), _GUARD_VALUE, dtype=torch.uint8)
        self._geometry = (*shape, size), (*(stride * size for stride in strides), 1), start
        stored = bytes_of(self._lazy(values)).flip(self._flips)
        self._memory.as_strided(*self._geometry).copy_(stored)

        storage = self._memory.untyped_storage()[start:end]
        tensor = self._lazy(values.new_empty(0).set_(storage, 0, shape, strides))
        #: What to pass to the code under test.
        self.tensor: TensorLike = tensor
        if as_array:
            steps = [-1 if axis in self._flips else 1 for axis in range(len(shape))]
            array: TensorLike = tensor.numpy()
            self.tensor = array[(*(slice(None, None, step) for step in steps), ...)]

    def values(self) -> torch.Tensor:
        """Return a dense copy on the CPU. Raises `AssertionError` if a guard changed."""
        memory = self._memory.to("cpu", copy=True)
        elements = memory.as_strided(*self._geometry)
        stored = bytes_of(elements.flip(self._flips)).reshape(-1).view(self._dtype)
        elements.fill_(_GUARD_VALUE)
        if not torch.equal(memory, torch.full_like(memory, _GUARD_VALUE)):
            first = int((memory != _GUARD_VALUE).nonzero()[0]) - self._geometry[2]
            raise AssertionError(f"a byte outside the tensor was written, at offset {first}")
        return self._lazy(stored.reshape(elements.shape[:-1])).resolve_conj().resolve_neg()

    def _lazy(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.conj() if self._conj else tensor
        return torch._neg_view(tensor) if self._neg else tensor
