"""Choosing a GPU, and forking beside one."""

import pytest
import torch

import ddpffi

pytestmark = pytest.mark.gpu


def bind_to_gpu_0(rank):
    with pytest.raises(ddpffi.Error, match="more ranks than GPUs") as refusal:
        ddpffi.ProcessGroup.from_env(backend="nccl", device_id=0, timeout=60)
    return refusal.value.ranks


def test_nccl_refuses_two_ranks_on_one_gpu():
    assert ddpffi.spawn(bind_to_gpu_0, nprocs=2) == [(0, 1), (0, 1)]


def set_device():
    count = torch.cuda.device_count()
    assert (ddpffi.cuda.is_available(), ddpffi.cuda.device_count()) == (True, count)
    for device_id in reversed(range(count)):
        ddpffi.cuda.set_device(device_id)
        assert torch.cuda.current_device() == device_id
    for device_id in -1, count, 256:
        with pytest.raises(ddpffi.InvalidArgumentError, match=f"number of devices is {count}"):
            ddpffi.cuda.set_device(device_id)


def empty_cache():
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    ddpffi.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - (1 << 28)


def fork_after_using_cuda(_):
    def form(_):
        with ddpffi.ProcessGroup.from_env() as group:
            group.barrier()
            return group.backend

    torch.ones(1, device="cuda")
    return ddpffi.spawn(form, nprocs=2)


def test_ranks_that_were_forked_after_cuda_work_on_the_cpu():
    assert ddpffi.spawn(fork_after_using_cuda) == [["shm", "shm"]]


@pytest.mark.parametrize("body", [set_device, empty_cache])
def test_the_device_functions(body):
    # A process that has started CUDA cannot fork ranks that use it.
    assert ddpffi.spawn(lambda _: body()) == [None]
