"""`ddpffi config`: what a program in another language needs to use the library."""

import argparse
import shlex

from ddpffi._builder import ensure_built, include_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("--cflags", action="store_true", help="flags that find ddpffi.h")
    parser.add_argument("--libs", action="store_true", help="flags that link the library")
    parser.add_argument("--library", action="store_true", help="the shared library's path")


def main(args: argparse.Namespace) -> int:
    """Print what was asked for."""
    flags = [f"-I{include_folder()}"] if args.cflags else []
    if args.libs:
        folder = ensure_built()[0].parent
        flags += [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lddpffi"]
    if flags:
        print(shlex.join(flags))
    if args.library:
        print(ensure_built()[0])
    return 0
