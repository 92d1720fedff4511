"""After backward, every rank holds the gradients of the mean loss, whatever the model does."""

import copy

import pytest
import torch
from ddp_oracle import (
    BUCKET_CAPS,
    Branches,
    assert_same_gradients,
    assert_same_on_all_ranks,
    batch,
    check_steps,
    inner,
    mean_backward,
    wrapped_and_plain,
)
from gpus import making_gpu_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpffi


@pytest.fixture(params=BUCKET_CAPS, ids=["one-bucket", "many-buckets"])
def on_ranks(request, on_any_device):
    def run(fn, *args, ranks=2):
        return on_any_device(fn, request.param, *args, ranks=ranks)

    return run


def plain_loss(model, rank, step=0):
    return model(batch(rank, step))


def test_a_linear_layer_fed_rank_plus_one_has_gradient_one_and_a_half(pool, backend):
    def rank(group):
        ddp = ddpffi.DistributedDataParallel(nn.Linear(1, 1, bias=False), process_group=group)
        ddp(torch.tensor([[group.rank + 1.0]])).sum().backward()
        return ddp.module.weight.grad.item()

    assert pool.run(rank, ranks=2, backend=backend) == [1.5, 1.5]


def test_ranks_may_be_threads(threads, backend):
    def rank(group):
        ddp = ddpffi.DistributedDataParallel(nn.Linear(1, 1, bias=False), process_group=group)
        for _ in range(20):
            ddp(torch.tensor([[group.rank + 1.0]])).sum().backward()
        return ddp.module.weight.grad.item()

    assert threads(rank, ranks=3, backend=backend) == [40, 40, 40]


class Large(nn.Linear):
    """Its weight has 1 MiB, and so on shm a bucket of its own."""

    def __init__(self):
        super().__init__(4, 2**16, bias=False)

    def forward(self, x):
        return super().forward(x).view(len(x), 4, -1).sum(-1) / 64


