"""Communication hooks."""

import gc
import threading
import weakref

import pytest
import torch
from ddp_oracle import BUCKET_CAPS, assert_same_gradients, batch, mean_backward, wrapped_and_plain
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import ddpffi
from ddpffi import ReduceOp, comm_hooks


def train_and_compare(group, ddp, plain, steps=2):
    for step in range(steps):
        ddp.zero_grad(), plain.zero_grad()
        ddp(batch(group.rank, step)).backward()
        mean_backward(group, plain, lambda model, rank, step=step: model(batch(rank, step)))
        assert_same_gradients(group, ddp, plain)


def train_without_and_with(group, hook, cap):
    ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap)
    train_and_compare(group, ddp, plain)
    ddp.register_comm_hook(group, hook)
    train_and_compare(group, ddp, plain)


def the_stock_way(group, bucket):
    work = group.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0] / group.size)


def in_two_stages(group, bucket):
    def second(done):
        return group.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    work = group.all_reduce(bucket.buffer() / group.size**2, async_op=True)
    return work.get_future().then(second)


def returning_work(group, bucket):
    return group.all_reduce(bucket.buffer().double(), ReduceOp.AVG, async_op=True)


def returning_an_array(group, bucket):
    values = bucket.buffer().numpy() / group.size
    group.all_reduce(values)
    return values


def in_place_on_each_gradient(group, bucket):
    group.all_reduce_coalesced(bucket.gradients(), ReduceOp.AVG)


def around_a_builtin(group, bucket):
    return comm_hooks.allreduce_hook(group, bucket)


@pytest.mark.parametrize("cap", BUCKET_CAPS)
@pytest.mark.parametrize(
    "hook",
    [
        the_stock_way,
        in_two_stages,
        returning_work,
        in_place_on_each_gradient,
        around_a_builtin,
    ],
)
def test_a_hooks_result_becomes_the_gradients(on_any_device, cap, hook):
    on_any_device(train_without_and_with, hook, cap, ranks=2)


@pytest.mark.parametrize("cap", BUCKET_CAPS)
def test_on_the_cpu_that_result_may_be_an_array(pool, backend, cap):
    pool.run(train_without_and_with, returning_an_array, cap, ranks=2, backend=backend)


def test_a_bucket_shows_local_gradients_with_their_parameters(on_any_device):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=160 / 2**20)
        plain(batch(group.rank)).backward()
        local = dict(zip(ddp.parameters(), (p.grad for p in plain.parameters()), strict=True))
        seen, buckets = [], []

        def hook(state, bucket):
            expected = [local.pop(parameter) for parameter in bucket.parameters()]
            torch.testing.assert_close(bucket.gradients(), expected)
            assert torch.equal(
                bucket.buffer(), torch.cat([g.flatten() for g in bucket.gradients()])
            )
            state.append((bucket.index(), bucket.is_last(), bucket.buffer().nbytes))
            buckets.append(bucket)
            return torch.full_like(bucket.buffer(), 7)

        ddp.register_comm_hook(seen, hook)
        ddp(batch(group.rank)).backward()
        assert not local
        assert all((p.grad == 7).all() for p in ddp.parameters())
        with pytest.raises(ddpffi.ClosedError):
            buckets[0].buffer()
        return seen

    assert on_any_device(rank, ranks=2) == [[(0, False, 160), (1, True, 80)]] * 2


@pytest.mark.parametrize("cap", BUCKET_CAPS)
@pytest.mark.parametrize(
    ("hook", "dtype"),
    [
        (comm_hooks.allreduce_hook, torch.float32),
        (comm_hooks.fp16_compress_hook, torch.float16),
        (comm_hooks.bf16_compress_hook, torch.bfloat16),
        (default_hooks.fp16_compress_hook, torch.float16),
        (lambda group, bucket: comm_hooks.bf16_compress_hook(group, bucket), torch.bfloat16),
        (comm_hooks.noop_hook, None),
    ],
)
def test_builtin_hooks(on_any_device, cap, hook, dtype):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap)
        ddp.register_comm_hook(group, hook)
        local = [torch.autograd.grad(plain(batch(r)), list(plain.parameters())) for r in range(2)]
        expected = local[group.rank]
        if dtype is not None:
            sent = [[grad.to(dtype).float() for grad in grads] for grads in local]
            expected = [((a + b) / 2).to(dtype).float() for a, b in zip(*sent, strict=True)]
        for _ in range(3):
            ddp.zero_grad()
            ddp(batch(group.rank)).backward()
            assert all(map(torch.equal, (p.grad for p in ddp.parameters()), expected))

    on_any_device(rank, ranks=2)


def test_a_buckets_index_does_not_depend_on_which_others_have_gradients(pool, backend):
    def rank(group):
        ddp, _ = wrapped_and_plain(group, bucket_cap_mb=1e-6)
        seen = {}
        ddp.register_comm_hook(
            seen, lambda seen, bucket: seen.update({bucket.parameters()[0]: bucket.index()})
        )
        ddp(batch(0)).backward()
        with_all = dict(seen)
        ddp.zero_grad()
        ddp(batch(0), [0]).backward()
        assert seen == with_all
        assert sorted(seen.values()) == list(range(6))

    pool.run(rank, ranks=2, backend=backend)


