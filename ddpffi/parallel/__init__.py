"""Data-parallel training: a model whose gradients are averaged across the ranks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ddpffi._default_group import world
from ddpffi._ffi.arguments import Arguments
from ddpffi._ffi.calls import CData
from ddpffi._ffi.native import lib
from ddpffi.errors import InvalidArgumentError, UnsupportedError
from ddpffi.parallel._model_watch import ModelWatch, refuse_sync_batch_norm
from ddpffi.parallel._reducer import CommHook, Reducer
from ddpffi.process_group import ProcessGroup


def _check_module(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    refuse_sync_batch_norm(module)
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise InvalidArgumentError(f"the parameter {name} is lazy: run a forward pass first")


def _input_device(
    module: nn.Module, device_ids: Sequence[int | str | torch.device] | None
) -> torch.device | None:
    if not device_ids:
        return None
    if len(device_ids) > 1:
        raise InvalidArgumentError("device_ids holds at most one device: run a rank for each GPU")
    device = (
        torch.device("cuda", chosen)
        if isinstance(chosen := device_ids[0], int)
        else torch.device(chosen)
    )
    for name, parameter in module.named_parameters():
        if parameter.device.type != device.type or device.index not in (
            None,
            parameter.device.index,
        ):
            raise InvalidArgumentError(
                f"device_ids says {device}, but {name} is on {parameter.device}"
            )
    return device


class DistributedDataParallel(nn.Module):
    """Averages `module`'s gradients across `process_group` at the end of every backward.

    Every rank constructs it, and gets rank 0's parameters and buffers unless `init_sync` is false.
    With `broadcast_buffers`, or its newer name `forward_sync_buffers`, each sync also copies rank
    0's buffers. Of a `bucket_cap_mb_list`, the largest is the cap. Forward never communicates.
    Inputs are moved to the one device in `device_ids`, if there is one.

    The other arguments are stock DDP's. They are accepted so that scripts port, and change
    nothing: unused parameters, for one, always work.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = True,
        init_sync: bool = True,
        process_group: ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        *,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
    ) -> None:
        super().__init__()
        if forward_sync_buffers is not None:
            broadcast_buffers = forward_sync_buffers
        broadcast_buffers = broadcast_buffers is None or broadcast_buffers
        if bucket_cap_mb_list:
            bucket_cap_mb = max(bucket_cap_mb_list)
        group = world.default() if process_group is None else process_group
        if not isinstance(group, ProcessGroup):
            raise TypeError(f"expected a ddpffi process group, not {type(group).__qualname__}")
        with Arguments(group):
            _check_module(module)
            self._device = _input_device(module, device_ids)
            if bucket_cap_mb is not None and not bucket_cap_mb >= 0:
                raise InvalidArgumentError(f"bucket_cap_mb cannot be {bucket_cap_mb}")
            cap = 0 if bucket_cap_mb is None else math.ceil(min(bucket_cap_mb * 2**20, 2**62)) or 1
        self.module = module
        self.process_group = group
        self.device_ids = list(device_ids) if device_ids else None
        self.broadcast_buffers = broadcast_buffers
        self.output_device = output_device
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.static_graph = static_graph
        self._syncs = True
        self._watch = ModelWatch(module)
        self._reducer = Reducer(
            group,
            *self._watch.tensors.values(),
            bucket_cap_bytes=cap,
            skip_buffer_broadcast=not broadcast_buffers,
            skip_init_broadcast=not init_sync,
        )
        self._watch.start(self._reducer.rebind)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """Call the module."""
        if (device := self._device) is not None:
            move = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (inputs, keywords))
            inputs, keywords = move
        output = self.module(*inputs, **keywords)
        if not torch.compiler.is_dynamo_compiling():
            self._watch.check()
        return output

    @property
    def device(self) -> torch.device:
        """The device of the module's first parameter."""
        return next(self.module.parameters()).device

    def _set_static_graph(self) -> None:
        self.static_graph = True

    @property
    def require_backward_grad_sync(self) -> bool:
        """Whether backward syncs. While it is false, gradients only accumulate."""
        return self._syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, enabled: bool) -> None:
        self._reducer.call(lib.DDP_set_sync_enabled, bool(enabled))
        self._syncs = bool(enabled)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Send nothing for a backward inside this block. The next sync averages the total."""
        before, self.require_backward_grad_sync = self._syncs, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def sync(self) -> None:
        """Average the gradients now, as the end of backward does.

        A rank whose backward reached no parameter, or that ran none, calls this to meet the others.
        """
        self._watch.check()
        self._reducer.call(lib.DDP_sync)

    @contextmanager
    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Iterator[None]:
        """Let the ranks run different numbers of steps inside this block.

        A rank that has finished adds zeros to the others' syncs. All leave with the parameters and
        buffers of the last to finish. The mean is over all ranks, or else over those still at work.
        """
        if throw_on_early_termination:
            raise UnsupportedError("throw_on_early_termination is not supported")
        yield
        if enable:
            self._watch.check()
            self._reducer.call(lib.DDP_join, not divide_by_initial_world_size)

    def join_hook(self, **options: object) -> NoReturn:
        """Refuse stock's `Join`, which needs a stock group."""
        raise UnsupportedError("stock's Join cannot take this model: use `with model.join():`")

    def register_comm_hook(self, state: object, hook: CommHook) -> None:
        """Reduce each bucket with `hook(state, bucket)`, in place of any earlier hook.

        The hook returns a future, a `Work`, a tensor, or None if it worked in place. The result
        becomes the gradients as it is, so the hook does the dividing.
        """
        if not callable(hook):
            raise TypeError(f"a communication hook must be callable, not {type(hook).__name__}")
        parameters = self._watch.tensors["_parameters"]
        self._reducer.register_hook(state, hook, self.process_group, parameters)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load a state dict whose keys come with or without "module." in front."""
        bare = self.module.state_dict().keys()
        if sum(key in state_dict for key in bare) > sum(
            f"module.{key}" in state_dict for key in bare
        ):
            return self.module.load_state_dict(state_dict, strict, assign)
        return super().load_state_dict(state_dict, strict, assign)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._watch.check()
        return self

    @property
    def handle(self) -> CData:
        """The C handle, for calls through `ddpffi.lib`. This object goes on owning it."""
        return self._reducer.handle

    @property
    def closed(self) -> bool:
        """Whether the hooks have been removed."""
        return self._reducer.closed

    def close(self) -> None:
        """Remove the hooks, leaving an ordinary model. Dropping the wrapper does the same."""
        self._watch.stop()
        self._reducer.close()

    def __enter__(self) -> "DistributedDataParallel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError(
            "a DistributedDataParallel cannot be pickled or copied, but its .module can"
        )
