"""Helpers for tests that start launchers as a user would."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

from waiting import wait_until

# Builds the library now if need be, so that no launcher's output mentions that.
import ddpffi.store  # noqa: F401

RUN = [sys.executable, "-m", "ddpffi", "run"]
TIMEOUT = 120
# These let Open MPI run as root, and with more ranks than cores.
MPIRUN_PERMISSIONS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}

# For the top of a script. `announce` publishes a process id, and `await_files` waits for some.
PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path

HERE = Path(__file__).parent
RANK = int(os.environ.get("RANK", -1))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))

def announce(name, pid=None):
    (HERE / f"{name}.new").write_text(str(pid or os.getpid()))
    (HERE / f"{name}.new").rename(HERE / f"{name}.pid")

def await_files(*names):
    while not all((HERE / f"{name}.pid").exists() for name in names):
        time.sleep(0.02)
"""


def write_script(folder, body, name="script.py"):
    path = folder / name
    path.write_text(PRELUDE + textwrap.dedent(body))
    return path


@contextlib.contextmanager
def started(*words, env=None, **settings):
    """Yield a running command, which is told to stop if the test leaves it running."""
    environment = {**os.environ, **(env or {})}
    environment = {name: value for name, value in environment.items() if value is not None}
    defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [str(word) for word in words]
    with subprocess.Popen(command, env=environment, text=True, **defaults | settings) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            process.kill()


def finish(process, expected_code=0):
    """Wait for a command, check its exit code, and return its output and error."""
    output, error = process.communicate(timeout=2 * TIMEOUT)
    assert process.returncode == expected_code, f"{process.returncode}\n{output}\n{error}"
    # The Gloo of torch 2.9 announces each connection.
    return re.sub(r"(?m)^\[Gloo\] Rank .*\n", "", output or ""), error


def run(*words, code=0, **settings):
    with started(*words, **settings) as process:
        return finish(process, code)


def announced(folder, *names):
    """Wait for process ids that a script publishes."""
    paths = [folder / f"{name}.pid" for name in names]
    wait_until(lambda: all(path.exists() for path in paths))
    return [int(path.read_text()) for path in paths]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(path.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(path.parent.name))
    return found


@contextlib.contextmanager
def reserved_port(number=0):
    """Yield a port that a server may listen on, and that the kernel gives to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", number))
        yield holder.getsockname()[1]
