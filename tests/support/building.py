"""Builds of the library with meson, as someone who embeds it would make them."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

HAS_SYSTEM_GLOO = Path("/usr/include/gloo").is_dir()
needs_system_gloo = pytest.mark.skipif(not HAS_SYSTEM_GLOO, reason="needs Debian's libgloo-dev")


def build_tool(*command):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr


def build(name, *options, targets=(), source=ROOT):
    """Return the folder of a build. It stays, so that another run compiles only what changed."""
    folder = source / "build" / name
    build_tool("meson", "setup", "--reconfigure", folder, source, *options)
    build_tool("ninja", "-C", folder, f"-j{min(len(os.sched_getaffinity(0)), 8)}", *targets)
    return folder
