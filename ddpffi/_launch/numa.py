"""Choosing each rank's CPUs for --numa-binding.

A rank belongs to the NUMA node of the GPU with its local rank. Without a GPU for each, the ranks
are spread evenly over the nodes.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from ddpffi._launch import gpus

MODES = ("node", "socket", "exclusive", "core-complex")
Cpus = frozenset[int]

_SYSFS = Path("/sys")


def _read_cpus(path: Path) -> Cpus:
    spans = (span.split("-") for span in path.read_text().strip().split(",") if span)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def count_physical_cores(cpus: Iterable[int], sysfs: Path = _SYSFS) -> int:
    """Return how many cores these CPUs are threads of. Where that is hidden, each counts as one."""
    cores = set()
    for cpu in cpus:
        listing = sysfs / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(_read_cpus(listing) if listing.exists() else frozenset([cpu]))
    return len(cores)


class Machine:
    """The CPUs that this process may use, and how they are grouped."""

    def __init__(self, sysfs: Path, allowed: Iterable[int], gpu_addresses: Sequence[str]) -> None:
        self._sysfs = sysfs
        self._allowed = frozenset(allowed)
        self._gpu_addresses = gpu_addresses
        folders = sysfs.glob("devices/system/node/node[0-9]*")
        nodes = {int(path.name[4:]): _read_cpus(path / "cpulist") for path in folders}
        self._nodes = {
            number: cpus & self._allowed
            for number, cpus in sorted(nodes.items())
            if cpus & self._allowed
        } or {0: self._allowed}

    @classmethod
    def this_one(cls) -> "Machine":
        return cls(_SYSFS, os.sched_getaffinity(0), gpus.pci_addresses())

    def bind(self, mode: str, rank_count: int) -> list[Cpus]:
        """Return the CPUs of each local rank. Raises ValueError if there are too few."""
        nodes = [self._node_of(rank, rank_count) for rank in range(rank_count)]
        return [
            self._cpus_of(mode, node, nodes[:rank].count(node), nodes.count(node))
            for rank, node in enumerate(nodes)
        ]

    def _node_of(self, rank: int, rank_count: int) -> int:
        if len(self._gpu_addresses) < rank_count:
            return list(self._nodes)[rank * len(self._nodes) // rank_count]
        device = self._sysfs / "bus/pci/devices" / self._gpu_addresses[rank]
        # The file holds -1 on a host with one NUMA node.
        node = max(0, int((device / "numa_node").read_text()))
        if node not in self._nodes:
            raise ValueError(f"GPU {rank} is on NUMA node {node}, where no CPU may be used")
        return node

    def _cpus_of(self, mode: str, node: int, index: int, rank_count: int) -> Cpus:
        cpus = self._nodes[node]
        if mode == "node":
            return cpus
        if mode == "socket":
            return frozenset().union(*self._groups(cpus, "topology/core_siblings_list"))
        if mode == "core-complex":
            caches = self._cpu_folder(min(cpus)).glob("cache/index*")
            last = max(caches, key=lambda cache: int((cache / "level").read_text()))
            complexes = self._groups(cpus, f"cache/{last.name}/shared_cpu_list")
            return complexes[index % len(complexes)] & cpus
        cores = self._groups(cpus, "topology/thread_siblings_list")
        if len(cores) < rank_count:
            raise ValueError(f"NUMA node {node} has {len(cores)} cores for {rank_count} ranks")
        first, end = (len(cores) * place // rank_count for place in (index, index + 1))
        return frozenset().union(*cores[first:end])

    def _cpu_folder(self, cpu: int) -> Path:
        return self._sysfs / f"devices/system/cpu/cpu{cpu}"

    def _groups(self, cpus: Cpus, listing: str) -> list[Cpus]:
        groups = {_read_cpus(self._cpu_folder(cpu) / listing) & self._allowed for cpu in cpus}
        return sorted(groups, key=min)
