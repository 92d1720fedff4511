"""Converting the arguments of one call on a group. _calls.c does so for the calls on tensors."""

from typing import Protocol, TypeAlias

from ddpffi._core.calls import CData, Timeout, new_options, to_milliseconds, to_text
from ddpffi._core.native import ffi, lib, quick
from ddpffi._core.tensors import Device, device_index
from ddpffi.errors import InvalidArgumentError
from ddpffi.reduce_op import PremulSum, ReduceOp

AnyReduceOp: TypeAlias = ReduceOp | PremulSum


class HasHandle(Protocol):
    @property
    def handle(self) -> CData: ...


def _to_reduce_op(op: AnyReduceOp) -> tuple[int, float]:
    # Matching by name also accepts torch.distributed's constants, and its `ReduceOp` objects.
    name = "PREMUL_SUM" if isinstance(op, PremulSum) else ""
    known = ReduceOp.__members__.get(getattr(getattr(op, "op", op), "name", name))
    if known is None:
        raise InvalidArgumentError(f"expected a ReduceOp, not {op!r}")
    if known is not ReduceOp.PREMUL_SUM:
        return known, 0
    if (factor := getattr(op, "factor", None)) is None:
        raise InvalidArgumentError("PREMUL_SUM needs a factor: ReduceOp.PREMUL_SUM(0.5)")
    return known, float(factor)


def refuse(group: HasHandle, error: object, sending: bool | None = None, *place: int) -> None:
    """Tell the peers that this rank cannot make its call, so that theirs fails and does not wait.

    `sending` is None for a collective. For a send or a receive, `place` is the other rank and tag.
    """
    reason = (str(error) or type(error).__name__).replace("\0", " ").encode(errors="replace")
    function = {None: lib.PG_refuse, True: lib.PG_refuse_send, False: lib.PG_refuse_recv}[sending]
    lib.Error_Free(function(group.handle, *place, reason))


quick.connect(reduce_op_type=ReduceOp, to_reduce_op=_to_reduce_op, refuse=refuse)


class Arguments:
    """Convert a call's arguments in its `with` block. If that raises, `refuse` tells the peers."""

    def __init__(self, group: HasHandle, sending: bool | None = None, *place: int) -> None:
        self._group, self._sending, self._place = group, sending, place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            refuse(self._group, error, self._sending, *self._place)


class GroupOptions:
    """A `DdpGroupOptions`, and the text that it points to."""

    def __init__(
        self,
        backend: str | None,
        timeout: Timeout,
        check: bool = True,
        join_stock: bool = False,
        device_id: Device = None,
        skip_nccl: bool = False,
        skip_job_check: bool = False,
    ) -> None:
        self._backend = ffi.new("char[]", to_text(backend or "", "backend"))
        self.struct = new_options(
            "DdpGroupOptions",
            backend=self._backend,
            timeout_ms=to_milliseconds(timeout),
            skip_check=not check,
            join_stock=bool(join_stock),
            skip_nccl=skip_nccl,
            skip_job_check=skip_job_check,
        )
        if isinstance(device_id, int):
            self.struct.device_type, self.struct.device_id = lib.DDP_DEVICE_CUDA, device_id
        elif device_id is not None:
            import torch

            if (device := torch.device(device_id)).type != "cpu":
                self.struct.device_type = lib.DDP_DEVICE_CUDA if device.type == "cuda" else -1
                self.struct.device_id = device_index(device)
