"""`ddpffi build`: do ahead of time what the first use would."""

import argparse

from ddpffi._build.library import find_library, standalone_library
from ddpffi._build.sources import IN_CHECKOUT
from ddpffi._build.torch_install import installed_torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.set_defaults(options=[])
    parser.add_argument("--without-torch", action="store_true", help="leave out the torch plug-in")
    if IN_CHECKOUT:
        parser.add_argument(
            "-D",
            dest="options",
            action="append",
            metavar="OPTION=VALUE",
            help="set a meson option of this checkout's build from now on, such as werror=true",
        )


def main(args: argparse.Namespace) -> int:
    """Build what is missing, and print the library's path."""
    library = find_library(asked=True, options=[f"-D{option}" for option in args.options])
    print(library if args.without_torch else standalone_library(installed_torch(), asked=True))
    return 0
