"""Buckets start during backward, as torch's profiler shows."""

import pytest
import torch
from ddp_oracle import Branches, assert_same_gradients, batch, mean_backward, wrapped_and_plain

ACCUMULATE = "torch::autograd::AccumulateGrad"


def profiled_step(group, ddp, plain, route):
    """Return the events in the order in which they started."""
    ddp.zero_grad(), plain.zero_grad()
    loss = ddp(batch(group.rank), route)
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        loss.backward()
    mean_backward(group, plain, lambda model, rank: model(batch(rank), route))
    assert_same_gradients(group, ddp, plain)
    return sorted(profile.function_events, key=lambda event: event.time_range.start)


def test_a_sync_its_buckets_and_its_waiting_are_events(pool):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=160 / 2**20)
        sync, *parts = (e for e in profiled_step(group, ddp, plain, None) if "ddpffi" in e.name)
        assert all(part.cpu_parent is sync for part in parts)
        return [(event.name, event.concrete_inputs) for event in (sync, *parts)]

    assert pool.run(rank, ranks=2, backend="shm")[0] == [
        ("ddpffi:ddp_sync", [1]),
        ("ddpffi:ddp_wait_for_peers", []),
        ("ddpffi:ddp_bucket", [0, 160]),
        ("ddpffi:ddp_bucket", [1, 80]),
    ]


def arrivals_before_each_start(events):
    names = [event.name for event in events]
    assert "ddpffi:ddp_bucket" not in names, "a bucket was reduced after backward"
    starts = [place for place, name in enumerate(names) if name == "ddpffi:ddp_start_bucket"]
    return [names[:place].count(ACCUMULATE) for place in starts]


@pytest.mark.parametrize("route", [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]])
def test_each_bucket_starts_when_it_can_in_whatever_order_layers_run(pool, route):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, lambda: Branches(4), bucket_cap_mb=160 / 2**20)
        profiled_step(group, ddp, plain, route)
        return arrivals_before_each_start(profiled_step(group, ddp, plain, route))

    assert pool.run(rank, ranks=2, backend="gloo") == [[4, 8]] * 2


@pytest.mark.parametrize(("how", "steps"), [("frozen", 1), ("unused", 5)])
def test_a_layer_that_drops_out_does_not_hold_up_the_buckets(pool, how, steps):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, lambda: Branches(4), bucket_cap_mb=160 / 2**20)
        profiled_step(group, ddp, plain, None)
        for model in (ddp.module, plain):
            model.layers[3].requires_grad_(how != "frozen")
        for _ in range(steps):
            events = profiled_step(group, ddp, plain, None if how == "frozen" else [0, 1, 2])
        return arrivals_before_each_start(events)

    assert pool.run(rank, ranks=2, backend="gloo") == [[2, 6]] * 2


def test_a_hook_sees_buckets_in_the_order_of_declaration(pool):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=80 / 2**20)
        profiled_step(group, ddp, plain, [2, 0, 1])
        seen = {}
        ddp.register_comm_hook(seen, lambda seen, b: seen.update({b.index(): b.parameters()[1]}))
        ddp(batch(0), [2, 0, 1]).backward()
        assert all(seen[index] is ddp.module.layers[2 - index].weight for index in range(3))

    pool.run(rank, ranks=2, backend="gloo")
