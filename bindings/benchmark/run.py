"""Prints what a blocking all-reduce of 1 KiB costs in each language. `make benchmark` runs it.

usage: run.py FOLDER_OF_PROGRAMS

Each rank prints the mean time of a call in each of 100 batches of 2,000.
"""

import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def microseconds(command: list[str | Path], ranks: int) -> float:
    """Return the median batch's time for a call, in the quickest of three runs."""
    launcher = [sys.executable, "-m", "ddpffi", "run", f"--nproc-per-node={ranks}", "--no-python"]
    outputs = (subprocess.check_output([*launcher, *command]) for _ in range(3))
    return 1e6 * min(statistics.median(map(float, output.split())) for output in outputs)


def main(built: Path) -> None:
    """Print a table."""
    commands: dict[str, list[str | Path]] = {
        "C": [built / "call-c"],
        "Rust": [built / "call-rust"],
        "Go": [built / "call-go"],
        "Ruby": ["ruby", "-I", HERE.parent / "ruby/lib", HERE / "call.rb"],
    }
    print("| language | 1 rank | 2 ranks |\n|---|---|---|")
    for language, command in commands.items():
        times = (f"{microseconds(command, ranks):.2f} µs" for ranks in (1, 2))
        print(f"| {language} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
