"""Replicas never part in silence, and those that have not parted raise no alarm."""

import copy
import math
import warnings

import pytest
import torch
from ddp_oracle import Branches, batch, divergence_warnings, mean_backward, twins
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ddpffi
from ddpffi import DistributedDataParallel as DDP

MISUSES = [
    "extra backward",
    "skipped step",
    "reload",
    "learning rate",
    "loss scale",
    "step in hook",
]
HARMLESS = ["nothing", "swap and restore", "evaluation", "autograd.grad", "copy", "rounding"]


def stack(widths, transposed):
    layers = [nn.Linear(*pair) for pair in zip([4, *widths], widths, strict=False)]
    for layer in layers if transposed else ():
        layer.weight = nn.Parameter(layer.weight.detach().t().contiguous().t())
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh())))


def loss_of(model, rank, step):
    return (model(batch(rank, step)) - 0.5).square().mean()


def step_now(parameter):
    parameter.data.sub_(parameter.grad, alpha=0.1)
    parameter.grad = None


def interfere(what, ddp, optimizer, start):
    """Do something on one rank, between two steps."""
    if what == "extra backward":
        ddp.module(torch.ones(4)).sum().backward()
    elif what == "reload":
        ddp.load_state_dict(start)
    elif what == "learning rate":
        optimizer.param_groups[0]["lr"] *= 1.1
    elif what == "step in hook":
        next(ddp.parameters()).register_post_accumulate_grad_hook(step_now)
    elif what == "swap and restore":
        current = copy.deepcopy(ddp.state_dict())
        ddp.load_state_dict(start), ddp.load_state_dict(current, assign=False)
    elif what == "evaluation":
        ddp(batch(9))
    elif what == "autograd.grad":
        torch.autograd.grad(ddp(batch(9)).sum(), list(ddp.parameters()))
    elif what == "copy":
        copy.deepcopy(ddp)(batch(9))
    elif what == "rounding":
        for parameter in ddp.parameters():
            parameter.data.nextafter_(torch.tensor(math.inf))


def train_with(group, widths, transposed, cap, kind, what, culprit, when):
    """Return the word that this rank heard and at which step, or else check the weights."""
    ddp, plain = twins(group, lambda: stack(widths, transposed), bucket_cap_mb=cap)
    ours, theirs = (kind(model.parameters(), lr=0.05) for model in (ddp, plain))
    start, is_culprit = copy.deepcopy(ddp.state_dict()), group.rank == culprit % group.size
    with ddp, warnings.catch_warnings():
        warnings.simplefilter("error", ddpffi.DivergenceWarning)
        try:
            for step in range(when + 4):
                now = what if is_culprit and step == when else "nothing"
                interfere(now, ddp, ours, start)
                ours.zero_grad(), theirs.zero_grad()
                loss_of(ddp, group.rank, step).backward()
                for parameter in ddp.parameters() if now == "loss scale" else ():
                    parameter.grad /= 2
                if now != "skipped step":
                    ours.step()
                mean_backward(group, plain, lambda model, rank, s=step: loss_of(model, rank, s))
                theirs.step()
        except (ddpffi.DivergenceWarning, ddpffi.UnsupportedError) as word:
            return str(word), step
    torch.testing.assert_close(list(ddp.parameters()), list(plain.parameters()), atol=1e-4, rtol=0)
    return None, None


@settings(max_examples=40)
@given(
    ranks=st.integers(2, 4),
    widths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    transposed=st.booleans(),
    cap=st.sampled_from([None, 1e-6]),
    kind=st.sampled_from([torch.optim.SGD, torch.optim.Adam]),
    what=st.sampled_from(MISUSES + HARMLESS),
    culprit=st.integers(0, 3),
    when=st.integers(1, 3),
)
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_the_outcome_is_the_right_weights_or_a_word(
    pool, transport, ranks, widths, transposed, cap, kind, what, culprit, when
):
    arguments = widths, transposed, cap, kind, what, culprit, when
    words, steps = zip(
        *pool.run(train_with, *arguments, ranks=ranks, backend=transport), strict=True
    )
    assert len(set(words)) == 1
    assert (words[0] is None) == (what in HARMLESS)
    if what in MISUSES:
        assert f"rank {culprit % ranks}" in words[0]
        assert max(steps) <= when + 2