def test_stocks_compression_reaches_the_wire_on_any_group(pool, backend):
    def rank(group):
        def inner(group, bucket):
            assert bucket.buffer().dtype == torch.float16
            return the_stock_way(group, bucket)

        ddp, plain = wrapped_and_plain(group)
        mean_backward(group, plain, lambda model, rank: model(batch(rank)))
        with group.split(0) as other:
            for hook in (
                default_hooks.fp16_compress_wrapper(inner),
                default_hooks.fp16_compress_hook,
            ):
                ddp.zero_grad()
                ddp.register_comm_hook(other, hook)
                ddp(batch(group.rank)).backward()
                assert_same_gradients(group, ddp, plain, rtol=2e-3, atol=1e-4)

    pool.run(rank, ranks=2, backend=backend)


@pytest.mark.parametrize(
    "wrong",
    [lambda group, bucket: group.all_reduce("text"), lambda group, bucket: torch.ones(3)],
    ids=["refused call", "unfit result"],
)
def test_ranks_stay_in_step_after_an_invalid_hook_on_one(pool, backend, wrong):
    def rank(group):
        ddp, plain = wrapped_and_plain(group)
        ddp.register_comm_hook(group, wrong if group.rank else the_stock_way)
        with pytest.raises((TypeError, ValueError), match=r"not str|60 elements"):
            ddp(batch(0)).backward()
        ddp.register_comm_hook(group, the_stock_way)
        train_and_compare(group, ddp, plain)

    pool.run(rank, ranks=2, backend=backend)


def raising(group, bucket):
    raise KeyError("mine")


def raising_in_then(group, bucket):
    return group.barrier(async_op=True).get_future().then(lambda _: raising(group, bucket))


def mismatched(group, bucket):
    return (
        group.all_reduce(torch.ones(1 + group.rank), async_op=True)
        .get_future()
        .then(lambda done: done.value())
    )


@pytest.mark.parametrize(
    ("hook", "kind", "words"),
    [
        (raising, KeyError, "mine"),
        (raising_in_then, KeyError, "mine"),
        (mismatched, ddpffi.MismatchError, r"float32\[2\]"),
        (lambda group, bucket: torch.ones(3), ddpffi.InvalidArgumentError, "60 elements"),
        (lambda group, bucket: "text", TypeError, "not str"),
    ],
)
def test_a_hooks_failure_comes_out_of_backward_and_sync(pool, backend, hook, kind, words):
    def rank(group):
        ddp, plain = wrapped_and_plain(group)
        ddp.register_comm_hook(group, hook)
        for action in (ddp(batch(0)).backward, ddp.sync):
            with pytest.raises(kind, match=words):
                action()
        ddp.register_comm_hook(group, the_stock_way)
        train_and_compare(group, ddp, plain)

    pool.run(rank, ranks=2, backend=backend)


def test_a_hook_that_fails_on_one_rank_or_is_missing_there_is_named_to_the_others(pool, backend):
    def rank(group):
        ddp, plain = wrapped_and_plain(group)
        if group.rank == 1:
            ddp.register_comm_hook(group, raising)
        with pytest.raises(ddpffi.MismatchError, match="different communication hooks"):
            ddp(batch(0)).backward()
        if group.rank == 0:
            ddp.register_comm_hook(group, the_stock_way)
        with pytest.raises(KeyError if group.rank else ddpffi.MismatchError, match="mine"):
            ddp(batch(0)).backward()
        ddp.register_comm_hook(group, the_stock_way)
        train_and_compare(group, ddp, plain)

    pool.run(rank, ranks=2, backend=backend)


@pytest.mark.parametrize("kind", [ddpffi.MismatchError, ddpffi.SystemCallError, MemoryError])
@pytest.mark.parametrize("after_its_collective", [False, True])
def test_any_failure_of_one_ranks_hook_reaches_the_others_in_that_sync(
    pool, backend, kind, after_its_collective
):
    def rank(group):
        def hook(group, bucket):
            if after_its_collective or group.rank == 0:
                group.all_reduce(bucket.buffer())
            if group.rank == 1:
                raise kind("mine")

        ddp, plain = wrapped_and_plain(group)
        ddp.register_comm_hook(group, hook)
        with pytest.raises(kind if group.rank else ddpffi.MismatchError, match="mine"):
            ddp(batch(0)).backward()
        ddp.register_comm_hook(group, the_stock_way)
        train_and_compare(group, ddp, plain)

    pool.run(rank, ranks=2, backend=backend)


def test_hooks_run_on_ranks_that_have_joined(pool, backend):
    def rank(group):
        ddp, plain = wrapped_and_plain(group)
        ddp.register_comm_hook(group, the_stock_way)
        with ddp.join():
            if group.rank == 1:
                ddp(batch(1)).backward()
                (plain(batch(1)) / 2).backward()
        torch.testing.assert_close(
            [p.grad for p in ddp.parameters()], [p.grad for p in plain.parameters()]
        )

    pool.run(rank, ranks=2, backend=backend)


class State:
    pass


def test_the_state_lives_until_it_is_replaced_or_the_model_is_closed_on_any_thread(pool):
    def rank(group):
        ddp, _ = wrapped_and_plain(group)
        states = []
        for _ in range(2):
            ddp.register_comm_hook(state := State(), lambda state, bucket: None)
            states.append(weakref.ref(state))
        del state
        gc.collect()
        assert [state() is None for state in states] == [True, False]
        closer = threading.Thread(target=ddp.close)
        closer.start(), closer.join()
        assert states[1]() is None

    pool.run(rank, ranks=1)