class Generated(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.layers = nn.ModuleList()
        for kind in kinds:
            layer = nn.Linear(4, 4, dtype=torch.float64 if kind == "double" else None)
            if kind.startswith("large"):
                layer = Large()
            if kind == "frozen":
                layer.weight.requires_grad_(False)
            if kind.endswith("transposed"):
                layer.weight = nn.Parameter(layer.weight.detach().t().contiguous().t())
            if kind == "tied" and self.layers and kinds[0] in ("plain", "frozen", "transposed"):
                layer.weight = self.layers[0].weight
            self.layers.append(layer)

    def forward(self, x, route):
        x = x.requires_grad_()
        for index, how in route:
            layer = self.layers[index]
            x = x.to(layer.weight.dtype)
            x = layer(x) if how is None else checkpoint(layer, x, use_reentrant=how)
            x = x.tanh()
        return x.square().mean()


@st.composite
def training_runs(draw, max_ranks=4):
    kinds = st.sampled_from(
        ["plain", "double", "frozen", "transposed", "tied", "large", "large transposed"]
    )
    layers = draw(st.lists(kinds, min_size=1, max_size=5))
    ranks = draw(st.integers(1, max_ranks))
    use = st.tuples(st.integers(0, len(layers) - 1), st.sampled_from([None, None, True, False]))
    step = st.tuples(
        st.lists(st.lists(use, max_size=4), min_size=ranks, max_size=ranks),
        st.sampled_from(["none", "zeros", "accumulate", "kept"]),
        st.booleans(),
    )
    cap = draw(st.sampled_from([None, 1e-6, 1.5e-4]))
    return layers, ranks, cap, draw(st.lists(step, min_size=1, max_size=5))


def run_generated(group, layers, cap, steps, views):
    options = {"bucket_cap_mb": cap, "gradient_as_bucket_view": views}
    ddp, plain = wrapped_and_plain(group, lambda: Generated(layers), **options)
    kept = []
    for step, (routes, before, unsynced) in enumerate(steps):
        if before == "kept":
            kept += [(p.grad, p.grad.clone()) for p in ddp.parameters() if p.grad is not None]
        if before != "accumulate":
            ddp.zero_grad(before != "zeros"), plain.zero_grad(before != "zeros")

        def loss(model, rank, step=step, routes=routes):
            return model(batch(rank, step), routes[rank])

        mean_backward(group, plain, loss)
        if unsynced:
            with ddp.no_sync():
                loss(ddp, group.rank).backward()
            mean_backward(group, plain, loss)
        loss(ddp, group.rank).backward()
        if not routes[group.rank]:
            ddp.sync()
        assert_same_gradients(group, ddp, plain, rtol=1e-5, atol=1e-6)
        assert all(torch.equal(grad, value) for grad, value in kept)
    ddp.close()


@settings(max_examples=120)
@given(run=training_runs())
@pytest.mark.parametrize(("kind", "views"), [("shm", False), ("gloo", False), ("gloo", True)])
def test_generated_models_and_routes(pool, kind, views, run):
    layers, ranks, cap, steps = run
    pool.run(run_generated, layers, cap, steps, views, ranks=ranks, backend=kind)


@pytest.mark.gpu
@settings(max_examples=20)
@given(run=training_runs(max_ranks=3))
@pytest.mark.parametrize(("kind", "views"), [("shm", False), ("auto", False), ("auto", True)])
def test_generated_models_and_routes_on_gpus(on_gpus, kind, views, run):
    layers, ranks, cap, steps = run
    on_gpus(making_gpu_tensors, run_generated, layers, cap, steps, views, ranks=ranks, backend=kind)


def test_a_layer_that_one_rank_uses_counts_as_zero_and_an_unused_one_stays_none(on_ranks):
    def rank(group, cap):
        def loss(model, rank, step):
            return model(batch(rank, step), [0, 1] if rank == 1 else [0])

        layers = check_steps(group, loss, bucket_cap_mb=cap).module.layers
        return [layer.weight.grad is None for layer in layers]

    assert on_ranks(rank) == [[False, False, True]] * 2


def test_a_loss_that_bypasses_the_wrapper_is_synced(on_ranks):
    def loss(model, rank, step):
        return inner(model).layers[1](batch(rank, step)).sum()

    on_ranks(lambda group, cap: check_steps(group, loss, bucket_cap_mb=cap).close())


@pytest.mark.parametrize("reentrant", [True, False])
def test_one_layer_inside_two_checkpoints_and_nested_ones(on_ranks, reentrant):
    def loss(model, rank, step):
        first, second, _ = inner(model).layers
        x = batch(rank, step).requires_grad_()
        x = checkpoint(first, x, use_reentrant=reentrant).tanh()
        x = checkpoint(
            lambda y: second(checkpoint(first, y, use_reentrant=reentrant)),
            x,
            use_reentrant=reentrant,
        )
        return x.square().mean()

    on_ranks(lambda group, cap: check_steps(group, loss, bucket_cap_mb=cap).close())


def test_no_sync_sends_nothing_and_the_next_sync_averages_the_total(on_ranks):
    def rank(group, cap):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap)
        # The ranks differ in how many they run, so anything sent would be a mismatch.
        for step in range(1 + group.rank):
            loss = plain_loss(ddp, group.rank, step)
            with ddp.no_sync():
                loss.backward()
        group.barrier()
        ddp.sync()
        mean_backward(group, plain, lambda m, r: sum(plain_loss(m, r, s) for s in range(1 + r)))
        assert_same_gradients(group, ddp, plain)

    on_ranks(rank)


def test_autograd_grad_sends_nothing(on_ranks):
    def rank(group, cap):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap)
        if group.rank == 0:
            found = torch.autograd.grad(plain_loss(ddp, 0), list(ddp.parameters()))
            expected = torch.autograd.grad(plain_loss(plain, 0), list(plain.parameters()))
            torch.testing.assert_close(found, expected)
        group.barrier()
        assert all(p.grad is None for p in ddp.parameters())

    on_ranks(rank)


