"""With gradient_as_bucket_view, gradients exist once, and are right or the sync says why not."""

import contextlib
import io
import re
from pathlib import Path

import pytest
import torch
from c_calls import check
from ddp_oracle import (
    Branches,
    assert_same_gradients,
    batch,
    mean_backward,
    step_and_compare,
    wrapped_and_plain,
)
from gpus import making_gpu_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpffi
from ddpffi import comm_hooks

VIEWS = {"gradient_as_bucket_view": True, "bucket_cap_mb": 160 / 2**20}


def set_weight(ddp, weight):
    check(ddpffi.lib.DDP_set_weight(ddp.handle, weight))


def memory_in_use(device):
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def copies_at_the_end_of_backward(group, views, device):
    # Each weight is too large for malloc to keep once it is freed.
    model = nn.Sequential(*(nn.Linear(3000, 3000, bias=False) for _ in range(3))).to(device)
    size = sum(each.nbytes for each in model.parameters())
    inputs = torch.ones(1, 3000, device=device, requires_grad=True)
    model(inputs).sum().backward()
    model.zero_grad()
    found = []
    options = {"process_group": group, "gradient_as_bucket_view": views}
    with ddpffi.DistributedDataParallel(model, **options) as ddp:
        before = memory_in_use(device)
        for how in ("first", "none", "zeros", "accumulated"):
            ddp.zero_grad(how != "zeros")
            if how == "accumulated":
                with ddp.no_sync():
                    ddp(inputs).sum().backward()
                    found.append(memory_in_use(device))
            # This node is older than the others, so it runs last.
            first = inputs * 1
            first.grad_fn.register_hook(lambda *_: found.append(memory_in_use(device)))
            ddp(first).sum().backward()
    return [round((each - before) / size) for each in found[1:]]


@pytest.mark.parametrize(("views", "copies"), [(False, 2), (True, 1)])
def test_gradients_exist_once_on_the_network(pool, views, copies):
    found = pool.run(copies_at_the_end_of_backward, views, "cpu", ranks=2, backend="gloo")
    assert found == [[copies] * 4] * 2


@pytest.mark.gpu
def test_gradients_exist_once_on_a_gpu(on_gpus):
    assert on_gpus(copies_at_the_end_of_backward, True, "cuda", ranks=2) == [[1] * 4] * 2


def average(group, bucket):
    group.all_reduce(bucket.buffer(), ddpffi.ReduceOp.AVG)
    return bucket.buffer()


def change(model, what):
    layer = model.layers[1]
    if what in ("freeze", "unfreeze"):
        model.layers[0].requires_grad_(what == "unfreeze")
    elif what == "replace":
        layer.weight = nn.Parameter(layer.weight.detach() / 2)
    elif what == "convert":
        model.to(torch.float64 if layer.weight.dtype == torch.float32 else torch.float32)


def routed_loss(model, rank, step, route):
    """Bypasses the wrapper, which so hears of a change only when the buckets have started."""
    x = batch(rank, step, dtype=model.layers[1].weight.dtype).requires_grad_()
    for index, is_nested in [(2, False), *route]:
        layer = model.layers[index]
        x = (checkpoint(layer, x, use_reentrant=True) if is_nested else layer(x)).tanh()
    return x.square().mean()


def irregular_training(group, steps):
    def make():
        model = Branches(4)
        model.layers[0].requires_grad_(False)
        return model

    ddp, plain = wrapped_and_plain(group, make, **VIEWS)
    weights, has_hook = [1] * group.size, False
    for step, (what, new_weights, routes, reset) in enumerate(steps):
        change(ddp.module, what), change(plain, what)
        if what == "hook" and not has_hook:
            ddp.register_comm_hook(group, average)
            has_hook = True
        weights = new_weights if what == "weights" else weights
        set_weight(ddp, weights[group.rank])
        if reset is not None or 0 in weights:
            ddp.zero_grad(reset or 0 in weights), plain.zero_grad(reset or 0 in weights)
        routed_loss(ddp.module, group.rank, step, routes[group.rank]).backward()
        for rank in (rank for rank, weight in enumerate(weights) if weight):
            (routed_loss(plain, rank, step, routes[rank]) * weights[rank] / sum(weights)).backward()
        assert_same_gradients(group, ddp, plain, rtol=1e-5, atol=1e-6)
    ddp.close()


def for_each_rank(strategy):
    return st.lists(strategy, min_size=3, max_size=3)


STEPS = st.lists(
    st.tuples(
        st.sampled_from(
            [None, None, "weights", "weights", "freeze", "unfreeze", "replace", "convert", "hook"]
        ),
        for_each_rank(st.sampled_from([1, 1, 2, 5, 0])).filter(any),
        for_each_rank(st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=5)),
        st.sampled_from([True, False, None]),
    ),
    min_size=4,
    max_size=8,
)


@settings(max_examples=80)
@given(steps=STEPS)
def test_steps_that_differ_from_the_one_before(pool, steps):
    pool.run(irregular_training, steps, ranks=3, backend="gloo")


@pytest.mark.gpu
@settings(max_examples=20)
@given(steps=STEPS)
def test_steps_that_differ_from_the_one_before_on_gpus(on_gpus, steps):
    on_gpus(making_gpu_tensors, irregular_training, steps, ranks=3)


