"""The standard for DDP: the gradients that one process gets from the mean of all ranks' losses."""

import contextlib
import copy
import importlib
import warnings

import torch
from torch import nn

import ddpffi

# In MiB: one bucket, and a bucket for each parameter, which Gloo reduces during backward.
BUCKET_CAPS = [None, 1e-6]


def batch(rank, step=0, shape=(3, 4), dtype=torch.float32):
    generator = torch.Generator().manual_seed(1000 * step + rank)
    values = torch.randn(shape, generator=generator, device="cpu")
    return values.to(torch.get_default_device(), dtype)


class Branches(nn.Module):
    """Runs the layers that it is told to."""

    def __init__(self, count=3):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))

    def forward(self, x, route=None):
        for index in range(len(self.layers)) if route is None else route:
            x = self.layers[index](x).tanh()
        return x.square().mean()


def wrapped_and_plain(group, make=Branches, **options):
    """Return a wrapped model, and a plain copy of it."""
    torch.manual_seed(group.rank)
    ddp = ddpffi.DistributedDataParallel(make(), process_group=group, **options)
    return ddp, copy.deepcopy(ddp.module)


def mean_backward(group, plain, loss):
    for rank in range(group.size):
        (loss(plain, rank) / group.size).backward()


def assert_same_gradients(group, model, plain, **tolerance):
    """They equal the plain model's within rounding, and the other ranks' to the bit."""
    found = {name: p.grad for name, p in getattr(model, "module", model).named_parameters()}
    expected = {name: p.grad for name, p in plain.named_parameters()}
    assert [grad is None for grad in found.values()] == [grad is None for grad in expected.values()]
    dense = {name: grad.detach().to_dense() for name, grad in found.items() if grad is not None}
    wanted = {name: expected[name].detach().to_dense() for name in dense}
    torch.testing.assert_close(dense, wanted, **tolerance)
    assert_same_on_all_ranks(group, dense.values())


def assert_same_on_all_ranks(group, tensors):
    for tensor in tensors:
        first = tensor.detach().clone()
        group.broadcast(first, 0)
        assert torch.equal(first, tensor)


def step_and_compare(group, ddp, plain, call=None, dtype=torch.float32, set_to_none=True):
    ddp.zero_grad(set_to_none), plain.zero_grad(set_to_none)
    (call or ddp)(batch(group.rank, dtype=dtype)).backward()
    mean_backward(group, plain, lambda model, rank: model(batch(rank, dtype=dtype)))
    assert_same_gradients(group, ddp, plain)


def check_steps(group, loss, make=Branches, steps=3, tolerance=None, **options):
    """Train a wrapped and a plain model on `loss(model, rank, step)`, comparing all gradients."""
    ddp, plain = wrapped_and_plain(group, make, **options)
    with ddp:
        for step in range(steps):
            ddp.zero_grad(), plain.zero_grad()
            loss(ddp, group.rank, step).backward()
            mean_backward(group, plain, lambda model, rank, step=step: loss(model, rank, step))
            assert_same_gradients(group, ddp, plain, **(tolerance or {}))
    return ddp


def inner(model):
    return getattr(model, "module", model)


@contextlib.contextmanager
def stock_world(group, folder, backend="gloo"):
    """Give the ranks of `group` a stock default group too."""
    importlib.import_module("ddpffi.torch_backend")
    torch.distributed.init_process_group(
        backend, f"file://{folder}/stock", rank=group.rank, world_size=group.size
    )
    try:
        yield
        group.barrier()
    finally:
        torch.distributed.destroy_process_group()


@contextlib.contextmanager
def divergence_warnings():
    """Yield a list that afterwards holds the block's DivergenceWarnings."""
    found = []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield found
    found += [each for each in seen if each.category is ddpffi.DivergenceWarning]
