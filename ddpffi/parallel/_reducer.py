"""The native gradient reducer, and the Python callbacks that it calls."""

import ctypes
import inspect
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from ddpffi import comm_hooks
from ddpffi._core.callbacks import implements, lend
from ddpffi._core.calls import CData, check, new_options, read_error, result, to_error, to_text
from ddpffi._core.native import ffi, lib
from ddpffi._core.resource import Resource
from ddpffi._core.tensors import TensorLike, describe
from ddpffi._core.torch_import import imported_torch, when_torch_is_imported
from ddpffi.comm_hooks import GradBucket
from ddpffi.errors import DivergenceWarning, InvalidArgumentError
from ddpffi.parallel._groups import is_stock_group, or_owner
from ddpffi.process_group import ProcessGroup
from ddpffi.work import Work

CommHook: TypeAlias = Callable[[Any, GradBucket], object]
OnDivergence: TypeAlias = Literal["warn", "raise", "ignore"] | None

_Function = TypeVar("_Function", bound=Callable[..., Any])

_BUILTIN_HOOKS = {
    "allreduce_hook": lib.DDP_HOOK_ALLREDUCE,
    "fp16_compress_hook": lib.DDP_HOOK_FP16_COMPRESS,
    "bf16_compress_hook": lib.DDP_HOOK_BF16_COMPRESS,
    "int8_compress_hook": lib.DDP_HOOK_INT8_COMPRESS,
    "int4_compress_hook": lib.DDP_HOOK_INT4_COMPRESS,
    "noop_hook": lib.DDP_HOOK_NOOP,
}
# Torch's hooks with these names need a stock group, so they are replaced by ours.
_BUILTIN_MODULES = (comm_hooks.__name__, "torch.distributed.algorithms.ddp_comm_hooks.")
_NOT_THE_USERS = ("ddpffi", "torch", "contextlib")
_ON_DIVERGENCE = {
    "warn": lib.DDP_DIVERGENCE_WARN,
    "raise": lib.DDP_DIVERGENCE_RAISE,
    "ignore": lib.DDP_DIVERGENCE_IGNORE,
}


@dataclass
class Changes:
    """A model's tensors by name. None forgets the name."""

    parameters: dict[str, TensorLike | None] = field(default_factory=dict)
    buffers: dict[str, TensorLike | None] = field(default_factory=dict)
    #: The buffers that each rank may resize on its own.
    caches: set[str] = field(default_factory=set)

    def describe(self, borrowed: list[object]) -> Iterator[object]:
        """Yield the four arguments of `DDP_New` and `DDP_rebind`."""
        for tensors in (self.parameters, self.buffers):
            named = ffi.new("DdpNamedTensor[]", len(tensors))
            for each, (name, tensor) in zip(named, tensors.items(), strict=True):
                each.name = text = ffi.new("char[]", to_text(name, "a tensor's name"))
                descriptor = ffi.addressof(each, "tensor")
                borrowed += text, None if tensor is None else describe(tensor, descriptor)
                if tensors is self.buffers and name in self.caches:
                    each.tensor.flags |= lib.DDP_BUFFER_IS_CACHE
            yield from (named, len(tensors))


def reducer_options(
    bucket_cap_mb: float | None,
    broadcast_buffers: bool,
    init_sync: bool,
    on_divergence: OnDivergence,
    gradient_as_bucket_view: bool = False,
) -> dict[str, int]:
    """Return the fields of a `DdpReducerOptions`."""
    if bucket_cap_mb is not None and not bucket_cap_mb >= 0:
        raise InvalidArgumentError(f"bucket_cap_mb cannot be {bucket_cap_mb}")
    choice = str(on_divergence).strip().lower()
    if on_divergence is not None and choice not in _ON_DIVERGENCE:
        raise InvalidArgumentError(
            f"on_divergence must be 'warn', 'raise' or 'ignore', not {on_divergence!r}"
        )
    cap = 0 if bucket_cap_mb is None else math.ceil(min(bucket_cap_mb * 2**20, 2**62)) or 1
    return {
        "bucket_cap_bytes": cap,
        "skip_buffer_broadcast": not broadcast_buffers,
        "skip_init_broadcast": not init_sync,
        "on_divergence": _ON_DIVERGENCE.get(choice, lib.DDP_DIVERGENCE_DEFAULT),
        "gradient_as_bucket_view": bool(gradient_as_bucket_view),
    }


class PresyncGate:
    """Calls a method before a sync, but only if `is_open`. Each sync opens the gate again.

    The wrapper's forward does the method's work and shuts the gate, so most syncs run no Python.
    `is_open` is a plain attribute because code under torch.compile can store one, but not call C.
    """

    def __init__(self, method: Callable[[], None]) -> None:
        self.is_open = True
        self.method = weakref.WeakMethod(method)


class _Raised(threading.local):
    """What a callback raised on this thread, until the native call around it has ended."""

    exception: BaseException | None = None
    in_call = False

    def take(self, error: CData) -> BaseException:
        exception, self.exception = self.exception, None
        return read_error(error) if exception is None else exception


_raised = _Raised()


