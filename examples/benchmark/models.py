"""The models to time, from one where computing dominates to one where overheads do."""

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import nn


class Architecture(NamedTuple):
    """A way to make a model, the shape of one sample, and the usual batch size on each rank."""

    make: Callable[[], nn.Module]
    sample_shape: tuple[int, ...]
    batch_size: int


def _transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, nhead=4, dim_feedforward=1024, batch_first=True)
    return nn.TransformerEncoder(layer, num_layers=4)


def _linear() -> nn.Module:
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))


def _mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8)
    )


_mnist = runpy.run_path(str(Path(__file__).parents[1] / "mnist" / "network.py"))["make_network"]

ARCHITECTURES = {
    "mnist": Architecture(_mnist, (1, 28, 28), 64),
    "transformer": Architecture(_transformer, (64, 256), 4),
    "linear": Architecture(_linear, (1024,), 32),
    "mlp": Architecture(_mlp, (64,), 64),
}
