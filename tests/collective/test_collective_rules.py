"""The stated rules of the collectives, with values worked out by hand."""

import math
import pickle
import random

import pytest
import torch

import ddpffi
from ddpffi import ReduceOp
from ddpffi.testing import assert_same

tensor = torch.tensor


@pytest.fixture
def run(pool, backend):
    return lambda fn, *args, ranks=2: pool.run(fn, *args, ranks=ranks, backend=backend)


def all_fives(group):
    values = tensor([[[1.0, 2], [3, 4]], [[4.0, 3], [2, 1]]][group.rank])
    group.all_reduce(values)
    return values.tolist()


def test_processes_reduce_to_all_fives(run):
    assert run(all_fives) == [[[5, 5], [5, 5]]] * 2


def test_threads_on_a_file_store_reduce_to_all_fives(threads, backend, tmp_path):
    with ddpffi.FileStore(tmp_path / "store") as store:
        assert threads(all_fives, backend=backend, store=store) == [[[5, 5], [5, 5]]] * 2


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("all_reduce", {}, [[[7, 9]], [[7, 9]]]),
        ("all_reduce", {"op": ReduceOp.AVG}, [[[1.75, 2.25]], [[1.75, 2.25]]]),
        ("broadcast", {"src": 0, "root_tensor": 0, "timeout": 30}, [[[1, 2]], [[1, 2]]]),
        ("broadcast", {"src": 1, "root_tensor": 1}, [[[1, 1]], [[1, 1]]]),
        ("all_reduce_coalesced", {}, [[[5, 5]], [[2, 4]]]),
    ],
)
def test_lists_of_local_tensors(run, name, options, expected):
    def call(group):
        values = [[[[1.0, 2]], [[1.0, 3]]], [[[4.0, 3]], [[1.0, 1]]]][group.rank]
        tensors = [tensor(each) for each in values]
        getattr(group, name)(tensors, **options)
        return [each.tolist() for each in tensors]

    assert run(call) == [expected] * 2


BY_HAND = [
    # Each rank's value, and the result.
    (torch.int32, ReduceOp.AVG, [-7, 0, 0], -2),
    (torch.int8, ReduceOp.AVG, [127, 127, 126], 126),
    (torch.int64, ReduceOp.AVG, [2**63 - 1] * 3, 2**63 - 1),
    (torch.uint64, ReduceOp.MAX, [1, 2**64 - 1, 2], 2**64 - 1),
    (torch.int16, ReduceOp.SUM, [32767, 1, 0], -32768),
    (torch.float16, ReduceOp.SUM, [60000, 60000, -60000], 60000),
    (torch.float16, ReduceOp.AVG, [60000] * 3, 60000),
    (torch.float16, ReduceOp.SUM, [2**-24] * 3, 3 * 2**-24),
    (torch.bfloat16, ReduceOp.SUM, [256, 1, 1], 258),
    (torch.float32, ReduceOp.MIN, [1, math.nan, 0], math.nan),
    (torch.float64, ReduceOp.MAX, [math.nan, math.inf, 0], math.nan),
    (torch.bool, ReduceOp.SUM, [True] * 3, True),
    (torch.bool, ReduceOp.BXOR, [True, False, True], False),
    (torch.complex64, ReduceOp.PRODUCT, [1j, 1j, 2 + 1j], -2 - 1j),
]


def test_the_rules_of_reductions(run):
    def reduce_all(group):
        for dtype, op, values, result in BY_HAND:
            found, expected = (tensor([v], dtype=dtype) for v in (values[group.rank], result))
            group.all_reduce(found, op)
            assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8)), (op, found)

    run(reduce_all, ranks=3)


def test_torchs_own_reduce_ops_work(run):
    def reduce_with(group):
        stock = torch.distributed.ReduceOp
        # In older releases, torch's own takes no factor.
        premul_sum = stock.PREMUL_SUM if callable(stock.PREMUL_SUM) else ReduceOp.PREMUL_SUM
        ops = [stock.MAX, stock(stock.PRODUCT), premul_sum(0.5)]
        values = [tensor(group.rank + 2.0) for _ in ops]
        for value, op in zip(values, ops, strict=True):
            group.all_reduce(value, op)
        return [value.item() for value in values]

    assert run(reduce_with) == [[3, 6, 2.5]] * 2


