"""Replicas never part in silence, and those that have not parted raise no alarm."""

import copy
import itertools
import math
import warnings
from pathlib import Path

import pytest
import torch
from ddp_oracle import Branches, batch, divergence_warnings, mean_backward, wrapped_and_plain
from fault_support import error_of
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import RUN, run, write_script
from torch import nn
from torch.distributed.algorithms.join import Join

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
    ddp, plain = wrapped_and_plain(group, lambda: stack(widths, transposed), bucket_cap_mb=cap)
    ours, theirs = (kind(model.parameters(), lr=0.05) for model in (ddp, plain))
    start, is_culprit = copy.deepcopy(ddp.state_dict()), group.rank == culprit % group.size
    with ddp:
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
        except (ddpffi.MismatchError, ddpffi.UnsupportedError) as word:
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
        ddp, _ = wrapped_and_plain(
            group,
            lambda: nn.Sequential(*(nn.Linear(4, 4, dtype=dtype) for _ in "ab")),
            on_divergence="warn",
        )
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
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap, on_divergence=" Raise")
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
        ddp, _ = wrapped_and_plain(group, init_sync=False, on_divergence="warn")
        with warnings.catch_warnings(), pytest.raises(ddpffi.DivergenceWarning):
            warnings.simplefilter("error")
            ddp.sync()
        group.barrier()

    pool.run(rank, ranks=2)


@pytest.mark.parametrize(
    ("hook", "choice", "outcome"),
    [
        (None, None, "error"),
        (None, "ignore", 0),
        (ddpffi.comm_hooks.fp16_compress_hook, None, "error"),
        (ddpffi.comm_hooks.noop_hook, None, 0),
        (ddpffi.comm_hooks.noop_hook, "raise", "error"),
        (lambda state, bucket: None, None, "error"),
        (lambda state, bucket: None, "warn", 1),
    ],
)
def test_replicas_may_differ_only_on_purpose(pool, hook, choice, outcome):
    def rank(group):
        ddp, _ = wrapped_and_plain(group, init_sync=False, on_divergence=choice)
        if hook:
            ddp.register_comm_hook(None, hook)
        with divergence_warnings() as found:
            error = error_of(steps, ddp, group)
        return "error" if isinstance(error, ddpffi.MismatchError) else error or len(found)

    assert pool.run(rank, ranks=2) == [outcome] * 2


def test_a_few_elements_that_part_are_found_in_time(pool):
    def rank(group):
        ddp, _ = wrapped_and_plain(group, lambda: nn.Linear(4, 100, bias=False))
        ddp.module.weight.data[37, 2] += group.rank
        with pytest.raises(ddpffi.MismatchError, match="element 150 of weight"):
            steps(ddp, group, 200)

    pool.run(rank, ranks=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_one_element_that_differs_in_a_new_parameter_is_found_at_once(pool, backend, dtype):
    def rank(group):
        ddp, _ = wrapped_and_plain(group, lambda: nn.Linear(4, 1, bias=False, dtype=dtype))
        steps(ddp, group, dtype=dtype)
        weight = torch.ones(10_000, 4, dtype=dtype)
        ddp.module.weight = nn.Parameter(weight.clone())
        steps(ddp, group, dtype=dtype)
        weight[9_000, 1] += (group.rank == 2) * (1j if dtype.is_complex else 1)
        ddp.module.weight = nn.Parameter(weight)
        with pytest.raises(
            ddpffi.MismatchError, match=r"element 36001 of weight.*replaced"
        ) as caught:
            steps(ddp, group, 1, dtype)
        ddp.set_process_group(group)
        steps(ddp, group, dtype=dtype)
        return caught.value.ranks

    assert pool.run(rank, ranks=3, backend=backend) == [(2,)] * 3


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


@pytest.mark.parametrize("counts", [(1, 3), (4, 0), (2, 2)])
@pytest.mark.parametrize("stocks_join", [False, True])
def test_optimizers_schedulers_and_the_loss_scale_follow_a_join(pool, counts, stocks_join):
    def rank(group):
        ddp, plain = wrapped_and_plain(group)
        ours, theirs = (torch.optim.Adam(model.parameters(), 0.05) for model in (ddp, plain))
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (ours, theirs)]
        scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=1)
        for epoch in range(3):
            with Join([ddp]) if stocks_join else ddp.join():
                for step in range(counts[group.rank]):
                    ours.zero_grad()
                    scaler.scale(ddp(batch(group.rank, 9 * epoch + step))).backward()
                    scaler.step(ours), scaler.update(), schedulers[0].step()
            for step in range(max(counts)):
                theirs.zero_grad()
                for active in (rank for rank in range(2) if step < counts[rank]):
                    (plain(batch(active, 9 * epoch + step)) / 2).backward()
                theirs.step(), schedulers[1].step()
        torch.testing.assert_close(list(ddp.parameters()), list(plain.parameters()))
        torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
        return scaler.get_scale(), schedulers[0].last_epoch

    assert pool.run(rank, ranks=2) == [(4 * 8 ** max(counts), 3 * max(counts))] * 2


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9, weight_decay=0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 1e-3),
    "muon": lambda parameters: torch.optim.Muon(parameters, 0.02),
    "adafactor": torch.optim.Adafactor,
}
PRECISIONS = [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]


