"""Deaths, Ctrl-C and timeouts while a GPU waits for a peer."""

import signal

import pytest
import torch
from fault_support import LONG, Job, assert_blames, error_of
from gpus import take_gpu
from torch import nn

import ddpffi

pytestmark = pytest.mark.gpu


def wrap(group):
    layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).cuda()
    return ddpffi.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=0.005)


def train(model, rank, steps=3):
    """Return the gradient of a bias of the last layer, which is the mean of the ranks plus one."""
    for _ in range(steps):
        model.zero_grad()
        (model(torch.ones(32, device="cuda")).sum() * (rank + 1)).backward()
    return model.module[-1].bias.grad[0].item()


@pytest.mark.parametrize("fault", ["death", "ctrl-c", "timeout"])
@pytest.mark.parametrize("backend", ["nccl", "shm"])
def test_a_sync_that_waits_for_a_peer_ends(backend, fault):
    def body(me):
        take_gpu(me.rank)
        model = wrap(me.form(timeout=10 if fault == "timeout" else LONG))
        train(model, me.rank)
        if me.rank == 1:
            return me.idle()
        error = me.block_in(train, model, me.rank)
        # No kernel is left waiting.
        torch.cuda.synchronize()
        return type(error), getattr(error, "ranks", None)

    with Job(body, 2, backend) as job:
        job.await_blocked()
        if fault == "death":
            job.signal(1, signal.SIGKILL)
            assert job.hear(0) == (ddpffi.PeerLostError, (1,))
        elif fault == "ctrl-c":
            job.signal(0, signal.SIGINT)
            assert job.hear(0) == (KeyboardInterrupt, None)
        else:
            assert job.hear(0) == (ddpffi.TimeoutError, (1,))


@pytest.mark.parametrize("backend", ["nccl", "shm"])
def test_survivors_train_on(backend):
    def body(me):
        take_gpu(me.rank)
        group = me.form()
        model = wrap(group)
        before = train(model, me.rank)
        me.idle()
        assert_blames(error_of(train, model, me.rank), ddpffi.PeerLostError, 2)
        model.set_process_group(group.shrink())
        return before, train(model, me.rank)

    with Job(body, 3, backend) as job:
        job.await_blocked()
        job.tell(0, 1)
        job.signal(2, signal.SIGKILL)
        assert job.hear_from(0, 1) == [pytest.approx((2, 1.5))] * 2
