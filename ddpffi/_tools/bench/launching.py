"""Starting a benchmark's ranks: on this host, under MPI, or on simulated hosts."""

import contextlib
import importlib.util
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ddpffi._core.calls import result
from ddpffi._core.native import lib
from ddpffi._launch.environment import usable_cores
from ddpffi._tools.bench.plan import Plan
from ddpffi._tools.simulated_hosts import CABLE, Host

_RANK_PROGRAM = ["-m", "ddpffi._tools.bench.rank"]


class Mpi(NamedTuple):
    """The MPI that is installed. `name` is "open_mpi" or "intel_mpi"."""

    mpirun: str
    name: str
    version: str

    def command(self, ranks: int, uses_tcp: bool) -> list[str]:
        """Return the command that starts the ranks unbound. They bind themselves to time MPI."""
        oversubscribed = str(int(ranks > usable_cores()))
        command = [self.mpirun, "-n", str(ranks)]
        # Either shared memory or TCP, and spinning only while each rank has a core.
        if self.name == "intel_mpi":
            chosen = {
                "I_MPI_PIN": "0",
                "I_MPI_FABRICS": "ofi" if uses_tcp else "shm",
                "FI_PROVIDER": "tcp",
                "I_MPI_THREAD_YIELD": oversubscribed,
            }
            flag, prefix = "-genv", ""
        else:
            command += ["--oversubscribe", "--bind-to", "none"]
            command += ["--allow-run-as-root"] if os.geteuid() == 0 else []
            transports = "tcp,self" if uses_tcp else "^tcp"
            chosen = {"pml": "ob1", "btl": transports, "mpi_yield_when_idle": oversubscribed}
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


@contextlib.contextmanager
def busy_programs(per_core: int) -> Iterator[None]:
    """Keep every core busy with this many other processes."""
    # A process whose parent has gone ends by itself.
    loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10000))"
    with contextlib.ExitStack() as cleanup:
        for _ in range(per_core * usable_cores()):
            process = cleanup.enter_context(subprocess.Popen([sys.executable, "-I", "-c", loop]))
            cleanup.callback(process.kill)
        yield


def is_launched() -> bool:
    """Return whether a launcher has started this process as one of several ranks."""
    return bool(result("int64_t", lib.ddpffi_world_size) > 1)


def run_arguments(plan: Plan, folder: Path, mpi: Mpi | None, uses_tcp: bool) -> list[str]:
    """Return the arguments of `ddpffi run` that start the ranks on this host."""
    if mpi and "mpi" in plan.backends:
        loopback = ["--mca", "btl_tcp_if_include", "lo"] if mpi.name == "open_mpi" else []
        start = ["--no-python", *mpi.command(plan.ranks, uses_tcp), *loopback, sys.executable]
    else:
        start = ["--nproc-per-node", str(plan.ranks)]
    return [*start, *_RANK_PROGRAM, str(folder)]


def _run_under_open_mpi(plan: Plan, folder: Path, mpi: Mpi, hosts: list[Host]) -> int:
    # Open MPI starts its daemons with this in place of ssh, and tells hosts apart by their names.
    entries = "".join(f"{host.address}) set -- {shlex.join(host.launcher)};;\n" for host in hosts)
    shell = folder / "remote-shell"
    shell.write_text(
        f"#!/bin/sh\nhost=$1; shift; words=$*\ncase $host in\n{entries}esac\n"
        'exec "$@" unshare --uts sh -c "hostname host-${host##*.}; $words"\n'
    )
    shell.chmod(0o700)
    slots = ",".join(f"{host.address}:{plan.ranks // len(hosts)}" for host in hosts)
    command = [*hosts[0].launcher, *mpi.command(plan.ranks, True), "--host", slots]
    command += ["--mca", "plm_ssh_agent", shell.name, "--mca", "plm_ssh_no_tree_spawn", "1"]
    variables = _variables(hosts) | {"PATH": f"{folder}:{os.environ.get('PATH', '')}"}
    return subprocess.call([*command, sys.executable, *_RANK_PROGRAM, str(folder)], env=variables)


def _variables(hosts: list[Host]) -> dict[str, str]:
    return os.environ | {"GLOO_SOCKET_IFNAME": CABLE, "MASTER_ADDR": hosts[0].address}


def run_on_hosts(plan: Plan, folder: Path, mpi: Mpi | None, hosts: list[Host]) -> int:
    """Run an equal share of the ranks on each simulated host, and return their exit status."""
    if mpi and "mpi" in plan.backends:
        return _run_under_open_mpi(plan, folder, mpi, hosts)

    def launch(number: int, host: Host) -> int:
        flags = f"--nnodes {len(hosts)} --node-rank {number} --master-addr {hosts[0].address}"
        flags += f" --nproc-per-node {plan.ranks // len(hosts)}"
        command = [*host.launcher, sys.executable, "-m", "ddpffi", "run", *flags.split()]
        return subprocess.call([*command, *_RANK_PROGRAM, str(folder)], env=_variables(hosts))

    with ThreadPoolExecutor(len(hosts)) as threads:
        return max(threads.map(launch, itertools.count(), hosts), key=abs)
