"""`ddpffi bench`: time collectives on this host, beside the peers that are installed."""

import argparse
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Collection
from pathlib import Path

from ddpffi import _cli
from ddpffi._bench import report
from ddpffi._bench.plan import BACKENDS, COLLECTIVES, DTYPE_BYTES, Plan, Result
from ddpffi._cli.options import integer, list_of, output_path, seconds
from ddpffi._launch.environment import usable_cores

_LARGEST_SIZE = 4 << 30
_MOST_RANKS = 120  # The sum of the test data must fit in an int8.
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
# Inputs and outputs in three kinds of memory, and the copies that results are checked against.
_BUFFERS_PER_RANK = 9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    backends = "; ".join(f"{name}: {summary}" for name, summary in BACKENDS.items())
    parser.epilog = f"Lists are separated by commas. The backends are {backends}."

    def add_names(flag: str, known: Collection[str], default: str | None) -> None:
        def parse(text: str) -> list[str]:
            names = list(known) if text == "all" else list_of(str)(text)
            if unknown := [name for name in names if name not in known]:
                raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not in {', '.join(known)}")
            return names

        summary = f"all, or some of {', '.join(known)} (default: {default or 'those installed'})"
        parser.add_argument(flag, type=parse, default=default, metavar="LIST", help=summary)

    def add(flag: str, metavar: str, kind: object, default: str, summary: str) -> None:
        settings = {"type": kind, "default": default, "help": f"{summary} (default: {default})"}
        parser.add_argument(flag, metavar=metavar, **settings)  # type: ignore[arg-type]

    add_names("--collectives", COLLECTIVES, "all_reduce")
    add_names("--dtypes", DTYPE_BYTES, "float32")
    add_names("--backends", BACKENDS, None)
    add("--sizes", "LIST", _sizes, "4,1K,64K,1M,16M,64M", "bytes; 1K..1M doubles from 1K to 1M")
    add("--ranks", "LIST", list_of(integer(1, _MOST_RANKS)), "2", "rank counts")
    add("--rounds", "N", integer(1), "9", "turns that each backend gets; the median is shown")
    add("--round-seconds", "SECONDS", seconds, "0.03", "the length of a turn")
    add("--threads", "N", integer(1, 1024), "1", "torch's threads in each rank")
    parser.add_argument("--bind", action="store_true", help="keep each rank on one core")
    parser.add_argument("--json", type=output_path, metavar="FILE", help="write the results")
    parser.add_argument("--plot", type=output_path, metavar="FILE", help="draw a PNG, SVG or PDF")


def main(args: argparse.Namespace) -> int:
    """Run the sweep. Return 1 if any result was wrong."""
    mpi = _find_open_mpi()
    backends = args.backends or [name for name in BACKENDS if mpi or name != "mpi"]
    if problem := _find_problem(args, lacks_mpi="mpi" in backends and not mpi):
        print(f"ddpffi bench: error: {problem}", file=sys.stderr)
        return 2

    machine = report.describe_machine() | ({"open_mpi": mpi[1]} if mpi else {})
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    print(
        f'Median of {args.rounds} interleaved rounds. "vs" is how many times as fast.', flush=True
    )
    results: list[Result] = []
    for ranks in args.ranks:
        plan = Plan(
            ranks=ranks,
            collectives=args.collectives,
            dtypes=args.dtypes,
            sizes=args.sizes,
            backends=backends,
            rounds=args.rounds,
            round_seconds=args.round_seconds,
            threads=args.threads,
            bind=args.bind,
        )
        with tempfile.TemporaryDirectory(prefix="ddpffi-bench-") as folder:
            Path(folder, "plan.json").write_text(plan.to_json())
            if mpi and "mpi" in backends:
                start = ["--no-python", *_mpirun(mpi[0], ranks), sys.executable]
            else:
                start = ["--nproc-per-node", str(ranks)]
            if status := _cli.main(["run", *start, "-m", "ddpffi._bench.rank", folder]):
                return status
            results += [
                Result(**row) for row in json.loads(Path(folder, "results.json").read_text())
            ]

    if args.json:
        settings = {
            name: vars(args)[name] for name in ("rounds", "round_seconds", "threads", "bind")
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
    if not 0 < size <= _LARGEST_SIZE:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1 to 4G, such as 64K")
    return size


def _sizes(text: str) -> list[int]:
    sizes = []
    for item in text.split(","):
        first, dots, last = item.partition("..")
        low, high = _size(first), _size(last if dots else first)
        if low > high:
            raise argparse.ArgumentTypeError(f"{item!r} runs backward")
        sizes += [low << step for step in range((high // low).bit_length())]
    return sizes


def _find_problem(args: argparse.Namespace, *, lacks_mpi: bool) -> str | None:
    if lacks_mpi:
        return "the mpi backend needs Open MPI's mpirun, mpi4py and NumPy: install the bench extra"
    if args.plot and args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        return f"--plot takes a file that ends in one of {', '.join(_PLOT_SUFFIXES)}"
    if args.plot and not importlib.util.find_spec("matplotlib"):
        return "--plot needs matplotlib: install the bench extra"
    needed = max(args.sizes) * max(args.ranks) * _BUFFERS_PER_RANK
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return f"these sizes and ranks may need {needed >> 30} GiB, more memory than this host has"
    return None


def _find_open_mpi() -> tuple[str, str] | None:
    """Return the path of mpirun, and its version."""
    if not all(map(importlib.util.find_spec, ("mpi4py", "numpy"))):
        return None
    mpirun = shutil.which("mpirun", path=sysconfig.get_path("scripts")) or shutil.which("mpirun")
    if mpirun is None:
        return None
    answer = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"\(Open ?(?:MPI|RTE)\) (\S+)", answer.stdout)
    return (mpirun, version[1]) if version else None


def _mpirun(program: str, ranks: int) -> list[str]:
    # The ranks bind themselves for MPI's turns: mpirun would confine Gloo's helper threads too.
    command = [program, "-n", str(ranks), "--oversubscribe", "--bind-to", "none"]
    if os.geteuid() == 0:
        command.append("--allow-run-as-root")
    # Shared memory only, and spinning only while each rank has a core. OMPI_MCA_* overrides these.
    settings = {"pml": "ob1", "btl": "^tcp", "mpi_yield_when_idle": int(ranks > usable_cores())}
    for name, value in settings.items():
        if f"OMPI_MCA_{name}" not in os.environ:
            command += ["--mca", name, str(value)]
    return command
