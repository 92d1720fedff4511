"""`ddpffi config`: what a program in another language needs to use the library."""

import argparse
import shlex

from ddpffi._build.library import standalone_library
from ddpffi._build.package_files import package_folder
from ddpffi._build.sources import INCLUDE
from ddpffi._build.torch_install import installed_torch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("--cflags", action="store_true", help="flags that find ddpffi.h")
    parser.add_argument("--libs", action="store_true", help="flags that link the library")
    parser.add_argument("--library", action="store_true", help="the shared library's path")
    parser.add_argument(
        "--torch-dir", action="store_true", help="the folder with torch's include/ and lib/"
    )
    parser.add_argument(
        "--cmake-dir", action="store_true", help="the ddpffi_DIR for CMake's find_package(ddpffi)"
    )
    parser.add_argument(
        "--pkg-config-dir",
        action="store_true",
        help="the folder with ddpffi.pc, for PKG_CONFIG_PATH",
    )
    parser.set_defaults(refuse=parser.error)


def main(args: argparse.Namespace) -> int:
    """Print the flags on one line, and each path on a line of its own."""
    folders = args.cmake_dir + args.pkg_config_dir
    if not (args.cflags or args.libs or args.library or args.torch_dir or folders):
        args.refuse(
            "give at least one of --cflags, --libs, --library, --torch-dir, --cmake-dir and "
            "--pkg-config-dir"
        )
    flags = [f"-I{INCLUDE}"] if args.cflags else []
    if args.libs:
        folder = standalone_library(installed_torch()).parent
        flags += [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lddpffi"]
    if flags:
        print(shlex.join(flags))
    if args.library:
        print(standalone_library(installed_torch()))
    if args.torch_dir:
        print(installed_torch().folder)
    for _ in range(folders):
        print(package_folder(standalone_library(installed_torch()), installed_torch()))
    return 0
