"""What a sync or a collective writes must not spoil a graph that autograd still needs."""

import io

import numpy as np
import pytest
import torch
from ddp_oracle import (
    Branches,
    assert_same_gradients,
    batch,
    mean_backward,
    stock_world,
    wrapped_and_plain,
)
from torch import nn

import ddpffi
from ddpffi import DistributedDataParallel as DDP

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
USES = {"itself": lambda scale: scale, "view": lambda scale: scale[None], "alias": torch.detach}


class Critic(nn.Module):
    def __init__(self, use="itself"):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.ones(1)), USES[use]
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        self.scale.lerp_(x.detach().abs(), 0.5)
        return (self.weight * x / self.use(self.scale)).sum()


def ones():
    return nn.Linear(1, 1, bias=False).apply(lambda layer: nn.init.ones_(layer.weight))


@pytest.fixture(params=DEVICES)
def two_ranks(request):
    if request.param == "cpu":
        return lambda fn: request.getfixturevalue("pool").run(fn, ranks=2)
    from gpus import making_gpu_tensors

    return lambda fn: request.getfixturevalue("on_gpus")(making_gpu_tensors, fn, ranks=2)


@pytest.mark.parametrize("use", USES)
def test_a_retained_graph_keeps_its_buffer_and_the_buffer_is_copied_afterwards(two_ranks, use):
    def rank(group):
        generator, critic = DDP(ones(), process_group=group), DDP(Critic(use), process_group=group)
        score = critic(generator(torch.tensor([1.0 + 6 * group.rank])))
        (-score).backward(retain_graph=True, inputs=[critic.module.weight])
        score.backward(inputs=[generator.module.weight])
        return generator.module.weight.grad.item(), critic.module.scale.item()

    # The ranks' own gradients are 1 / 1 and 7 / 4.
    assert two_ranks(rank) == [(1.375, 1)] * 2


def test_a_graph_of_another_forward_keeps_its_buffer(two_ranks):
    def rank(group):
        critic = DDP(Critic(), process_group=group)
        x = torch.tensor([1.0 + 6 * group.rank], requires_grad=True)
        first, second = critic(x), (x / critic.module.scale).sum()
        first.backward(inputs=[critic.module.weight])
        return torch.autograd.grad(second, x)[0].item()

    assert two_ranks(rank) == [1, 0.25]


@pytest.mark.parametrize("through_wrapper", [True, False])
def test_graphs_that_are_always_retained_do_not_keep_buffers_apart(pool, through_wrapper):
    def rank(group):
        ddp, seen = DDP(Critic(), process_group=group), []
        ddp.module.register_forward_pre_hook(lambda model, _: seen.append(model.scale.item()))
        for _ in range(33):
            loss = (ddp if through_wrapper else ddp.module)(torch.tensor([1.0 + 6 * group.rank]))
            loss.backward(retain_graph=True)
        return set(seen if through_wrapper else seen[-1:])

    assert pool.run(rank, ranks=2) == [{1}, {1}]


def test_a_graph_that_outlives_the_next_forward_is_refused_and_not_wrong(pool):
    def rank(group):
        ddp = DDP(Critic(), process_group=group)
        x = torch.tensor([1.0 + 6 * group.rank], requires_grad=True)
        score = ddp(x)
        score.backward(retain_graph=True)
        ddp.module.forward = lambda x: x
        ddp(x)
        if group.rank == 0:
            return torch.autograd.grad(score, x)[0].item()
        with pytest.raises(RuntimeError, match="inplace"):
            torch.autograd.grad(score, x)

    assert pool.run(rank, ranks=2) == [1, None]


def test_buffers_that_a_conversion_replaced_are_copied_without_the_wrapper(pool):
    def rank(group):
        ddp = DDP(Critic(), process_group=group)
        ddp(torch.ones(1)).backward()
        ddp.module.double()(torch.tensor([3.0 + group.rank]).double()).backward()
        return ddp.module.scale.item()

    assert pool.run(rank, ranks=2) == [2, 2]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_buffers_are_copied_or_are_a_mismatch(pool, layout):
    def rank(group):
        model, values = ones(), torch.eye(3).roll(group.rank, 0) * (1 + group.rank)
        model.register_buffer("edges", values.to_sparse(layout=layout))
        with DDP(model, process_group=group) as ddp:
            assert torch.equal(model.edges.to_dense(), torch.eye(3))
            model.edges.values().mul_(2 + group.rank)
            ddp(torch.ones(1)).backward()
            assert torch.equal(model.edges.to_dense(), 2 * torch.eye(3))
        model.edges = torch.ones(3, 3).tril(group.rank).to_sparse(layout=layout)
        with pytest.raises(ddpffi.MismatchError, match="edges"):
            DDP(model, process_group=group)

    pool.run(rank, ranks=2)


