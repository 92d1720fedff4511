"""`ddpffi status`: what this user's jobs on this host are doing, and who holds them up."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from dataclasses import asdict
from pathlib import Path

from ddpffi._tools.cli.options import output_path, seconds
from ddpffi._tools.status.jobs import jobs_of
from ddpffi._tools.status.pages import read_pages
from ddpffi._tools.status.table import describe, spans
from ddpffi._tools.status.timeline import collect_calls, trace_of
from ddpffi._tools.status.verdict import verdict_on

_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_STACK_SECONDS = 20
_NO_JOB = "you have no ddpffi job on this host"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument(
        "--watch",
        nargs="?",
        const=1.0,
        type=seconds,
        metavar="SECONDS",
        help="refresh every second, or this often, until Ctrl-C",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one line of JSON for each refresh"
    )
    parser.add_argument(
        "--stacks",
        action="store_true",
        help="add the Python stacks of the ranks that are waited for; needs py-spy",
    )
    parser.add_argument(
        "--timeline",
        type=output_path,
        metavar="FILE",
        help="write the ranks' recent calls to a trace that Perfetto opens, and print no table",
    )


def main(args: argparse.Namespace) -> int:
    """Print the jobs, once or again and again."""
    if args.timeline:
        if args.watch or args.json or args.stacks:
            args.refuse("--timeline takes no other option")
        return _write_timeline(args.timeline)
    py_spy = None
    if args.stacks:
        folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        py_spy = shutil.which("py-spy", path=folders)
        if py_spy is None:
            args.refuse("--stacks needs py-spy: pip install py-spy")
    in_place = args.watch and not args.json and sys.stdout.isatty()
    try:
        while True:
            print(_CLEAR_SCREEN * bool(in_place) + _snapshot(args.json, py_spy), flush=True)
            if not args.watch:
                return 0
            time.sleep(args.watch)
    except BrokenPipeError:
        # The reader has closed the pipe. Redirect, or Python's flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _write_timeline(path: Path) -> int:
    jobs = collect_calls()
    if not any(job.ranks for job in jobs):
        print("no rank of yours on this host has answered" if jobs else _NO_JOB, file=sys.stderr)
        return 1
    try:
        path.write_text(json.dumps(trace_of(jobs)), encoding="utf-8")
    except OSError as error:
        print(f"cannot write {path}: {error.strerror}", file=sys.stderr)
        return 1
    for index, job in enumerate(jobs, 1):
        absent = f"; no answer from ranks {spans(job.absent)}" if job.absent else ""
        print(f"job {index}: {len(job.ranks)} of {job.size} ranks{absent}")
    print(f"wrote {path}; open it in Perfetto (ui.perfetto.dev)")
    return 0


def _snapshot(as_json: bool, py_spy: str | None) -> str:
    judged = [(job, verdict_on(job)) for job in jobs_of(read_pages())]
    for job, verdict in judged:
        for rank in job.ranks:
            if py_spy and rank.pid and rank.rank in verdict.ranks:
                rank.stack = _stack_of(rank.pid, py_spy)
    if as_json:
        return json.dumps({"jobs": [asdict(job) | {"verdict": asdict(v)} for job, v in judged]})
    tables = [describe(job, verdict) for job, verdict in judged]
    return "\n\n".join(tables) or _NO_JOB


def _stack_of(pid: int, py_spy: str) -> str:
    command = [py_spy, "dump", "--nonblocking", "--pid", str(pid)]
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=_STACK_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"py-spy gave no answer in {_STACK_SECONDS} s"
    if done.returncode != 0:
        return f"py-spy failed: {(done.stderr or done.stdout).strip()}"
    # Leave out the process's command line, which py-spy prints before the threads.
    return done.stdout[max(done.stdout.find("\nThread "), 0) :].strip()
