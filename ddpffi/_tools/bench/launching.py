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

from ddpffi._core.calls import result
from ddpffi._core.native import lib
from ddpffi._launch.environment import usable_cores
from ddpffi._tools.bench.plan import Plan
from ddpffi._tools.simulated_hosts import CABLE, Host, simulated_hosts

_RANK_PROGRAM = ["-m", "ddpffi._tools.bench.rank"]


class Mpi(NamedTuple):
    """The MPI that is installed. `name` is "open_mpi" or "intel_mpi"."""

    mpirun: str
    name: str
    version: str

    def command(self, ranks: int) -> list[str]:
        """Return the command that starts the ranks unbound. They bind themselves to time MPI."""
        oversubscribed = str(int(ranks > usable_cores()))
        command = [self.mpirun, "-n", str(ranks)]
        # Shared memory only, and spinning only while each rank has a core.
        if self.name == "intel_mpi":
            chosen = {
                "I_MPI_PIN": "0",
                "I_MPI_FABRICS": "shm",
                "I_MPI_THREAD_YIELD": oversubscribed,
            }
            flag, prefix = "-genv", ""
        else:
            command += ["--oversubscribe", "--bind-to", "none"]
            command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
            chosen = {"pml": "ob1", "btl": "^tcp", "mpi_yield_when_idle": oversubscribed}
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
    return bool(result("int64_t", lib.ddpffi_world_size) > 1)


def run_arguments(plan: Plan, folder: Path, mpi: Mpi | None) -> list[str]:
    """Return the arguments of `ddpffi run` that start the ranks on this host."""
    if mpi and "mpi" in plan.backends:
        start = ["--no-python", *mpi.command(plan.ranks), sys.executable]
    else:
        start = ["--nproc-per-node", str(plan.ranks)]
    return [*start, *_RANK_PROGRAM, str(folder)]


def run_on_simulated_hosts(plan: Plan, folder: Path, count: int, rate: float, delay: float) -> int:
    """Run an equal share of the ranks on each of `count` hosts, and return their exit status."""

    def launch(number: int, host: Host) -> int:
        flags = f"--nnodes {count} --node-rank {number} --master-addr {hosts[0].address}"
        flags += f" --nproc-per-node {plan.ranks // count}"
        command = [*host.launcher, sys.executable, "-m", "ddpffi", "run", *flags.split()]
        variables = os.environ | {"GLOO_SOCKET_IFNAME": CABLE}
        return subprocess.call([*command, *_RANK_PROGRAM, str(folder)], env=variables)

    with simulated_hosts(count, rate, delay) as hosts, ThreadPoolExecutor(count) as threads:
        return max(threads.map(launch, range(count), hosts), key=abs)
