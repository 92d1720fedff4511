"""`make test-gpu`. One GPU is enough; the tests of NCCL between ranks need two."""

import copy
import os
import signal
import tempfile

import pytest
import torch
import torch.distributed as stock
from fault_support import Job, error_of
from torch import nn

import ddpffi
from ddpffi import ReduceOp, ffi, lib

pytestmark = pytest.mark.gpu

# Gloo ranks share GPU 0. NCCL ranks have one each.
GROUPS = [("nccl", 1), ("auto", 1), ("gloo", 2), ("shm", 2), ("nccl", 2), ("auto", 2)]


def in_new_process(function):
    """A process that has started CUDA cannot fork ranks that use it."""
    return ddpffi.spawn(lambda _: function())[0]


def skip_without_gpus(count):
    if in_new_process(ddpffi.cuda.device_count) < count:
        pytest.skip(f"needs {count} GPUs")


def run_ranks(body, backend, size):
    skip_without_gpus(size if backend in ("nccl", "auto") else 1)
    return ddpffi.spawn(rank_main, (body, backend), nprocs=size)


def rank_main(rank, body, backend):
    ddpffi.cuda.set_device(rank if backend in ("nccl", "auto") else 0)
    with ddpffi.ProcessGroup.from_env(backend=backend, timeout=60) as group:
        body(group)
    others = set(range(torch.cuda.device_count())) - {torch.cuda.current_device()}
    assert not any(map(torch._C._cuda_hasPrimaryContext, others))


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

    # As a host without torch would: a device pointer, and a stream that is not current. The last
    # two are cudaStreamLegacy and cudaStreamPerThread.
    default = torch.cuda.default_stream()
    for producer, handle in (stream, stream.cuda_stream), (default, 1), (default, 2):
        with torch.cuda.stream(producer):
            tensor = slowly_filled()
        shape = ffi.new("int64_t[]", [1000])
        memory = ffi.new("DdpTensor*", {"dtype": lib.DDP_FLOAT32, "ndim": 1, "shape": shape})
        memory.data = ffi.cast("void*", tensor.data_ptr())
        memory.device_type, memory.device_id = lib.DDP_DEVICE_CUDA, tensor.device.index
        options = ffi.new("DdpCallOptions*", {"struct_size": ffi.sizeof("DdpCallOptions")})
        options.stream = ffi.cast("void*", handle)
        assert not lib.PG_allreduce(group.handle, memory, 1, lib.DDP_SUM, options, ffi.NULL)
        assert tensor.unique().tolist() == [total]

    slowly_filled()
    group.barrier()
    assert default.query() or group.backend != "nccl"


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
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (alone, together)]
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


def training_with_stocks_sync_batch_norm(group):
    devices = [None] * group.size
    group.all_gather_object(devices, torch.cuda.current_device())
    backend = "nccl" if len(set(devices)) == group.size else "gloo"
    address = [f"file://{tempfile.mkdtemp()}/store"]
    group.broadcast_object_list(address, 0)
    stock.init_process_group(backend, address[0], rank=group.rank, world_size=group.size)
    training(group, with_batch_norm=True)
    stock.destroy_process_group()


@pytest.mark.parametrize(
    "body", [collectives, streams, training, training_with_stocks_sync_batch_norm]
)
@pytest.mark.parametrize(("backend", "size"), GROUPS)
def test_cuda_tensors(body, backend, size):
    assert run_ranks(body, backend, size) == [None] * size


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGINT], ids=lambda each: each.name)
@pytest.mark.parametrize("backend", ["nccl", "shm"])
def test_a_sync_that_waits_for_a_peer_ends_at_a_death_and_at_ctrl_c(backend, fault):
    def body(me):
        ddpffi.cuda.set_device(me.rank if backend == "nccl" else 0)
        layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))).cuda()
        model = ddpffi.DistributedDataParallel(layers, process_group=me.form(), bucket_cap_mb=0.005)

        def step():
            model(torch.ones(32, device="cuda")).sum().backward()

        for _ in range(3):
            step()
        me.say("blocking")
        if me.rank == 1:
            me.hear()
            return os.kill(os.getpid(), signal.SIGKILL)
        try:
            error = error_of(step)
            outcome = type(error), error.ranks
        except KeyboardInterrupt:
            outcome = "interrupted"
        # No kernel is left waiting.
        torch.cuda.synchronize()
        return outcome

    skip_without_gpus(2 if backend == "nccl" else 1)
    with Job(body, 2, backend) as job:
        job.await_blocked()
        job.tell(1) if fault == signal.SIGKILL else job.signal(0, fault)
        lost = ddpffi.PeerLostError, (1,)
        assert job.hear(0) == (lost if fault == signal.SIGKILL else "interrupted")


def bind_to_gpu_0(rank):
    with pytest.raises(ddpffi.Error, match="more ranks than GPUs") as refusal:
        ddpffi.ProcessGroup.from_env(backend="nccl", device_id=0, timeout=60)
    return refusal.value.ranks


def test_nccl_refuses_two_ranks_on_one_gpu():
    assert ddpffi.spawn(bind_to_gpu_0, nprocs=2) == [(0, 1), (0, 1)]


def set_device():
    count = torch.cuda.device_count()
    assert (ddpffi.cuda.is_available(), ddpffi.cuda.device_count()) == (True, count)
    for device_id in reversed(range(count)):
        ddpffi.cuda.set_device(device_id)
        assert torch.cuda.current_device() == device_id
    for device_id in -1, count, 256:
        with pytest.raises(ddpffi.InvalidArgumentError, match=f"number of devices is {count}"):
            ddpffi.cuda.set_device(device_id)


def empty_cache():
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    ddpffi.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - (1 << 28)


def fork_after_using_cuda(_):
    def meet(_):
        with ddpffi.ProcessGroup.from_env() as group:
            group.barrier()
            return group.backend

    torch.ones(1, device="cuda")
    return ddpffi.spawn(meet, nprocs=2)


def test_ranks_that_were_forked_after_cuda_work_on_the_cpu():
    assert ddpffi.spawn(fork_after_using_cuda) == [["shm", "shm"]]


@pytest.mark.parametrize("body", [set_device, empty_cache])
def test_the_device_functions(body):
    assert in_new_process(body) is None
