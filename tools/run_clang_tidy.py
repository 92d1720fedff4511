"""Runs clang-tidy on the C++ files of a checkout's build, on all cores.

usage: run_clang_tidy.py LIBRARY [FILE ...], where LIBRARY is the path that `ddpffi build` prints
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Most of a file's time goes to torch's headers, so the library's files are read many as one.
BATCH_SIZE = 40


def batches_of(build: Path) -> list[list[Path]]:
    """Return the build's C++ files, in groups that can be one translation unit."""
    library: list[Path] = []
    others: set[Path] = set()
    for command in json.loads((build / "compile_commands.json").read_text(encoding="utf-8")):
        file = (build / command["file"]).resolve()
        if command["output"].startswith("cshim/libddpffi."):
            library.append(file)
        elif file.suffix == ".cpp":
            others.add(file)
    batches = [library[start : start + BATCH_SIZE] for start in range(0, len(library), BATCH_SIZE)]
    return batches + [[file] for file in sorted(others)]


def main(library: str, *chosen: str) -> int:
    """Print the findings, and return 1 if there are any."""
    build = Path(library).parents[1]
    batches = [[Path(file)] for file in chosen] or batches_of(build)

    def is_clean(batch: list[Path]) -> bool:
        *included, last = batch
        command = ["clang-tidy", "--quiet", "-p", str(build), str(last)]
        command += [f"--extra-arg=-include{file}" for file in included]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            print(done.stdout + done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(is_clean, batches))
    passed = bool(clean) and all(clean)
    print(f"clang-tidy: {sum(map(len, batches))} files, {'clean' if passed else 'with findings'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
