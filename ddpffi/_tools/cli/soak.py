"""`ddpffi soak`: injects faults into ranks at random, and counts what goes wrong."""

import argparse
import contextlib
import functools
import gc
import multiprocessing
import os
import statistics
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ddpffi._launch.supervisor import become_rank
from ddpffi._tools.cli.options import add_option, integer, seconds, some_of
from ddpffi._tools.simulated_hosts import simulated_hosts
from ddpffi._tools.soak.plan import FAULTS, HANG_SECONDS, draw_trial

_SHARED_FILES = Path("/dev/shm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = functools.partial(add_option, parser)
    add("--faults", "N", integer(1, 10**6), "100", "how many")
    add("--seed", "N", integer(0), "0", "picks the trials")
    add("--first", "N", integer(0), "0", "the first trial's number, to redo one")
    add("--backends", "LIST", some_of(("shm", "gloo")), "shm,gloo", "the backends to use")
    add("--kinds", "LIST", some_of(FAULTS), "kill,stop,interrupt", f"of {', '.join(FAULTS)}")
    add("--hosts", "N", integer(1, 6), "1", "spread the ranks over simulated hosts; needs root")
    add("--jobs", "N", integer(1, 256), "4", "trials at a time")
    add("--timeout", "SECONDS", seconds, "2", "the group's, in trials that only a timeout can end")
    parser.add_argument(
        "--elastic",
        action="store_true",
        help="keep one ElasticJob going through kills, stops, network faults and newcomers",
    )


def main(args: argparse.Namespace) -> int:
    """Run the trials, print each problem and a summary, and return 1 if there was a problem."""
    if args.timeout >= HANG_SECONDS:
        args.refuse(f"--timeout must be below {HANG_SECONDS:g} seconds, which counts as a hang")
    # Import torch once, before forking, and with no OpenMP threads, which a fork would lose.
    os.environ["OMP_NUM_THREADS"] = "1"
    return _soak_elastic(args) if args.elastic else _soak_trials(args)


def _soak_trials(args: argparse.Namespace) -> int:
    from ddpffi._tools.soak.trial import DELAYS, PROBLEMS, run_trial

    gc.freeze()
    numbers = range(args.first, args.first + args.faults)
    trials = [
        draw_trial(args.seed, n, args.backends, args.kinds, args.timeout, args.hosts)
        for n in numbers
    ]
    counts: Counter[str] = Counter()
    delays: dict[str, list[float]] = defaultdict(list)
    steps = 0
    files_before = set(_SHARED_FILES.glob("*"))
    context = multiprocessing.get_context("fork")
    with contextlib.ExitStack() as cleanup:
        hosts = cleanup.enter_context(simulated_hosts(args.hosts)) if args.hosts > 1 else []
        pool = ProcessPoolExecutor(args.jobs, context, become_rank, (os.getpid(),))
        cleanup.callback(pool.shutdown, cancel_futures=True)
        verdicts = pool.map(functools.partial(run_trial, hosts=hosts), trials)
        for trial, verdict in zip(trials, verdicts, strict=True):
            steps += verdict.steps
            for problem, text in verdict.problems:
                counts[problem] += 1
                print(f"{trial}: {text}", flush=True)
            for measure, delay in verdict.delays:
                delays[measure].append(delay)
    for path in _unused(set(_SHARED_FILES.glob("*")) - files_before):
        counts["leftovers"] += 1
        print(f"{path} was left behind")

    kinds = Counter(trial.fault for trial in trials)
    listed = ", ".join(f"{kinds[kind]} {kind}" for kind in args.kinds)
    print(f"{len(trials)} faults ({listed}) with seed {args.seed}, after {steps} checked steps")
    for problem in PROBLEMS:
        print(f"{problem}: {counts[problem]}")
    for measure, title in DELAYS.items():
        if times := delays[measure]:
            print(f"{title}: median {statistics.median(times):.3f} s, worst {max(times):.3f} s")
    return 1 if counts else 0


def _soak_elastic(args: argparse.Namespace) -> int:
    from ddpffi._tools.soak.elastic import PROBLEMS, ElasticSoak

    faults: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    steps = 0
    for backend in args.backends:
        with contextlib.ExitStack() as cleanup:
            # The store gets a host of its own.
            hosts = cleanup.enter_context(simulated_hosts(args.hosts + 1)) if args.hosts > 1 else []
            chosen = "auto" if hosts and backend == "shm" else backend
            soak = ElasticSoak(args.seed, chosen, args.timeout, hosts)
            soak.run(-(-args.faults // len(args.backends)))
        faults += soak.faults
        steps += soak.checker.steps
        for problem, text in soak.problems:
            counts[problem] += 1
            print(f"{problem} on {backend}: {text}", flush=True)
    listed = ", ".join(f"{count} {kind}" for kind, count in sorted(faults.items()))
    print(f"{faults.total()} faults ({listed}) with seed {args.seed}, in {steps} checked steps")
    for problem in PROBLEMS:
        print(f"{problem}: {counts[problem]}")
    return 1 if counts else 0


def _unused(files: set[Path]) -> list[Path]:
    """Leave out what other programs have mapped."""
    for maps in Path("/proc").glob("[0-9]*/maps") if files else ():
        with contextlib.suppress(OSError):
            mapped = maps.read_text(errors="replace")
            files = {file for file in files if str(file) not in mapped}
    return sorted(file for file in files if file.exists())