def with_batch_norm():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def test_rank_0_alone_evaluates_a_batch_norm_model_whose_buffers_are_its_own(on_ranks):
    def rank(group, cap):
        ddp, plain = wrapped_and_plain(group, with_batch_norm, bucket_cap_mb=cap)
        for step in range(2):
            ddp.train()(batch(group.rank, step)).sum().backward()
            plain(batch(0, step))
            if group.rank == 0:
                ddp.eval()(batch(7))
            group.barrier()
        torch.testing.assert_close(dict(ddp.module.named_buffers()), dict(plain.named_buffers()))

    on_ranks(rank)


@pytest.mark.parametrize("training", [True, False])
def test_a_second_backward_through_batch_norm(on_ranks, training):
    def rank(group, cap):
        ddp, plain = wrapped_and_plain(
            group, lambda: with_batch_norm().train(training), bucket_cap_mb=cap
        )
        loss = ddp(batch(group.rank)).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        mean_backward(group, plain, lambda model, rank: 2 * model(batch(rank)).square().mean())
        assert_same_gradients(group, ddp, plain)

    on_ranks(rank)


@pytest.mark.parametrize("dense_on_rank_1", [False, True])
def test_sparse_gradients(on_ranks, dense_on_rank_1):
    def make():
        tables = [nn.Embedding(10, 4, sparse=True) for _ in range(3)]
        return nn.ModuleList([*tables, nn.Linear(4, 1)])

    def loss(model, rank, step):
        everyone, rank_0_only, _, head = inner(model)
        rows = torch.tensor([rank, step, 5, 5])
        x = everyone(rows) + (rank_0_only(rows) if rank == 0 else 0)
        return head(x).square().mean() + (everyone.weight.sum() if dense_on_rank_1 and rank else 0)

    def rank(group, cap):
        tables = check_steps(group, loss, make, bucket_cap_mb=cap).module
        return [table.weight.grad.is_sparse for table in tables[:2]]

    assert on_ranks(rank, ranks=3) == [[not dense_on_rank_1, True]] * 3


def test_memory_formats_may_even_differ_between_ranks(on_ranks):
    def rank(group, cap):
        memory_format = torch.channels_last if group.rank == 0 else torch.contiguous_format

        def make():
            return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 2)).to(
                memory_format=memory_format
            )

        def loss(model, rank, step):
            return model(batch(rank, step, (2, 3, 5, 5))).square().mean()

        ddp = check_steps(group, loss, make, bucket_cap_mb=cap)
        assert all(p.grad.stride() == p.stride() for p in ddp.parameters())
        assert_same_on_all_ranks(group, ddp.parameters())

    on_ranks(rank)


def test_mixed_dtypes_scalars_and_empty_parameters(on_ranks):
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]

    def make():
        shapes = [(), (0, 2), (3,)]
        return nn.ParameterList(torch.ones(s, dtype=d) for d in dtypes for s in shapes)

    def loss(model, rank, step):
        return sum((p * (rank + step + 1)).sum().real.float() for p in inner(model))

    on_ranks(lambda group, cap: check_steps(group, loss, make, bucket_cap_mb=cap).close())


def test_autocast(on_ranks):
    def loss(model, rank, step):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16):
            return plain_loss(model, rank, step).float()

    on_ranks(lambda group, cap: check_steps(group, loss, bucket_cap_mb=cap).close())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_training_with_clipping_follows_one_process(on_ranks, set_to_none):
    def rank(group, cap):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap)
        optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (ddp, plain)]
        for step in range(5):
            plain_loss(ddp, group.rank, step).backward()
            mean_backward(group, plain, lambda m, r, step=step: plain_loss(m, r, step))
            for model, optimizer in zip((ddp, plain), optimizers, strict=True):
                assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        torch.testing.assert_close(list(ddp.parameters()), list(plain.parameters()))
        assert_same_on_all_ranks(group, ddp.parameters())

    on_ranks(rank, ranks=3)


