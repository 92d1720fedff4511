"""The hooks that send 8 or 4 bits of each gradient between hosts."""

import math

import numpy as np
import pytest
import torch
from topologies import hosts_or_skip, run_on_hosts

import ddpffi
from ddpffi import comm_hooks

# Each hook's highest code.
TOP = {comm_hooks.int8_compress_hook: 127, comm_hooks.int4_compress_hook: 7}
each_hook = pytest.mark.parametrize("hook", TOP, ids=["int8", "int4"])
SIZES = (1, 63, 1000, 4099)
# This gives most parameters a bucket of their own, and those overlap with backward.
SMALL_BUCKETS = 0.001


@pytest.fixture(scope="module")
def hosts():
    with hosts_or_skip(2) as made:
        yield made


class Weights(torch.nn.Module):
    """Its gradients are the tensors that it is given. None leaves a parameter unused."""

    def __init__(self, sizes, dtype):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(size, dtype=dtype) for size in sizes)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((weight * given).sum() for weight, given in pairs if given is not None)


def wrap(group, hook, sizes=SIZES, cap=SMALL_BUCKETS, dtype=torch.float32):
    model = Weights(sizes, dtype)
    ddp = ddpffi.DistributedDataParallel(model, process_group=group, bucket_cap_mb=cap)
    ddp.register_comm_hook(None, hook)
    return ddp


def drawn(rank, seed=0, sizes=SIZES):
    """Return gradients between -1 and 1."""
    generator = np.random.default_rng([rank, seed])
    return [torch.from_numpy(generator.uniform(-1, 1, size)).float() for size in sizes]


def exact_mean(ranks, seed=0, sizes=SIZES):
    return sum(torch.cat(drawn(rank, seed, sizes)).double() for rank in range(ranks)) / ranks


def step(ddp, gradients):
    ddp.zero_grad()
    ddp(gradients).backward()
    return torch.cat([each.grad for each in ddp.parameters() if each.grad is not None])


def bound(hook):
    """How much a mean can have in its feedback: half a code of the parts, and of their sum."""
    return 1.25 / TOP[hook]


def largest_error(found, expected):
    return float((found - expected).abs().max())


@each_hook
@pytest.mark.parametrize(
    ("topology", "backend", "cap", "sizes"),
    [
        ((0, 1), "auto", 25, SIZES),
        ((0, 1, 2), "auto", SMALL_BUCKETS, SIZES),
        ((2, 0, 1, 1, 2), "auto", SMALL_BUCKETS, SIZES),
        ((0, 0, 1), "gloo", SMALL_BUCKETS, SIZES),
        ((0, 1, 0), "auto", 25, (600_011,)),
    ],
    ids=str,
)
def test_errors_do_not_add_up_and_all_ranks_get_the_same_bits(
    on_hosts, hook, topology, backend, cap, sizes
):
    steps = 12

    def train(group):
        ddp = wrap(group, hook, sizes, cap)
        # The buckets are laid out anew in the first step, and then keep their feedback.
        return torch.stack([step(ddp, drawn(group.rank, 0, sizes)) for _ in range(steps)])

    first, *others = on_hosts(train, topology=topology, backend=backend)
    assert all(torch.equal(first, other) for other in others)
    exact = exact_mean(len(topology), 0, sizes)
    assert 0.2 / TOP[hook] < largest_error(first[0], exact) < bound(hook)
    # Without feedback, the same gradients would have the same error in every step.
    assert largest_error(first.sum(0), steps * exact) < bound(hook)


@each_hook
def test_ranks_of_one_host_average_exactly(threads, backend, hook):
    def train(group):
        found = step(wrap(group, hook, dtype=torch.float64), drawn(group.rank))
        return largest_error(found, exact_mean(3))

    assert max(threads(train, ranks=3, backend=backend)) < 1e-15


@pytest.mark.parametrize(("hook", "most"), [*zip(TOP, [0.28, 0.15], strict=True)], ids=["8", "4"])
@pytest.mark.parametrize("topology", [(0, 1), (0, 0, 1, 1)], ids=str)
def test_few_bytes_cross_between_hosts(hosts, hook, most, topology):
    def sent_with(hook):
        def train(group):
            ddp = wrap(group, hook, [1 << 20], 25)
            group.barrier()
            before = hosts[0].sent_bytes()
            group.barrier()
            step(ddp, drawn(group.rank, 0, [1 << 20]))
            group.barrier()
            return hosts[0].sent_bytes() - before

        return run_on_hosts(hosts, train, topology=topology)[0]

    assert sent_with(hook) < most * min(sent_with(comm_hooks.allreduce_hook), 1.02 * (4 << 20))


@each_hook
@pytest.mark.parametrize("topology", [(0, 1, 2), (0, 1, 1)], ids=str)
def test_nan_and_infinity_come_through_and_are_then_forgotten(on_hosts, hook, topology):
    special = {5: math.nan, 6: math.inf, 700: -math.inf}

    def train(group):
        ddp = wrap(group, hook)
        for _ in range(2):
            step(ddp, drawn(group.rank))
        blown_up = [each * 1e30 for each in drawn(group.rank)]
        for rank, (index, value) in enumerate(special.items()):
            if group.rank == rank:
                blown_up[2][index] = value
        return step(ddp, blown_up)[64:1064], step(ddp, drawn(group.rank))

    for spoiled, next_one in on_hosts(train, topology=topology):
        found = {index: str(float(spoiled[index])) for index in range(1000)}
        assert {i: text for i, text in found.items() if "n" in text} == {
            index: str(value) for index, value in special.items()
        }
        assert largest_error(next_one, exact_mean(3)) < bound(hook)


