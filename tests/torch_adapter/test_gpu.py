"""`make test-gpu`. One GPU is enough; the tests of NCCL between ranks need two."""

import copy

import pytest
import torch

import ddpffi
from ddpffi import ReduceOp, ffi, lib

pytestmark = pytest.mark.gpu

# Gloo ranks share GPU 0. NCCL ranks have one each.
GROUPS = [("nccl", 1), ("auto", 1), ("gloo", 2), ("shm", 2), ("nccl", 2), ("auto", 2)]


def run_ranks(body, backend, size):
    if backend in ("nccl", "auto") and size > ddpffi.cuda.device_count():
        pytest.skip(f"needs {size} GPUs")
    return ddpffi.spawn(rank_main, (body, backend), nprocs=size)


def rank_main(rank, body, backend):
    ddpffi.cuda.set_device(rank if backend in ("nccl", "auto") else 0)
    with ddpffi.ProcessGroup.from_env(backend=backend, timeout=60) as group:
        return body(group)


def values_of(rank, dtype=torch.float32):
    return (torch.arange(6).view(2, 3) + 10 * rank).to(dtype)


def collectives(group):
    rank, ranks = group.rank, range(group.size)
    # NCCL reduces the first three by itself; the others go through the host.
    for dtype in torch.float32, torch.bfloat16, torch.int64, torch.int16:
        strided = values_of(rank, dtype).cuda().t()
        group.all_reduce(strided)
        assert torch.equal(strided.t().cpu(), sum(values_of(peer, dtype) for peer in ranks))

    everyone = torch.stack([values_of(peer) for peer in ranks])
    mine = values_of(rank).cuda()
    gathered = torch.empty_like(everyone, device="cuda")
    group.all_gather_into_tensor(gathered, mine)
    assert torch.equal(gathered.cpu(), everyone)
    part = torch.empty_like(mine)
    group.reduce_scatter_tensor(part, gathered, ReduceOp.AVG)
    assert torch.equal(part, mine)
    uneven = [torch.empty(peer + 1, device="cuda") for peer in ranks]
    group.all_gather(uneven, torch.full((rank + 1,), float(rank), device="cuda"))
    assert [each.tolist() for each in uneven] == [[peer] * (peer + 1) for peer in ranks]
    group.broadcast(mine, src=group.size - 1, async_op=True).wait()
    assert torch.equal(mine.cpu(), everyone[-1])

    if group.size == 2:
        with pytest.raises(ddpffi.MismatchError):
            group.all_reduce(torch.ones(rank + 1, device="cuda"))
        message = values_of(rank).cuda()
        group.send(message, 1) if rank == 0 else group.recv(message, 0)
        assert torch.equal(message.cpu(), values_of(0))


def streams(group):
    total = sum(range(1, group.size + 1))
    stream = torch.cuda.Stream()

    def slowly_filled():
        tensor = torch.zeros(1000, device="cuda")
        torch.cuda._sleep(500_000_000)
        return tensor.fill_(group.rank + 1)

    with torch.cuda.stream(stream):
        tensor = slowly_filled()
        work = group.all_reduce(tensor, async_op=True)
    work.wait()
    assert tensor.unique().tolist() == [total]

    # As a host without torch would: a device pointer, and a stream that is not current.
    with torch.cuda.stream(stream):
        tensor = slowly_filled()
    shape = ffi.new("int64_t[]", [1000])
    memory = ffi.new("DdpTensor*", {"dtype": lib.DDP_FLOAT32, "ndim": 1, "shape": shape})
    memory.data = ffi.cast("void*", tensor.data_ptr())
    memory.device_type, memory.device_id = lib.DDP_DEVICE_CUDA, tensor.device.index
    options = ffi.new("DdpCallOptions*", {"struct_size": ffi.sizeof("DdpCallOptions")})
    options.stream = ffi.cast("void*", stream.cuda_stream)
    assert not lib.PG_allreduce(group.handle, memory, 1, lib.DDP_SUM, options, ffi.NULL)
    assert tensor.unique().tolist() == [total]


def training(group):
    torch.manual_seed(0)
    alone = torch.nn.Sequential(torch.nn.Linear(3, 300), torch.nn.Linear(300, 1)).double()
    together = copy.deepcopy(alone).cuda()
    inputs = torch.cat([values_of(peer, torch.float64) for peer in range(group.size)])
    alone(inputs).mean().backward()
    with ddpffi.DistributedDataParallel(together, process_group=group, bucket_cap_mb=0.001) as ddp:
        ddp(values_of(group.rank, torch.float64).cuda()).mean().backward()
    for got, expected in zip(together.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(got.grad.cpu(), expected.grad)


@pytest.mark.parametrize("body", [collectives, streams, training])
@pytest.mark.parametrize(("backend", "size"), GROUPS)
def test_cuda_tensors(body, backend, size):
    assert run_ranks(body, backend, size) == [None] * size


def bind_to_gpu_0(rank):
    with pytest.raises(ddpffi.Error, match="more ranks than GPUs") as refusal:
        ddpffi.ProcessGroup.from_env(backend="nccl", device_id=0, timeout=60)
    return refusal.value.ranks


def test_nccl_refuses_two_ranks_on_one_gpu():
    assert ddpffi.spawn(bind_to_gpu_0, nprocs=2) == [(0, 1), (0, 1)]


def test_set_device():
    count = torch.cuda.device_count()
    assert (ddpffi.cuda.is_available(), ddpffi.cuda.device_count()) == (True, count)
    for device_id in reversed(range(count)):
        ddpffi.cuda.set_device(device_id)
        assert torch.cuda.current_device() == device_id
    for device_id in -1, count, 256:
        with pytest.raises(ddpffi.InvalidArgumentError, match=f"number of devices is {count}"):
            ddpffi.cuda.set_device(device_id)


def test_empty_cache():
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    ddpffi.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - (1 << 28)
