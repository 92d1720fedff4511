"""Every collective on GPU tensors, against plain torch in one process."""

import dataclasses

import pytest
import torch
from collective_cases import MOVING, REDUCING, Case, cases, check, every_reduction, perform
from gpus import GROUPS
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpffi
from ddpffi import ffi, lib

pytestmark = pytest.mark.gpu

HALVES = torch.float16, torch.bfloat16


def on_gpu(case):
    # NCCL rounds half types at each step, which shows unless the steps but one are exact.
    factors = (2.0, -4.0) if case.dtype in HALVES else case.factors
    return dataclasses.replace(case, device="cuda", factors=factors)


@pytest.mark.parametrize("name", REDUCING + MOVING)
@settings(max_examples=30)
@given(data=st.data(), ranks=st.sampled_from([2, 3, 1]))
def test_any_call_gives_what_torch_does(on_gpus, name, data, ranks):
    case = on_gpu(data.draw(cases(name)))
    check(on_gpus, [case], ranks=ranks, backend="shm")
    check(on_gpus, [case], ranks=min(ranks, 2) if case.dtype in HALVES else ranks, backend="auto")


@pytest.mark.parametrize("name", REDUCING)
@pytest.mark.parametrize("backend", ["auto", "gloo"])
def test_every_reduction_of_every_dtype(on_gpus, backend, name):
    check(on_gpus, map(on_gpu, every_reduction(name)), ranks=2, backend=backend)


def test_large_tensors(on_gpus):
    large = [Case(name, torch.int32, (3_000_001,), root=1) for name in REDUCING + MOVING]
    check(on_gpus, map(on_gpu, large), ranks=2)


@pytest.mark.parametrize("backend", ["auto", "shm"])
def test_calls_that_differ_write_nothing_and_leave_the_group_working(on_gpus, backend):
    def rank(group):
        tensor = torch.ones(group.rank + 1, device="cuda")
        with pytest.raises(ddpffi.MismatchError):
            group.all_reduce(tensor)
        assert tensor.unique().tolist() == [1]
        perform(group, [on_gpu(Case("all_reduce"))])

    on_gpus(rank, ranks=2, backend=backend)


def test_a_mean_of_float16_keeps_the_smallest_and_the_largest_value(on_gpus):
    def rank(group):
        values = torch.tensor([2.0**-24, 65504], dtype=torch.float16, device="cuda")
        group.all_reduce(values, ddpffi.ReduceOp.AVG)
        return values.tolist()

    assert on_gpus(rank, ranks=3) == [[2.0**-24, 65504]] * 3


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
    return default.query()


@pytest.mark.parametrize(("backend", "size"), GROUPS)
def test_a_call_comes_after_its_stream(on_gpus, backend, size):
    barriers_waited = on_gpus(streams, ranks=size, backend=backend)
    assert all(barriers_waited) or backend != "auto"


@pytest.mark.parametrize("through_torch", [False, True])
def test_a_waiter_on_its_own_stream_sees_what_a_futures_callback_queued(on_gpus, through_torch):
    def slowly_halve(done):
        torch.cuda._sleep(200_000_000)
        return done.value()[0] / torch.full((1,), 2.0, device="cuda")

    def rank(group):
        found = []
        with torch.cuda.stream(torch.cuda.Stream()):
            for value in (6.0, 10.0, 14.0):
                tensor = torch.full((1,), value, device="cuda")
                # So that the work is still pending when the callback is added.
                torch.cuda._sleep(100_000_000)
                if through_torch:
                    work = torch.distributed.all_reduce(
                        tensor, group=group.as_torch(), async_op=True
                    )
                else:
                    work = group.all_reduce(tensor, async_op=True)
                found.append(work.get_future().then(slowly_halve).wait().item())
        return found

    assert on_gpus(rank, ranks=2) == [[6, 10, 14]] * 2