def train_on_unlike_processors(rank, count):
    """Return whether the ranks ever rounded differently, and what skipped steps then raise."""
    differed = False
    torch.manual_seed(0)
    with ddpffi.ProcessGroup.from_env() as group:
        for make, (dtype, autocast) in itertools.product(OPTIMIZERS.values(), PRECISIONS):
            model = nn.Sequential(nn.Linear(4, 23, bias=False), nn.Tanh(), nn.Linear(23, 13, False))
            nn.init.zeros_(model[2].weight)
            ddp, optimizer = DDP(model.to(dtype), process_group=group), make(model.parameters())

            def train(
                count, skips=False, ddp=ddp, optimizer=optimizer, dtype=dtype, autocast=autocast
            ):
                for step in range(count):
                    optimizer.zero_grad()
                    with torch.autocast("cpu", enabled=autocast):
                        loss = (ddp(batch(rank, step, dtype=dtype)) - 0.5).square().mean()
                    loss.backward()
                    nn.utils.clip_grad_norm_(ddp.parameters(), 0.1)
                    if not (skips and rank == 1):
                        optimizer.step()

            train(count)
            weights = [torch.empty_like(model[2].weight) for _ in range(2)]
            group.all_gather(weights, model[2].weight.detach())
            differed |= not torch.equal(*weights)
            assert (weights[0] - weights[1]).abs().max() < weights[0].abs().max() / 8
        ddp, optimizer = (
            DDP(model.float(), process_group=group),
            OPTIMIZERS["sgd"](model.parameters()),
        )
        return differed, type(error_of(train, 30, True, ddp, optimizer, torch.float32))


@pytest.mark.parametrize("count", [100, pytest.param(1500, marks=pytest.mark.slow)])
def test_ranks_with_different_vector_instructions_raise_no_alarm(tmp_path, count):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs an x86 processor with AVX2")
    body = f"""
        import os, sys
        if RANK == 1:
            os.environ.update(ATEN_CPU_CAPABILITY="default", ONEDNN_MAX_CPU_ISA="SSE41")
        sys.path[:0] = {[str(Path(__file__).parent), str(Path(__file__).parents[1] / "support")]}
        from test_ddp_replicas import train_on_unlike_processors
        print(train_on_unlike_processors(RANK, {count}))
    """
    output, _ = run(*RUN, "--nproc-per-node", 2, write_script(tmp_path, body))
    assert output.splitlines() == ["(True, <class 'ddpffi.errors.MismatchError'>)"] * 2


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