def test_gradients_that_the_user_keeps_or_provides_behave_as_in_plain_torch(on_ranks):
    def rank(group, cap):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap)
        first, second = ddp.module.layers[:2]
        flat, arrays = torch.zeros(20), []
        for step in range(4):
            ddp.zero_grad(), plain.zero_grad()
            second.bias.grad = flat.zero_()[16:]
            plain_loss(ddp, group.rank, step).backward()
            mean_backward(group, plain, lambda m, r, step=step: plain_loss(m, r, step))
            torch.testing.assert_close(flat[16:], plain.layers[1].bias.grad)
            gradients = first.weight.grad, plain.layers[0].weight.grad
            arrays.append([each.numpy() if each.is_cpu else each.detach() for each in gradients])
        torch.testing.assert_close(*zip(*arrays, strict=True))

    on_ranks(rank)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_gradient_penalties_and_create_graph(on_ranks):
    def loss(model, rank, step):
        x = batch(rank, step).requires_grad_()
        (slope,) = torch.autograd.grad(model(x), x, create_graph=True)
        return slope.square().sum()

    def rank(group, cap):
        check_steps(group, loss, bucket_cap_mb=cap)
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=cap)
        for step in range(2):
            plain_loss(ddp, group.rank, step).backward(create_graph=True)
            mean_backward(group, plain, lambda m, r, step=step: plain_loss(m, r, step))
        assert_same_gradients(group, ddp, plain)

    on_ranks(rank)


def test_two_models_in_one_backward_reached_in_either_order_beside_user_collectives(on_ranks):
    def rank(group, cap):
        pairs = [
            wrapped_and_plain(group, lambda n=count: Branches(n), bucket_cap_mb=cap)
            for count in (2, 3)
        ]
        wrapped, plain = zip(*pairs, strict=True)

        def loss(models, rank, x):
            first, second = models if rank == 0 else reversed(models)
            return first(x, [0, 1][rank:]) + second(2 * x)

        for step in range(3):
            x, seen = batch(group.rank, step).requires_grad_(), torch.ones(1)
            x.register_hook(lambda _, seen=seen: group.all_reduce(seen))
            loss(wrapped, group.rank, x).backward()
            mean_backward(group, plain, lambda m, r, step=step: loss(m, r, batch(r, step)))
            assert seen.item() == 2
            for pair in pairs:
                assert_same_gradients(group, *pair)

    on_ranks(rank)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("outside", [False, True])
def test_torch_compile(on_any_device, compiler, outside):
    def rank(group):
        torch.manual_seed(0)
        model = Branches()
        plain = copy.deepcopy(model)
        compiled = model if outside else torch.compile(model, backend=compiler)
        ddp = ddpffi.DistributedDataParallel(compiled, process_group=group, bucket_cap_mb=1e-6)
        run = torch.compile(ddp, backend=compiler) if outside else ddp
        for step in range(3):
            plain_loss(run, group.rank, step).backward()
            mean_backward(group, plain, lambda m, r, step=step: plain_loss(m, r, step))
        assert_same_gradients(group, model, plain)

    on_any_device(rank, ranks=2, timeout=280)


@pytest.mark.parametrize("over_all_ranks", [True, False])
@pytest.mark.parametrize("batches", [(3, 5), (5, 3), (0, 2, 4), (2, 2)])
def test_uneven_inputs_finish_with_equal_weights(on_ranks, batches, over_all_ranks):
    def rank(group, cap):
        ddp, plain = wrapped_and_plain(group, with_batch_norm, bucket_cap_mb=cap)
        optimizer = torch.optim.SGD(ddp.parameters(), 0.05)
        with ddp.join(divide_by_initial_world_size=over_all_ranks):
            for step in range(batches[group.rank]):
                optimizer.zero_grad()
                ddp(batch(group.rank, step, (8, 4))).square().mean().backward()
                optimizer.step()
        optimizer = torch.optim.SGD(plain.parameters(), 0.05)
        for step in range(max(batches)):
            active = [rank for rank, count in enumerate(batches) if step < count]
            total = sum(plain(batch(rank, step, (8, 4))).square().mean() for rank in active)
            optimizer.zero_grad()
            (total / len(batches if over_all_ranks else active)).backward()
            optimizer.step()
        torch.testing.assert_close(list(ddp.parameters()), list(plain.parameters()))
        assert_same_on_all_ranks(group, ddp.state_dict().values())
        assert ddp.module[1].num_batches_tracked == max(batches)

    on_ranks(rank, ranks=len(batches))


