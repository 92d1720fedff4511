"""Hosts on one machine, for tests and benchmarks: network namespaces that a switch joins."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from ddpffi.errors import UnsupportedError

MOST_HOSTS = 250
CABLE = "cable"


def _run(program: str, *words: str) -> str:
    path = shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if path is None:
        raise UnsupportedError(f"simulated hosts need iproute2, but {program} was not found")
    done = subprocess.run([path, *words], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise UnsupportedError(
            f"cannot simulate hosts: `{program} {' '.join(words)}`: {done.stderr.strip()!r}"
        )
    return done.stdout


@dataclass(frozen=True)
class Host:
    """One namespace, whose interface is called `CABLE`."""

    namespace: str
    address: str

    @property
    def launcher(self) -> list[str]:
        """The words to put before a command to run it on this host."""
        return [shutil.which("ip") or "/sbin/ip", "netns", "exec", self.namespace]

    def ip(self, words: str) -> str:
        """Run `ip` on this host."""
        return _run("ip", "-n", self.namespace, *words.split())

    def enter(self) -> None:
        """Move the calling thread, and the threads that it starts, to this host."""
        with open(f"/run/netns/{self.namespace}", "rb") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")

    def unplug(self) -> None:
        """Make the host vanish, with no word to the others."""
        self.ip(f"link set {CABLE} down")

    def sent_bytes(self) -> int:
        """Return what the host has put on the wire, headers included."""
        return int(json.loads(self.ip(f"-j -s link show {CABLE}"))[0]["stats64"]["tx"]["bytes"])


@contextlib.contextmanager
def simulated_hosts(count: int, bits_per_second: int | None = None) -> Iterator[list[Host]]:
    """Make `count` hosts, whose links may be limited in each direction."""
    prefix = f"ddpffi-{uuid.uuid4().hex[:8]}"
    switch = Host(f"{prefix}-switch", "")
    hosts = [Host(f"{prefix}-{number}", f"10.77.0.{number + 1}") for number in range(count)]
    with contextlib.ExitStack() as cleanup:
        for host in (switch, *hosts):
            _run("ip", "netns", "add", host.namespace)
            cleanup.callback(_run, "ip", "netns", "delete", host.namespace)
        switch.ip("link add hub up type bridge")
        for number, host in enumerate(hosts):
            port = f"port{number}"
            host.ip(f"link add {CABLE} up type veth peer name {port} netns {switch.namespace}")
            switch.ip(f"link set {port} master hub up")
            host.ip(f"address add {host.address}/24 dev {CABLE}")
            host.ip("link set lo up")
            for end, interface in ((host, CABLE), (switch, port)) if bits_per_second else ():
                limit = f"root tbf rate {bits_per_second}bit burst 128k latency 20ms"
                _run("tc", "-n", end.namespace, "qdisc", "add", "dev", interface, *limit.split())
        yield hosts
