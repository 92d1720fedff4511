"""Data-parallel training of a torch module."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.algorithms.join import Join, JoinHook, _JoinConfig
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ddpffi._core.arguments import Arguments
from ddpffi._core.calls import CData
from ddpffi._core.native import ffi, lib
from ddpffi._core.resource import Closing
from ddpffi._torch.state import broadcast_state
from ddpffi.errors import ClosedError, InvalidArgumentError, UnsupportedError
from ddpffi.parallel import _groups
from ddpffi.parallel._model_tracker import ModelTracker, refuse_sync_batch_norm
from ddpffi.parallel._reducer import CommHook, OnDivergence, PresyncGate, Reducer, reducer_options
from ddpffi.parallel._uneven_inputs import UnevenInputsHook, training_state
from ddpffi.process_group import ProcessGroup

# Attributes that belong to this process and its group, and so are left out of a copy.
_NOT_COPIED = (
    "_reducer",
    "_tracker",
    "_gate",
    "_group",
    "_chosen",
    "_join_config",
    "_triggers",
    "_on_presync",
    "device_mesh",
)


def _check_module(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    refuse_sync_batch_norm(module)
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise InvalidArgumentError(f"the parameter {name} is lazy: run a forward pass first")
        if hasattr(parameter, "_in_backward_optimizers"):
            raise UnsupportedError(
                f"the parameter {name} has an optimizer in backward, which would step before its "
                "gradient is averaged: step after backward"
            )


def _refuse_given(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"stock DDP's argument {name} is not supported")


def _input_device(
    module: nn.Module, device_ids: Sequence[int | str | torch.device] | None
) -> torch.device | None:
    if not device_ids:
        return None
    if len(device_ids) > 1:
        raise InvalidArgumentError("device_ids holds at most one device: run a rank for each GPU")
    first = device_ids[0]
    device = torch.device("cuda", first) if isinstance(first, int) else torch.device(first)
    for name, parameter in module.named_parameters():
        found = parameter.device
        if found.type != device.type or device.index not in (None, found.index):
            raise InvalidArgumentError(f"device_ids says {device}, but {name} is on {found}")
    return device


def _sync_after_backward(reference: "weakref.ref[DistributedDataParallel]", _: object) -> None:
    def sync() -> None:
        # Each parameter queues this call. The first one makes the reducer, and the rest do nothing.
        if (wrapper := reference()) is not None and wrapper._reducer is None and wrapper._syncs:
            wrapper.sync()

    torch.autograd.Variable._execution_engine.queue_callback(sync)


class DistributedDataParallel(nn.parallel.DistributedDataParallel, Closing):
    """Averages `module`'s gradients across `process_group` at the end of every backward.

    The group may be ddpffi's or stock torch.distributed's, or come from a `device_mesh`. Every rank
    constructs this, and gets rank 0's parameters and buffers unless `init_sync` is false. With
    `broadcast_buffers`, or its newer name `forward_sync_buffers`, each sync also copies rank 0's
    buffers. Of a `bucket_cap_mb_list`, the largest is the cap. Forward never communicates. Inputs
    are moved to the one device in `device_ids`, if there is one.

    The group defaults to ddpffi's default group, or else to stock's, and a mesh must have one
    dimension. For a stock group, the wrapper forms a ddpffi group of the same ranks. A call that
    only some ranks make on the stock group is therefore a wait, and not a `MismatchError`. If you
    wrap a model again, the old wrapper stops if its group has failed or been closed, and otherwise
    both average. Several models in one backward sync in the order in which they were wrapped.

    A parameter that is replaced or added after wrapping is compared in all its elements at the next
    sync. Make it from one seed on every rank, or call `set_process_group(model.group)` to copy rank
    0's. A frozen parameter or a buffer may be a tensor subclass, whose inner tensors are then used.
    A deep copy of the wrapper syncs on the same group, and a loaded one on the default group.

    A sync that fails raises its error from `backward()`. Compiled autograd cannot raise there, so
    the gradients are removed, and the next backward, the group's next call or its close raises.

    The profiler's events are `ddpffi:ddp_sync`, whose input is the sync's number, and
    `ddpffi:ddp_wait_for_peers`. A bucket gives `ddpffi:ddp_bucket`, or if it overlaps with backward
    `ddpffi:ddp_start_bucket` and `ddpffi:ddp_wait_for_bucket`, with its index and its bytes.

    `on_divergence` says what happens when the ranks' parameters turn out to differ: "raise", "warn"
    or "ignore". The default is to raise, except under the no-op hook. The gradients are then still
    local, and the error's `ranks` are the minority. In float32, the comparison allows two
    millionths of a parameter's largest sampled element, and slowly more once the ranks' bits
    differ. Ranks that have finished inside `join()` are not compared.

    `gradient_as_bucket_view` saves the second copy of the gradients that a model on a GPU, or on
    several hosts, otherwise has by the end of backward. A parameter's `grad` is then None from the
    start of its bucket until backward returns, and stays None if backward raises.

    The other arguments are stock DDP's. Three are refused, from `delay_all_reduce_named_params` to
    `mixed_precision`. The rest change nothing: unused parameters, for one, always work. This is a
    subclass of stock's so that frameworks know it, but it runs none of stock's machinery.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | str | torch.device] | None = None,
        output_device: int | str | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = True,
        init_sync: bool = True,
        process_group: Any = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: object = None,
        param_to_hook_all_reduce: object = None,
        mixed_precision: object = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        on_divergence: OnDivergence = None,
    ) -> None:
        nn.Module.__init__(self)
        if forward_sync_buffers is not None:
            broadcast_buffers = forward_sync_buffers
        broadcast_buffers = broadcast_buffers is None or broadcast_buffers
        if bucket_cap_mb_list:
            bucket_cap_mb = max(bucket_cap_mb_list)
        chosen = _groups.choose_group(process_group, device_mesh)
        group = _groups.native_group(chosen)
        with Arguments(group):
            _refuse_given(
                delay_all_reduce_named_params=delay_all_reduce_named_params,
                param_to_hook_all_reduce=param_to_hook_all_reduce,
                mixed_precision=mixed_precision,
            )
            _check_module(module)
            self._device = _input_device(module, device_ids)
            self._options = reducer_options(
                bucket_cap_mb, broadcast_buffers, init_sync, on_divergence, gradient_as_bucket_view
            )
            self.parameters_to_ignore = set(
                getattr(module, "_ddp_params_and_buffers_to_ignore", ())
            )
        self.module: nn.Module = module
        self.device_ids = list(device_ids) if device_ids else None  # type: ignore[arg-type]
        self.output_device = output_device  # type: ignore[assignment]
        self.dim = dim
        self.bucket_bytes_cap = self._options["bucket_cap_bytes"] or 25 * 2**20
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.static_graph = static_graph
        self.skip_all_reduce_unused_params = skip_all_reduce_unused_params
        self.batched_grad_copy = batched_grad_copy
        self.require_forward_param_sync = True
        self.mixed_precision = self.logger = None
        self._broadcasts_buffers = bool(broadcast_buffers)
        self._syncs = True
        self._is_closed = False
        self._start_detached()
        self.device_mesh = device_mesh
        self._attach(chosen, group)

    def _start_detached(self) -> None:
        # The group as the script gave it: ours, or one of stock's.
        self._chosen: Any = None
        self._has_shown_group = False
        self._on_presync: Callable[[], None] | None = None
        self._triggers: list[RemovableHandle] = []
        self.device_mesh = None
        self._reducer: Reducer | None = None
        self._join_config = _JoinConfig.construct_disabled_join_config()  # type: ignore[no-untyped-call]
        self._gate = PresyncGate(self._before_sync)

    def _attach(self, chosen: Any, group: ProcessGroup, as_copy: bool = False) -> None:
        self._remove_triggers()
        borrowed: list[object] = []
        tracker = ModelTracker(self.module, self.parameters_to_ignore, self._gate)
        with nullcontext() if as_copy else Arguments(group):
            tensors = list(tracker.scan().describe(borrowed))
        reducer = Reducer(group, tensors, **self._options, meet_at_first_sync=as_copy)
        reducer.call(lib.glue_register_gate, id(self._gate))
        reducer.call(lib.DDP_set_sync_enabled, self._syncs)
        tracker.start(reducer.rebind)
        if not (self._broadcasts_buffers or self._options["skip_buffer_broadcast"]):
            tracker.track_buffers(False)
        self._chosen, self._group, self._tracker, self._reducer = chosen, group, tracker, reducer

    def _attached_reducer(self) -> Reducer:
        """Return the reducer. A copy that has no group yet takes the default one now."""
        if self._reducer is None:
            if self._is_closed:
                raise ClosedError("the DistributedDataParallel has been closed")
            chosen = _groups.choose_group(None)
            self._attach(chosen, _groups.native_group(chosen), as_copy=True)
            assert self._reducer is not None
        return self._reducer

    def _attach_copy(self, chosen: Any) -> None:
        """Hook a copy into `chosen`, without waiting for any other rank."""
        if group := _groups.existing_group(chosen):
            self._attach(chosen, group, as_copy=True)
        elif isinstance(chosen, torch.distributed.ProcessGroup):
            # A ddpffi group of these ranks must be formed first. That is left to the first sync.
            self._remove_triggers()
            trigger = unserializable_hook(partial(_sync_after_backward, weakref.ref(self)))  # type: ignore[no-untyped-call]
            trained: Iterator[Any] = (
                each for each in self.module.parameters() if each.requires_grad
            )
            self._triggers = [each.register_post_accumulate_grad_hook(trigger) for each in trained]

    def _remove_triggers(self) -> None:
        while self._triggers:
            self._triggers.pop().remove()

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """Call the module."""
        is_compiling = torch.compiler.is_dynamo_compiling()
        if self._reducer is None:
            needs_group = not self._is_closed and torch.is_grad_enabled()
            if needs_group and (default := _groups.default_group()):
                torch.compiler.disable(self._attach_copy)(default)  # type: ignore[no-untyped-call]
        elif not is_compiling and self._tracker.has_buffers and not self._reducer.closed:
            self._reducer.call(lib.DDP_update_buffers)
        if (device := self._device) is not None:
            move = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (inputs, keywords))
            inputs, keywords = move
        output = self.module(*inputs, **keywords)
        if not is_compiling:
            self._notice_changes()
        self._gate.is_open = (
            is_compiling or self._join_config.enable or self._on_presync is not None
        )
        return output

    def _notice_changes(self) -> None:
        if self._reducer is not None:
            self._tracker.check()

    def _before_sync(self) -> None:
        if self._on_presync is not None:
            self._on_presync()
        if counting := Join.notify_join_context(self):
            counting.wait()
        with nullcontext() if self._group.closed else Arguments(self._group):
            self._notice_changes()

    def _call(self, function: Any, *arguments: object) -> None:
        reducer = self._attached_reducer()
        self._notice_changes()
        reducer.call(function, *arguments)

    @property
    def group(self) -> ProcessGroup | None:
        """The ddpffi group on which the model syncs. A loaded copy may have none yet."""
        return None if self._reducer is None else self._group

    @property
    def process_group(self) -> Any:  # type: ignore[override]
        """That group as torch.distributed takes it, or the stock group that was given."""
        self._has_shown_group = True
        return self._chosen and _groups.as_stock(self._chosen)

    @property
    def reducer(self) -> Reducer | None:  # type: ignore[override]
        """What frameworks call on stock's wrapper around backward. Ours ignores those calls."""
        return self._reducer

    @property
    def device(self) -> torch.device:
        """The device of the module's first parameter."""
        return next(self.module.parameters()).device

    @property
    def device_type(self) -> str:
        """The type of `device`."""
        return self.device.type

    @property
    def is_multi_device_module(self) -> bool:  # type: ignore[override]
        """Whether the parameters are on several devices."""
        return len({parameter.device for parameter in self.module.parameters()}) > 1

    @property
    def broadcast_buffers(self) -> bool:
        """Whether each sync copies rank 0's buffers. All ranks set it alike."""
        return self._broadcasts_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, enabled: bool) -> None:
        if not self._options["skip_buffer_broadcast"]:
            self._broadcasts_buffers = bool(enabled)
            if self._reducer is not None:
                self._tracker.track_buffers(bool(enabled))
        elif enabled:
            raise UnsupportedError("broadcast_buffers was off at construction, and must stay off")

    forward_sync_buffers = broadcast_buffers

    @property
    def require_backward_grad_sync(self) -> bool:
        """Whether backward syncs. While it is false, gradients only accumulate."""
        return self._syncs

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, enabled: bool) -> None:
        if self._reducer is not None:
            self._reducer.call(lib.DDP_set_sync_enabled, bool(enabled))
        self._syncs = bool(enabled)

    @property
    def require_manual_backward_finalization(self) -> bool:
        """False: every backward ends with its sync. To sync later, use `no_sync()` and `sync()`."""
        return False

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        if required:
            raise UnsupportedError(
                "require_manual_backward_finalization is not supported: use no_sync() and sync()"
            )

    should_finalize_after_backward = False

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

        A rank whose backward reached no parameter, or that ran none, must call this instead.
        """
        self._call(lib.DDP_sync)

    def set_process_group(self, process_group: Any) -> None:
        """Move to another group, of any size, whatever has become of the old one.

        Every rank of the new group calls this, or wraps its model with the same arguments. As in
        wrapping, all get rank 0's parameters and buffers unless `init_sync` was false.
        """
        chosen = _groups.choose_group(process_group)
        group = _groups.native_group(chosen)
        if self._reducer is None and not self._is_closed:
            self._attach(chosen, group, as_copy=True)
        self._call(lib.DDP_set_group, group.handle)
        self._chosen, self._group = chosen, group

    @contextmanager
    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Iterator[None]:
        """Let the ranks run different numbers of steps inside this block.

        A rank that has finished adds zeros to the others' syncs. All leave with the parameters and
        buffers of the last to finish, and with the state of its optimizers, their schedulers and
        its loss scaler. The mean is over all ranks, or else over those still at work. Those
        objects are found through Python's garbage collector.
        """
        if throw_on_early_termination:
            with Join(
                [self], enable, True, divide_by_initial_world_size=divide_by_initial_world_size
            ):
                yield
            return
        self._join_config = self._join_config._replace(enable=False)
        yield
        if enable:
            self._finish_uneven_inputs(not divide_by_initial_world_size)

    def _finish_uneven_inputs(self, divide_by_active: bool) -> None:
        reducer = self._attached_reducer()
        self._notice_changes()
        if (last := reducer.join(divide_by_active)) is not None and not self._group.closed:
            broadcast_state(self._group, training_state(self._tracker.parameters), last)

    def join_hook(self, **options: object) -> JoinHook:
        """Take part in stock's `Join`."""
        divide_by_active = not options.get("divide_by_initial_world_size", True)
        self._gate.is_open = True
        return UnevenInputsHook(
            lambda: self._tracker.parameters.values(),
            partial(self._call, lib.DDP_join_step, divide_by_active),
            partial(self._finish_uneven_inputs, divide_by_active),
        )

    @property
    def join_process_group(self) -> Any:
        """The stock group on which stock's `Join` counts the ranks."""
        chosen = self._chosen or _groups.choose_group(None)
        # `Join` requires that the model and the optimizer have the same group object.
        return (_groups.as_stock if self._has_shown_group else _groups.group_for_join)(chosen)

    def register_comm_hook(self, state: object, hook: CommHook) -> None:
        """Reduce each bucket with `hook(state, bucket)`, in place of any earlier hook.

        The hook returns a future, a `Work`, a tensor, or None if it worked in place. The result
        becomes the gradients as it is, so the hook does the dividing. Under a hook of yours, the
        buckets are in the reverse of the parameters' order. A bucket is skipped if no rank has a
        gradient for it, and sparse gradients are averaged without the hook. When you port a hook,
        note that a ddpffi group's `rank` and `size` are not methods.
        """
        reducer = self._attached_reducer()
        reducer.register_hook(state, hook, self._chosen, self._tracker.parameters)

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
        self._notice_changes()
        return self

    @property
    def handle(self) -> CData:
        """The C handle, for calls through `ddpffi.lib`. This object goes on owning it."""
        return ffi.NULL if self._reducer is None else self._reducer.handle

    @property
    def closed(self) -> bool:
        """Whether the hooks have been removed."""
        return self._is_closed if self._reducer is None else self._reducer.closed

    def close(self) -> None:
        """Remove the hooks, leaving an ordinary model. Dropping the wrapper does the same."""
        self._is_closed = True
        self._remove_triggers()
        if self._reducer is not None:
            self._tracker.stop()
            self._reducer.close()

    def __getstate__(self) -> dict[str, Any]:
        state = nn.Module.__getstate__(self)  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(state, _groups.default_group())

    def __deepcopy__(self, memo: dict[int, object]) -> "DistributedDataParallel":
        copied = memo[id(self)] = type(self).__new__(type(self))
        copied._restore(copy.deepcopy(self.__getstate__(), memo), self._chosen)
        return copied

    def __copy__(self) -> "DistributedDataParallel":
        copied = type(self).__new__(type(self))
        copied.__dict__.update(self.__dict__)
        return copied

    def _restore(self, state: dict[str, Any], chosen: Any) -> None:
        """Become a copy. One rank may copy alone, so nothing is sent until the first sync."""
        nn.Module.__setstate__(self, state)  # type: ignore[no-untyped-call]
        self._start_detached()
        if not self._is_closed:
            self._attach_copy(chosen)

    # The private methods of stock's that frameworks call.

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _get_ddp_logging_data(self) -> dict[str, object]:
        return {
            "bucket_cap_bytes": self.bucket_bytes_cap,
            "module_name": type(self.module).__name__,
        }

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        hook = getattr(lib, f"DDP_HOOK_{comm_hook_type.name}")
        self._call(lib.DDP_register_builtin_comm_hook, hook)

    def _register_fused_optim(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError("_register_fused_optim is not supported: step after backward")

    def _register_buffer_comm_hook(self, *arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError("_register_buffer_comm_hook is not supported")

    _update_process_group = set_process_group
    _remove_autograd_hooks = close