def test_a_broadcast_column_leaves_the_others(run):
    def broadcast_column(group):
        matrix = torch.arange(12).reshape(4, 3) * (group.rank + 1)
        group.broadcast(matrix[:, 0], 0)
        return matrix.tolist()

    assert run(broadcast_column)[1] == [[0, 2, 4], [3, 8, 10], [6, 14, 16], [9, 20, 22]]


def test_gathering_zero_two_and_five_rows(run):
    def gather_rows(group):
        outputs = [torch.empty(rows, 2) for rows in (0, 2, 5)]
        group.all_gather(outputs, torch.full_like(outputs[group.rank], group.rank))
        return [output.tolist() for output in outputs]

    assert run(gather_rows, ranks=3) == [[[], [[1, 1]] * 2, [[2, 2]] * 5]] * 3


@pytest.mark.parametrize("buffer_size", [0, 1, 40, 1000])
def test_broadcasting_mixed_dtypes_in_bounded_buffers(run, buffer_size):
    def values(rank):
        dtypes = [torch.int8, torch.complex128, torch.bool, torch.bfloat16, torch.int64] * 2
        return [((torch.arange(n * n) + rank) % 5).to(dtype) for n, dtype in enumerate(dtypes)]

    def broadcast(group):
        tensors = values(group.rank)
        group.broadcast_coalesced(tensors, buffer_size, 1)
        return tensors

    for found in run(broadcast):
        for ours, expected in zip(found, values(1), strict=True):
            assert_same(ours, expected)


REFUSED = {
    "overlap": lambda group, x: group.all_reduce(x[:1].expand(4)),
    "elements overlap": lambda group, x: group.all_reduce(x.unfold(0, 2, 1)),
    "share memory": lambda group, x: group.all_gather([x[:2], x[1:3]], torch.ones(2)),
    "read-only": lambda group, x: group.all_reduce(memoryview(x.numpy()).toreadonly()),
    "root must be": lambda group, x: group.broadcast(x, 2),
    "root tensor": lambda group, x: group.broadcast(x, 0, root_tensor=1),
    "one for each rank": lambda group, x: group.all_gather([x], torch.ones(4)),
    "one dtype": lambda group, x: group.all_gather_into_tensor(x, torch.ones(2).double()),
    "2 times as many": lambda group, x: group.reduce_scatter_tensor(x, torch.ones(4)),
    "add up to": lambda group, x: group.all_to_all_single(x, torch.ones(4), [1, 1], [2, 2]),
    "needs a factor": lambda group, x: group.all_reduce(x, ReduceOp.PREMUL_SUM),
    "whole factor": lambda group, x: group.all_reduce(
        x.view(torch.int32), ReduceOp.PREMUL_SUM(0.5)
    ),
    "expected a ReduceOp": lambda group, x: group.all_reduce(x, "sum"),
    "not str": lambda group, x: group.all_reduce("x"),
    "device meta": lambda group, x: group.all_reduce(x.to("meta")),
}


def test_a_refused_call_writes_nothing_and_tells_the_peer(run):
    def refuse_all(group):
        for words, call in REFUSED.items():
            values = torch.arange(4.0)
            kinds = (ValueError, TypeError, NotImplementedError)
            with pytest.raises(ddpffi.MismatchError if group.rank else kinds, match=words):
                group.all_reduce(values) if group.rank else call(group, values)
            assert values.tolist() == [0, 1, 2, 3], words
        return all_fives(group)

    assert run(refuse_all) == [[[5, 5], [5, 5]]] * 2


@pytest.mark.parametrize("seed", range(4))
def test_large_messages_arrive_whole_whether_their_receives_come_first_or_last(pool, seed):
    def body(group):
        chance = random.Random(seed)
        sizes = chance.choices([16384, 16385, 40000, 65536, 65537, 300000], k=12)
        generator = torch.Generator().manual_seed(seed)
        sent = [torch.randint(256, (size,), generator=generator).byte() for size in sizes]
        received = [torch.zeros_like(each) for each in sent]
        tags = chance.sample(range(len(sizes)), len(sizes))
        early, late = (tags[:6], tags[6:]) if group.rank == 1 else ([], [])
        works = [group.irecv(received[tag], 0, tag) for tag in early]
        group.barrier()
        if group.rank == 0:
            works = [group.isend(each, 1, tag) for tag, each in enumerate(sent)]
        group.barrier()
        works += [group.irecv(received[tag], 0, tag) for tag in late]
        for work in works:
            work.wait()
        return group.rank == 0 or all(map(torch.equal, received, sent))

    assert pool.run(body, ranks=2) == [True, True]


