"""The `ddpffi` command. A subcommand is a module with `add_arguments(parser)` and `main(args)`."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from ddpffi._build.sources import __version__
from ddpffi._build.torch_install import BuildError

# Each subcommand's module and summary. Only the chosen one is imported.
_COMMANDS = {
    "bench": ("ddpffi._cli.bench", "time collectives, beside Gloo and MPI"),
    "build": ("ddpffi._cli.build", "build the library for the installed torch, if none matches"),
    "config": ("ddpffi._cli.config", "print the flags that compile and link against the library"),
    "info": ("ddpffi._cli.info", "print what a bug report needs, and test two ranks"),
    "run": ("ddpffi._cli.run", "start a program as several ranks, on one host or more"),
    "soak": ("ddpffi._cli.soak", "kill, stop and interrupt ranks at random, and check the outcome"),
    "status": ("ddpffi._cli.status", "show what running jobs are doing, and who holds them up"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ddpffi", description="PyTorch's distributed layer, through a flat C ABI."
    )
    parser.add_argument("--version", action="version", version=f"ddpffi {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    if not arguments or arguments[0] not in _COMMANDS:
        parser.parse_args(arguments[:1])
        parser.error("the command must come first")

    try:
        return _run(arguments[0], arguments[1:])
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(name: str, arguments: list[str]) -> int:
    module_name, summary = _COMMANDS[name]
    command = importlib.import_module(module_name)
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = argparse.ArgumentParser(prog=f"ddpffi {name}", description=description)
    command.add_arguments(parser)
    status: int = command.main(parser.parse_args(arguments))
    return status
