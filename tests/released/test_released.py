"""Programs and data of the released version, commit 692de72, on today's library.

include/, samples/ and data/ are that version's. A failure here is a broken promise: fix the
library, and leave them as they are.
"""

import hashlib
import json
import lzma
import re
import shlex
import shutil
import struct
import sys
from pathlib import Path

import pytest
import torch
from interface import facts_of
from launching import RUN, run

import ddpffi

HERE = Path(__file__).parent
TRAIN = HERE.parents[1] / "examples/mnist/train.py"

# Each sample, and a line that both of its ranks print, if they print one.
SAMPLES = {
    "readme-1.py": r"rank [01] of 2 has 3",
    "readme-2.c": r"rank [01] has 3",
    "ddp-1.py": None,
    "ddp-2.py": None,
    "embedding-1.c": r"2 4 6",
    "errors-1.py": r".*\[200, 8\].*",
    "launching-1.py": r"rank [01] on (shm|gloo): 3",
    "launching-2.py": r"\[tensor\(\[10\]\), tensor\(\[10\]\)\]",
    "python-1.py": r"[01] (shm|gloo) 1\.5",
    "python-2.py": r"3 (shm|gloo)",
    "stores-1.py": r"\[b'\d+', b'\d+'\]",
    "testing-1.py": None,
    "torch-backend-1.py": None,
}


def compiled(source, folder):
    """Return the words that run a C program built with the released header."""
    libs = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--libs")[0])
    program = folder / "program"
    run("cc", "-std=c99", "-Wall", "-Werror", "-I", HERE / "include", source, "-o", program, *libs)
    # A binary that was linked then asks the loader for this name.
    assert "[libddpffi.so.1]" in run("readelf", "--dynamic", program)[0]
    return "--no-python", program


def test_a_c_program_runs(tmp_path, backend):
    output, _ = run(*RUN, "--nproc-per-node", 2, *compiled(HERE / "program.c", tmp_path), backend)
    assert output == f"passed on {backend}\n" * 2


@pytest.mark.parametrize("path", sorted(HERE.glob("samples/*.*")), ids=lambda path: path.name)
def test_a_sample_of_the_manual_runs(tmp_path, path):
    command = compiled(path, tmp_path) if path.suffix == ".c" else [path]
    output, error = run(*RUN, "--nproc-per-node", 2, *command, cwd=tmp_path)
    assert "Traceback" not in error
    if line := SAMPLES[path.name]:
        assert sum(bool(re.fullmatch(line, each)) for each in output.splitlines()) == 2, output


def test_names_signatures_and_flags_are_kept():
    released = json.loads((HERE / "data/interface.json").read_text())
    lost = {name: set(facts) - set(facts_of(name)) for name, facts in released.items()}
    # No manual showed this constructor.
    del lost["ddpffi:Work.__init__"]
    # CHANGELOG.md has the upgrade step.
    changed = {"ddpffi:DistributedSampler.__init__": {"drop_last=False"}}
    assert {name: facts for name, facts in lost.items() if facts} == changed
    commands = re.findall(r"^    (\w+) ", run(sys.executable, "-m", "ddpffi", "--help")[0], re.M)
    assert {name.split()[1] for name in released if " " in name} <= set(commands)


def test_a_stores_file_opens_and_takes_more(tmp_path):
    path = shutil.copy(HERE / "data/store", tmp_path)
    with ddpffi.FileStore(path, timeout=10) as store, ddpffi.PrefixStore("job", store) as job:
        assert store.multi_get(["text", "bytes", "empty"]) == [b"newer", bytes(range(256)), b""]
        assert not store.check(["gone"])
        assert job.get("inner") == b"value"
        assert store.add("count", 2) == 42
    with ddpffi.FileStore(path, timeout=10) as store:
        assert store.get("count") == b"42"


def test_the_mnist_example_resumes_a_checkpoint(tmp_path):
    pytest.importorskip("tqdm")
    path = tmp_path / "last.pt"
    path.write_bytes(lzma.decompress((HERE / "data/mnist.pt.xz").read_bytes()))
    weights = torch.load(path, weights_only=True)["network"].values()
    digest = hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest()
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 2, 28, 28) + bytes(range(196)) * 8
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(images)
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I2B", 0x801, 2, 3, 7))

    resume = sys.executable, TRAIN, "--data-dir", tmp_path, "--checkpoint", path, "--resume"
    assert f"(SHA-256 {digest[:16]})" in run(*resume, "--epochs", 1)[0]
    assert "Resuming after epoch 1\n" in run(*resume, "--epochs", 2)[0]
    optimizer = torch.load(path, weights_only=True)["optimizer"]
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(0.7**2)
    assert optimizer["state"][0]["step"] == 2
