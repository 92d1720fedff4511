"""Which host each of a run's ranks is on, and the variables that tell it so."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from ddpffi import errors


class GroupKind(NamedTuple):
    """All that two runs must have in common to share a group. `hosts` has each rank's host."""

    hosts: tuple[int, ...]
    backend: str
    check: bool

    @property
    def size(self) -> int:
        return len(self.hosts)

    def environment(self, rank: int) -> dict[str, str]:
        """Return a rank's variables, named as torchrun names them."""
        host = self.hosts[rank]
        variables = {
            "RANK": rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.hosts[:rank].count(host),
            "LOCAL_WORLD_SIZE": self.hosts.count(host),
            "GROUP_RANK": host,
            "GROUP_WORLD_SIZE": len(set(self.hosts)),
            "DDPFFI_SIMULATED_HOST": host,
        }
        return {name: str(value) for name, value in variables.items()}


def place_ranks(hosts: int | Sequence[int], ranks: int) -> tuple[int, ...]:
    """Return each rank's host, given that or the number of hosts. Hosts are numbered from 0."""
    if isinstance(hosts, Sequence):
        if len(hosts) < ranks:
            raise errors.InvalidArgumentError(f"hosts={hosts!r} is too short for {ranks} ranks")
        given = [operator.index(host) for host in hosts[:ranks]]
        return tuple(map(list(dict.fromkeys(given)).index, given))
    if operator.index(hosts) < 1:
        raise errors.InvalidArgumentError(f"hosts must be 1 or more, but is {hosts}")
    return tuple(rank * min(hosts, ranks) // ranks for rank in range(ranks))
