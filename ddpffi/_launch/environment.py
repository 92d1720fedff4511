"""The variables that tell a rank who it is. Their names and meanings are torchrun's."""

import contextlib
import functools
import os
import socket
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ddpffi._core.calls import check
from ddpffi._core.native import ffi, lib
from ddpffi._launch.numa import count_physical_cores


def resource_limits() -> tuple[int, int]:
    """Return the cores and the bytes of memory that this process may use."""
    cores, memory = ffi.new("int64_t*"), ffi.new("int64_t*")
    check(lib.ddpffi_resource_limits(cores, memory))
    return cores[0], memory[0]


def usable_cores() -> int:
    """Return how many cores this process may use, within its cgroup's quota."""
    return resource_limits()[0]


@contextlib.contextmanager
def reserve_port() -> Iterator[int]:
    """Yield a loopback port that a rank can listen on, and that the kernel will not hand out."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Role(NamedTuple):
    """The ranks of the nodes that have one `--role`, which are also numbered among themselves."""

    name: str
    #: The number of this host's first rank.
    first: int
    size: int


@dataclass(frozen=True)
class Placement:
    """This host's ranks in a job, and the address of the job's store."""

    master_addr: str
    master_port: int
    launcher_serves_store: bool
    ranks_per_node: tuple[int, ...]
    role: Role
    node_rank: int = 0
    run_id: str = "none"
    restart_count: int = 0
    max_restarts: int = 0
    # Set for a node that joins a running job. `ranks_per_node` covers only the initial nodes.
    late_ranks: range | None = None

    @property
    def ranks(self) -> range:
        """This host's ranks."""
        if self.late_ranks:
            return self.late_ranks
        first = sum(self.ranks_per_node[: self.node_rank])
        return range(first, first + self.ranks_per_node[self.node_rank])

    def environment(self, rank: int, cpus: Collection[int] | None = None) -> dict[str, str]:
        """Return the variables to set for one of this host's ranks, which may be bound to CPUs."""
        size = max(sum(self.ranks_per_node), self.ranks.stop)
        variables = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": self.ranks.index(rank),
            "LOCAL_WORLD_SIZE": len(self.ranks),
            "GROUP_RANK": self.node_rank,
            "GROUP_WORLD_SIZE": max(len(self.ranks_per_node), self.node_rank + 1),
            "ROLE_NAME": self.role.name,
            "ROLE_RANK": self.role.first + self.ranks.index(rank),
            "ROLE_WORLD_SIZE": self.role.size,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_RESTART_COUNT": self.restart_count,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": self.launcher_serves_store,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        if threads := os.environ.get("OMP_NUM_THREADS") or self._share_of_cores(cpus):
            variables["OMP_NUM_THREADS"] = threads
        return {name: str(value) for name, value in variables.items()}

    def _share_of_cores(self, cpus: Collection[int] | None) -> int | None:
        """Return a rank's number of threads, or None if it has the host to itself."""
        usable = usable_cores()
        if len(self.ranks) == 1 and not cpus and usable >= len(os.sched_getaffinity(0)):
            return None
        share = max(1, min(usable, self._physical_cores) // len(self.ranks))
        return min(share, count_physical_cores(cpus)) if cpus else share

    @functools.cached_property
    def _physical_cores(self) -> int:
        return count_physical_cores(os.sched_getaffinity(0))
