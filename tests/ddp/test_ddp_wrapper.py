"""Wrapping a model: construction, changes, errors, state dicts and closing."""

import copy
import gc
import sys

import pytest
import torch
from ddp_oracle import (
    BUCKET_CAPS,
    Branches,
    assert_same_gradients,
    assert_same_on_all_ranks,
    batch,
    mean_backward,
    step_and_compare,
    wrapped_and_plain,
)
from torch import nn

import ddpffi
from ddpffi import DistributedDataParallel as DDP


def with_buffers():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model.register_buffer("mask", torch.rand(5) > 0.5)
    model.register_buffer("expanded", torch.rand(3).expand(2, 3), persistent=False)
    model.register_buffer("graph", torch.eye(2).to_sparse(), persistent=False)
    model[0].bias.requires_grad_(False)
    return model


def test_construction_gives_every_rank_rank_0s_values(on_any_device):
    def rank(group):
        ddp, _ = wrapped_and_plain(group, with_buffers)
        torch.manual_seed(0)
        expected = with_buffers()
        torch.testing.assert_close(ddp.module.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert torch.equal(ddp.module.expanded, expected.expanded)

    on_any_device(rank, ranks=3)


def test_broadcasts_can_be_turned_off_or_told_to_ignore_a_name(pool):
    def rank(group):
        own, _ = wrapped_and_plain(
            group, with_buffers, broadcast_buffers=False, init_sync=False, on_divergence="ignore"
        )
        own(batch(group.rank)).sum().backward()
        model = with_buffers()
        model._ddp_params_and_buffers_to_ignore = ["0.weight"]
        DDP(model, process_group=group)
        return own.module[0].weight, own.module[1].running_mean, model[0].weight

    assert not any(map(torch.equal, *pool.run(rank, ranks=2)))


def head(outputs=2, dtype=None, frozen=False, extra=False):
    model = nn.ModuleDict({"body": nn.Linear(3, 4), "head": nn.Linear(4, outputs, dtype=dtype)})
    model.head.requires_grad_(not frozen)
    if extra:
        model.register_buffer("count", torch.zeros(1))
    return model


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"outputs": 3}, r"head.weight \(float32\[2, 4\]\); rank 2 had .*head.weight .*\[3, 4\]"),
        ({"dtype": torch.float64}, r"rank 2 had the parameter head.weight \(float64"),
        ({"frozen": True}, r"rank 2 had the parameter head.weight .*frozen"),
        ({"extra": True}, r"nothing more; rank 2 had the buffer count"),
    ],
)
def test_models_that_differ_fail_on_every_rank(pool, backend, difference, words):
    def rank(group):
        model = head(**(difference if group.rank == 2 else {}))
        before = model.body.weight.clone()
        with pytest.raises(ddpffi.MismatchError, match=words) as caught:
            DDP(model, process_group=group)
        assert caught.value.ranks == (2,)
        assert torch.equal(model.body.weight, before)
        group.barrier()

    pool.run(rank, ranks=3, backend=backend)


@pytest.mark.parametrize(
    ("make", "options", "kind", "words"),
    [
        (lambda: nn.Sequential(nn.SyncBatchNorm(2)), {}, ddpffi.UnsupportedError, "SyncBatchNorm"),
        (lambda: nn.LazyLinear(2), {}, ValueError, "weight is lazy"),
        (lambda: nn.Linear(2, 2, device="meta"), {}, ddpffi.UnsupportedError, "parameter weight"),
        (nn.ReLU, {}, ValueError, "at least one parameter"),
        (head, {"device_ids": [0]}, ValueError, "body.weight is on cpu"),
        (head, {"device_ids": [0, 1]}, ValueError, "at most one"),
        (head, {"on_divergence": "shout"}, ValueError, "on_divergence"),
        (head, {"mixed_precision": object()}, ddpffi.UnsupportedError, "mixed_precision"),
        (head, {"bucket_cap_mb": -1}, ValueError, "bucket_cap_mb"),
    ],
)
def test_a_refused_model_is_named_and_the_peers_do_not_wait(pool, make, options, kind, words):
    def rank(group):
        with pytest.raises(ddpffi.MismatchError if group.rank else kind, match=words):
            DDP(head(), process_group=group) if group.rank else DDP(
                make(), process_group=group, **options
            )
        group.barrier()

    pool.run(rank, ranks=2)


def test_sync_batch_norm_is_refused_after_wrapping_too(pool):
    def rank(group):
        ddp = DDP(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), process_group=group)
        with pytest.raises(ddpffi.UnsupportedError, match="1 is a SyncBatchNorm"):
            nn.SyncBatchNorm.convert_sync_batchnorm(ddp)
        assert type(ddp.module[1]) is nn.BatchNorm1d

    pool.run(rank, ranks=1)


