"""The shm engine, built without torch, under ThreadSanitizer and AddressSanitizer with UBSan."""

import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CSHIM = ROOT / "cshim"
NATIVE = ROOT / "tests" / "native"
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
SOURCES = [
    *(CSHIM / "base").glob("*.cpp"),
    *(path for path in (CSHIM / "mesh").glob("*.cpp") if path.stem != "store_meeting"),
    *(CSHIM / "shm").glob("*.cpp"),
    CSHIM / "kernels" / "kernels.cpp",
    NATIVE / "shm_engine.cpp",
    NATIVE / "one_mapping.cpp",
]
SANITIZERS = {"address": "address,undefined", "thread": "thread"}

pytestmark = pytest.mark.timeout(900)


def compile_with(sanitizer, *arguments):
    flags = ["-std=c++20", "-g1", "-pthread", f"-I{CSHIM}", f"-I{CSHIM / 'include'}"]
    flags += [f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all"]
    subprocess.run([*COMPILER, *flags, *arguments], check=True)


class Build:
    def __init__(self, sanitizer, folder):
        self.sanitizer, self.folder = sanitizer, folder
        # Most of the time would go into reading these again for each file.
        self.header = folder / "common.h"
        self.header.write_text('#include "shm/engine.h"\n#include "base/wire.h"\n')
        compile_with(sanitizer, "-x", "c++-header", self.header, "-o", f"{self.header}.gch")
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as workers:
            self.objects = dict(zip(SOURCES, workers.map(self.compile, SOURCES), strict=True))
        self.program = self.link("shm_engine", self.objects)

    def compile(self, source):
        output = self.folder / f"{source.parent.name}-{source.stem}.o"
        compile_with(self.sanitizer, "-include", self.header, "-c", source, "-o", output)
        return output

    def link(self, name, objects):
        flags = ["-Wl,--wrap=mmap,--wrap=munmap,--wrap=sched_getaffinity"]
        compile_with(self.sanitizer, *objects.values(), *flags, "-o", self.folder / name)
        return self.folder / name


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    made = {}

    def build(sanitizer):
        if sanitizer not in made:
            made[sanitizer] = Build(sanitizer, tmp_path_factory.mktemp(sanitizer))
        return made[sanitizer]

    return build


def run(program, scenario, ranks, cores, reads_peers=0):
    environment = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1"}
    environment["DDPFFI_VECTOR_LEVEL"] = "baseline"
    environment["DDPFFI_READ_PEER_MEMORY"] = str(reads_peers)
    command = [program, scenario, str(ranks), str(cores)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)


# The engine works in other pieces when ranks outnumber cores.
@pytest.mark.parametrize(("ranks", "cores", "reads_peers"), [(2, 2, 0), (3, 1, 0), (3, 3, 1)])
@pytest.mark.parametrize("scenario", ["collectives", "in_place", "streams", "mismatch", "abort"])
@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_the_engine_is_clean(builds, sanitizer, scenario, ranks, cores, reads_peers):
    done = run(builds(sanitizer).program, scenario, ranks, cores, reads_peers)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")


def test_a_weakened_ordering_is_caught(builds, tmp_path):
    build, original = builds("thread"), CSHIM / "shm" / "board.cpp"
    text, count = re.subn(
        r"round\.load\([^)]*\)", "round.load(std::memory_order_relaxed)", original.read_text()
    )
    assert count > 0
    (weakened := tmp_path / "board.cpp").write_text(text)
    program = build.link("weakened", {**build.objects, original: build.compile(weakened)})
    assert "ThreadSanitizer: data race" in run(program, "collectives", 2, 2).stderr
