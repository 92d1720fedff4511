"""Counts what a job needs as it grows, with forked C ranks on simulated hosts. Needs root.

usage: scale.py HOSTSxRANKS..., as in `scale.py 2x8 8x8 1x256`
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ddpffi._tools.simulated_hosts import simulated_hosts


class Counts(NamedTuple):
    """The most of any rank, but for the store's requests, which are the mean."""

    seconds_to_form: float
    descriptors: float
    store_requests: float
    # For one all-reduce of 4 bytes.
    messages: float
    host_bytes: float


def build(folder: Path) -> Path:
    """Compile the ranks' program into a folder."""
    config = [sys.executable, "-m", "ddpffi", "config", "--cflags", "--libs"]
    flags = subprocess.check_output(config, text=True)
    source, program = Path(__file__).with_name("scale_ranks.c"), folder / "scale_ranks"
    subprocess.run(["cc", source, "-rdynamic", *shlex.split(flags), "-o", program], check=True)
    return program


def measure(program: Path, hosts: int, ranks_per_host: int, file_limit: int = 1024) -> Counts:
    """Run one job, with every rank under that limit on open files."""
    with simulated_hosts(hosts) as made:
        command = [str(program), made[0].address, str(ranks_per_host), str(file_limit)]
        output = subprocess.check_output([*command, *(host.path for host in made)], text=True)
    # Torch 2.9's Gloo prints there too.
    rows = [line.split() for line in output.splitlines() if not line.startswith("[Gloo]")]
    columns = list(zip(*(map(float, row) for row in rows), strict=True))
    return Counts(*map(max, columns))._replace(store_requests=sum(columns[2]) / len(columns[2]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        built = build(Path(scratch))
        for job in sys.argv[1:]:
            print(job, measure(built, *map(int, job.lower().split("x"))), flush=True)