def test_stocks_newer_arguments_and_its_attributes(pool):
    def rank(group):
        options = {"forward_sync_buffers": False, "bucket_cap_mb_list": [1, 5]}
        ddp = DDP(nn.BatchNorm1d(1), process_group=group, batched_grad_copy=True, **options)
        with ddp.join(throw_on_early_termination=False):
            ddp(torch.tensor([[0.0], [20.0 * group.rank]])).sum().backward()
        return ddp.module.running_mean.item(), ddp.device.type, ddp.find_unused_parameters

    assert pool.run(rank, ranks=2) == [(0, "cpu", False), (1, "cpu", False)]


def replace_parameter(model):
    model.layers[1].weight = nn.Parameter(torch.eye(4))


def replace_layers(model):
    torch.manual_seed(5)
    model.layers = nn.ModuleList([nn.Linear(4, 6), nn.Linear(6, 2)])


def assign_all(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def unfreeze_another(model):
    model.requires_grad_(False).layers[0].requires_grad_(True)


def parametrize(model):
    nn.utils.parametrizations.weight_norm(model.layers[1])


def add_python_hooks(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda grad: 2 * grad)
    model.double().float()


def add_python_hooks_after_accumulating(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _: None)
    model.double().float()


@pytest.mark.parametrize("cap", BUCKET_CAPS)
@pytest.mark.parametrize(
    "change",
    [
        replace_parameter,
        replace_layers,
        assign_all,
        unfreeze_another,
        parametrize,
        add_python_hooks,
        add_python_hooks_after_accumulating,
        nn.Module.double,
    ],
)
def test_a_changed_model_is_hooked_again_even_if_the_wrapper_is_never_called(
    pool, backend, cap, change
):
    def make():
        model = Branches()
        model.layers[0].requires_grad_(False)
        return model

    def rank(group):
        ddp, plain = wrapped_and_plain(group, make, bucket_cap_mb=cap)
        for _ in range(2):
            step_and_compare(group, ddp, plain)
        change(ddp.module), change(plain)
        for call in (ddp.module, ddp.module, ddp, ddp):
            step_and_compare(group, ddp, plain, call, next(plain.parameters()).dtype)

    pool.run(rank, ranks=2, backend=backend)


def test_a_change_on_one_rank_is_named(pool, backend):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=1e-6)
        step_and_compare(group, ddp, plain)
        original = ddp.module.layers[2]
        if group.rank == 1:
            ddp.module.layers[2] = nn.Linear(4, 5)
        with pytest.raises(ddpffi.MismatchError, match=r"layers.2.weight \(float32\[5, 4\]"):
            ddp(batch(0)).backward()
        ddp.module.layers[2] = original
        step_and_compare(group, ddp, plain)

    pool.run(rank, ranks=2, backend=backend)


class Counting(Branches):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen = self.seen + x.sum()
        return super().forward(x)


def test_buffers_that_are_replaced_are_still_broadcast(pool):
    def rank(group):
        ddp, _ = wrapped_and_plain(group, Counting)
        ddp.module(batch(group.rank)).backward()
        torch.testing.assert_close(ddp.module.seen, batch(0).sum())
        ddp, _ = wrapped_and_plain(group, lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        ddp.module.double()
        ddp(batch(group.rank).double()).sum().backward()
        assert_same_on_all_ranks(group, ddp.buffers())

    pool.run(rank, ranks=2)


def test_scripted_modules_and_functional_calls(pool):
    def rank(group):
        script = getattr(torch.jit, "script", lambda module: module)  # Gone from torch 2.16.
        scripted = DDP(script(nn.Linear(1, 1, bias=False)), process_group=group)
        x = torch.tensor([[group.rank + 1.0]])
        scripted(x).sum().backward()
        ddp = DDP(nn.Linear(1, 1, bias=False), process_group=group)
        doubled = {"module.weight": 2 * ddp.module.weight}
        torch.func.functional_call(ddp, doubled, x).sum().backward()
        return scripted.module.weight.grad.item(), ddp.module.weight.grad.item()

    assert pool.run(rank, ranks=2) == [(1.5, 3)] * 2


@pytest.mark.parametrize(("cap", "views"), [*((cap, False) for cap in BUCKET_CAPS), (1e-6, True)])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_backward_that_raised_at_different_points_does_not_spoil_the_next(
    on_any_device, cap, views, set_to_none
):
    def fail(_):
        raise ZeroDivisionError

    # With views, an unused layer's gradient may have become None instead of zero.
    route = None if views and not set_to_none else [0]

    def rank(group):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap, gradient_as_bucket_view=views)
        for failing_after in (3 - group.rank, 1 + group.rank, 0):
            step_and_compare(group, ddp, plain)
            x = batch(9).requires_grad_()
            for index, layer in enumerate([*ddp.module.layers, torch.sum]):
                if index == failing_after:
                    x.register_hook(fail)
                x = layer(x)
            with pytest.raises(ZeroDivisionError):
                x.backward()
            ddp.zero_grad(set_to_none), plain.zero_grad(set_to_none)
            ddp(batch(group.rank), route).backward()
            mean_backward(group, plain, lambda model, rank: model(batch(rank), route))
            assert_same_gradients(group, ddp, plain)

    on_any_device(rank, ranks=3)


