"""The `ddpffi` command. A subcommand is a module with `add_arguments(parser)` and `main(args)`."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from ddpffi._build.sources import __version__
from ddpffi._build.torch_install import BuildError
from ddpffi._tools.cli.options import UsageError
from ddpffi.errors import UnsupportedError

# Each subcommand has a module of the same name here. Only the chosen one is imported.
_COMMANDS = {
    "bench": "time collectives, beside Gloo and MPI",
    "build": "build the plug-in for the installed torch, if none matches",
    "config": "print the flags that compile and link against the library",
    "info": "print what a bug report needs, and test two ranks",
    "run": "start a program as several ranks, on one host or more",
    "soak": "kill, stop and interrupt ranks at random, and check the outcome",
    "status": "show what running jobs are doing, and who holds them up",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ddpffi", description="PyTorch's distributed layer, through a flat C ABI."
    )
    parser.add_argument("--version", action="version", version=f"ddpffi {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    if not arguments or arguments[0] not in _COMMANDS:
        parser.parse_args(arguments[:1])
        parser.error("the command must come first")

    name, summary = arguments[0], _COMMANDS[arguments[0]]
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = argparse.ArgumentParser(prog=f"ddpffi {name}", description=description)
    parser.set_defaults(refuse=parser.error)
    try:
        command = importlib.import_module(f"{__name__}.{name}")
        command.add_arguments(parser)
        status: int = command.main(parser.parse_args(arguments[1:]))
        return status
    except (UsageError, UnsupportedError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
