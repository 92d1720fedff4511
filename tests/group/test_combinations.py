"""Properties of features that are used together, on any placement of the ranks and with faults."""

import copy

import pytest
import torch
from fault_support import error_of
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ddpffi
from ddpffi import comm_hooks
from ddpffi.testing import strategies

HOSTS = st.sampled_from([(0, 0, 0, 0), (0, 0, 1, 1), (0, 1, 2, 3)])
# One size travels with its request, and the other does not.
COUNTS = st.sampled_from([1, 70_000])
examples = pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.slow)])


def holds(examples, *drawn):
    """Check the decorated property at once."""
    return lambda check: settings(max_examples=examples)(given(*drawn)(check))()


def averaging_hook(model, bucket):
    work = model.group.all_reduce(bucket.buffer(), ddpffi.ReduceOp.AVG, async_op=True)
    return work.get_future().then(lambda _: bucket.buffer())


# Each hook, and its greatest error as a share of the largest gradient.
HOOKS = {
    None: 1e-6,
    averaging_hook: 1e-6,
    comm_hooks.fp16_compress_hook: 2e-3,
    comm_hooks.bf16_compress_hook: 2e-2,
    comm_hooks.int8_compress_hook: 4e-2,
}


def gradients(model, *ranks):
    """Return the gradients of the mean of these ranks' losses."""
    model.zero_grad()
    for rank in ranks:
        inputs = torch.randn(3, 4, generator=torch.Generator().manual_seed(rank))
        (model(inputs).square().mean() / len(ranks)).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def sync_through_a_shrink(whole, hook, cap):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    plain, rank, group, ddp = copy.deepcopy(net), whole.rank, whole, None
    while True:
        try:
            if ddp is None:
                ddp = ddpffi.DistributedDataParallel(net, process_group=group, bucket_cap_mb=cap)
                hook and ddp.register_comm_hook(ddp if hook is averaging_hook else None, hook)
            for _ in range(3):
                found, expected = gradients(ddp, rank), gradients(plain, *group.global_ranks)
                assert (found - expected).abs().max() <= HOOKS[hook] * expected.abs().max()
            # So that the fault strikes before any rank ends.
            for _ in range(20):
                group.barrier()
            with ddp, group:
                return group.global_ranks, found.tolist()
        except ddpffi.PeerLostError:
            with group:
                shrunk = group.shrink()
            group = shrunk
            # A loss while wrapping may leave only some ranks with a wrapper.
            wrapped = torch.tensor(int(ddp is not None))
            group.all_reduce(wrapped, ddpffi.ReduceOp.MIN)
            if wrapped:
                ddp.set_process_group(group)
            elif ddp is not None:
                ddp = ddp.close()


@examples
def test_ddp_with_any_hook_goes_on_through_a_shrink(on_hosts, examples):
    faults = strategies.faults(4, 20, kinds=["kill"])

    @holds(examples, st.sampled_from(list(HOOKS)), st.sampled_from([25, 1e-6]), HOSTS, faults)
    def _(hook, cap, hosts, fault):
        results = on_hosts(sync_through_a_shrink, hook, cap, topology=hosts, faults=[fault])
        assert results.pop(fault.rank) is None
        survivors = [rank for rank in range(4) if rank != fault.rank]
        assert results == [(survivors, results[0][1])] * 3


@st.composite
def steps(draw):
    """Draw a sum over some ranks, or a message between two of them."""
    members = draw(st.sampled_from([(0, 1, 2, 3), (3, 1), (0, 2, 3)]))
    ends = draw(st.none() | st.permutations(members).map(lambda ranks: tuple(ranks[:2])))
    return members, ends, draw(COUNTS), draw(st.booleans())


def start(groups, rank, number, step):
    """Start this rank's part of a step. Return its work, its tensor and the value that it gets."""
    members, ends, count, _ = step
    group, tensor = groups[members], torch.full((count,), 10.0 * number + rank)
    if ends is None:
        return (
            group.all_reduce(tensor, async_op=True),
            tensor,
            sum(10 * number + r for r in members),
        )
    # All messages have one tag, so only their order matches them.
    call, peer = (group.isend, ends[1]) if rank == ends[0] else (group.irecv, ends[0])
    return call(tensor, members.index(peer)), tensor, 10 * number + ends[0]


def play(whole, script, ending):
    """Return the steps whose result was right, and whether the script or a close has raised."""
    all_members = sorted({members for members, *_ in script})
    groups, started, errors = {}, {}, []
    try:
        for members in all_members:
            groups[members] = whole.new_group(members)
        for number, step in enumerate(script):
            if whole.rank in (step[1] or step[0]):
                started[number] = start(groups, whole.rank, number, step)
                if step[3]:
                    started[number][0].wait()
        if ending == "wait":
            for work, *_ in reversed(started.values()):
                work.wait()
    except ddpffi.Error as error:
        errors.append(error)
        for group in filter(None, groups.values()):
            group.abort()
    if ending == "close":
        # A close cancels the receives that no send has come for.
        error_of(whole.barrier)
    errors += [error_of(group.close) for group in groups.values() if group]
    assert all(isinstance(error, ddpffi.Error) for error in filter(None, errors)), errors
    assert all(work.is_completed() for work, *_ in started.values())
    right = [number for number, (work, *_) in started.items() if work.is_success()]
    for number in right:
        assert started[number][1].unique().tolist() == [started[number][2]]
    return right, any(errors)


def parts_of(script, rank):
    return [number for number, step in enumerate(script) if rank in (step[1] or step[0])]


SCRIPTS = st.lists(steps(), min_size=1, max_size=8)


@examples
@pytest.mark.parametrize("ending", ["wait", "close"])
def test_messages_beside_collectives_and_subgroups_all_arrive(on_hosts, examples, ending):
    @holds(examples, SCRIPTS, HOSTS, st.lists(strategies.faults(4, 8, kinds=["delay"]), max_size=1))
    def _(script, hosts, faults):
        results = on_hosts(play, script, ending, topology=hosts, faults=faults)
        assert results == [(parts_of(script, rank), False) for rank in range(4)]


@examples
def test_a_close_with_work_pending_hides_no_loss(on_hosts, examples):
    @holds(examples, SCRIPTS, HOSTS, strategies.faults(4, 6, kinds=["kill"]))
    def _(script, hosts, fault):
        results = on_hosts(play, script, "close", topology=hosts, faults=[fault])
        for rank, result in enumerate(results):
            right, has_failed = result or (parts_of(script, rank), False)
            # A receive that no message came for has lost nothing.
            missing = set(parts_of(script, rank)) - set(right)
            lost = [n for n in missing if script[n][1] is None or script[n][1][0] == rank]
            assert has_failed or not lost
