"""Runs clang-tidy on each C++ file of a checkout's build, as many at once as there are cores.

usage: run_clang_tidy.py LIBRARY [FILE ...], where LIBRARY is the path that `ddpffi build` prints
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main(library: str, *chosen: str) -> int:
    """Print the findings, and return 1 if there are any."""
    build = Path(library).parents[1]
    commands = json.loads((build / "compile_commands.json").read_text(encoding="utf-8"))
    compiled = {(build / command["file"]).resolve() for command in commands}
    files = [*map(Path, chosen)] or sorted(file for file in compiled if file.suffix == ".cpp")

    def is_clean(file: Path) -> bool:
        command = ["clang-tidy", "--quiet", "-p", str(build), str(file)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            print(done.stdout + done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(is_clean, files))
    print(f"clang-tidy: {sum(clean)} of {len(files)} files are clean")
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
