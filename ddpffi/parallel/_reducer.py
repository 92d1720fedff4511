"""The native gradient reducer, and the Python callbacks that it calls."""

import inspect
import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from ddpffi import comm_hooks
from ddpffi._ffi.callbacks import implements, lend
from ddpffi._ffi.calls import CData, check, new_options, read_error, result, to_text
from ddpffi._ffi.native import ffi, lib
from ddpffi._ffi.resource import Resource
from ddpffi._ffi.tensors import describe
from ddpffi.comm_hooks import GradBucket
from ddpffi.errors import DivergenceWarning, Error
from ddpffi.parallel._model_watch import Changes
from ddpffi.process_group import ProcessGroup
from ddpffi.work import Work

CommHook: TypeAlias = Callable[[Any, GradBucket], object]

_BUILTIN_HOOKS = {
    "allreduce_hook": lib.DDP_HOOK_ALLREDUCE,
    "fp16_compress_hook": lib.DDP_HOOK_FP16_COMPRESS,
    "bf16_compress_hook": lib.DDP_HOOK_BF16_COMPRESS,
    "noop_hook": lib.DDP_HOOK_NOOP,
}
# Stock's hooks of these names need a stock group, so ours stand in for them.
_BUILTIN_MODULES = (comm_hooks.__name__, "torch.distributed.algorithms.ddp_comm_hooks.")


class _Raised(threading.local):
    """What a callback raised on this thread, until the native call around it has ended."""

    exception: BaseException | None = None

    def take(self, error: CData) -> BaseException:
        exception, self.exception = self.exception, None
        return read_error(error) if exception is None else exception


_raised = _Raised()


@dataclass
class _RegisteredHook:
    hook: CommHook
    state: object
    parameters: Mapping[str, torch.Tensor]


def _describe_named(tensors: Changes, borrowed: list[object]) -> tuple[CData, int]:
    named = ffi.new("DdpNamedTensor[]", len(tensors))
    for index, (name, tensor) in enumerate(tensors.items()):
        named[index].name = text = ffi.new("char[]", to_text(name, "a tensor's name"))
        borrowed.append(text)
        if tensor is not None:
            describe(tensor, named[index].tensor)
    return named, len(tensors)


class Reducer(Resource):
    """A `DdpReducer`. It holds no reference to its wrapper, so dropping that removes the hooks."""

    _free = lib.DDP_Free
    _warns_if_dropped = False

    def __init__(
        self, group: ProcessGroup, parameters: Changes, buffers: Changes, **options: int
    ) -> None:
        borrowed: list[object] = []
        tensors = *_describe_named(parameters, borrowed), *_describe_named(buffers, borrowed)
        struct = new_options("DdpReducerOptions", on_failure=lib.py_ddp_failed, **options)
        self._own(result("DdpReducer*", lib.DDP_New, group.handle, *tensors, struct))

    def rebind(self, parameters: Changes, buffers: Changes) -> None:
        borrowed: list[object] = []
        tensors = *_describe_named(parameters, borrowed), *_describe_named(buffers, borrowed)
        if not self.closed:
            check(lib.DDP_rebind(self._handle, *tensors))

    def call(self, function: Any, *arguments: object) -> None:
        """Call a `DDP_*` function, raising a hook's own exception if that is why it failed."""
        if error := function(self._handle, *arguments):
            try:
                raise _raised.take(error)
            finally:
                lib.Error_Free(error)
        exception, _raised.exception = _raised.exception, None
        if exception is not None:
            raise exception

    def register_hook(
        self, state: object, hook: CommHook, group: object, parameters: Mapping[str, torch.Tensor]
    ) -> None:
        name = getattr(hook, "__name__", "")
        if name in _BUILTIN_HOOKS and getattr(hook, "__module__", "").startswith(_BUILTIN_MODULES):
            if state is None or state is group:
                self.call(lib.DDP_register_builtin_comm_hook, _BUILTIN_HOOKS[name])
                return
            if isinstance(state, ProcessGroup):
                hook = getattr(comm_hooks, name)
        with lend(_RegisteredHook(hook, state, parameters)) as user_data:
            self.call(lib.DDP_register_comm_hook, lib.py_comm_hook, user_data, lib.py_release)


def _hook_failed(kind: object, exception: BaseException, traceback: object) -> CData:
    _raised.exception = exception
    code = lib.DDP_ERROR_CALLBACK if isinstance(exception, Exception) else lib.DDP_ERROR_INTERRUPTED
    message = f"{type(exception).__name__}: {exception}".replace("\0", " ").encode(errors="replace")
    return lib.Error_New(exception.code if isinstance(exception, Error) else code, message)


@implements("py_comm_hook", on_error=_hook_failed)
def _run_hook(user_data: CData, handle: CData, pending: CData) -> CData:
    registered: _RegisteredHook = ffi.from_handle(user_data)
    bucket = GradBucket(handle, registered.parameters)
    outcome = registered.hook(registered.state, bucket)
    if isinstance(outcome, Work):
        outputs = outcome.result()
        outcome = outputs[0] if len(outputs) == 1 else None
    elif isinstance(outcome, torch._C.Future):
        outcome = outcome.wait()
    if isinstance(outcome, list) and len(outcome) == 1:
        outcome = outcome[0]
    if outcome is not None:
        bucket.set_buffer(outcome)
    return ffi.NULL


def _raise_from_backward(exception: BaseException) -> None:
    def fail() -> None:
        raise exception

    # A C++ exception would reach Python as a plain RuntimeError.
    torch.autograd.Variable._execution_engine.queue_callback(fail)


@implements("py_ddp_failed")
def _backward_failed(user_data: CData, error: CData) -> int:
    _raise_from_backward(_raised.take(error))
    return 1


def warn_of_divergence(message: str) -> None:
    """Warn at the user's line. If a filter makes that an exception, the sync's caller gets it."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("ddpffi", "torch"):
        level, frame = level + 1, frame.f_back
    try:
        warnings.warn(message, DivergenceWarning, stacklevel=level)
    except BaseException as exception:
        if torch._C._current_graph_task_id() == -1:
            _raised.exception = exception
        else:
            _raise_from_backward(exception)
