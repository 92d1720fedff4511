"""Building and running programs in other languages."""

import functools
import re
import sys
from pathlib import Path

from launching import run, started

ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def library_variables():
    config = sys.executable, "-m", "ddpffi", "config", "--library", "--pkg-config-dir"
    library, package = run(*config)[0].splitlines()
    go_minor = int(re.search(r"go1\.(\d+)", run("go", "version")[0])[1])
    return {
        "DDPFFI_LIBRARY": library,
        "PKG_CONFIG_PATH": package,
        "CARGO_TARGET_DIR": str(ROOT / "build/cargo"),
        # Go makes the strictest check of pointers that it can.
        "GODEBUG": f"cgocheck={2 if go_minor < 21 else 1},invalidptr=1",
    }


def make(folder, *words):
    with started("make", "-j2", "-C", folder, *words, env=library_variables()) as process:
        output, error = process.communicate()
        assert process.returncode == 0, output + error
