"""What holds in eager mode holds under torch.compile and compiled autograd."""

import copy

import pytest
import torch
from ddp_oracle import Branches, assert_same_gradients, batch, mean_backward, wrapped_and_plain
from torch import nn

import ddpffi

INDUCTOR = pytest.param("inductor", marks=pytest.mark.slow)


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        output = super().forward(x - self.centre)
        self.centre = 0.5 * self.centre + 0.5 * x.mean(0)
        return output.square().mean()


@pytest.mark.parametrize("compiler", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("place", ["outside", "inside", "bypass", "whole step"])
def test_a_reassigned_buffer_follows_rank_0(pool, compiler, place):
    def rank(group):
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = Centred()
        plain = copy.deepcopy(model)

        def compiled(target):
            return torch.compile(target, backend=compiler, fullgraph=place != "whole step")

        ddp = ddpffi.DistributedDataParallel(
            compiled(model) if place == "inside" else model, process_group=group
        )
        run = {"outside": compiled(ddp), "bypass": compiled(model)}.get(place, ddp)

        def train(x):
            run(x).backward()

        for step in range(3):
            (compiled(train) if place == "whole step" else train)(batch(group.rank, step))
            start = plain.centre
            for sender in (1, 0):
                plain.centre = start
                (plain(batch(sender, step)) / 2).backward()
        torch.testing.assert_close(model.centre, plain.centre)
        assert_same_gradients(group, model, plain)

    pool.run(rank, ranks=2, timeout=280)


@pytest.mark.parametrize(
    ("transport", "compiler"),
    [
        ("shm", "eager"),
        pytest.param("gloo", "aot_eager", marks=pytest.mark.slow),
        pytest.param("shm", "inductor", marks=pytest.mark.slow),
    ],
)
def test_compiled_autograd(pool, transport, compiler):
    def rank(group):
        from torch._dynamo import compiled_autograd, utils

        torch._dynamo.reset()
        ddp, plain = wrapped_and_plain(group, lambda: Branches(2), bucket_cap_mb=1e-6)

        def compiling():
            return compiled_autograd._enable(torch.compile(backend=compiler))

        def backward(step):
            loss = ddp(batch(group.rank, step))
            with compiling():
                loss.backward()

        captures = utils.counters["compiled_autograd"]["captures"]
        for step in range(3):
            ddp.zero_grad(), plain.zero_grad()
            with ddp.no_sync():
                backward(step)
            backward(step)
            mean_backward(group, plain, lambda model, rank, s=step: 2 * model(batch(rank, s)))
            assert_same_gradients(group, ddp, plain)
        assert utils.counters["compiled_autograd"]["captures"] > captures

        if group.rank == 0:
            loss = ddp(batch(0))
            with compiling():
                torch.autograd.grad(loss, list(ddp.parameters()))
        with pytest.raises(ddpffi.MismatchError, match="rank 1 called barrier") as caught:
            group.barrier() if group.rank else backward(0)
        assert type(caught.value) is ddpffi.MismatchError
        ddp.module.layers[0].bias.data += group.rank
        with pytest.raises(ddpffi.MismatchError, match="parameters differ"):
            backward(0)

    pool.run(rank, ranks=2, backend=transport, timeout=280)
