"""`ddpffi soak`: brings ranks down at random, and counts what goes wrong."""

import argparse
import contextlib
import functools
import gc
import multiprocessing
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ddpffi._cli import options
from ddpffi._launch.supervisor import become_rank
from ddpffi._simulated_hosts import simulated_hosts
from ddpffi._soak.plan import FAULTS, HANG_SECONDS, draw_trial
from ddpffi.errors import UnsupportedError

_BACKENDS = ("shm", "gloo")
_SIGNALS = ("kill", "stop", "interrupt")
_SHARED_FILES = Path("/dev/shm")


def _some_of(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return options.list_of(parse)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("--faults", type=options.integer(1, 10**6), default=100, help="how many (default: 100)")
    add("--seed", type=options.integer(0), default=0, help="picks the trials (default: 0)")
    add("--first", type=options.integer(0), default=0, help="the first trial's number, to redo one")
    add("--backends", type=_some_of(_BACKENDS), default=_BACKENDS, help="default: shm,gloo")
    add(
        "--kinds",
        type=_some_of(FAULTS),
        default=_SIGNALS,
        help="of kill, stop, interrupt and starve (default: the first three)",
    )
    add(
        "--hosts",
        type=options.integer(1, 6),
        default=1,
        help="deal the ranks out to simulated hosts; needs root",
    )
    add(
        "--elastic",
        action="store_true",
        help="keep one ElasticJob going through kills, stops, partitions and joins",
    )
    add("--jobs", type=options.integer(1, 256), default=4, help="trials at a time (default: 4)")
    add(
        "--timeout",
        type=options.seconds,
        default=2.0,
        help="the group's, in trials that only a timeout can end (default: 2 seconds)",
    )
    parser.set_defaults(refuse=parser.error)


def main(args: argparse.Namespace) -> int:
    """Run the trials, print each problem and a summary, and return 1 if there was a problem."""
    if args.timeout >= HANG_SECONDS:
        args.refuse(f"--timeout must be below {HANG_SECONDS:g} seconds, which counts as a hang")
    # Once, before forking, and without threads that a fork would lose.
    os.environ["OMP_NUM_THREADS"] = "1"
    if args.elastic:
        return _soak_elastic(args)
    from ddpffi._soak.trial import DELAYS, PROBLEMS, run_trial

    gc.freeze()
    numbers = range(args.first, args.first + args.faults)
    trials = [
        draw_trial(args.seed, n, args.backends, args.kinds, args.timeout, args.hosts)
        for n in numbers
    ]
    counts: Counter[str] = Counter()
    delays: dict[str, list[float]] = defaultdict(list)
    steps = 0
    files_before = _shared_files()
    context = multiprocessing.get_context("fork")
    with contextlib.ExitStack() as cleanup:
        try:
            hosts = cleanup.enter_context(simulated_hosts(args.hosts)) if args.hosts > 1 else []
        except UnsupportedError as error:
            args.refuse(str(error))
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
    for path in _unused(_shared_files() - files_before):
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
    from ddpffi._soak.elastic import PROBLEMS, ElasticSoak

    faults: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    steps = 0
    for backend in args.backends:
        with contextlib.ExitStack() as cleanup:
            try:
                count = args.hosts + 1
                hosts = cleanup.enter_context(simulated_hosts(count)) if args.hosts > 1 else []
            except UnsupportedError as error:
                args.refuse(str(error))
            chosen = "auto" if hosts and backend == "shm" else backend
            soak = ElasticSoak(args.seed, chosen, args.timeout, hosts)
            soak.run(-(-args.faults // len(args.backends)))
        faults += soak.faults
        steps += soak.steps
        for problem, text in soak.problems:
            counts[problem] += 1
            print(f"{problem} on {backend}: {text}", flush=True)
    listed = ", ".join(f"{count} {kind}" for kind, count in sorted(faults.items()))
    print(f"{faults.total()} faults ({listed}) with seed {args.seed}, in {steps} checked steps")
    for problem in PROBLEMS:
        print(f"{problem}: {counts[problem]}")
    return 1 if counts else 0


def _shared_files() -> set[Path]:
    return set(_SHARED_FILES.glob("*"))


def _unused(files: set[Path]) -> list[Path]:
    """Leave out what other programs have mapped."""
    for maps in Path("/proc").glob("[0-9]*/maps") if files else ():
        with contextlib.suppress(OSError):
            mapped = maps.read_text(errors="replace")
            files = {file for file in files if str(file) not in mapped}
    return sorted(file for file in files if file.exists())
