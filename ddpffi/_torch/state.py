"""Copying the state of optimizers and their like from one rank to the others."""

import io
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from ddpffi.process_group import ProcessGroup


class Stateful(Protocol):
    """An optimizer, a scheduler, or anything else that can save and load itself."""

    def state_dict(self) -> Any:
        """Return the state."""

    def load_state_dict(self, state_dict: Any, /) -> object:
        """Take on a state."""


def broadcast_state(group: ProcessGroup, items: Mapping[Any, Stateful], source: int) -> None:
    """Give each item the state of the source's item with its key, if any. All ranks call."""
    packed = io.BytesIO()
    if group.rank == source:
        torch.save({key: item.state_dict() for key, item in items.items()}, packed)
    message = [packed.getvalue()]
    group.broadcast_object_list(message, source)
    if group.rank != source:
        states = torch.load(io.BytesIO(message[0]), "cpu", weights_only=False)
        for key, item in items.items():
            if key in states:
                item.load_state_dict(states[key])
