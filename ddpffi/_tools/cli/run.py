"""`ddpffi run`: start a program as several ranks, with torchrun's flags and environment."""

import argparse
import os
import shutil
import sys

from ddpffi._launch import numa
from ddpffi._launch.job import Job, LocalRank
from ddpffi._launch.logs import Logs
from ddpffi._launch.nodes import Rendezvous
from ddpffi._launch.output import fill_closed_streams, say
from ddpffi._tools.cli import run_options
from ddpffi._tools.cli.options import UsageError
from ddpffi._tools.cli.run_help import EPILOG
from ddpffi._torch.autoload import SWITCH_VARIABLE

# torchrun's defaults. Only a job on several nodes needs a port that is known in advance.
_MASTER_PORT = 29500
_ENDPOINT_PORT = 29400
_MIN_HEARTBEAT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    # argparse could mistake one of the program's own arguments for an abbreviated option.
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [options] PROGRAM [ARGUMENT ...]"
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, EPILOG
    run_options.declare(parser)
    parser.add_argument(
        "program",
        metavar="PROGRAM",
        nargs=argparse.REMAINDER,
        help="a Python script, and its arguments",
    )


def main(args: argparse.Namespace) -> int:
    """Run the job, and return the exit code of its first failure, or 0."""
    fill_closed_streams()
    run_options.complete(args)
    args.min_nodes, args.nnodes = args.nnodes
    job = Job(
        command=_command(args),
        local_ranks=_local_ranks(args),
        rendezvous=_rendezvous(args),
        logs=_logs(args),
        monitor_interval=args.monitor_interval,
        shutdown_timeout=args.shutdown_timeout,
        passed_signals=args.signals_to_handle or (),
    )
    if args.min_nodes > 1 and "SLURM_PROCID" in os.environ and "SLURM_STEP_ID" not in os.environ:
        say("waiting for the other nodes; a Slurm batch script needs srun to start their launchers")
    return job.run()


def _command(args: argparse.Namespace) -> list[str]:
    words: list[str] = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words:
        raise UsageError("name a program to run")
    if args.no_python and not args.run_path:
        if args.module:
            raise UsageError("--module and --no-python exclude each other")
        if shutil.which(words[0], os.F_OK) is None:
            raise UsageError(f"no such executable: {words[0]}")
        return words
    python = os.environ.get("PYTHON_EXEC", "").strip() or sys.executable
    if args.module and not args.run_path:
        return [python, "-m", *words]
    if not os.path.exists(words[0]):
        raise UsageError(f"no such script: {words[0]} (an executable needs --no-python)")
    return [python, "--", *words]


def _require_autoload() -> None:
    """Require that `import torch` will call ddpffi. Otherwise the job would stay on Gloo."""
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise UsageError("--replace-gloo needs TORCH_DEVICE_BACKEND_AUTOLOAD to be unset or 1")
    from importlib.metadata import entry_points  # It is slow to import.

    if not entry_points(group="torch.backends", name="ddpffi"):
        raise UsageError("--replace-gloo needs ddpffi's entry point: install ddpffi again with pip")


def _local_ranks(args: argparse.Namespace) -> list[LocalRank]:
    if args.replace_gloo:
        _require_autoload()
    count = args.nproc_per_node
    variables = [{SWITCH_VARIABLE: "1"} if args.replace_gloo else {} for _ in range(count)]
    if args.virtual_local_rank:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = (
            list(map(str, range(count))) if visible is None else visible.replace(",", " ").split()
        )
        if len(gpus) < count:
            raise UsageError(
                f"--virtual-local-rank needs {count} GPUs, but CUDA_VISIBLE_DEVICES is {visible!r}"
            )
        for own, gpu in zip(variables, gpus, strict=False):
            own.update(LOCAL_RANK="0", CUDA_VISIBLE_DEVICES=gpu)
    mode = args.numa_binding
    try:
        cpus = numa.Machine.this_one().bind(mode, count) if mode else [None] * count
    except (OSError, ValueError) as error:
        raise UsageError(f"--numa-binding {mode}: {error}") from None
    return list(map(LocalRank, variables, cpus))


def _logs(args: argparse.Namespace) -> Logs:
    if args.log_dir not in (None, os.devnull) and os.path.isfile(args.log_dir):
        raise UsageError(f"--log-dir is a file: {args.log_dir}")
    return Logs(
        args.log_dir,
        args.redirects,
        args.tee,
        args.local_ranks_filter,
        args.prefix_output,
        args.log_line_prefix_template,
    )


def _address(args: argparse.Namespace) -> tuple[str, int]:
    several = args.nnodes > 1
    if args.standalone:
        if several:
            raise UsageError(f"--standalone means one node, but --nnodes is {args.nnodes}")
        return "127.0.0.1", 0
    if args.rdzv_endpoint:
        (host, port), default_port = args.rdzv_endpoint, _ENDPOINT_PORT
    else:
        try:
            host = run_options.host(args.master_addr)
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"--master-addr: {error}") from None
        port, default_port = args.master_port, _MASTER_PORT
    if port is None:
        port = default_port if several else 0
    if several and port == 0:
        raise UsageError("several nodes need a port that they all know, not 0")
    return host, port


def _heartbeat_timeout(args: argparse.Namespace) -> float:
    if args.heartbeat_timeout:
        if args.heartbeat_timeout < _MIN_HEARTBEAT_SECONDS:
            raise UsageError(
                "--heartbeat-timeout must be 10 or more: a node may pause to stop ranks"
            )
        return float(args.heartbeat_timeout)
    # The settings of --rdzv-conf can raise the default of 60 seconds, but not lower it.
    settings = args.rdzv_conf
    silence = settings.get("keep_alive_interval", 5) * settings.get("keep_alive_max_attempt", 3)
    return float(max(60, silence, settings.get("read_timeout", 0)))


def _rendezvous(args: argparse.Namespace) -> Rendezvous:
    if args.min_nodes < args.nnodes and args.on_failure == "restart":
        raise UsageError(
            "a range of --nnodes needs --on-failure continue or replace. Restarting all ranks "
            "when nodes come and go is torchrun's job, and ddpffi programs run under it unchanged"
        )
    host, port = _address(args)
    if args.node_rank is not None and args.node_rank >= args.nnodes:
        raise UsageError(f"--node-rank is {args.node_rank}, but --nnodes is only {args.nnodes}")
    settings = args.rdzv_conf
    node_rank = args.node_rank if args.nnodes > 1 else 0
    if node_rank is None and settings.get("is_host"):
        node_rank = 0
    return Rendezvous(
        host=host,
        port=port,
        local_addr=args.local_addr,
        may_serve=settings.get("is_host", True),
        min_nodes=args.min_nodes,
        max_nodes=args.nnodes,
        on_failure=args.on_failure,
        node_rank=node_rank,
        local_ranks=args.nproc_per_node,
        role=args.role,
        run_id=args.rdzv_id,
        program=os.path.basename(next(word for word in args.program if word != "--")),
        max_restarts=args.max_restarts,
        join_timeout=args.join_timeout
        or settings.get("join_timeout", settings.get("timeout", 600)),
        heartbeat_timeout=_heartbeat_timeout(args),
    )
