"""CUDA with no GPU, in a CPU or a CUDA build. test_gpu.py needs one."""

import sys

import pytest
from installing import TORCH, run

from ddpffi._build.library import find_library
from ddpffi._build.torch_install import Torch, find_cuda_headers

# In a process of its own, because CUDA reads which devices are visible only once.
WITHOUT_A_GPU = """
import array, ddpffi
from ddpffi import ffi, lib
from ddpffi._ffi.calls import check

def show(call, *arguments, **options):
    try:
        print("returned", call(*arguments, **options))
    except ddpffi.UnsupportedError as error:
        print(str(error).splitlines()[0])

def all_reduce_a_device_pointer(group):
    shape = ffi.new("int64_t[]", [4])
    fields = {"data": ffi.cast("void*", 4096), "dtype": lib.DDP_FLOAT32, "ndim": 1, "shape": shape}
    tensor = ffi.new("DdpTensor*", {**fields, "device_type": lib.DDP_DEVICE_CUDA})
    check(lib.PG_allreduce(group.handle, tensor, 1, lib.DDP_SUM, ffi.NULL, ffi.NULL))

print(ddpffi.cuda.is_available(), ddpffi.cuda.device_count())
show(ddpffi.cuda.set_device, 0)
show(ddpffi.cuda.empty_cache)
with ddpffi.HashStore() as store:
    show(ddpffi.ProcessGroup, store, 0, 1, "nccl")
    show(ddpffi.ProcessGroup, store, 0, 1, device_id=0)
    with ddpffi.ProcessGroup(store, 0, 1) as group:
        show(all_reduce_a_device_pointer, group)
        values = array.array("f", [2])
        group.all_reduce(values)
        print(group.backend, values[0])
"""


def test_without_a_gpu_each_use_says_why_and_the_cpu_works():
    lines = run(sys.executable, "-c", WITHOUT_A_GPU, CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    if find_cuda_headers(TORCH).obstacle:
        reason = "needs CUDA, but this library was built without CUDA"
    else:
        reason = "needs a CUDA GPU, but there is none: "
    users = [
        "cuda_set_device",
        "cuda_empty_cache",
        "the nccl backend",
        "a group that is bound to a GPU",
        "a CUDA tensor",
    ]
    assert (lines[0], lines[-1]) == ("False 0", "shm 2.0")
    for user, line in zip(users, lines[1:-1], strict=True):
        assert line.startswith(f"{user} {reason}")


def test_the_search_for_headers_says_what_stands_in_the_way(tmp_path, monkeypatch):
    monkeypatch.delenv("DDPFFI_NO_CUDA", raising=False)
    wheel = tmp_path / "nvidia/cu99/include"
    monkeypatch.setattr(
        "ddpffi._build.torch_install._cuda_include_candidates", lambda torch: [wheel]
    )

    def search(cuda_major=99):
        return find_cuda_headers(Torch(tmp_path / "torch", "2.13.0", "0", cuda_major, True))

    def add(*headers):
        for header in headers:
            (wheel / header).parent.mkdir(parents=True, exist_ok=True)
            (wheel / header).write_text("#define CUDART_VERSION  99020\n")

    assert search(None).obstacle == "the installed torch has no CUDA"
    add("cuda_runtime_api.h", "cublas_v2.h", "cusolverDn.h", "cusparse.h", "nccl.h")
    assert "crt/host_config.h, nv/target were not found: run pip install" in search().obstacle
    add("crt/host_config.h", "nv/target")
    assert (search().folders, search().obstacle) == ((wheel,), "")
    assert f"uses CUDA 12, but the headers in {wheel} are CUDA 99's" in search(12).obstacle
    monkeypatch.setenv("DDPFFI_NO_CUDA", "1")
    assert search().obstacle == "DDPFFI_NO_CUDA is set"


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_gpu_paths_agree_with_the_cpu_path_on_cpu_tensors():
    build = find_library(TORCH).parents[1]
    run("ninja", "-C", build, "tests/native/gpu_logic")
    counts, enough, too_few = run(build / "tests/native/gpu_logic").stdout.splitlines()
    through_host, through_backend = map(int, counts.split())
    assert through_host > through_backend > 1000
    assert enough == "accepted"
    assert too_few.startswith("more ranks than GPUs")
    assert "rank 0, rank 2 and rank 3 have 2 GPUs between them" in too_few
