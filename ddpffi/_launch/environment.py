"""The variables that tell a rank who it is. Their names and meanings are torchrun's."""

import contextlib
import math
import os
import socket
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

#: It is 1 for a process that is to join a job that is running.
JOIN_VARIABLE = "DDPFFI_JOIN"


def cpu_quota(root: Path = Path("/")) -> float:
    """Return the cores' worth of time that this process's cgroup, and those above it, allow."""
    quotas = [math.inf]
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controllers. A container may see only the last part of the path.
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):
                words = " ".join((mount / group / name).read_text() for name in names).split()
                quota, period = map(int, words)
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def usable_cores() -> int:
    """Return how many cores this process may use, within its cgroup's quota."""
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota()))


@contextlib.contextmanager
def reserve_port() -> Iterator[int]:
    """Yield a loopback port that the kernel gives to nobody else, yet a rank may listen on."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@dataclass(frozen=True)
class Placement:
    """Where this host's ranks stand in a job, and where the job meets."""

    master_addr: str
    master_port: int
    launcher_hosts_store: bool
    ranks_per_node: tuple[int, ...]
    node_rank: int = 0
    run_id: str = "none"
    role: str = "default"
    restart_count: int = 0
    max_restarts: int = 0
    # For a node that came after the job had started with `ranks_per_node`.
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
        threads = max(1, usable_cores() // len(self.ranks))
        threads = min(threads, len(cpus)) if cpus else threads
        variables = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": self.ranks.index(rank),
            "LOCAL_WORLD_SIZE": len(self.ranks),
            "GROUP_RANK": self.node_rank,
            "GROUP_WORLD_SIZE": max(len(self.ranks_per_node), self.node_rank + 1),
            "ROLE_NAME": self.role,
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": size,
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": self.master_port,
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_RESTART_COUNT": self.restart_count,
            "TORCHELASTIC_MAX_RESTARTS": self.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": self.launcher_hosts_store,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or threads,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        }
        return {name: str(value) for name, value in variables.items()}
