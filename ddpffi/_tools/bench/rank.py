"""One rank of a benchmark. Usage: python -m ddpffi._tools.bench.rank FOLDER

It reads FOLDER/plan.json. Rank 0 prints the results, and writes them to FOLDER/results.json.
"""

import contextlib
import gc
import importlib
import itertools
import json
import os
import re
import socket
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import ddpffi
from ddpffi._tools.bench import report
from ddpffi._tools.bench.contenders import Contender, open_contenders
from ddpffi._tools.bench.plan import Case, Plan, Result, summarize
from ddpffi._tools.bench.workload import Call, Workload
from ddpffi.reduce_op import ReduceOp


def _thread_within_core(cpu: int) -> tuple[bool, int]:
    """A key that sorts the first hardware thread of every core before the others."""
    path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    first = re.split("[,-]", path.read_text())[0] if path.exists() else cpu
    return int(first) != cpu, cpu


def _bytes_sent_by_this_host() -> int:
    rows = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
    return sum(int(counts.split()[8]) for name, _, counts in rows if name.strip() != "lo")


class _Timer:
    """Times calls on all ranks at once. `control` is a group that is not under test."""

    def __init__(self, plan: Plan, control: ddpffi.ProcessGroup) -> None:
        self._plan = plan
        self._control = control
        self._cores = sorted(os.sched_getaffinity(0), key=_thread_within_core)

    def measure(self, case: Case, contenders: dict[str, Contender]) -> list[Result]:
        """Check each contender, time them in interleaved rounds, and check them again."""
        workload = Workload(case, self._control.rank)
        allocators = dict.fromkeys(each.allocator for each in contenders.values())
        buffers = {allocator: workload.allocate(allocator) for allocator in allocators}
        calls = {
            name: call
            for name, each in contenders.items()
            if (call := each.prepare(case, buffers[each.allocator]))
        }

        def find_wrong() -> set[str]:
            return {
                name
                for name, call in calls.items()
                if not self._reduce(
                    workload.is_correct(buffers[contenders[name].allocator], call), ReduceOp.MIN
                )
            }

        wrong = find_wrong()
        repeats = {name: self._calibrate(name, call) for name, call in calls.items()}
        times: dict[str, list[float]] = {name: [] for name in calls}
        cpu_times: dict[str, list[float]] = {name: [] for name in calls}
        sent = dict.fromkeys(calls if self._control.local_size < case.ranks else (), 0.0)
        order = list(calls)
        for _ in range(self._plan.rounds):
            for name in order:
                before = _bytes_sent_by_this_host() if sent else 0
                seconds, cpu_seconds = self._time(name, calls[name], repeats[name])
                if sent:
                    sent[name] += (_bytes_sent_by_this_host() - before) / (repeats[name] + 1)
                times[name].append(seconds / repeats[name] * 1e6)
                cpu_times[name].append(cpu_seconds / repeats[name] * 1e6)
            order = order[1:] + order[:1]
        wire_bytes = {name: total / self._plan.rounds for name, total in sent.items()}
        return summarize(case, times, cpu_times, wrong | find_wrong(), wire_bytes)

    def _calibrate(self, name: str, call: Call) -> int:
        """Return how many calls fill a round."""
        wanted, repeats = self._plan.round_seconds, 1
        # Take the quicker of two timings: one slow outlier would make the rounds far too short.
        while (seconds := min(self._time(name, call, repeats)[0] for _ in range(2))) < wanted / 8:
            repeats *= 4
        return max(1, round(repeats * wanted / seconds))

    def _time(self, name: str, call: Call, repeats: int) -> tuple[float, float]:
        """Return the seconds that the slowest rank took, and the processor seconds of all."""
        # mpirun would bind its ranks, unless they outnumber the cores. Helper threads stay free.
        is_bound = self._plan.bind or (name == "mpi" and self._plan.ranks <= len(self._cores))
        own_core = self._cores[self._control.rank % len(self._cores)]
        os.sched_setaffinity(0, [own_core] if is_bound else self._cores)
        function, arguments = call.function, call.arguments
        # Untimed: it wakes the library's threads, warms the caches and lines up the ranks.
        function(*arguments)
        cpu_start, start = time.process_time(), time.perf_counter()
        for _ in itertools.repeat(None, repeats):
            function(*arguments)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        return self._reduce(seconds, ReduceOp.MAX), self._reduce(cpu_seconds, ReduceOp.SUM)

    def _reduce(self, value: float, op: ReduceOp) -> float:
        values = torch.tensor([value], dtype=torch.float64)
        self._control.all_reduce(values, op)
        return float(values)


def run_rank(plan: Plan, control: ddpffi.ProcessGroup) -> list[Result]:
    """Take part in the sweep. Rank 0 prints the results."""
    rank = control.rank
    torch.set_num_threads(plan.threads)
    results: list[Result] = []
    with contextlib.ExitStack() as cleanup:
        address: list[Any] = [None, None]
        if rank == 0:
            is_one_host = control.local_size == control.size
            host = (
                "127.0.0.1" if is_one_host else os.environ.get("MASTER_ADDR", socket.gethostname())
            )
            address = [host, cleanup.enter_context(ddpffi.TCPStore(host, 0, is_master=True)).port]
        control.broadcast_object_list(address)
        timer = _Timer(plan, control)
        contenders = open_contenders(plan, rank, address[0], address[1], cleanup)
        gc.disable()
        for sweep in plan.sweeps():
            if rank == 0:
                print(report.heading(sweep[0]), flush=True)
            for case in sweep:
                found = timer.measure(case, contenders)
                results += found
                if rank == 0:
                    print(report.rows(case, found), flush=True)
                # Frees the DDP wrappers, so that all ranks close their groups at the same point.
                gc.collect()
    return results


def _main(folder: Path) -> None:
    plan = Plan(**json.loads((folder / "plan.json").read_text()))
    if "mpi" in plan.backends:
        rank = importlib.import_module("mpi4py.MPI").COMM_WORLD.rank
    else:
        rank = int(os.environ["RANK"])
    with (
        ddpffi.FileStore(folder / "store", plan.ranks) as store,
        ddpffi.ProcessGroup(store, rank, plan.ranks) as control,
    ):
        results = run_rank(plan, control)
    if rank == 0:
        (folder / "results.json").write_text(json.dumps([asdict(each) for each in results]))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
