"""The native elastic job, and the Python callbacks that it calls."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from ddpffi._core.callbacks import implements
from ddpffi._core.calls import (
    CData,
    check,
    new_options,
    read_error,
    result,
    take_bytes,
    to_error,
    to_text,
)
from ddpffi._core.native import ffi, lib
from ddpffi._core.resource import Resource
from ddpffi._core.tensors import TensorLike, describe, tensor_from


class Entry(NamedTuple):
    """A tensor of a job's state. `flags` are those of a `DdpTensor`."""

    name: str
    tensor: TensorLike
    flags: int = 0


class Runtime(Protocol):
    """What the native job asks of Python: see `DdpJobOptions`."""

    def save(self) -> tuple[str, Iterable[Entry]]:
        """Return the state's description, and its entries."""

    def load(self, tensors: dict[str, TensorLike]) -> None:
        """Take on other values."""

    def on_group(self, handle: CData) -> None:
        """Move to a group, and own its handle."""


class NativeJob(Resource):
    """A `DdpJob`. Its calls raise a callback's own exception, if that is why they failed."""

    _free = lib.Job_Free
    _warns_if_dropped = False

    def __init__(
        self, runtime: Runtime, checkpoint: str | None, settings: str, **options: object
    ) -> None:
        self.runtime = runtime
        self._user_data = ffi.new_handle(self)
        self._function: Callable[[], bytes] = bytes
        self._result: CData = ffi.NULL
        self._raised: tuple[bytes, BaseException] | None = None
        self._step = ffi.new("int64_t*")
        folder = (
            ffi.NULL if checkpoint is None else ffi.new("char[]", to_text(checkpoint, "checkpoint"))
        )
        lines = ffi.new("char[]", settings.encode())
        struct = new_options(
            "DdpJobOptions",
            save=lib.py_job_save,
            load=lib.py_job_load,
            on_group=lib.py_job_on_group,
            user_data=self._user_data,
            checkpoint=folder,
            settings=lines,
            **options,
        )
        handle = ffi.new("DdpJob**")
        try:
            self._check(lib.Job_New(ffi.NULL, 0, struct, handle))
        finally:
            if handle[0]:
                self._own(handle[0])

    def _check(self, error: CData) -> None:
        raised, self._raised = self._raised, None
        if error:
            is_callbacks = raised and raised[0] == ffi.string(lib.Error_message(error))
            try:
                raise raised[1] if raised and is_callbacks else read_error(error)
            finally:
                lib.Error_Free(error)

    @property
    def step(self) -> int:
        """The number of finished steps, which stays known after `close`."""
        lib.Error_Free(lib.Job_step(self._handle, self._step))
        step: int = self._step[0]
        return step

    def admit(self) -> None:
        self._check(lib.Job_admit(self._handle))

    def begin_step(self) -> None:
        self._check(lib.Job_begin_step(self._handle))

    def end_step(self, exception: BaseException | None) -> bool:
        """Return False if the job has not recovered from `exception`."""
        failure = ffi.NULL if exception is None else to_error(exception)
        error = lib.Job_end_step(self._handle, failure)
        if error and error == failure:
            lib.Error_Free(error)
            return False
        self._check(error)
        return True

    def on_one_rank(self, function: Callable[[], bytes]) -> bytes:
        outer, self._function = self._function, function
        received = ffi.new("DdpBytes**")
        try:
            self._check(
                lib.Job_on_one_rank(self._handle, lib.py_job_function, self._user_data, received)
            )
        finally:
            self._function, self._result = outer, ffi.NULL
        return take_bytes([received[0]], bytes)[0]

    def close(self) -> None:
        self._step[0] = self.step
        super().close()

    def answer(self, body: Callable[[], None]) -> CData:
        """Run the body of a callback, and return its error."""
        try:
            body()
        except BaseException as exception:
            error = to_error(exception)
            self._raised = ffi.string(lib.Error_message(error)), exception
            return error
        return ffi.NULL

    def save_into(self, state: CData) -> None:
        description, listed = self.runtime.save()
        entries = list(listed)
        named = ffi.new("DdpNamedTensor[]", len(entries))
        borrowed: list[object] = []
        for each, (name, tensor, flags) in zip(named, entries, strict=True):
            each.name = text = ffi.new("char[]", to_text(name, "a name in the state"))
            borrowed += text, describe(tensor, ffi.addressof(each, "tensor"))
            each.tensor.flags |= flags
        check(lib.JobState_describe(state, to_text(description, "a name in the state")))
        check(lib.JobState_add(state, named, len(entries)))

    def load_from(self, state: CData) -> None:
        name, view, tensors = ffi.new("const char**"), ffi.new("DdpTensorView*"), {}
        for index in range(result("int64_t", lib.JobState_count, state)):
            check(lib.JobState_get(state, index, name, view))
            tensors[ffi.string(name[0]).decode(errors="surrogateescape")] = tensor_from(view)
        self.runtime.load(tensors)

    def run_function(self, returned: CData) -> None:
        self._result = ffi.from_buffer(self._function())
        returned.data, returned.size = self._result, len(self._result)


def _implement(name: str, body: Callable[[NativeJob, CData], None]) -> None:
    def call(user_data: CData, argument: CData) -> Any:
        job: NativeJob = ffi.from_handle(user_data)
        return job.answer(lambda: body(job, argument))

    implements(name, on_error=lambda kind, exception, traceback: to_error(exception))(call)


_implement("py_job_save", NativeJob.save_into)
_implement("py_job_load", NativeJob.load_from)
_implement("py_job_on_group", lambda job, handle: job.runtime.on_group(handle))
_implement("py_job_function", NativeJob.run_function)
