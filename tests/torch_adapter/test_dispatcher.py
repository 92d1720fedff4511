"""Dispatch modes, tensor subclasses and the profiler see our own calls as c10d:: operators."""

import numpy
import pytest
import torch
from fault_support import LONG, raises_blaming
from torch._C._distributed_c10d import FakeWork
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from waiting import ended_by_ctrl_c

import ddpffi
from ddpffi import ReduceOp

OPERATORS = [
    "allreduce_",
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "reduce_",
    "allgather_",
    "_allgather_base_",
    "gather_",
    "scatter_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "alltoall_",
    "alltoall_base_",
    "barrier",
]


class Recorder(TorchDispatchMode):
    """Notes c10d's operators, and leaves them to `handle`."""

    def __init__(self, handle=lambda operator, arguments: operator(*arguments)):
        super().__init__()
        self.seen = []
        self.handle = handle

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "c10d":
            return func(*args, **kwargs or {})
        self.seen.append(func.overloadpacket.__name__)
        return self.handle(func, args)


class Wrapper(torch.Tensor):
    """Has no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda wrapper: wrapper.inner, args), **kwargs or {})


def every_collective(group, convert, async_op):
    """Make the calls of OPERATORS on two ranks, and return all their tensors' values."""
    made, rank = [], group.rank

    def new(count=2):
        made.append(torch.arange(count, dtype=torch.float32) + 10 * len(made) + 1000 * rank)
        return convert(made[-1])

    for function, arguments, options in [
        (group.all_reduce, (new(), ReduceOp.MAX), {}),
        (group.all_reduce, (new(), ReduceOp.PREMUL_SUM(0.5 + rank)), {}),
        (group.all_reduce_coalesced, ([new(), new(3)], ReduceOp.AVG), {}),
        (group.broadcast, ([new(), new()], 1), {"root_tensor": 1}),
        (group.reduce, (new(), 1, ReduceOp.PRODUCT), {}),
        (group.all_gather, ([new(1), new(2)], new(1 + rank)), {}),
        (group.all_gather_into_tensor, (new(4), new()), {}),
        (group.gather, (new(), [new(), new()] if rank == 1 else None, 1), {}),
        (group.scatter, (new(), [new(), new()] if rank == 1 else None, 1), {}),
        (group.reduce_scatter, (new(), [new(), new()], ReduceOp.MIN), {}),
        (group.reduce_scatter_tensor, (new(), new(4), ReduceOp.AVG), {}),
        (group.all_to_all, ([new(), new()], [new(), new()]), {}),
        (group.all_to_all_single, (new(2 + 2 * rank), new(3), [1 + rank] * 2, [1, 2]), {}),
        (group.barrier, (), {}),
    ]:
        work = function(*arguments, async_op=async_op, **options)
        if async_op:
            work.wait()
    return [tensor.tolist() for tensor in made]


def as_it_is(tensor):
    return tensor


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("convert", [as_it_is, torch.Tensor.numpy, Wrapper])
def test_a_mode_sees_every_collective_and_changes_no_result(pool, backend, convert, async_op):
    def compare(group):
        expected = every_collective(group, as_it_is, False)
        with Recorder() as recorder:
            assert every_collective(group, convert, async_op) == expected
        assert every_collective(group, convert, async_op) == expected
        return recorder.seen

    assert pool.run(compare, ranks=2, backend=backend) == [OPERATORS] * 2


def test_a_mode_sees_sends_and_receives(pool):
    def exchange(group):
        received = [torch.zeros(1) for _ in range(3)]
        with Recorder() as recorder:
            if group.rank == 1:
                for tag in (5, 6):
                    group.send(torch.full((1,), float(tag)), 0, tag)
                group.isend(torch.ones(1), 0).wait()
                return recorder.seen
            work = group.irecv(received[0], tag=6)
            senders = [group.recv(received[1], tag=5), group.recv(received[2], 1)]
        work.wait()
        return recorder.seen, [*senders, work.source_rank()], torch.cat(received).tolist()

    receives = ["recv_any_source_", "recv_any_source_", "recv_"]
    assert pool.run(exchange, ranks=2) == [(receives, [1, 1, 1], [6, 5, 1]), ["send"] * 3]


def test_one_rank_alone_may_have_a_mode_and_its_work_stays_asynchronous(pool):
    def reduce(group):
        x = torch.ones(2)
        if group.rank == 0:
            with Recorder():
                work = group.all_reduce(x, async_op=True)
            assert not work.is_completed()
            group.send(torch.ones(1), 1)
            work.get_future().wait()
        else:
            group.recv(torch.ones(1), 0)
            group.all_reduce(x)
        return x.tolist()

    assert pool.run(reduce, ranks=2) == [[2, 2]] * 2


