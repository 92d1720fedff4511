"""Taking part in stock's `Join`, which makes collectives of its own between the syncs."""

from collections.abc import Callable, Iterable

import torch
from torch.distributed.algorithms.join import JoinHook


class ListeningJoinHook(JoinHook):
    """Gives a rank that has joined the others' mean gradients, for a sharded optimizer to apply."""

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
