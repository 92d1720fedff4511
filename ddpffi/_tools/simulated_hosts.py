"""Hosts on one machine, for tests and benchmarks: network namespaces connected by a bridge."""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import shutil
import struct
import subprocess
import time
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ddpffi.errors import UnsupportedError

MAX_HOSTS = 250
CABLE = "cable"


def _find(program: str) -> str:
    path = shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if path is None:
        raise UnsupportedError(
            f"simulated hosts need iproute2 and nftables, but {program} was not found"
        )
    return path


def _run(program: str, *words: str, stdin: str = "") -> str:
    done = subprocess.run(
        [_find(program), *words], input=stdin, capture_output=True, text=True, check=False
    )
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
    def mac_address(self) -> str:
        """The cable's MAC address."""
        return "02:00:" + bytes(map(int, self.address.split("."))).hex(":")

    @property
    def path(self) -> str:
        """The namespace's file, for setns()."""
        return f"/run/netns/{self.namespace}"

    @property
    def launcher(self) -> list[str]:
        """The words to put before a command to run it on this host."""
        return [shutil.which("ip") or "/sbin/ip", "netns", "exec", self.namespace]

    def ip(self, words: str) -> str:
        """Run `ip` on this host."""
        return _run("ip", "-n", self.namespace, *words.split())

    def enter(self) -> None:
        """Move the calling thread, and the threads that it starts, to this host."""
        with open(self.path, "rb") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")

    def unplug(self) -> None:
        """Take the host's interface down. Its peers get no reset, only silence."""
        self.ip(f"link set {CABLE} down")

    def connections(self) -> list[str]:
        """Return a line for each of the host's open TCP connections."""
        return _run("ss", "-N", self.namespace, "-Htn", "state", "established").splitlines()

    def set_neighbours(self, hosts: "list[Host]") -> None:
        """Add static ARP entries, because all namespaces share a limit of 1,024 learned ones."""
        entries = (
            f"neighbour replace {host.address} lladdr {host.mac_address} dev {CABLE}"
            for host in hosts
            if host != self
        )
        _run("ip", "-n", self.namespace, "-batch", "-", stdin="\n".join(entries))

    def plug_in(self) -> None:
        """Undo `unplug`."""
        self.ip(f"link set {CABLE} up")

    def set_firewall(self, incoming: str = "", outgoing: str = "") -> None:
        """Replace the host's nftables rules for its cable, such as "drop" or "reject"."""
        script = "flush ruleset\n"
        for hook, end, rule in ("input", "iifname", incoming), ("output", "oifname", outgoing):
            chain = f"type filter hook {hook} priority 0; {end} {CABLE} {rule};"
            script += f"table ip {hook}s {{ chain rules {{ {chain} }}; }}\n" if rule else ""
        _run("ip", "netns", "exec", self.namespace, _find("nft"), "-f", "-", stdin=script)

    def sent_bytes(self) -> int:
        """Return what the host has put on the wire, headers included."""
        return int(json.loads(self.ip(f"-j -s link show {CABLE}"))[0]["stats64"]["tx"]["bytes"])


class _DelayLine:
    """Delays packets with tap devices and a thread, since many kernels lack netem."""

    _SET_INTERFACE, _SET_OFFLOAD = 0x400454CA, 0x400454D0
    # A tap that passes TCP's large segments whole, with their header and no checksum.
    _KIND, _OFFLOADS = 0x5002, 3

    def __init__(self, seconds: float, cleanup: contextlib.ExitStack) -> None:
        self._seconds, self._cleanup = seconds, cleanup
        self._other_end: dict[int, int] = {}
        self._host_ends: set[int] = set()
        self._thread = cleanup.enter_context(ThreadPoolExecutor(1))
        self._stopped = False

    def connect(self, host: Host, switch: Host, port: str) -> None:
        near = self._thread.submit(self._open, host, CABLE).result()
        far = self._thread.submit(self._open, switch, port).result()
        self._other_end |= {near: far, far: near}
        self._host_ends.add(near)
        host.ip(f"link set {CABLE} up")

    def start(self) -> None:
        forwarding = self._thread.submit(self._forward)
        self._cleanup.callback(forwarding.result)
        self._cleanup.callback(setattr, self, "_stopped", True)

    def _open(self, host: Host, name: str) -> int:
        host.enter()
        tap = os.open("/dev/net/tun", os.O_RDWR)
        self._cleanup.callback(os.close, tap)
        fcntl.ioctl(tap, self._SET_INTERFACE, struct.pack("16sH22x", name.encode(), self._KIND))
        fcntl.ioctl(tap, self._SET_OFFLOAD, self._OFFLOADS)
        return tap

    def _forward(self) -> None:
        # Real-time priority keeps busy ranks from adding to the delay.
        with contextlib.suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        in_transit: deque[tuple[float, int, bytes]] = deque()
        while not self._stopped:
            wait = in_transit[0][0] - time.monotonic() if in_transit else 0.1
            for tap in select.select(self._other_end, [], [], max(0, wait))[0]:
                packet = os.read(tap, 1 << 17)
                if tap in self._host_ends:
                    in_transit.append(
                        (time.monotonic() + self._seconds, self._other_end[tap], packet)
                    )
                else:
                    os.write(self._other_end[tap], packet)
            while in_transit and in_transit[0][0] <= time.monotonic():
                os.write(*in_transit.popleft()[1:])


@contextlib.contextmanager
def simulated_hosts(count: int, rate: float = 0, delay: float = 0) -> Iterator[list[Host]]:
    """Make `count` hosts, and remove them afterwards.

    `rate` limits each cable's bits a second, unless it is 0. A packet takes `delay` seconds.
    """
    prefix = f"ddpffi-{uuid.uuid4().hex[:8]}"
    switch = Host(f"{prefix}-switch", "")
    hosts = [Host(f"{prefix}-{number}", f"10.77.0.{number + 1}") for number in range(count)]
    with contextlib.ExitStack() as cleanup:
        for host in (switch, *hosts):
            _run("ip", "netns", "add", host.namespace)
            cleanup.callback(_run, "ip", "netns", "delete", host.namespace)
        switch.ip("link add hub up type bridge")
        line = _DelayLine(delay, cleanup)
        for number, host in enumerate(hosts):
            port = f"port{number}"
            if delay:
                line.connect(host, switch, port)
            else:
                host.ip(f"link add {CABLE} up type veth peer name {port} netns {switch.namespace}")
            switch.ip(f"link set {port} master hub up")
            host.ip(f"address add {host.address}/24 dev {CABLE}")
            host.ip(f"link set {CABLE} address {host.mac_address}")
            host.ip("link set lo up")
            host.set_neighbours(hosts)
            for end, interface in ((host, CABLE), (switch, port)) if rate else ():
                limit = f"root tbf rate {rate:.0f}bit burst 128k latency 20ms"
                _run("tc", "-n", end.namespace, "qdisc", "add", "dev", interface, *limit.split())
        if delay:
            line.start()
        yield hosts