@pytest.mark.parametrize("cap", BUCKET_CAPS)
def test_failed_collectives_come_out_of_backward_with_their_class(pool, backend, cap):
    def rank(whole):
        group = whole.new_group([0, 1], timeout=30)
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap)
        other, _ = wrapped_and_plain(group)
        step_and_compare(group, ddp, plain)
        with pytest.raises(ddpffi.MismatchError, match=r"DDP's sync .* rank 1 called barrier"):
            group.barrier() if group.rank else ddp(batch(0)).backward()
        with pytest.raises(ddpffi.MismatchError, match="different DDP models"):
            (other if group.rank else ddp)(batch(0)).backward()
        step_and_compare(group, ddp, plain)
        whole.barrier()
        if group.rank == 1:
            group.abort()
        with pytest.raises(ddpffi.AbortedError) as caught:
            ddp(batch(0)).backward()
        assert caught.value.ranks == (1,)
        whole.barrier()
        group.close()

    pool.run(rank, ranks=2, backend=backend)


def test_a_successful_backward_runs_no_python(pool, backend):
    def rank(group):
        ddp, _ = wrapped_and_plain(group, with_buffers, bucket_cap_mb=1e-6)
        called = []
        for _ in range(3):
            loss = ddp(batch(group.rank)).sum()
            sys.setprofile(lambda frame, event, _: called.append(frame.f_code.co_filename))
            loss.backward()
            sys.setprofile(None)
        return called

    for called in pool.run(rank, ranks=2, backend=backend):
        assert called
        assert [name for name in called if ddpffi.__path__[0] in name] == []


def test_state_dicts_are_stock_ddps_and_load_with_or_without_the_prefix(pool):
    def rank(group):
        for make in (with_buffers, lambda: nn.ModuleDict({"module": nn.Linear(2, 2)})):
            ddp, _ = wrapped_and_plain(group, make)
            assert list(ddp.state_dict()) == [f"module.{key}" for key in make().state_dict()]
            for prefix in ("", "module."):
                source = make()
                ddp.load_state_dict(source.state_dict(prefix=prefix))
                torch.testing.assert_close(ddp.module.state_dict(), source.state_dict())
            with pytest.raises(RuntimeError, match="Missing key"):
                ddp.load_state_dict({})

    pool.run(rank, ranks=1)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_closing_leaves_an_ordinary_model(pool, backend, how):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=1e-6)
        model = ddp.module
        for _ in range(2):
            step_and_compare(group, ddp, plain)
        loss = model(batch(group.rank))
        if how == "close":
            ddp.close(), ddp.close()
            assert ddp.closed
            with pytest.raises(ddpffi.ClosedError):
                ddp.sync()
        else:
            del ddp
            gc.collect()
        loss.backward()
        plain(batch(group.rank)).backward()
        torch.testing.assert_close(
            [p.grad for p in model.parameters()], [p.grad for p in plain.parameters()]
        )

    pool.run(rank, ranks=2, backend=backend)


def test_a_model_keeps_its_group_working_after_that_is_closed(pool, backend):
    def rank(whole):
        with whole.new_group([0, 1]) as group:
            ddp, plain = wrapped_and_plain(group)
        step_and_compare(whole, ddp, plain)

    pool.run(rank, ranks=2, backend=backend)


def test_the_default_group_and_the_sampler_need_no_stock_group(pool, tmp_path):
    def rank(group):
        with pytest.raises(ValueError, match="init_process_group"):
            DDP(Branches())
        url = f"file://{tmp_path}/store"
        ddpffi.distributed.init_process_group(
            init_method=url, rank=group.rank, world_size=2, also_torch=False
        )
        try:
            options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
            with DDP(Branches(), static_graph=True, output_device=None, **options) as ddp:
                step_and_compare(group, ddp, copy.deepcopy(ddp.module))
            assert not torch.distributed.is_initialized()
            return list(ddpffi.DistributedSampler(range(9), seed=3))
        finally:
            ddpffi.distributed.destroy_process_group()

    stock = [list(torch.utils.data.DistributedSampler(range(9), 2, r, seed=3)) for r in range(2)]
    assert pool.run(rank, ranks=2) == stock