def test_large_buckets(on_any_device):
    def make():
        return nn.Sequential(nn.Linear(4, 700), nn.Linear(700, 700), nn.Linear(700, 301))

    def loss(model, rank, step):
        return model(batch(rank, step)).square().mean()

    def rank(group):
        check_steps(group, loss, make, bucket_cap_mb=1)

    on_any_device(rank, ranks=3)


def average_in_place(group, bucket):
    group.all_reduce(bucket.buffer(), ddpffi.ReduceOp.AVG)


@pytest.mark.parametrize("hook", [None, average_in_place, ddpffi.comm_hooks.fp16_compress_hook])
def test_a_large_gradient_is_averaged_in_the_memory_that_it_has(pool, backend, hook):
    def loss(model, rank):
        return model(batch(rank)).square().sum()

    def rank(group):
        ddp, plain = wrapped_and_plain(group, Large)
        if hook:
            ddp.register_comm_hook(group, hook)
        ddp.module.weight.grad = provided = torch.zeros(2**18 + 1)[1:].view(-1, 4)
        with ddp.join():
            for _ in range(2 - group.rank):
                provided.zero_()
                loss(ddp, group.rank).backward()
        # Rank 0's last step was its alone.
        for sender in range(1 + group.rank):
            (loss(plain, sender) / 2).backward()
        assert ddp.module.weight.grad is provided
        torch.testing.assert_close(provided, plain.weight.grad, rtol=2e-3, atol=2e-4)

    pool.run(rank, ranks=2, backend=backend)


class Pair(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(size)), nn.Parameter(torch.ones(size))


@pytest.mark.parametrize("size", [4, 2**18])
@pytest.mark.parametrize("synced_later", [False, True])
def test_gradients_to_which_autograd_gave_one_memory(on_ranks, size, synced_later):
    def rank(group, cap):
        ddp, _ = wrapped_and_plain(group, lambda: Pair(size), bucket_cap_mb=cap)
        a, b = ddp.parameters()
        ddp.require_backward_grad_sync = not synced_later
        for _ in range(3):
            ddp.zero_grad()
            x = torch.zeros(size, requires_grad=True)
            given = torch.full((1, size), group.rank + 1.0)
            (x[None] + a[None] + (0 if group.rank else b[None])).backward(given)
            if synced_later:
                ddp.sync()
            found = [tensor.unique().tolist() for tensor in (a.grad, b.grad, x.grad, given)]
            assert found == [[1.5], [0.5], [group.rank + 1], [group.rank + 1]]

    on_ranks(rank)


def test_an_ordinary_large_gradient_is_never_copied(pool):
    def rank(group):
        ddp, _ = wrapped_and_plain(group, Large)
        weight, made_at = ddp.module.weight, []
        weight.register_post_accumulate_grad_hook(lambda p: made_at.append(p.grad.data_ptr()))
        ddp(batch(group.rank)).sum().backward()
        assert made_at == [weight.grad.data_ptr()]

    pool.run(rank, ranks=2, backend="shm")


@pytest.mark.parametrize("size", [4, 2**18])
def test_a_gradient_of_zeros_that_has_no_memory(on_ranks, size):
    def loss(model, rank, step):
        return (model.a * 3 if rank else model.a.sgn()).sum() + model.b.sum()

    def rank(group, cap):
        ddp, _ = wrapped_and_plain(group, lambda: Pair(size), bucket_cap_mb=cap)
        for step in range(3):
            ddp.zero_grad()
            loss(ddp.module, group.rank, step).backward()
            assert ddp.module.a.grad.unique().tolist() == [1.5]

    on_ranks(rank)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="new in torch 2.10")
def test_a_gradient_wider_than_its_parameter_keeps_its_dtype_and_digits(on_ranks):
    def make():
        model = Pair(4).bfloat16()
        model.a.grad_dtype = torch.float32
        return model

    def rank(group, cap):
        ddp, _ = wrapped_and_plain(group, make, bucket_cap_mb=cap)
        a, b = ddp.parameters()
        if group.rank == 0:
            a.grad = torch.full((4,), 2 + 2**-12)
        b.sum().backward()
        assert torch.equal(a.grad, torch.full((4,), 1 + 2**-13))

    on_ranks(rank)
