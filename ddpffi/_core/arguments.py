"""Converting the arguments of one call on a group. _calls.c does so for the calls on tensors."""

from collections.abc import Sequence
from types import TracebackType
from typing import Any, TypeAlias

from ddpffi._ffi.calls import CData, result, to_int64
from ddpffi._ffi.native import lib, quick
from ddpffi._ffi.resource import Resource
from ddpffi.errors import InvalidArgumentError
from ddpffi.reduce_op import PremulSum, ReduceOp

AnyReduceOp: TypeAlias = ReduceOp | PremulSum


def _to_reduce_op(op: AnyReduceOp) -> tuple[int, float]:
    # By name, so that torch.distributed's constants work too, and its objects that hold one.
    name = "PREMUL_SUM" if isinstance(op, PremulSum) else ""
    known = ReduceOp.__members__.get(getattr(getattr(op, "op", op), "name", name))
    if known is None:
        raise InvalidArgumentError(f"expected a ReduceOp, not {op!r}")
    if known is not ReduceOp.PREMUL_SUM:
        return known, 0
    if (factor := getattr(op, "factor", None)) is None:
        raise InvalidArgumentError("PREMUL_SUM needs a factor: ReduceOp.PREMUL_SUM(0.5)")
    return known, float(factor)


def refuse(group: Resource, error: object, sending: bool | None = None, *place: int) -> None:
    """Take the turn of a collective, or of a send or receive with this other rank and tag."""
    reason = (str(error) or type(error).__name__).replace("\0", " ").encode(errors="replace")
    function = {None: lib.PG_refuse, True: lib.PG_refuse_send, False: lib.PG_refuse_recv}[sending]
    lib.Error_Free(function(group.handle, *place, reason))


quick.connect(reduce_op_type=ReduceOp, to_reduce_op=_to_reduce_op, refuse=refuse)


class Arguments:
    """Collects a C function's arguments in order.

    Convert them inside `with`: if that raises, the peers are told and do not wait. `sending` and
    `place` are as for `refuse`.
    """

    def __init__(self, group: Resource, sending: bool | None = None, *place: int) -> None:
        self._group = group
        self._sending = sending
        self._place = place
        self._values: list[object] = [group.handle]

    def __enter__(self) -> "Arguments":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Exception):
            refuse(self._group, error, self._sending, *self._place)

    def number(self, value: int, name: str) -> None:
        self._values.append(to_int64(value, name))

    def numbers(self, values: Sequence[int] | None, name: str) -> None:
        numbers = [to_int64(value, name) for value in (() if values is None else values)]
        self._values += numbers, len(numbers)

    def result(self, c_type: str, function: Any, *last: object) -> CData:
        """Call a function whose last parameter receives a `c_type`."""
        return result(c_type, function, *self._values, *last)