def test_the_profiler_sees_every_call(pool):
    def profile(group):
        weight = torch.ones(2, requires_grad=True) * 2
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            every_collective(group, torch.Tensor.numpy, False)
            group.all_reduce(weight)
            group.broadcast_coalesced([torch.ones(1)])
            group.all_reduce(numpy.ones(3)[::-1])
        names = [event.name for event in profiler.events()]
        return [name for name in names if name.startswith(("c10d::", "ddpffi::"))]

    operators = [f"c10d::{name}" for name in [*OPERATORS, "allreduce_"]]
    expected = [*operators, "ddpffi::broadcast_coalesced", "ddpffi::all_reduce"]
    assert pool.run(profile, ranks=2) == [expected] * 2


@pytest.mark.parametrize("async_op", [False, True])
def test_errors_keep_their_class_and_ranks(pool, async_op):
    def disagree(group):
        with Recorder() as recorder, pytest.raises(ddpffi.MismatchError) as caught:
            group.all_reduce(torch.ones(4 + group.rank // 2), async_op=async_op).wait()
        return recorder.seen, caught.value.ranks

    assert pool.run(disagree, ranks=3) == [(["allreduce_"], (2,))] * 3


@pytest.mark.parametrize(
    ("invalid", "cause"),
    [
        (lambda group: group.all_reduce(torch.ones(1).expand(4)), "overlap"),
        (lambda group: group.all_reduce(bytes(4)), "read-only"),
        (lambda group: group.all_reduce([]), "at least one tensor"),
        (lambda group: group.all_gather([], torch.ones(1)), "needs 2 outputs"),
        (lambda group: group.broadcast(torch.ones(1), 2**32), "the root must be"),
    ],
)
def test_a_refused_call_tells_the_peers(pool, invalid, cause):
    def refuse(group):
        expected = ddpffi.InvalidArgumentError if group.rank == 1 else ddpffi.MismatchError
        with Recorder(), pytest.raises(expected, match=cause):
            invalid(group) if group.rank == 1 else group.barrier()
        group.barrier()

    pool.run(refuse, ranks=2)


@pytest.mark.parametrize("name", ["all_reduce", "recv"])
def test_a_call_keeps_its_timeout(pool, name):
    def wait_alone(group):
        with group.split(0, timeout=LONG) as doomed:
            group.barrier()
            if group.rank == 0:
                with Recorder(), raises_blaming(ddpffi.TimeoutError, 1):
                    getattr(doomed, name)(torch.ones(1), timeout=0.2)
            group.barrier()

    pool.run(wait_alone, ranks=2)


def test_ctrl_c_passes_through_a_mode(pool):
    def wait_alone(group):
        with group.split(0) as doomed:
            group.barrier()
            if group.rank == 0:
                with Recorder(), ended_by_ctrl_c():
                    doomed.barrier()
            group.barrier()

    pool.run(wait_alone, ranks=2)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_mode_may_swallow_a_call(pool, async_op):
    def swallow(group):
        x = torch.ones(1)
        if group.rank == 0:
            with Recorder(lambda _, arguments: (arguments[0], FakeWork().boxed())):
                work = group.all_reduce(x, async_op=async_op)
            assert work is None or work.wait()
        group.barrier()
        return x.item()

    assert pool.run(swallow, ranks=2) == [1, 1]


def test_fake_tensors_send_nothing(pool):
    def pretend(group):
        import torch.distributed._tools.fake_collectives

        if group.rank == 0:
            with FakeTensorMode():
                group.all_reduce(torch.empty(2**40))
        group.barrier()

    pool.run(pretend, ranks=2)


def test_a_modes_exception_comes_out_as_itself_and_the_peers_are_told(pool):
    def object_to(operator, arguments):
        raise LookupError("not today")

    def reduce(group):
        x = torch.ones(1)
        if group.rank == 1:
            with Recorder(object_to), pytest.raises(LookupError, match="not today"):
                group.all_reduce(x)
        else:
            with pytest.raises(ddpffi.MismatchError, match=r"rank 1 .*dispatch mode"):
                group.all_reduce(x)
        group.all_reduce(x)
        return x.item()

    assert pool.run(reduce, ranks=2) == [2, 2]


def test_a_sparse_tensor_is_seen_too(pool):
    def reduce(group):
        x = torch.eye(2)[group.rank].to_sparse()
        with Recorder() as recorder:
            group.all_reduce(x)
        return recorder.seen, x.to_dense().tolist()

    assert pool.run(reduce, ranks=2) == [(["allreduce_"], [1, 1])] * 2


def test_an_exception_that_nobody_took_is_not_raised_later(pool):
    class Raising(TorchDispatchMode):
        def __init__(self, exception):
            super().__init__()
            self.exception = exception

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                raise self.exception
            return func(*args, **(kwargs or {}))

    def call(group):
        ffi, lib = ddpffi.ffi, ddpffi.lib
        with Raising(KeyError("stale")):
            error = lib.PG_barrier(group.handle, ffi.NULL, ffi.NULL)
        assert lib.Error_code(error) == lib.DDP_ERROR_CALLBACK
        lib.Error_Free(error)
        with Raising(IndexError("fresh")), pytest.raises(IndexError, match="fresh"):
            group.barrier()

    pool.run(call, ranks=1)
