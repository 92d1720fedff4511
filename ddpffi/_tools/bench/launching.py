"""Starting a benchmark's ranks: on this host, under MPI, or on simulated hosts."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ddpffi import _cli
from ddpffi._bench.plan import Plan
from ddpffi._launch.environment import usable_cores
from ddpffi._simulated_hosts import CABLE, Host, Link, simulated_hosts

_RANK_PROGRAM = ["-m", "ddpffi._bench.rank"]
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class Mpi(NamedTuple):
    """The MPI that is installed. `name` is "open_mpi" or "intel_mpi"."""

    mpirun: str
    name: str
    version: str

    def command(self, ranks: int) -> list[str]:
        """Return the words that start the ranks unbound: they bind themselves for MPI's turns."""
        crowded = str(int(ranks > usable_cores()))
        command = [self.mpirun, "-n", str(ranks)]
        # Shared memory only, and spinning only while each rank has a core.
        if self.name == "intel_mpi":
            chosen = {"I_MPI_PIN": "0", "I_MPI_FABRICS": "shm", "I_MPI_THREAD_YIELD": crowded}
            flag, prefix = "-genv", ""
        else:
            command += ["--oversubscribe", "--bind-to", "none"]
            command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
            chosen = {"pml": "ob1", "btl": "^tcp", "mpi_yield_when_idle": crowded}
            flag, prefix = "--mca", "OMPI_MCA_"
        for name, value in chosen.items():
            if prefix + name not in os.environ:
                command += [flag, name, value]
        return command


def find_mpi() -> Mpi | None:
    """Return the MPI that mpi4py can use, if there is one."""
    if not all(map(importlib.util.find_spec, ("mpi4py", "numpy"))):
        return None
    mpirun = shutil.which("mpirun", path=sysconfig.get_path("scripts")) or shutil.which("mpirun")
    if mpirun is None:
        return None
    answer = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False)
    patterns = {"open_mpi": r"\(Open ?(?:MPI|RTE)\) (\S+)", "intel_mpi": r"Intel.* Version (\S+)"}
    for name, pattern in patterns.items():
        if version := re.search(pattern, answer.stdout):
            return Mpi(mpirun, name, version[1])
    return None


def is_launched() -> bool:
    """Return whether a launcher has started this process as one of several ranks."""
    return any(os.environ.get(name, "").strip() not in ("", "1") for name in _SIZE_VARIABLES)


def run_here(plan: Plan, folder: Path, mpi: Mpi | None) -> int:
    """Run the ranks on this host, and return their exit status."""
    if mpi and "mpi" in plan.backends:
        start = ["--no-python", *mpi.command(plan.ranks), sys.executable]
    else:
        start = ["--nproc-per-node", str(plan.ranks)]
    return _cli.main(["run", *start, *_RANK_PROGRAM, str(folder)])


def run_on_simulated_hosts(plan: Plan, folder: Path, count: int, link: Link) -> int:
    """Run an equal share of the ranks on each of `count` hosts, and return their exit status."""

    def launch(number: int, host: Host) -> int:
        flags = f"--nnodes {count} --node-rank {number} --master-addr {hosts[0].address}"
        flags += f" --nproc-per-node {plan.ranks // count}"
        command = [*host.launcher, sys.executable, "-m", "ddpffi", "run", *flags.split()]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": CABLE}
        return subprocess.call([*command, *_RANK_PROGRAM, str(folder)], env=variables)

    with simulated_hosts(count, link) as hosts, ThreadPoolExecutor(count) as threads:
        return max(threads.map(launch, range(count), hosts), key=abs)
