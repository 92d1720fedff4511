"""How a reduction combines the ranks' values."""

from dataclasses import dataclass
from enum import IntEnum
from typing import SupportsFloat


@dataclass(frozen=True)
class PremulSum:
    """`ReduceOp.PREMUL_SUM` with this rank's factor."""

    factor: float


class ReduceOp(IntEnum):
    """A reduction. `PREMUL_SUM` takes this rank's factor: `ReduceOp.PREMUL_SUM(0.5)`.

    Integers wrap around, and their `AVG` is the exact mean rounded toward zero. `MIN` and `MAX`
    give NaN if any value is NaN. `AVG` divides by the number of ranks times the number of local
    replicas. For integers, the factor of `PREMUL_SUM` must be a whole number. Calls also accept
    torch.distributed's `ReduceOp`.
    """

    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7
    PREMUL_SUM = 8

    def __call__(self, factor: SupportsFloat) -> PremulSum:
        """Return `PREMUL_SUM` with a factor."""
        if self is not ReduceOp.PREMUL_SUM:
            raise TypeError(f"ReduceOp.{self.name} takes no factor")
        return PremulSum(float(factor))
