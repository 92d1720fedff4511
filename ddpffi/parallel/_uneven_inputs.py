"""Uneven inputs: taking part in stock's `Join`, and finding the state to copy afterwards."""

import gc
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

import torch
from torch.amp.grad_scaler import GradScaler
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ddpffi._torch.state import Stateful

_KINDS = (Optimizer, LRScheduler, GradScaler)


def _candidates(parameters: Mapping[str, torch.Tensor]) -> dict[Hashable, list[Stateful]]:
    names = {id(parameter): name for name, parameter in parameters.items()}
    found: dict[Hashable, list[Stateful]] = defaultdict(list)
    # Search the heap: a model has no reference to its optimizer, and a step hook would miss a rank
    # that has never stepped.
    # Unlike isinstance, issubclass does not run a proxy object's code.
    for each in gc.get_objects():
        if not issubclass(type(each), _KINDS):
            continue
        optimizer = getattr(each, "optimizer", each)
        # A sharded optimizer's state is meant to differ, and it takes part in `Join` by itself.
        groups = () if isinstance(each, Joinable) else getattr(optimizer, "param_groups", ())
        trained = tuple(names.get(id(tensor)) for group in groups for tensor in group["params"])
        if any(trained) or (isinstance(each, GradScaler) and each.is_enabled()):
            found[type(each).__qualname__, trained].append(each)
    return found


def training_state(parameters: Mapping[str, torch.Tensor]) -> dict[Hashable, Stateful]:
    """Return the parameters' optimizers and schedulers, and the loss scaler.

    The keys are alike on all ranks. Several objects of one class and for the same parameters cannot
    be told apart, and are left out.
    """
    found = _candidates(parameters)
    if any(len(alike) > 1 for alike in found.values()):
        del found
        gc.collect()
        found = _candidates(parameters)
    return {key: alike[0] for key, alike in found.items() if len(alike) == 1}


class UnevenInputsHook(JoinHook):
    """Gives a rank that is out of inputs the mean gradients, for a sharded optimizer to apply."""

    def __init__(
        self,
        parameters: Callable[[], Iterable[torch.Tensor]],
        step: Callable[[], None],
        finish: Callable[[], None],
    ) -> None:
        self._parameters, self._step, self._finish = parameters, step, finish
        self._own_gradients: dict[torch.Tensor, torch.Tensor | None] = {}

    def main_hook(self) -> None:
        for parameter in self._parameters():
            self._own_gradients.setdefault(parameter, parameter.grad)
            parameter.grad = None
        self._step()

    def post_hook(self, is_last_joiner: bool) -> None:
        # The next backward must not add to gradients that the script knows nothing of.
        for parameter, gradient in self._own_gradients.items():
            parameter.grad = gradient
        self._own_gradients.clear()
        self._finish()
