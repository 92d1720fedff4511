"""`ddpffi build`: do ahead of time what the first use would."""

import argparse

from ddpffi._build.library import find_library, standalone_library
from ddpffi._build.sources import IN_CHECKOUT
from ddpffi._build.torch_install import installed_torch

_EPILOG = """\
the cache:
  A plug-in fits one release, commit and CUDA major version of torch. Environments
  share a cached one if they have the same torch, compiler and compiler flags. A
  machine that cannot build takes one from any compiler, unless it was built with
  -march=native for another processor. A killed build leaves no lock and no
  partial plug-in. You can delete the cache whenever no job is running.

variables:
  DDPFFI_CACHE_DIR   The cache. The default is ddpffi under $XDG_CACHE_HOME or
                     ~/.cache. If the home folder cannot be written, it is
                     ddpffi-cache-<user id> in the temporary folder.
  DDPFFI_NO_BUILD=1  Only this command builds. Elsewhere, a missing plug-in is an
                     ImportError.
  DDPFFI_NO_CUDA=1   The build leaves CUDA out.
  CXX, CPPFLAGS,     The C++ compiler and its flags. Without CXX, ccache is used if
  CXXFLAGS, LDFLAGS  it is installed and can write to its folder.
  MAX_JOBS           How many files to compile at once. The default is one for each
                     core and 1.5 GiB of memory, within the container's limits.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, _EPILOG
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
