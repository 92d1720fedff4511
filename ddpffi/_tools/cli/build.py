"""`ddpffi build`: do ahead of time what the first use would."""

import argparse

from ddpffi._build.library import find_library, library_without_torch
from ddpffi._build.sources import IN_CHECKOUT
from ddpffi._build.torch_install import installed_torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.set_defaults(options=[])
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument(
        "--without-torch",
        action="store_true",
        help="build the library for plain memory on one host, which needs no torch",
    )
    if IN_CHECKOUT:
        kinds.add_argument(
            "-D",
            dest="options",
            action="append",
            metavar="OPTION=VALUE",
            help="set a meson option of this checkout's build from now on, such as werror=true",
        )


def main(args: argparse.Namespace) -> int:
    """Build the library if need be, and print its path."""
    if args.without_torch:
        print(library_without_torch(asked=True))
        return 0
    options = [f"-D{option}" for option in args.options]
    print(find_library(installed_torch(), asked=True, options=options))
    return 0