def test_the_tensors_inside_a_buffer_of_a_subclass_are_copied(pool):
    def rank(group):
        from torch.testing._internal.two_tensor import TwoTensor

        model = ones()
        model.register_buffer("pair", TwoTensor(*(torch.tensor([1.0 + group.rank]) for _ in "ab")))
        DDP(model, process_group=group)
        return model.pair.a.item(), model.pair.b.item()

    assert pool.run(rank, ranks=2) == [(1, 1)] * 2


def test_a_buffer_that_cannot_be_copied_is_refused(pool):
    def rank(group):
        model = ones()
        model.register_buffer("codes", torch.ones(2, 2).to_mkldnn())
        with pytest.raises(ddpffi.UnsupportedError, match="codes cannot be copied"):
            DDP(model, process_group=group)
        group.barrier()

    pool.run(rank, ranks=2)


@pytest.mark.filterwarnings("ignore:Using backward.*create_graph")
def test_an_averaged_gradient_is_right_and_cannot_be_differentiated(two_ranks):
    def rank(group):
        ddp = DDP(ones(), process_group=group)
        weight, x = ddp.module.weight, torch.tensor([2.0 * group.rank + 1])
        (own,) = torch.autograd.grad(ddp(x).square().sum(), weight, create_graph=True)
        own.sum().backward()
        second_derivative, weight.grad = weight.grad.item(), None
        ddp(x).square().sum().backward(create_graph=True)
        with pytest.raises(RuntimeError, match="create_graph"):
            torch.autograd.grad(weight.grad.sum(), weight)
        return weight.grad.item(), second_derivative

    assert two_ranks(rank) == [(10, 10)] * 2


WRITERS = {
    "all_reduce": lambda group, x: group.all_reduce(x),
    "work": lambda group, x: group.all_reduce(x, async_op=True).wait(),
    "slice": lambda group, x: group.all_reduce(x[:1]),
    "gather": lambda group, x: group.all_gather_into_tensor(x, torch.ones(1)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_backward_does_not_pass_through_what_a_collective_overwrote(two_ranks, writer):
    def rank(group):
        weight = torch.ones(2, requires_grad=True)
        x = 2 * weight
        earlier, saves_x = x.sum(), x.square().sum()
        WRITERS[writer](group, x)
        with pytest.raises(RuntimeError, match="ddpffi collective"):
            x.sum().backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="inplace"):
            saves_x.backward()
        earlier.backward()
        return weight.grad.tolist()

    assert two_ranks(rank) == [[2, 2]] * 2


@pytest.mark.parametrize("change", ["add", "negate", "swap", "last"])
def test_a_gradient_that_changes_after_its_mark_is_averaged_as_it_is(pool, backend, change):
    def changed(values):
        return {
            "add": values + 10,
            "negate": values * np.resize([1, -1], len(values)),
            "swap": np.concatenate([values[16:32], values[:16], values[32:]]),
            "last": np.append(values[:-1], 5),
        }[change]

    def rank(group):
        weights, gradients = ({name: np.zeros(1027, "f") for name in "ab"} for _ in range(2))
        options = {"process_group": group, "bucket_cap_mb": 1e-6}
        with ddpffi.ArrayDataParallel(weights, gradients, **options) as ddp:
            for _ in range(3):
                gradients["a"][:] = gradients["b"][:] = np.arange(1027)
                ddp.mark_ready("b")
                if group.rank == 1:
                    gradients["b"][:] = changed(gradients["b"])
                ddp.mark_ready("a")
                ddp.sync()
                assert (gradients["b"] == (np.arange(1027) + changed(np.arange(1027))) / 2).all()

    pool.run(rank, ranks=2, backend=backend)


@pytest.mark.parametrize("through_wrapper", [True, False])
def test_a_loaded_wrapper_on_a_stock_group_waits_only_in_backward(pool, tmp_path, through_wrapper):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, Branches)
        torch.save(ddp, saved := io.BytesIO())
        with stock_world(group, tmp_path):
            loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
            if group.rank == 0:
                loaded(batch(0))
            group.barrier()
            for step in range(2):
                (loaded if through_wrapper else loaded.module)(batch(group.rank, step)).backward()
                mean_backward(group, plain, lambda model, rank, s=step: model(batch(rank, s)))
                assert_same_gradients(group, loaded, plain)
            # Gloo's own backend has no part in it, so a CPU model keeps shared memory.
            return loaded.group.backend

    assert pool.run(rank, ranks=2) == ["shm"] * 2
