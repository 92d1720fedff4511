"""`ddpffi config`: what a program in another language needs to use the library."""

import argparse
import shlex

from ddpffi._build.library import find_library, standalone_library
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
    parser.add_argument(
        "--without-torch", action="store_true", help="do not build or provide the torch plug-in"
    )


def main(args: argparse.Namespace) -> int:
    """Print the flags on one line, and each path on a line of its own."""
    folders = args.cmake_dir + args.pkg_config_dir
    if not (args.cflags or args.libs or args.library or args.torch_dir or folders):
        args.refuse(
            "give at least one of --cflags, --libs, --library, --torch-dir, --cmake-dir and "
            "--pkg-config-dir"
        )
    if args.torch_dir and args.without_torch:
        args.refuse("--torch-dir cannot be combined with --without-torch")
    flags, paths = [f"-I{INCLUDE}"] if args.cflags else [], []
    if args.libs or args.library or folders:
        torch = None if args.without_torch else installed_torch()
        library = standalone_library(torch) if torch else find_library()
    if args.libs:
        flags += [f"-L{library.parent}", f"-Wl,-rpath,{library.parent}", "-lddpffi"]
    if args.library:
        paths.append(library)
    if args.torch_dir:
        paths.append(installed_torch().folder)
    if folders:
        paths += [package_folder(library, torch)] * folders
    print(*([shlex.join(flags)] if flags else []), *paths, sep="\n")
    return 0
