"""Data-parallel training of a model that is no torch module."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ddpffi._core.arguments import Arguments
from ddpffi._core.calls import CData, check, result, to_text
from ddpffi._core.native import ffi, lib
from ddpffi._core.resource import Closing
from ddpffi._core.tensors import TensorLike, describe
from ddpffi.errors import InvalidArgumentError
from ddpffi.parallel._groups import choose_group, native_group
from ddpffi.parallel._reducer import Changes, CommHook, OnDivergence, Reducer, reducer_options


class ArrayDataParallel(Closing):
    """Averages gradients that your own backward writes into NumPy arrays or other buffers.

    Every rank constructs it with the same names. `gradients` has an array for each parameter, of
    its dtype and shape. The arrays are on the CPU, in any layout, and you update them in place. The
    other arguments are those of `DistributedDataParallel`.
    """

    def __init__(
        self,
        parameters: Mapping[str, TensorLike],
        gradients: Mapping[str, TensorLike],
        buffers: Mapping[str, TensorLike] | None = None,
        *,
        process_group: Any = None,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        bucket_cap_mb: float | None = None,
        on_divergence: OnDivergence = None,
    ) -> None:
        self.process_group = choose_group(process_group)
        self.group = group = native_group(self.process_group)
        borrowed: list[object] = []
        with Arguments(group):
            if unpaired := parameters.keys() ^ gradients.keys():
                raise InvalidArgumentError(f"{min(unpaired)} needs a parameter and a gradient")
            self._parameters = dict(parameters)
            tensors = list(Changes(dict(parameters), dict(buffers or {})).describe(borrowed))
            options = reducer_options(bucket_cap_mb, broadcast_buffers, init_sync, on_divergence)
        self._reducer = Reducer(group, tensors, **options)
        self._borrowed = borrowed
        self._gradients: dict[str, object] = {}
        self._syncs = True
        with Arguments(group):
            for name, gradient in gradients.items():
                self.set_gradient(name, gradient)

    def set_gradient(self, name: str, gradient: TensorLike) -> None:
        """Use another array for a parameter's gradient. It starts unmarked."""
        descriptor = ffi.new("DdpTensor*")
        borrowed = describe(gradient, descriptor)
        check(lib.DDP_set_gradient(self.handle, to_text(name, "name"), descriptor))
        self._gradients[name] = borrowed

    def mark_ready(self, *names: str) -> None:
        """Say that these gradients are finished, so that sending them may start.

        If one changes afterwards, the sync sends it again. On any backend but "shm", finding that
        out costs one more read of each gradient.
        """
        for name in names:
            check(lib.DDP_mark_ready(self.handle, to_text(name, "name")))

    def sync(self) -> None:
        """Replace each gradient by its mean over the ranks.

        One that is not marked counts as zeros, and is left alone if no rank has marked it.
        """
        self._reducer.call(lib.DDP_sync)

    def has_gradient(self, name: str) -> bool:
        """Return whether it is marked, or some rank had marked it before the last sync."""
        return bool(result("int32_t", lib.DDP_has_gradient, self.handle, to_text(name, "name")))

    def _set_syncs(self, enabled: bool) -> None:
        self._reducer.call(lib.DDP_set_sync_enabled, enabled)
        self._syncs = enabled

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Send nothing for marks inside this block, as for gradients that you will add to."""
        before = self._syncs
        self._set_syncs(False)
        try:
            yield
        finally:
            self._set_syncs(before)

    @contextmanager
    def join(
        self, divide_by_initial_world_size: bool = True, state: Sequence[TensorLike] = ()
    ) -> Iterator[None]:
        """Let the ranks run different numbers of steps, as `DistributedDataParallel.join` does.

        The arrays in `state`, such as an optimizer's, are copied along with the parameters.
        """
        yield
        last = self._reducer.join(not divide_by_initial_world_size)
        if last is not None and state:
            self.group.broadcast_coalesced(list(state), src=last)

    def register_comm_hook(self, state: object, hook: CommHook) -> None:
        """Reduce each bucket with `hook(state, bucket)`. `bucket.array()` needs no torch."""
        self._reducer.register_hook(state, hook, self.process_group, self._parameters)

    def set_process_group(self, process_group: Any) -> None:
        """Move to another group, as `DistributedDataParallel.set_process_group` does."""
        chosen = choose_group(process_group)
        group = native_group(chosen)
        self._reducer.call(lib.DDP_set_group, group.handle)
        self.process_group, self.group = chosen, group

    @property
    def handle(self) -> CData:
        """The C handle, for calls through `ddpffi.lib`. This object goes on owning it."""
        return self._reducer.handle

    def close(self) -> None:
        """Let go of the group. Dropping this object does the same."""
        self._reducer.close()
