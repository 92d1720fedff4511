"""Programs and data of the released versions, on today's library.

Each folder is named after a release's commit, and holds what differs from the releases before it.
f66ec0a writes the same store file and MNIST checkpoint as 692de72, byte for byte. A failure here is
a broken promise: fix the library, and leave the folders as they are.
"""

import hashlib
import lzma
import pickle
import re
import shlex
import shutil
import struct
import sys
from pathlib import Path

import pytest
import torch
from launching import RUN, run

import ddpffi

HERE = Path(__file__).parent
TRAIN = HERE.parents[1] / "examples/mnist/train.py"

# For each sample that prints, a line that both of its ranks print.
SAMPLES = {
    "692de72/readme-1.py": r"rank [01] of 2 has 3",
    "692de72/readme-2.c": r"rank [01] has 3",
    "692de72/embedding-1.c": r"2 4 6",
    "692de72/errors-1.py": r".*\[200, 8\].*",
    "692de72/launching-1.py": r"rank [01] on (shm|gloo): 3",
    "692de72/launching-2.py": r"\[tensor\(\[10\]\), tensor\(\[10\]\)\]",
    "692de72/python-1.py": r"[01] (shm|gloo) 1\.5",
    "692de72/python-2.py": r"3 (shm|gloo)",
    "692de72/stores-1.py": r"\[b'\d+', b'\d+'\]",
    "f66ec0a/launching-1.py": r"rank [01] on (shm|gloo): 3",
    "f66ec0a/python-3.py": r"3 (shm|gloo)",
}


def name_of(path):
    return f"{path.relative_to(HERE).parts[0]}/{path.name}"


def compiled(source, folder):
    """Return the words that run a C program built with its release's header."""
    libs = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--libs")[0])
    program = folder / "program"
    include = HERE / source.relative_to(HERE).parts[0] / "include"
    run("cc", "-std=c99", "-Wall", "-Werror", "-I", include, source, "-o", program, *libs)
    # A binary that was linked then asks the loader for this name.
    assert "[libddpffi.so.1]" in run("readelf", "--dynamic", program)[0]
    return "--no-python", program


@pytest.mark.parametrize("path", sorted(HERE.glob("*/program.c")), ids=name_of)
def test_a_c_program_runs(tmp_path, backend, path):
    output, _ = run(*RUN, "--nproc-per-node", 2, *compiled(path, tmp_path), backend)
    assert output == f"passed on {backend}\n" * 2


@pytest.mark.parametrize("path", sorted(HERE.glob("*/samples/*.*")), ids=name_of)
def test_a_sample_of_the_manual_runs(tmp_path, path):
    command = compiled(path, tmp_path) if path.suffix == ".c" else [path]
    output, error = run(*RUN, "--nproc-per-node", 2, *command, cwd=tmp_path)
    assert "Traceback" not in error
    if line := SAMPLES.get(name_of(path)):
        assert sum(bool(re.fullmatch(line, each)) for each in output.splitlines()) == 2, output


def test_a_pickled_sampler_goes_on_in_its_epoch():
    sampler = pickle.loads((HERE / "f66ec0a/data/sampler.pickle").read_bytes())
    assert type(sampler) is ddpffi.DistributedSampler
    assert (len(sampler), list(sampler)) == (3, [3, 0, 8])


def test_a_model_that_was_saved_whole_loads_and_syncs():
    def work(rank):
        ddpffi.distributed.init_process_group()
        with torch.load(HERE / "f66ec0a/data/model.torch", weights_only=False) as model:
            assert type(model) is ddpffi.DistributedDataParallel
            output = model(torch.full((2,), rank + 1.0))
            output.backward()
            return output.item(), model.module.weight.grad.tolist()

    assert ddpffi.spawn(work, nprocs=2) == [(9, [[1.5, 1.5]]), (14, [[1.5, 1.5]])]


def test_a_stores_file_opens_and_takes_more(tmp_path):
    path = shutil.copy(HERE / "692de72/data/store", tmp_path)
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
    path.write_bytes(lzma.decompress((HERE / "692de72/data/mnist.pt.xz").read_bytes()))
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
