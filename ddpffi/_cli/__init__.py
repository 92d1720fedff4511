"""The `ddpffi` command. A subcommand is a module with `add_arguments(parser)` and `main(args)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

# Each subcommand's module and summary. Only the chosen one is imported.
_COMMANDS = {
    "config": ("ddpffi._cli.config", "print the flags that compile and link against the library"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ddpffi", description="PyTorch's distributed layer, through a flat C ABI."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    if not arguments or arguments[0] not in _COMMANDS:
        parser.parse_args(arguments[:1])
        parser.error("the command must come first")

    module_name, summary = _COMMANDS[arguments[0]]
    command = importlib.import_module(module_name)
    parser = argparse.ArgumentParser(
        prog=f"ddpffi {arguments[0]}", description=f"{summary[0].upper()}{summary[1:]}."
    )
    command.add_arguments(parser)
    status: int = command.main(parser.parse_args(arguments[1:]))
    return status
