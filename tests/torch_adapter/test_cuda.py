"""CUDA with no GPU, in a CPU or a CUDA build. The tests in gpu/ need one."""

import contextlib
import os
import re
import signal
import sys
import threading
import time

import launching
import pytest
import torch
from building import ROOT
from installing import TORCH, run
from torch.utils import backend_registration

import ddpffi
import ddpffi.distributed
from ddpffi._build.library import find_library, find_plugin
from ddpffi._build.torch_install import Torch, find_cuda_headers

# In a process of its own, because CUDA reads which devices are visible only once.
WITHOUT_A_GPU = """
import array, ddpffi
from ddpffi import ffi, lib

def show(call, *arguments, **options):
    try:
        print("returned", call(*arguments, **options))
    except ddpffi.UnsupportedError as error:
        print(str(error).splitlines()[0])

def all_reduce_a_device_pointer(group):
    shape = ffi.new("int64_t[]", [4])
    fields = {"data": ffi.cast("void*", 4096), "dtype": lib.DDP_FLOAT32, "ndim": 1, "shape": shape}
    tensor = ffi.new("DdpTensor*", {**fields, "device_type": lib.DDP_DEVICE_CUDA})
    error = lib.PG_allreduce(group.handle, tensor, 1, lib.DDP_SUM, ffi.NULL, ffi.NULL)
    assert lib.Error_code(error) == ddpffi.UnsupportedError.code
    print(ffi.string(lib.Error_message(error)).decode().splitlines()[0])

print(ddpffi.cuda.is_available(), ddpffi.cuda.device_count())
show(ddpffi.cuda.set_device, 0)
show(ddpffi.cuda.empty_cache)
with ddpffi.HashStore() as store:
    show(ddpffi.ProcessGroup, store, 0, 1, "nccl")
    show(ddpffi.ProcessGroup, store, 0, 1, device_id=0)
    with ddpffi.ProcessGroup(store, 0, 1) as group:
        all_reduce_a_device_pointer(group)
        values = array.array("f", [2])
        group.all_reduce(values)
        print(group.backend, values[0])
"""


def test_without_a_gpu_each_use_says_why_and_the_cpu_works():
    output, _ = launching.run(sys.executable, "-c", WITHOUT_A_GPU, env={"CUDA_VISIBLE_DEVICES": ""})
    lines = output.splitlines()
    if find_cuda_headers(TORCH).obstacle:
        reason = "needs CUDA, but the torch plug-in was built without CUDA"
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
        return find_cuda_headers(Torch(tmp_path / "torch", "2.13.0", "0", cuda_major))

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


STOCK_CALLS = """
import ctypes, sys, torch, torch.distributed as dist, ddpffi.torch_backend
import torch.distributed._functional_collectives as functional

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
ours = dist.new_group(backend="ddpffi")
ctypes.CDLL(sys.argv[1]).print_stock_calls(b"gloo")
value, whole = torch.ones(2), torch.zeros(2)
for call in (
    lambda: dist.all_reduce(value),
    lambda: dist.all_gather([whole], value, async_op=True).wait(),
    lambda: functional.all_reduce(value, "sum", dist.group.WORLD).wait(),
    lambda: dist.barrier(),
    lambda: dist.all_reduce(value, group=ours),
):
    call()
    print(int(whole.sum()), flush=True)
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_stocks_calls_on_one_backend_can_be_given_their_place_in_the_order():
    build = find_library().parents[1]
    module = "tests/native/libstock_calls.so"
    run("ninja", "-C", build, module)
    printed = run(sys.executable, "-c", STOCK_CALLS, build / module, GLOO_SOCKET_IFNAME="lo").stdout
    assert printed.split() == ["routed", "0", "routed", "2", "routed", "2", "routed", "2", "2"]


def test_a_cuda_build_finds_torchs_nccl():
    assert ddpffi.distributed.is_nccl_available() == (not find_cuda_headers(TORCH).obstacle)


def test_a_cuda_build_finds_every_function_that_it_looks_up():
    if obstacle := find_cuda_headers(TORCH).obstacle:
        pytest.skip(obstacle)
    sources = "".join(each.read_text() for each in (ROOT / "cshim/plugins/torch/cuda").iterdir())
    names = set(re.findall(r"LOADED\(((?:cuda|nccl)\w+)\)", sources))
    assert {"cudaStreamCreateWithPriority", "ncclRedOpCreatePreMulSum"} <= names
    # With no `import torch`, as in a program in C.
    script = "import ctypes, sys; [getattr(ctypes.CDLL(sys.argv[1]), n) for n in sys.argv[2:]]"
    launching.run(sys.executable, "-c", script, find_plugin(TORCH), *names)


class OnGpu3(torch.Tensor):
    is_cuda, device = True, torch.device("cuda", 3)


def test_a_future_has_the_gpu_of_its_outputs_and_completes_on_it(monkeypatch):
    given, current, seen = [], [0], []
    make_future = torch.futures.Future.__init__

    def make_without_gpus(self, *, devices):
        given.append(devices)
        make_future(self)

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.futures.Future, "__init__", make_without_gpus)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(
        torch.futures.Future,
        "set_result",
        lambda self, value: (seen.append(current[-1]), torch._C.Future.set_result(self, value)),
    )
    with ddpffi.HashStore() as store, ddpffi.ProcessGroup(store, 0, 1) as group:
        work = group.all_reduce(torch.ones(1).as_subclass(OnGpu3), async_op=True)
        work.get_future().wait()
    assert (given, seen) == ([[OnGpu3.device]], [3])


def on_other_device():
    return torch._C._acc.create_empty_tensor((1,), torch.float32)


class FromOtherDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, leaf):
        return torch.zeros(())

    @staticmethod
    def backward(ctx, gradient):
        return on_other_device()


def interrupt_a_sync(rank):
    # A shell's background job inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    backend_registration._setup_privateuseone_for_python_backend("other")
    with ddpffi.ProcessGroup.from_env() as group, group.split(0) as side:
        with ddpffi.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group) as model:
            if rank == 0:
                # Its node is the last to end, on the device's thread if that runs any.
                leaf = on_other_device().requires_grad_()
                leaf.register_hook(lambda gradient: time.sleep(0.1))
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
                with pytest.raises(KeyboardInterrupt):
                    (FromOtherDevice.apply(leaf) + model(torch.ones(2)).sum()).backward()
            side.barrier(timeout=30)
        return torch.autograd.is_multithreading_enabled()


def test_ctrl_c_ends_a_sync_after_a_backward_on_another_device():
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot define a device in Python")
    assert ddpffi.spawn(interrupt_a_sync, nprocs=2) == [True, True]
