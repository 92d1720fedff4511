"""Runs clang-tidy on the C++ files of a checkout's build, on all cores.

usage: run_clang_tidy.py LIBRARY [UNIT ...], where LIBRARY is the path that `ddpffi build` prints
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONFIG = Path(__file__).parents[1] / ".clang-tidy"


def units_of(build: Path) -> list[Path]:
    """Return the build's C++ translation units, most of which include many source files."""
    commands = json.loads((build / "compile_commands.json").read_text(encoding="utf-8"))
    files = {(build / command["file"]).resolve() for command in commands}
    # Those that read torch's headers take longest, so they start first.
    return sorted(
        (file for file in files if file.suffix == ".cpp"), key=lambda file: "torch" not in file.name
    )


def main(library: str, *chosen: str) -> int:
    """Print the findings, and return 1 if there are any."""
    build = Path(library).parents[1]
    units = list(map(Path, chosen)) or units_of(build)

    def is_clean(unit: Path) -> bool:
        command = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", "-p", str(build), str(unit)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            print(done.stdout + done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(is_clean, units))
    passed = bool(clean) and all(clean)
    print(f"clang-tidy: {len(units)} units, {'clean' if passed else 'with findings'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