class Reducer(Resource):
    """A `DdpReducer`. It holds no reference to its wrapper, so dropping that removes the hooks."""

    _free = lib.DDP_Free
    _warns_if_dropped = False

    def __init__(self, group: ProcessGroup, tensors: list[object], **options: int) -> None:
        struct = new_options(
            "DdpReducerOptions",
            on_failure=lib.glue_failure_callback(),
            skip_rebind_check=True,
            **options,
        )
        self._own(result("DdpReducer*", lib.DDP_New, group.handle, *tensors, struct))

    def rebind(self, changes: Changes) -> None:
        borrowed: list[object] = []
        if not self.closed:
            check(lib.DDP_rebind(self._handle, *changes.describe(borrowed)))

    def call(self, function: Any, *arguments: object) -> None:
        """Call a `DDP_*` function, raising a callback's own exception if there was one."""
        outer, _raised.in_call = _raised.in_call, True
        try:
            error = function(self._handle, *arguments)
        finally:
            _raised.in_call = outer
        if error or _raised.exception is not None:
            try:
                raise _raised.take(error)
            finally:
                lib.Error_Free(error)

    def join(self, divide_by_active: bool) -> int | None:
        """Wait for all ranks' inputs to end. Return the last to finish, or None if all tied."""
        self.call(lib.DDP_join, divide_by_active)
        last: int = result("int64_t", lib.DDP_last_to_join, self._handle)
        return None if last < 0 else last

    def register_hook(
        self, state: object, hook: CommHook, group: object, parameters: Mapping[str, TensorLike]
    ) -> None:
        if not callable(hook):
            raise TypeError(f"a communication hook must be callable, not {type(hook).__name__}")
        name = getattr(hook, "__name__", "")
        if name in _BUILTIN_HOOKS and getattr(hook, "__module__", "").startswith(_BUILTIN_MODULES):
            if state is None or or_owner(state) is group or name == "noop_hook":
                self.call(lib.DDP_register_builtin_comm_hook, _BUILTIN_HOOKS[name])
                return
            if isinstance(state, ProcessGroup) or is_stock_group(state):
                hook = getattr(comm_hooks, name)
        with lend((hook, state, parameters)) as user_data:
            self.call(lib.DDP_register_comm_hook, lib.py_comm_hook, user_data, lib.py_release)

    def prepare_for_backward(self, outputs: object) -> None:
        """Do nothing. Frameworks call this and the next on stock's reducer, which needs them."""

    def _rebuild_buckets(self) -> bool:
        return False


def _never_compiled(callback: _Function) -> _Function:
    """Keep torch.compile out of a callback. torch.compiler.disable would need a slow import."""

    def exclude() -> None:
        from torch._C._dynamo import eval_frame

        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(code, strategy)

    code = callback.__code__
    when_torch_is_imported(exclude)
    return callback


@_never_compiled
def _hook_failed(kind: object, exception: BaseException, traceback: object) -> CData:
    _raised.exception = exception
    return to_error(exception)


@implements("py_presync_hook", on_error=_hook_failed)
@_never_compiled
def _pass_gate(address: CData) -> CData:
    gate: PresyncGate = ctypes.cast(int(ffi.cast("uintptr_t", address)), ctypes.py_object).value
    if method := gate.method():
        method()
    return ffi.NULL


@implements("py_comm_hook", on_error=_hook_failed)
@_never_compiled
def _run_hook(user_data: CData, handle: CData, pending: CData) -> CData:
    hook, state, parameters = ffi.from_handle(user_data)
    bucket = GradBucket(handle, parameters)
    outcome = hook(state, bucket)
    if isinstance(outcome, Work):
        outputs = outcome.result()
        outcome = outputs[0] if len(outputs) == 1 else None
    elif (torch := imported_torch()) and isinstance(outcome, torch._C.Future):
        outcome = outcome.wait()
    if isinstance(outcome, list) and len(outcome) == 1:
        outcome = outcome[0]
    if outcome is not None:
        bucket.set_buffer(outcome)
    return ffi.NULL


def _raise_in_caller(exception: BaseException) -> None:
    """Make whatever started this sync raise. A C++ exception would arrive as a RuntimeError."""

    @_never_compiled
    def fail() -> None:
        raise exception

    if _raised.in_call:
        _raised.exception = exception
    elif (torch := imported_torch()) and torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(fail)
    else:
        # PyThreadState_SetAsyncExc takes only a class, so make one that returns this exception.
        carrier = type(
            "Carrier", (type(exception),), {"__new__": _never_compiled(lambda _: exception)}
        )
        lib.glue_postpone(id(carrier))


@implements("py_ddp_failed")
@_never_compiled
def _backward_failed(user_data: CData, error: CData) -> int:
    _raise_in_caller(_raised.take(error))
    return 1


@implements("py_warn")
@_never_compiled
def _warn(kind: int, text: CData) -> None:
    """Warn at the user's line. If a filter makes that an exception, the caller gets it."""
    message = ffi.string(text).decode(errors="replace")
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        level, frame = level + 1, frame.f_back
    try:
        category = DivergenceWarning if kind == lib.DDP_WARNING_DIVERGENCE else RuntimeWarning
        warnings.warn(message, category, stacklevel=level)
    except BaseException as exception:
        _raise_in_caller(exception)


lib.glue_warn_in_python()