@pytest.mark.parametrize("divides_by_all", [True, False])
def test_uneven_inputs(on_any_device, divides_by_all):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, **VIEWS)
        with ddp.join(divide_by_initial_world_size=divides_by_all):
            for step in range(2 + 2 * group.rank):
                ddp.zero_grad(step % 2 == 0), plain.zero_grad()
                ddp(batch(group.rank, step)).backward()
                active = [each for each in range(3) if step < 2 + 2 * each]
                for each in active:
                    (plain(batch(each, step)) / (3 if divides_by_all else len(active))).backward()
                found, expected = ([p.grad for p in each.parameters()] for each in (ddp, plain))
                torch.testing.assert_close(found, expected)

    on_any_device(rank, ranks=3)


class SometimesSparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rest = nn.Parameter(torch.randn(5, 4)), Branches()

    def forward(self, x, is_sparse):
        rows = torch.tensor([0, 2, 3])
        return self.rest(x * nn.functional.embedding(rows, self.table, sparse=is_sparse))


def test_a_gradient_that_turns_sparse_on_one_rank(on_any_device):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, SometimesSparse, **VIEWS)
        for step in range(4):
            ddp.zero_grad(), plain.zero_grad()
            ddp(batch(group.rank), step == 2 and group.rank == 1).backward()
            mean_backward(group, plain, lambda model, rank: model(batch(rank), False))
            assert_same_gradients(group, ddp, plain)

    on_any_device(rank, ranks=2)


@pytest.mark.parametrize("hook", ["fp16_compress_hook", "bf16_compress_hook"])
def test_a_compressing_hook_with_a_gradient_that_comes_twice(on_any_device, hook):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, lambda: Branches(4), **VIEWS)
        ddp.register_comm_hook(None, getattr(comm_hooks, hook))
        for step in range(5):
            routes = [[(3, True)], [(3, True)] * (1 + step // 3)]
            ddp.zero_grad(step % 2 == 0), plain.zero_grad(step % 2 == 0)
            routed_loss(ddp.module, group.rank, 0, routes[group.rank]).backward()
            mean_backward(group, plain, lambda m, rank, r=routes: routed_loss(m, rank, 0, r[rank]))
            assert_same_gradients(group, ddp, plain, rtol=0.02, atol=1e-3)

    on_any_device(rank, ranks=2)


def test_kept_gradients_stay_the_same_tensors_and_each_is_saved_alone(pool):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, **VIEWS)
        step_and_compare(group, ddp, plain)
        kept = [(each.grad, each.grad.data_ptr()) for each in ddp.parameters()]
        for _ in range(3):
            step_and_compare(group, ddp, plain, set_to_none=False)
            for parameter, (gradient, address) in zip(ddp.parameters(), kept, strict=True):
                assert parameter.grad is gradient and gradient.data_ptr() == address
        torch.save(kept[1][0], saved := io.BytesIO())
        return torch.load(io.BytesIO(saved.getvalue())).untyped_storage().nbytes()

    assert pool.run(rank, ranks=2, backend="gloo") == [16, 16]


@pytest.mark.parametrize("cause", ["only one rank ran a backward", "a weight changed"])
def test_gradients_that_cannot_be_averaged_are_an_error_and_the_next_step_is_right(pool, cause):
    def rank(group):
        def backward(hook):
            (inputs := batch(group.rank).requires_grad_() * 1).register_hook(hook)
            ddp(inputs).backward()

        ddp, plain = wrapped_and_plain(group, **VIEWS)
        step_and_compare(group, ddp, plain)
        if cause == "only one rank ran a backward" and group.rank == 0:
            with pytest.raises(ZeroDivisionError):
                backward(lambda _: 1 // 0)
        ddp.zero_grad()
        weight = 3 if cause == "a weight changed" and group.rank == 0 else 1
        with pytest.raises(ddpffi.UnsupportedError, match="this step's gradients are lost"):
            backward(lambda _: set_weight(ddp, weight))
        set_weight(ddp, 1)
        for _ in range(2):
            step_and_compare(group, ddp, plain)

    pool.run(rank, ranks=2, backend="gloo")


def test_all_ranks_must_choose_it(pool):
    def rank(group):
        with pytest.raises(ddpffi.MismatchError, match="gradient_as_bucket_view"):
            wrapped_and_plain(group, gradient_as_bucket_view=group.rank == 1)

    pool.run(rank, ranks=2)


def test_compiled_autograd_sends_each_bucket_once(pool):
    def rank(group):
        from torch._dynamo import compiled_autograd

        torch._dynamo.reset()
        ddp, plain = wrapped_and_plain(group, **VIEWS)
        step_and_compare(group, ddp, plain)
        for compiles in (True, True, False):
            ddp.zero_grad()
            loss = ddp(batch(group.rank))
            compiling = compiled_autograd._enable(torch.compile(backend="eager"))
            with (
                torch.autograd.profiler.profile() as profile,
                compiling if compiles else contextlib.nullcontext(),
            ):
                loss.backward()
            assert_same_gradients(group, ddp, plain)
            names = [event.name for event in profile.function_events]
            assert names.count("ddpffi:ddp_start_bucket") == 2
            assert "ddpffi:ddp_bucket" not in names

    pool.run(rank, ranks=2, backend="gloo", timeout=280)