@each_hook
def test_a_grad_scaler_skips_the_step_in_which_one_rank_overflows(on_hosts, hook):
    def train(group):
        ddp = wrap(group, hook)
        optimizer, scaler = torch.optim.SGD(ddp.parameters(), 1), torch.amp.GradScaler("cpu")
        for seed in range(3):
            size = 1e38 if (group.rank, seed) == (1, 1) else 1
            ddp.zero_grad()
            scaler.scale(ddp([each * size for each in drawn(group.rank, seed)])).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), torch.cat(list(ddp.parameters())).detach()

    for scale, weights in on_hosts(train, topology=(0, 1)):
        assert scale == 2**15
        assert largest_error(-weights, exact_mean(2, 0) + exact_mean(2, 2)) < 2 * bound(hook)


@each_hook
@pytest.mark.parametrize("cap", [SMALL_BUCKETS, 25])
def test_unused_parameters_accumulation_and_late_changes_lose_no_error(on_hosts, hook, cap):
    turns = 8

    def train(group):
        ddp = wrap(group, hook, cap=cap)
        total = [torch.zeros(size) for size in SIZES]
        mine = drawn(group.rank)
        halves = [each / 2 for each in mine]

        def note():
            for part, weight in zip(total, ddp.parameters(), strict=True):
                part += 0 if weight.grad is None else weight.grad
            ddp.zero_grad()

        def double_the_last_gradient(_):
            ddp.module.weights[-1].grad.mul_(2)

        for _ in range(turns):
            ddp(mine).backward()
            note()
            with ddp.no_sync():
                ddp(halves).backward()
            ddp(halves).backward()
            note()
            # A gradient that changes after its bucket has left makes that bucket travel again.
            handle = ddp.module.weights[0].register_hook(double_the_last_gradient)
            ddp([*mine[:3], halves[3]]).backward()
            handle.remove()
            note()
            ddp([*mine[:2], None, mine[3]]).backward()
            assert ddp.module.weights[2].grad is None
            note()
        return torch.cat(total)

    uses = torch.cat([torch.full((size,), 3 if size == 1000 else 4) for size in SIZES])
    for total in on_hosts(train, topology=(0, 1, 2)):
        assert largest_error(total, turns * uses * exact_mean(3)) < bound(hook)


@each_hook
def test_survivors_go_on_with_the_hook(on_hosts, hook):
    def train(group):
        ddp = wrap(group, hook)
        for _ in range(3):
            step(ddp, [each * 1000 for each in drawn(group.rank)])
        group.barrier()
        if group.rank == 2:
            return group.close()
        with pytest.raises(ddpffi.PeerLostError):
            step(ddp, drawn(group.rank))
        with group.shrink() as rest:
            ddp.set_process_group(rest)
            return step(ddp, drawn(group.rank))

    first, second, _ = on_hosts(train, topology=(0, 1, 2))
    assert torch.equal(first, second)
    assert 0.2 / TOP[hook] < largest_error(first, exact_mean(2)) < bound(hook)


@each_hook
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_plain_memory_of_each_dtype(on_hosts, hook, dtype):
    def train(group):
        gradient = torch.cat(drawn(group.rank)).numpy().astype(dtype)
        parameters = {"w": np.zeros_like(gradient)}
        with ddpffi.ArrayDataParallel(parameters, {"w": gradient}, process_group=group) as ddp:
            ddp.register_comm_hook(None, hook)
            ddp.mark_ready("w")
            ddp.sync()
        return largest_error(torch.from_numpy(gradient), exact_mean(2))

    least, most = (0, 1e-6) if dtype == "complex64" else (0.2 / TOP[hook], bound(hook))
    assert all(least < error < most for error in on_hosts(train, topology=(0, 1)))


@each_hook
def test_the_largest_and_smallest_floats(on_hosts, hook):
    values = [np.finfo("f").max, 1e-45, 0.0]

    def train(group):
        ddp = wrap(group, hook, [64] * 3)
        # The first value is on one rank only, or its sum would overflow.
        mine = [torch.full((64,), float(value)) for value in values]
        return step(ddp, [mine[0] * group.rank, *mine[1:]]).view(3, 64)[:, 0].tolist()

    expected = pytest.approx([float(values[0]) / 2, 0, 0], rel=1e-5, abs=1e-37)
    assert on_hosts(train, topology=(0, 1)) == [expected] * 2


def test_ranks_with_different_hooks_are_told_so(on_hosts):
    def train(group):
        with pytest.raises(ddpffi.MismatchError, match="different communication hooks"):
            step(wrap(group, list(TOP)[group.rank]), drawn(group.rank))

    on_hosts(train, topology=(0, 1))


@each_hook
def test_calling_the_hook_says_how_to_register_it(hook):
    with pytest.raises(ddpffi.UnsupportedError, match="pass it as it is to register_comm_hook"):
        hook(None, None)
