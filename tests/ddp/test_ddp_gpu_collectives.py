"""DDP on GPUs, beside the user's collectives and stock's."""

import copy

import pytest
import torch
import torch.distributed as stock
from ddp_oracle import stock_world
from gpus import GROUPS
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpffi

pytestmark = pytest.mark.gpu


class Summed(torch.autograd.Function):
    """The sum over the ranks, by a collective of the user's in forward and another in backward."""

    @staticmethod
    def forward(ctx, values, group):
        ctx.group, total = group, values.clone()
        group.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.clone()
        ctx.group.all_reduce(total, async_op=True).wait()
        return total, None


class Network(nn.Module):
    """Its layers fill a bucket each. Some samples skip the last."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.extra = (nn.Linear(32, 32).double() for _ in range(3))
        self.norm = nn.BatchNorm1d(32).double()

    def forward(self, inputs, extended_rows, group=None):
        hidden = self.first(inputs)
        hidden = hidden if self.norm is None else self.norm(hidden)
        squares = hidden.square().sum(0)
        hidden = self.middle(hidden / (Summed.apply(squares, group) if group else squares).sqrt())
        loss = hidden.square().sum()
        return loss + self.extra(hidden[extended_rows]).square().sum() if extended_rows else loss


def training(group, with_batch_norm=False):
    alone = Network()
    alone.norm = alone.norm if with_batch_norm else None
    together = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)).cuda()
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (alone, together)]
    with ddpffi.DistributedDataParallel(together, process_group=group, bucket_cap_mb=0.009) as ddp:
        for step in range(8):
            generator = torch.Generator().manual_seed(step)
            inputs = torch.randn(4 * group.size, 32, dtype=torch.float64, generator=generator)
            # In one step, only rank 0 uses the extra layer.
            extended = [0] if step == 4 else range(group.size)
            (alone(inputs, [4 * rank for rank in extended]) / group.size).backward()
            mine = inputs[4 * group.rank :][:4].cuda()
            ddp(mine, [0] * (group.rank in extended), group).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    for got, expected in zip(together.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(got.cpu(), expected)


@pytest.mark.parametrize(("backend", "size"), GROUPS)
def test_a_collective_inside_forward_and_backward(on_gpus, backend, size):
    on_gpus(training, ranks=size, backend=backend)


@pytest.mark.parametrize(("backend", "size"), GROUPS)
def test_stocks_sync_batch_norm(on_gpus, backend, size, tmp_path):
    def rank(group):
        with stock_world(group, tmp_path, "nccl"):
            training(group, with_batch_norm=True)

    on_gpus(rank, ranks=size, backend=backend)


@pytest.mark.parametrize("name", ["nccl", "gloo", "cpu:ddpffi,cuda:nccl"])
def test_on_a_stock_group(on_gpus, name, tmp_path):
    def rank(group):
        with stock_world(group, tmp_path, name):
            layer = nn.Linear(1, 1, bias=False).cuda()
            with ddpffi.DistributedDataParallel(layer, [torch.cuda.current_device()]) as ddp:
                for _ in range(3):
                    ddp(torch.tensor([group.rank + 1.0])).backward()
            stock.all_reduce(layer.weight.grad)
            return layer.weight.grad.item()

    assert on_gpus(rank, ranks=2) == [9, 9]


def test_new_gradients_share_their_bucket_and_kept_ones_stay_where_they_are(on_gpus):
    def rank(group):
        layer = nn.Linear(3, 3).cuda()
        with ddpffi.DistributedDataParallel(layer, process_group=group) as ddp:
            addresses = []
            for set_to_none in (True, True, False):
                ddp.zero_grad(set_to_none)
                ddp(torch.full((3,), group.rank + 1.0, device="cuda")).sum().backward()
                assert layer.weight.grad.unique().tolist() == [1.5]
                addresses.append([each.grad.data_ptr() for each in layer.parameters()])
            assert len({each.grad.untyped_storage().data_ptr() for each in layer.parameters()}) == 1
            assert addresses[2] == addresses[1] and all(each % 16 == 0 for each in addresses[2])

    on_gpus(rank, ranks=2)


def test_accumulated_gradients_become_views_unless_a_cuda_graph_writes_to_them(on_gpus):
    def rank(group):
        # A graph cannot be captured on the default stream.
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        layer = nn.Linear(3, 3, bias=False).cuda()
        inputs = torch.full((2, 3), group.rank + 1.0, device="cuda")
        with ddpffi.DistributedDataParallel(layer, process_group=group) as ddp:
            for captures in (False, True):
                ddp.zero_grad()
                with ddp.no_sync():
                    ddp(inputs).sum().backward()
                    address = layer.weight.grad.data_ptr()
                    if captures:
                        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                            ddp(inputs).sum().backward()
                        graph.replay()
                ddp(inputs).sum().backward()
                assert layer.weight.grad.unique().tolist() == [9 if captures else 6]
                assert (layer.weight.grad.data_ptr() == address) == captures
        torch.cuda.set_stream(torch.cuda.default_stream())

    on_gpus(rank, ranks=2)


def test_a_first_reentrant_checkpoint_with_a_call_before_one_ranks_first_gradient(on_gpus):
    def rank(group):
        layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2)).cuda()
        for layer in layers:
            nn.init.ones_(layer.weight)
        with ddpffi.DistributedDataParallel(layers, process_group=group, bucket_cap_mb=4e-6):
            for step in range(4):

                def run(layer, values, nests=step >= 2):
                    return checkpoint(layer, values, use_reentrant=True) if nests else layer(values)

                layers.zero_grad()
                inputs = torch.ones(1, device="cuda", requires_grad=True)
                total = Summed.apply(run(layers[0], inputs), group)
                (total if step >= 2 and group.rank else run(layers[1], total)).backward()
                assert [each.weight.grad.item() for each in layers] == [2, 1 if step >= 2 else 2]

    on_gpus(rank, ranks=2)


def test_a_backward_that_raises_before_any_gradient_on_one_rank(on_gpus):
    def rank(group):
        def out_of_memory(_):
            raise MemoryError

        with ddpffi.DistributedDataParallel(
            nn.Linear(1, 1, bias=False).cuda(), process_group=group
        ) as ddp:
            for step in range(4):
                ddp.zero_grad()
                inputs = torch.full((1,), group.rank + 1.0, device="cuda", requires_grad=True) * 1
                loss = ddp(inputs)
                if step != 1:
                    loss.backward()
                    assert ddp.module.weight.grad.item() == 1.5
                    continue
                (inputs if group.rank else loss).register_hook(out_of_memory)
                with pytest.raises(MemoryError):
                    loss.backward()
                torch.cuda.synchronize()
                group.all_reduce(torch.ones(1, device="cuda"))

    on_gpus(rank, ranks=2)


def test_replicas_that_part_are_found(on_gpus):
    def rank(group):
        layer = nn.Linear(4, 4).cuda()
        with ddpffi.DistributedDataParallel(
            layer, process_group=group, on_divergence="raise"
        ) as ddp:
            layer.bias.data += group.rank
            with pytest.raises(ddpffi.MismatchError, match="bias"):
                for _ in range(128):
                    ddp(torch.ones(4, device="cuda")).sum().backward()

    on_gpus(rank, ranks=2)
