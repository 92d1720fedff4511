"""`ddpffi bench`: time collectives, beside the peers that are installed."""

import argparse
import functools
import importlib.util
import json
import re
import sys
import tempfile
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import ddpffi
from ddpffi._launch.environment import resource_limits
from ddpffi._tools.bench import launching, report
from ddpffi._tools.bench.plan import BACKENDS, COLLECTIVES, DTYPE_BYTES, LAYOUTS, Plan, Result
from ddpffi._tools.cli import run
from ddpffi._tools.cli.options import (
    UsageError,
    add_option,
    integer,
    list_of,
    output_path,
    seconds,
    some_of,
)
from ddpffi._tools.simulated_hosts import MAX_HOSTS, simulated_hosts

_MAX_SIZE = 4 << 30
_MAX_RANKS = 120  # The sum of the test data must fit in an int8.
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# Inputs and outputs in three kinds of memory, and the copies that results are checked against.
_BUFFERS_PER_RANK = 9
_ONE_HOST_ONLY = ("shm", "shm-numpy", "shm-empty", "deepspeed")
# DeepSpeed takes a minute to compile, and the others serve one kind of call.
_ONLY_IF_ASKED = ("deepspeed", "auto-int8", "auto-int4", "torch-gloo-fp16")
_EPILOG = """
Lists are separated by commas. A size may be up to 4G, and is rounded up to whole elements for each
rank. There may be up to 120 ranks.

all_reduce_async starts an all-reduce and waits for it at once. ping_pong is a send and its answer,
in pairs. ddp_step is a backward with that many bytes of gradients and next to no arithmetic.
A transposed matrix lies column by column, and a strided tensor has every second element.

backends:
{backends}

auto is left out on one host, and these run only when asked for:
{only_if_asked}. MPI cannot reduce half types.
DeepSpeed must be installed, and needs AVX-512.

columns:
  time        one call from Python, in the median round
  spread      the slowest round less the fastest, over the median; large on a busy machine
  CPU         the processor time of all ranks together
  algbw       size over time
  busbw       as in nccl-tests, for n ranks: algbw times 2(n-1)/n for all-reduce, 1 for
              broadcast, 2 for ping_pong, and (n-1)/n for the rest
  vs          that backend's time over this one's; above 1 is faster
  wire bytes  across hosts: what rank 0's host sent, headers included
  check       whether every rank's output matched plain torch's
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    backends = "\n".join(f"  {name:17}{summary}" for name, summary in BACKENDS.items())
    parser.epilog = _EPILOG.format(backends=backends, only_if_asked=", ".join(_ONLY_IF_ASKED))
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    add = functools.partial(add_option, parser)

    def add_names(flag: str, known: Collection[str], default: str | None, note: str = "") -> None:
        add(flag, "LIST", some_of(known), default, f"all, or some of {', '.join(known)}{note}")

    add_names("--collectives", COLLECTIVES, "all_reduce")
    add_names("--dtypes", DTYPE_BYTES, "float32")
    add_names("--backends", BACKENDS, None, " (default: those installed)")
    add("--sizes", "LIST", _sizes, "4,1K,64K,1M,16M,64M", "bytes; 1K..1M doubles from 1K to 1M")
    parser.add_argument(
        "--layout",
        type=lambda text: text.strip().lower(),
        choices=LAYOUTS,
        default=LAYOUTS[0],
        help="how the tensors lie in memory (default: %(default)s)",
    )
    add("--busy", "N", integer(0, 16), "0", "busy programs to run beside the ranks, for each core")
    add("--ranks", "LIST", list_of(integer(1, _MAX_RANKS)), "2", "rank counts")
    add("--hosts", "N", integer(1, MAX_HOSTS), "1", "simulated hosts to run on; needs root")
    add("--link", "RATE", _rate, None, "the speed of the hosts' links, as in 1gbit")
    add("--delay", "SECONDS", seconds, 0, "a packet's time from one host to another")
    add("--rounds", "N", integer(1), "9", "times to measure each backend; the median is shown")
    add("--round-seconds", "SECONDS", seconds, "0.03", "the length of one measurement")
    add("--threads", "N", integer(1, 1024), "1", "torch's threads in each rank")
    parser.add_argument("--tcp", action="store_true", help="make MPI use TCP on one host too")
    parser.add_argument("--bind", action="store_true", help="keep each rank on one core")
    parser.add_argument("--json", type=output_path, metavar="FILE", help="write the results")
    parser.add_argument("--plot", type=output_path, metavar="FILE", help="draw a PNG, SVG or PDF")


def main(args: argparse.Namespace) -> int:
    """Run the sweep. Return 1 if any result was wrong."""
    if not launching.is_launched():
        with launching.busy_programs(args.busy):
            return _measure(args, None)
    with ddpffi.ProcessGroup.from_env() as job:
        args.ranks = [job.size]
        with launching.busy_programs(args.busy if job.local_rank == 0 else 0):
            return _measure(args, job)


def _measure(args: argparse.Namespace, job: "ddpffi.ProcessGroup | None") -> int:
    on_one_host = job.local_size == job.size if job else args.hosts == 1
    mpi = None if job else launching.find_mpi()
    if mpi and args.hosts > 1 and mpi.name != "open_mpi":
        mpi = None
    unusable = {*(() if on_one_host else _ONE_HOST_ONLY), *(() if mpi else ["mpi"])}
    unusable |= set() if importlib.util.find_spec("numpy") else {"shm-numpy"}
    unusable |= set() if importlib.util.find_spec("deepspeed") else {"deepspeed"}
    # On one host, "auto" is "shm".
    left_out = unusable | {*_ONLY_IF_ASKED} | ({"auto"} if on_one_host else set())
    backends = args.backends or [name for name in BACKENDS if name not in left_out]
    if problem := _find_problem(args, unusable.intersection(backends), job):
        raise UsageError(problem)

    prints = job is None or job.rank == 0
    machine = report.describe_machine() | ({mpi.name: mpi.version} if mpi else {})
    if args.hosts > 1:
        machine |= {"simulated_hosts": args.hosts, "link_bits": args.link, "delay": args.delay}
    if prints:
        print(", ".join(f"{name} {value}" for name, value in machine.items()))
        print(
            f'Median of {args.rounds} interleaved rounds. "vs" is how many times as fast.',
            flush=True,
        )
    results: list[Result] = []
    for ranks in args.ranks:
        settings: dict[str, Any] = vars(args) | {"ranks": ranks, "backends": backends}
        plan = Plan(**{field.name: settings[field.name] for field in fields(Plan)})
        if job:
            results += importlib.import_module("ddpffi._tools.bench.rank").run_rank(plan, job)
            continue
        with tempfile.TemporaryDirectory(prefix="ddpffi-bench-") as name:
            folder = Path(name)
            (folder / "plan.json").write_text(json.dumps(vars(plan)))
            if status := _launch(args, plan, folder, mpi):
                return status
            results += [Result(**row) for row in json.loads((folder / "results.json").read_text())]
    return _write(args, machine, results) if prints else 0


def _launch(args: argparse.Namespace, plan: Plan, folder: Path, mpi: launching.Mpi | None) -> int:
    if args.hosts == 1:
        parser = argparse.ArgumentParser()
        run.add_arguments(parser)
        return run.main(parser.parse_args(launching.run_arguments(plan, folder, mpi, args.tcp)))
    with simulated_hosts(args.hosts, args.link or 0, args.delay) as hosts:
        return launching.run_on_hosts(plan, folder, mpi, hosts)


def _write(args: argparse.Namespace, machine: dict[str, object], results: list[Result]) -> int:
    if args.json:
        settings = {
            name: vars(args)[name]
            for name in ("rounds", "round_seconds", "threads", "bind", "tcp", "layout", "busy")
        }
        document = {"machine": machine, "settings": settings, "results": list(map(vars, results))}
        args.json.write_text(json.dumps(document, indent=1) + "\n")
    if args.plot:
        args.plot.write_bytes(report.plot(results, args.plot.suffix[1:].lower()))
    if wrong := sorted({each.backend for each in results if not each.correct}):
        print(f"ddpffi bench: wrong results from {', '.join(wrong)}", file=sys.stderr)
    return 1 if wrong else 0


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}) ?(?:([KMG])I?)?B?", text.strip().upper())
    size = int(match[1]) * 1024 ** " KMG".index(match[2] or " ") if match else 0
    if not 0 < size <= _MAX_SIZE:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1 to 4G, such as 64K")
    return size


def _rate(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([kmg]?)bit(?:/s)?", text.strip().lower())
    if not match or float(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a rate, such as 100mbit or 2.5gbit")
    return float(float(match[1]) * 1000 ** " kmg".index(match[2] or " "))


def _sizes(text: str) -> list[int]:
    sizes = []
    for item in text.split(","):
        first, dots, last = item.partition("..")
        low, high = _size(first), _size(last if dots else first)
        if low > high:
            raise argparse.ArgumentTypeError(f"{item!r} runs backward")
        sizes += [low << step for step in range((high // low).bit_length())]
    return sizes


def _find_problem(
    args: argparse.Namespace, unusable: set[str], job: "ddpffi.ProcessGroup | None"
) -> str | None:
    if job and (args.hosts > 1 or "mpi" in unusable):
        return "--hosts and the mpi backend start ranks of their own: run this without a launcher"
    if "mpi" in unusable and args.hosts > 1:
        return "on simulated hosts the mpi backend needs Open MPI, which the bench extra installs"
    if unusable and (args.hosts > 1 or (job and job.local_size < job.size)):
        return f"the {min(unusable)} backend is for one host"
    if "deepspeed" in unusable:
        return "the deepspeed backend needs DeepSpeed: pip install deepspeed"
    if unusable:
        return f"the {min(unusable)} backend needs what the bench extra installs"
    if any(ranks % args.hosts for ranks in args.ranks):
        return f"--ranks must be multiples of --hosts, which is {args.hosts}"
    if args.hosts == 1 and (args.link or args.delay):
        return "--link and --delay are for simulated hosts: add --hosts"
    if max(args.ranks) > _MAX_RANKS:
        return f"it runs on at most {_MAX_RANKS} ranks"
    if args.plot and args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        return f"--plot takes a file that ends in one of {', '.join(_PLOT_SUFFIXES)}"
    if args.plot and not importlib.util.find_spec("matplotlib"):
        return "--plot needs matplotlib: install the bench extra"
    needed = max(args.sizes) * (job.local_size if job else max(args.ranks)) * _BUFFERS_PER_RANK
    if needed > resource_limits()[1]:
        return f"these sizes and ranks may need {needed >> 30} GiB, more memory than is available"
    return None