def steps(ddp, group, count=2, dtype=torch.float32):
    for step in range(count):
        ddp.zero_grad()
        ddp(batch(group.rank, step, dtype=dtype)).real.sum().backward()


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
)
def test_one_warning_names_the_parameter_the_ranks_and_the_sync(pool, dtype):
    def rank(group):
        ddp, _ = twins(group, lambda: nn.Sequential(*(nn.Linear(4, 4, dtype=dtype) for _ in "ab")))
        with divergence_warnings() as found:
            steps(ddp, group, 3, dtype)
            if group.rank == 1:
                ddp.module[1].bias.data += 0.25
            steps(ddp, group, 3, dtype)
        return [(str(each.message), each.filename) for each in found]

    for ((message, filename),) in pool.run(rank, ranks=3):
        assert filename == __file__
        for words in ("sync 4", "of 1.bias", "on rank 0 and rank 2, ", "on rank 1", "checkpoint"):
            assert words in message


@pytest.mark.parametrize("cap", [None, 1e-6])
def test_raising_leaves_the_gradients_local_and_the_group_working(pool, backend, cap):
    def rank(group):
        ddp, plain = twins(group, bucket_cap_mb=cap, on_divergence=" Raise")
        steps(ddp, group)
        if group.rank == 2:
            for model in (ddp.module, plain):
                model.layers[0].weight.data.mul_(1.001)
        ddp.zero_grad()
        with pytest.raises(ddpffi.MismatchError, match=r"layers\.0\.weight") as caught:
            ddp(batch(group.rank)).backward()
        assert caught.value.ranks == (2,)
        plain(batch(group.rank)).backward()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ddp, plain)))
        group.broadcast(ddp.module.layers[0].weight.data, 0)
        steps(ddp, group)

    pool.run(rank, ranks=3, backend=backend)


def test_a_warning_that_is_an_error_comes_out_of_sync_too(pool):
    def rank(group):
        ddp, _ = twins(group, init_sync=False)
        with warnings.catch_warnings(), pytest.raises(ddpffi.DivergenceWarning):
            warnings.simplefilter("error")
            ddp.sync()
        group.barrier()

    pool.run(rank, ranks=2)


@pytest.mark.parametrize(
    ("hook", "choice", "warned"),
    [
        (None, "ignore", 0),
        (ddpffi.comm_hooks.fp16_compress_hook, None, 1),
        (ddpffi.comm_hooks.noop_hook, None, 0),
        (lambda state, bucket: None, None, 0),
        (lambda state, bucket: None, "warn", 1),
    ],
)
def test_replicas_may_differ_on_purpose(pool, hook, choice, warned):
    def rank(group):
        ddp, _ = twins(group, init_sync=False, on_divergence=choice)
        if hook:
            ddp.register_comm_hook(None, hook)
        with divergence_warnings() as found:
            steps(ddp, group)
        return len(found)

    assert pool.run(rank, ranks=2) == [warned] * 2


def test_a_few_elements_that_part_are_found_in_time(pool):
    def rank(group):
        ddp, _ = twins(group, lambda: nn.Linear(4, 100, bias=False))
        ddp.module.weight.data[37, 2] += group.rank
        with divergence_warnings() as found:
            steps(ddp, group, 100)
        return str(found[0].message)

    assert all("element 150 of weight" in message for message in pool.run(rank, ranks=2))


def test_what_is_no_divergence(pool):
    def rank(group):
        model = Branches()
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["layers.0.bias"])
        ddp = DDP(model, process_group=group, on_divergence="raise")
        model.layers[0].bias.data += group.rank
        model.unused = nn.Parameter(torch.tensor([math.nan, math.inf, 0.0 * (-1) ** group.rank]))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ddp.join():
            for _ in range(1 + 2 * min(group.rank, 1)):
                steps(ddp, group, 1), optimizer.step()
        # A processor that rounds every step the other way.
        for _ in range(200):
            steps(ddp, group, 1), optimizer.step()
            if group.rank == 1:
                model.layers[1].weight.data.nextafter_(torch.tensor(math.inf))

    pool.run(rank, ranks=3)


def test_a_loss_scale_that_differs_after_a_join_is_found(pool):
    def rank(group):
        ddp, _ = twins(group)
        optimizer = torch.optim.SGD(ddp.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=1)

        def train(count):
            for step in range(count):
                optimizer.zero_grad()
                scaler.scale(ddp(batch(group.rank, step))).backward()
                scaler.step(optimizer), scaler.update()

        with divergence_warnings() as inside, ddp.join():
            train(1 + group.rank)
        with divergence_warnings() as after:
            train(2)
        return len(inside), len(after)

    assert pool.run(rank, ranks=2) == [(0, 1)] * 2


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_torchs_optimizer_in_backward_is_refused(pool, wrapped_first):
    def rank(group):
        from torch.distributed.optim import _apply_optimizer_in_backward

        model = Branches()
        ddp = wrapped_first and DDP(model, process_group=group)
        _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
        with pytest.raises(ddpffi.UnsupportedError, match="step after backward"):
            ddp(batch(0)).backward() if ddp else DDP(model, process_group=group)
        group.barrier()

    pool.run(rank, ranks=2)