def test_messages_are_matched_by_tag_and_keep_their_order(run):
    def exchange(group):
        if group.rank > 0:
            sends = enumerate([7, 2**31 - 1, 7])
            works = [group.isend(tensor(group.rank * 10 + n), 0, tag) for n, tag in sends]
            return all(work.wait() for work in works)
        received, value = [], tensor(0)
        for source, tag in [(2, 2**31 - 1), (1, 7), (1, 7), (None, 2**31 - 1), (2, 7), (None, 7)]:
            received.append((group.recv(value, source, tag), value.item()))
        return received

    assert run(exchange, ranks=3)[0] == [(2, 21), (1, 10), (1, 12), (1, 11), (2, 20), (2, 22)]


def test_work_can_be_polled_and_outlasts_a_timed_out_wait(run):
    def late_peer(group):
        value, go = tensor(group.rank + 1), tensor(0)
        if group.rank == 1:
            group.recv(go, 0)
        work = group.all_reduce(value, async_op=True)
        if group.rank == 0:
            with pytest.raises(TimeoutError):
                work.wait(0.01)
            assert (work.is_completed(), work.exception()) == (False, None)
            group.send(go, 1)
        doubled = work.get_future().then(lambda done: done.value()[0] * 2)
        assert work.result()[0] is value
        assert (work.is_completed(), work.exception()) == (True, None)
        return doubled.wait().item()

    assert run(late_peer) == [6, 6]


def test_work_keeps_its_error(run):
    def differ(group):
        work = group.all_reduce(torch.ones(group.rank + 1), async_op=True)
        for wait in (work.wait, work.wait, work.get_future().wait):
            with pytest.raises(ddpffi.MismatchError, match=r"float32\[2\]"):
                wait()
        return work.is_completed(), type(work.exception())

    assert run(differ) == [(True, ddpffi.MismatchError)] * 2


def test_blocking_and_dropped_calls_run_in_the_order_made(run):
    def mix(group):
        value = tensor(1)
        for step in range(40):
            group.all_reduce(torch.ones(1000), async_op=True)
            group.all_reduce(value, async_op=step % 7 != 4)
        return value.item()

    assert run(mix) == [2**40] * 2


def test_objects(run):
    def move(group):
        rank, mine = group.rank, {"rank": group.rank, "text": "x" * 100_000 * group.rank}
        shared, everyone, gathered, scattered, got = [rank, mine], [0] * 3, [0] * 3, [0], [0, 0]
        group.broadcast_object_list(shared, 2)
        group.all_gather_object(everyone, mine)
        group.gather_object(rank, gathered if rank == 1 else None, 1)
        group.scatter_object_list(scattered, [None, b"", mine] if rank == 1 else None, 1)
        if rank == 0:
            assert group.recv_object_list(got) == 2
        elif rank == 2:
            group.send_object_list([mine, None], 0)
        return shared, everyone, gathered, scattered, got

    of = [{"rank": rank, "text": "x" * 100_000 * rank} for rank in range(3)]
    assert run(move, ranks=3) == [
        ([2, of[2]], of, [0, 0, 0], [None], [of[2], None]),
        ([2, of[2]], of, [0, 1, 2], [b""], [0, 0]),
        ([2, of[2]], of, [0, 0, 0], [of[1]], [0, 0]),
    ]


def test_an_object_that_cannot_be_pickled_leaves_nobody_waiting(run):
    def gather(group):
        failure = ddpffi.MismatchError if group.rank else (AttributeError, pickle.PicklingError)
        with pytest.raises(failure, match=r"pickle|local object"):
            group.all_gather_object([0, 0], 1 if group.rank else lambda: 0)
        return all_fives(group)

    assert run(gather) == [[[5, 5], [5, 5]]] * 2


def test_object_lists_of_different_lengths(run):
    def move(group):
        items = [group.rank] * (group.rank + 1)
        with pytest.raises(ddpffi.MismatchError):
            group.broadcast_object_list(items)
        if group.rank == 0:
            with pytest.raises(ddpffi.MismatchError, match="sent 1 values"):
                group.send_object_list(items, 1)
            group.send_object_list(["in", "step"], 1)
            return items
        with pytest.raises(ddpffi.MismatchError):
            group.recv_object_list(items)
        assert items == [1, 1]
        group.recv_object_list(items)
        return items

    assert run(move) == [[0], ["in", "step"]]
