"""Ranks on GPUs, of which one is enough."""

import functools
import os

import torch

import ddpffi

# Backends and sizes. "auto" sends GPU tensors over NCCL.
GROUPS = [("auto", 1), ("auto", 2), ("auto", 3), ("gloo", 2), ("shm", 2)]


@functools.cache
def has_a_gpu():
    # A process that has started CUDA cannot fork ranks that use it.
    return ddpffi.spawn(lambda _: ddpffi.cuda.is_available())[0]


def take_gpu(rank):
    """Ranks that must share a GPU pose as hosts of their own, so NCCL links them over loopback."""
    host, gpu = divmod(rank, ddpffi.cuda.device_count())
    os.environ.update(NCCL_HOSTID=f"host-{host}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    ddpffi.cuda.set_device(gpu)


def with_a_gpu(group, fn, *args):
    take_gpu(group.rank)
    result = fn(group, *args)
    others = set(range(torch.cuda.device_count())) - {torch.cuda.current_device()}
    assert not any(map(torch._C._cuda_hasPrimaryContext, others))
    return result


def making_gpu_tensors(group, fn, *args):
    with torch.device("cuda"):
        return fn(group, *args)
