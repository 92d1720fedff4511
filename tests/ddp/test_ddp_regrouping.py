"""Moving a wrapped model to another group."""

import copy

import pytest
import torch
from ddp_oracle import (
    BUCKET_CAPS,
    Branches,
    assert_same_gradients,
    batch,
    mean_backward,
    wrapped_and_plain,
)
from leaks import assert_no_more_than, resources
from torch import nn

import ddpffi


def train(group, ddp, steps=3):
    plain = copy.deepcopy(ddp.module)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ddp, plain)]
    for step in range(steps):
        ddp.zero_grad(), plain.zero_grad()
        ddp(batch(group.rank, step)).backward()
        mean_backward(group, plain, lambda model, rank, step=step: model(batch(rank, step)))
        assert_same_gradients(group, ddp, plain)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("cap", BUCKET_CAPS)
def test_survivors_of_a_failed_sync_go_on_and_then_take_in_a_newcomer(on_any_device, cap):
    options = {"bucket_cap_mb": cap, "on_divergence": "raise"}

    def rank(whole):
        with whole.split(0) as first:
            ddp, _ = wrapped_and_plain(first, **options)
            train(first, ddp)
            ddp.module.layers[1].requires_grad_(False)
            whole.barrier()
            if whole.rank == 0:
                first.abort()
            with pytest.raises(ddpffi.AbortedError):
                ddp(batch(0)).backward()
            whole.barrier()
        if survivors := whole.new_group([1, 2]):
            with survivors:
                ddp.set_process_group(survivors)
                train(survivors, ddp)
        with whole.split(0, -whole.rank) as grown:
            if whole.rank == 0:
                model = Branches()
                model.layers[1].requires_grad_(False)
                ddp = ddpffi.DistributedDataParallel(model, process_group=grown, **options)
            else:
                ddp.set_process_group(grown)
            assert ddp.group is grown
            train(grown, ddp)

    on_any_device(rank, ranks=3)


def test_a_newcomer_with_another_model_leaves_the_others_where_they_were(on_any_device):
    def rank(whole):
        pair = whole.new_group([0, 1])
        ddp = pair and wrapped_and_plain(pair, bucket_cap_mb=1e-6)[0]
        with pytest.raises(ddpffi.MismatchError, match="models differ"):
            if pair:
                ddp.set_process_group(whole)
            else:
                wrapped_and_plain(whole, lambda: nn.Linear(2, 2), bucket_cap_mb=1e-6)
        if pair:
            with pair:
                train(pair, ddp)

    on_any_device(rank, ranks=3)


def test_hooks_stay_and_old_groups_are_let_go(pool):
    def rank(whole):
        ddp, _ = wrapped_and_plain(whole, bucket_cap_mb=1e-6)
        calls, held = [], []

        def hook(calls, bucket):
            calls.append(whole.all_reduce(bucket.buffer(), ddpffi.ReduceOp.AVG))

        ddp.register_comm_hook(calls, hook)
        for _ in range(8):
            with whole.split(0) as group:
                ddp.set_process_group(group)
                train(group, ddp, 1)
            held.append(resources())
        assert len(calls) == 8 * 6
        assert_no_more_than(held[1])

    pool.run(rank, ranks=2, backend="shm")
