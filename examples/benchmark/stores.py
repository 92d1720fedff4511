"""Times each kind of store, and a job's start, beside stock torch.distributed.

Each store's call runs at a usual size and at ten times that. The server of a TCP store is in this
process, so the processor time includes its share. `--no-starts` leaves the jobs out.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as stock

import ddpffi

Call = Callable[[], object]

STOCK_RANK = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""
OUR_RANK = """
import {0}, ddpffi
with ddpffi.ProcessGroup.from_env() as group:
    group.all_reduce({0}.ones(1))
"""


def open_store(module: Any, kind: str, path: Path) -> Any:
    """Return an empty store of ours or of torch's."""
    if kind == "TCPStore":
        return module.TCPStore("127.0.0.1", 0, is_master=True)
    return module.FileStore(str(path), -1) if kind == "FileStore" else module.HashStore()


def calls(store: Any, scale: int) -> Iterator[tuple[str, Call]]:
    """Yield the name of each case, and a function that runs it once."""
    value, keys = bytes(1000 * scale), [f"key {number}" for number in range(100 * scale)]
    store.multi_set(keys, [b"x"] * len(keys))
    store.set("value", value)
    yield "get", lambda: store.get("value")
    yield "check", lambda: store.check(keys[:scale])
    yield "wait", lambda: store.wait(keys)
    yield "multi_get", lambda: store.multi_get(keys)
    yield "add", lambda: store.add("counter", 1)
    yield "compare_set", lambda: store.compare_set("value", value, value)
    yield "set", lambda: store.set("value", value)
    yield "set and get", lambda: (store.set("value", value), store.get("value"))


def measure(call: Call, repeats: int, rounds: int = 5) -> tuple[float, float]:
    """Return the median seconds of a call, and its processor time with that of its children."""

    def processor_time() -> float:
        return time.process_time() + sum(os.times()[2:4])

    found = []
    for _ in range(rounds):
        wall, cpu = time.perf_counter(), processor_time()
        for _ in range(repeats):
            call()
        found.append((time.perf_counter() - wall, processor_time() - cpu))
    walls, cpus = zip(*found, strict=True)
    return statistics.median(walls) / repeats, statistics.median(cpus) / repeats


def time_stores(folder: Path) -> None:
    """Print a row for each call on each kind of store."""
    print("microseconds (processor time): stock | ddpffi")
    for kind in ("TCPStore", "FileStore", "HashStore"):
        for scale in (1, 10):
            theirs = open_store(stock, kind, folder / f"stock-{scale}")
            with contextlib.closing(open_store(ddpffi, kind, folder / f"ours-{scale}")) as ours:
                for row in zip(calls(theirs, scale), calls(ours, scale), strict=True):
                    times = (measure(call, 200 // scale) for _, call in row)
                    cells = (f"{wall * 1e6:9,.1f} ({cpu * 1e6:9,.1f})" for wall, cpu in times)
                    print(f"{kind:10}{row[0][0]:12} x{scale:<2}", " |".join(cells))


def time_starts(folder: Path) -> None:
    """Print how long a job of two ranks takes that makes one all-reduce."""
    torchrun = ["torch.distributed.run", "--standalone"]
    jobs = {
        "torchrun, Gloo": (torchrun, STOCK_RANK),
        "ddpffi run --replace-gloo": (["ddpffi", "run", "--replace-gloo"], STOCK_RANK),
        "ddpffi run, torch": (["ddpffi", "run"], OUR_RANK.format("torch")),
        "ddpffi run, NumPy": (["ddpffi", "run"], OUR_RANK.format("numpy")),
    }
    print("seconds (processor time) from the launch to the end")
    for name, (launcher, source) in jobs.items():
        (script := folder / "rank.py").write_text(source)
        command = [sys.executable, "-m", *launcher, "--nproc-per-node", "2", str(script)]
        times = measure(lambda run=command: subprocess.run(run, capture_output=True, check=True), 1)
        print("{:28}{:6.2f} ({:5.2f})".format(name, *times))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        time_stores(Path(scratch))
        if "--no-starts" not in sys.argv:
            time_starts(Path(scratch))
