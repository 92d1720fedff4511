"""`ddpffi run`: start a program as several ranks, with torchrun's flags and environment."""

import argparse
import os
import shutil
import sys
from typing import Any
from urllib.parse import urlsplit

from ddpffi._cli.options import integer, seconds
from ddpffi._launch.environment import usable_cores
from ddpffi._launch.job import Job
from ddpffi._launch.nodes import Rendezvous

_LOOPBACK = "127.0.0.1"
# torchrun's defaults. Only a job on several nodes needs a port that is known in advance.
_MASTER_PORT = 29500
_ENDPOINT_PORT = 29400
_MOST_RANKS_PER_NODE = 1024


class _UsageError(Exception):
    """The options do not fit together."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    # An abbreviation could be taken from among the program's own arguments.
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [options] PROGRAM [ARGUMENT ...]"
    parser.epilog = "Options may be spelled with underscores too, as in --nproc_per_node."

    def add(flag: str, *aliases: str, **settings: Any) -> None:
        parser.add_argument(*aliases, flag, **settings)
        if "-" in flag[2:]:
            hidden = {**settings, "help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
            parser.add_argument(f"--{flag[2:].replace('-', '_')}", **hidden)

    def option(flag: str, metavar: str, kind: Any, default: object, summary: str) -> None:
        shown = "" if default is None else " (default: %(default)s)"
        add(flag, metavar=metavar, type=kind, default=default, help=summary + shown)

    option("--nproc-per-node", "N", _rank_count, 1, "ranks on this host; also cpu, gpu or auto")
    option("--nnodes", "N", _node_count, 1, "hosts in the job")
    option("--node-rank", "N", integer(0), None, "this host's number (default: order of arrival)")
    option("--master-addr", "HOST", str, _LOOPBACK, "node 0's address")
    port_summary = f"node 0's port (default: a free one, or {_MASTER_PORT} with several nodes)"
    option("--master-port", "PORT", integer(0, 65535), None, port_summary)
    option("--rdzv-endpoint", "HOST[:PORT]", _endpoint, None, "takes the place of the two above")
    option("--rdzv-id", "ID", str, None, "the job's name, which all its nodes must give")
    add("--rdzv-backend", choices=["static", "c10d"], help="accepted; both mean the same here")
    add("--standalone", action="store_true", help="one host, on a free loopback port")
    option("--max-restarts", "N", integer(0), 0, "how often to restart all ranks after a failure")
    option("--monitor-interval", "SECONDS", seconds, 0.1, "time between looks at the ranks")
    option("--join-timeout", "SECONDS", seconds, 600, "how long to wait for the other nodes")
    option("--heartbeat-timeout", "SECONDS", seconds, 60, "silence after which a node is lost")
    option("--role", "NAME", str, "default", "the ranks' ROLE_NAME")
    add("--prefix-output", action="store_true", help="start each line of output with its rank")
    add("--module", "-m", action="store_true", help="PROGRAM is a Python module")
    add("--no-python", action="store_true", help="PROGRAM is any executable")
    parser.add_argument(
        "program",
        metavar="PROGRAM",
        nargs=argparse.REMAINDER,
        help="a Python script, and its arguments",
    )


def main(args: argparse.Namespace) -> int:
    """Run the job, and return the exit code of its first failure, or 0."""
    try:
        command, rendezvous = _command(args), _rendezvous(args)
    except _UsageError as error:
        print(f"ddpffi run: error: {error}", file=sys.stderr)
        return 2
    return Job(command, rendezvous, args.role, args.monitor_interval, args.prefix_output).run()


def _rank_count(text: str) -> int:
    if text not in ("cpu", "gpu", "auto"):
        try:
            return integer(1, _MOST_RANKS_PER_NODE)(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentTypeError(f"{error}, nor cpu, gpu or auto") from None
    if text == "cpu":
        return usable_cores()
    import torch  # It takes seconds, which other jobs need not wait.

    gpus = torch.cuda.device_count()
    if text == "gpu" and gpus == 0:
        raise argparse.ArgumentTypeError("no GPU is available; use cpu, auto or a number")
    return gpus or usable_cores()


def _node_count(text: str) -> int:
    counts = {integer(1, 65536)(part) for part in text.split(":", 1)}
    if len(counts) > 1:
        raise argparse.ArgumentTypeError(
            f"{text} is a range. Elastic membership is torchrun's job, and ddpffi programs run "
            "under torchrun unchanged"
        )
    return counts.pop()


def _endpoint(text: str) -> tuple[str, int | None] | None:
    if not text:
        return None
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not HOST, HOST:PORT or [IPV6]:PORT")


def _command(args: argparse.Namespace) -> list[str]:
    words: list[str] = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words:
        raise _UsageError("name a program to run")
    if args.no_python:
        if args.module:
            raise _UsageError("--module and --no-python exclude each other")
        if shutil.which(words[0], os.F_OK) is None:
            raise _UsageError(f"no such executable: {words[0]}")
        return words
    python = os.environ.get("PYTHON_EXEC") or sys.executable
    if args.module:
        return [python, "-m", *words]
    if not os.path.exists(words[0]):
        raise _UsageError(f"no such script: {words[0]} (an executable needs --no-python)")
    return [python, "--", *words]


def _rendezvous(args: argparse.Namespace) -> Rendezvous:
    several = args.nnodes > 1
    host, port, default_port = args.master_addr, args.master_port, _MASTER_PORT
    if args.rdzv_endpoint:
        (host, port), default_port = args.rdzv_endpoint, _ENDPOINT_PORT
    if args.standalone:
        if several:
            raise _UsageError(f"--standalone means one node, but --nnodes is {args.nnodes}")
        host, port = _LOOPBACK, 0
    if port is None:
        port = default_port if several else 0
    if several and port == 0:
        raise _UsageError("several nodes need a port that they all know, not 0")
    if args.node_rank is not None and args.node_rank >= args.nnodes:
        raise _UsageError(f"--node-rank is {args.node_rank}, but --nnodes is only {args.nnodes}")
    if args.heartbeat_timeout < 10:
        raise _UsageError("--heartbeat-timeout must be 10 or more: a node may pause to stop ranks")
    return Rendezvous(
        host=host,
        port=port,
        node_count=args.nnodes,
        node_rank=args.node_rank if several else 0,
        local_ranks=args.nproc_per_node,
        run_id=args.rdzv_id,
        max_restarts=args.max_restarts,
        join_timeout=args.join_timeout,
        heartbeat_timeout=args.heartbeat_timeout,
    )
