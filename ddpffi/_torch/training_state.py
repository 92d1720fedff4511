"""A model, its optimizers and their like as the state of an elastic job."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ddpffi._core.job import Entry
from ddpffi._core.native import lib
from ddpffi._torch.state import Stateful
from ddpffi._torch.state_encoding import Encoder, decode

# torch.compile puts this in front of the names of a module's tensors.
_COMPILED = "_orig_mod."


def _ignored_names(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def _buffer_slots(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Return where each persistent buffer is kept, even if it is None."""
    return {
        f"{path}.{name}" if path else name: (part, name)
        for path, part in module.named_modules()
        for name in part._buffers
        if name not in part._non_persistent_buffers_set
    }


class TrainingState:
    """The state dicts of `model` and `others`, and what a step can change beside them."""

    def __init__(self, model: nn.Module, others: Sequence[Stateful], syncs_buffers: bool) -> None:
        self._model, self._syncs_buffers = model, syncs_buffers
        self._items: dict[str, Any] = {"model": model}
        self._items |= {f"state{index}": item for index, item in enumerate(others)}
        self._modules = {
            name: item for name, item in self._items.items() if isinstance(item, nn.Module)
        }
        #: Plain values of the job's own, which are part of the state.
        self.extras: dict[str, Any] = {}

    def _parameters(self) -> dict[str, nn.Parameter]:
        return {
            f"{name}.{key}": parameter
            for name, module in self._modules.items()
            for key, parameter in module.named_parameters()
        }

    def _describe(self) -> str:
        lines = [type(item).__qualname__ for item in list(self._items.values())[1:]]
        for module in self._modules.values():
            ignored = _ignored_names(module)
            lines += [
                f"{name} of {tuple(parameter.shape)} and {parameter.dtype}"
                for name, parameter in module.named_parameters()
                if name not in ignored
            ]
            lines += [f"the buffer {name}" for name in _buffer_slots(module) if name not in ignored]
        # A checkpoint is to fit the model whether or not that has been compiled.
        return "\n".join(lines).replace(_COMPILED, "")

    def save(self) -> tuple[str, Iterable[Entry]]:
        encoder = Encoder()
        for name, item in self._items.items():
            if isinstance(item, nn.Module):
                is_synced = item is self._model and self._syncs_buffers
                special = dict.fromkeys(
                    () if is_synced else _buffer_slots(item), lib.DDP_STATE_MAY_DIFFER
                )
                special |= dict.fromkeys(_ignored_names(item), lib.DDP_STATE_MAY_START_DIFFERENT)
                encoder.add(name, item.state_dict(), 0, special)
            else:
                is_shared = isinstance(item, torch.optim.Optimizer)
                encoder.add(name, item.state_dict(), 0 if is_shared else lib.DDP_STATE_MAY_DIFFER)
        encoder.add("job", {**self._structure(), "extras": self.extras}, 0)
        return self._describe(), encoder.entries.values()

    def _structure(self) -> dict[str, object]:
        parameters = self._parameters()
        names = {id(parameter): index for index, parameter in enumerate(parameters.values())}
        return {
            "requires_grad": [parameter.requires_grad for parameter in parameters.values()],
            "training": [
                [part.training for part in each.modules()] for each in self._modules.values()
            ],
            "groups": {
                name: [
                    [names.get(id(each)) for each in group["params"]] for group in item.param_groups
                ]
                for name, item in self._items.items()
                if isinstance(item, torch.optim.Optimizer)
            },
        }

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        structure = decode("job", tensors)
        self.extras = structure["extras"]
        parameters = list(self._parameters().values())
        for parameter, requires_grad in zip(parameters, structure["requires_grad"], strict=True):
            parameter.requires_grad_(requires_grad)
        for module, modes in zip(self._modules.values(), structure["training"], strict=True):
            for part, is_training in zip(module.modules(), modes, strict=False):
                part.training = is_training
        for name, item in self._items.items():
            state = decode(name, tensors)
            if isinstance(item, nn.Module):
                state = _with_own_keys(item, state)
                _make_room_for_buffers(item, state)
            elif name in structure["groups"]:
                _regroup(item, structure["groups"][name], parameters)
            item.load_state_dict(state)


def _with_own_keys(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    is_compiled = any(_COMPILED in name + "." for name, _ in module.named_modules())
    if is_compiled == any(_COMPILED in key for key in state):
        return state
    own = {key.replace(_COMPILED, ""): key for key in module.state_dict()}
    return {own.get(key.replace(_COMPILED, ""), key): value for key, value in state.items()}


def _make_room_for_buffers(module: nn.Module, state: dict[str, Any]) -> None:
    """A step may have resized, filled or dropped a buffer, and loading does none of those."""
    for key, (owner, name) in _buffer_slots(module).items():
        own, given = owner._buffers[name], state.get(key)
        if given is not None and (
            own is None or (own.shape, own.dtype) != (given.shape, given.dtype)
        ):
            setattr(owner, name, given.to(given.device if own is None else own.device, copy=True))
        elif given is None and own is not None and key in module.state_dict():
            setattr(owner, name, None)


def _regroup(optimizer: Any, groups: list[list[Any]], parameters: Sequence[nn.Parameter]) -> None:
    """Give an optimizer the groups of parameters that a step has added, as it unfroze them."""
    if all(None not in group for group in groups):
        optimizer.param_groups[:] = [
            {"params": [parameters[index] for index in group]} for group in groups
        ]
