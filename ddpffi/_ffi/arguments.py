"""Converting the arguments of one call on a group."""

from collections.abc import Sequence
from functools import partial
from types import TracebackType
from typing import Any, TypeAlias

from ddpffi._ffi.calls import CData, Timeout, check, new_options, result, to_int64, to_milliseconds
from ddpffi._ffi.native import ffi, lib
from ddpffi._ffi.resource import Resource
from ddpffi._ffi.tensors import TensorLike, describe_all
from ddpffi.errors import InvalidArgumentError
from ddpffi.reduce_op import PremulSum, ReduceOp
from ddpffi.work import Work

AnyReduceOp: TypeAlias = ReduceOp | PremulSum


class Arguments:
    """Collects a C function's arguments in order.

    Convert them inside `with`: if that raises, the peers are told and do not wait. `refuse` is the
    C function that tells them, and `place` its arguments between the group and the reason.
    """

    def __init__(self, group: Resource, refuse: Any = lib.PG_refuse, *place: int) -> None:
        self._group = group
        self._refuse = partial(refuse, group.handle, *place)
        self._values: list[object] = [group.handle]
        self._borrowed: list[object] = []
        self._outputs: list[TensorLike] = []
        self._options: dict[str, object] = {}

    def __enter__(self) -> "Arguments":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Exception):
            reason = str(error).replace("\0", " ").encode(errors="replace")
            lib.Error_Free(self._refuse(reason))

    def input(self, tensor: TensorLike) -> None:
        self._values.append(describe_all([tensor], self._borrowed))

    def inputs(self, tensors: Sequence[TensorLike]) -> None:
        self._values += describe_all(tensors, self._borrowed), len(tensors)

    def output(self, tensor: TensorLike) -> None:
        self.input(tensor)
        self._outputs.append(tensor)

    def outputs(self, tensors: Sequence[TensorLike]) -> None:
        self.inputs(tensors)
        self._outputs.extend(tensors)

    def replicas(self, tensors: TensorLike | Sequence[TensorLike]) -> None:
        self.outputs(tensors if isinstance(tensors, list | tuple) else [tensors])

    def number(self, value: int, name: str) -> None:
        self._values.append(to_int64(value, name))

    def numbers(self, values: Sequence[int] | None, name: str) -> None:
        numbers = [to_int64(value, name) for value in (() if values is None else values)]
        self._values += numbers, len(numbers)

    def reduce_op(self, op: AnyReduceOp) -> None:
        # By name, so that torch.distributed's constants work too, and its objects that hold one.
        name = "PREMUL_SUM" if isinstance(op, PremulSum) else ""
        known = ReduceOp.__members__.get(getattr(getattr(op, "op", op), "name", name))
        if known is None:
            raise InvalidArgumentError(f"expected a ReduceOp, not {op!r}")
        if known is ReduceOp.PREMUL_SUM:
            if (factor := getattr(op, "factor", None)) is None:
                raise InvalidArgumentError("PREMUL_SUM needs a factor: ReduceOp.PREMUL_SUM(0.5)")
            self._options["premul_factor"] = float(factor)
        self._values.append(known)

    def options(self, timeout: Timeout, **fields: object) -> None:
        self._values.append(
            new_options(
                "DdpCallOptions", timeout_ms=to_milliseconds(timeout), **self._options, **fields
            )
        )

    def result(self, c_type: str, function: Any, *last: object) -> CData:
        """Call a function whose last parameter receives a `c_type`."""
        return result(c_type, function, *self._values, *last)

    def start(self, function: Any, *last: object) -> Work:
        call = partial(function, *self._values, *last)
        return Work(call, self._outputs, self._borrowed, self._group)

    def submit(self, function: Any, async_op: bool, *last: object) -> Work | None:
        if async_op:
            return self.start(function, *last)
        check(function(*self._values, *last, ffi.NULL))
        return None
