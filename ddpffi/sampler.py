"""Giving each rank its own share of a data set."""

from typing import Any

from torch.utils import data

from ddpffi._default_group import world


class DistributedSampler(data.DistributedSampler[int]):
    """Torch's sampler, which takes a missing rank and count from ddpffi's default group."""

    def __init__(
        self,
        dataset: data.Dataset[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        num_replicas = world.default().size if num_replicas is None else num_replicas
        rank = world.default().rank if rank is None else rank
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
