"""Tensors that share memory, come from other libraries, are sparse, or come from `empty`."""

import array
import ctypes
import gc
import mmap
import sys
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpffi
from ddpffi import ReduceOp
from ddpffi.testing import DTYPES, assert_reduced, assert_same, is_reducible, random_tensor

ALIASED = ["all_gather", "all_gather_into_tensor", "gather", "scatter", "reduce_scatter"]
ALIASED += ["reduce_scatter_tensor", "all_to_all", "all_to_all_single"]


def call_with_overlap(group, name, count, shift, step, root):
    """The inputs and the outputs are windows of one tensor, `shift` elements apart."""
    size, rank, ranks = group.size, group.rank, range(group.size)
    gathers, scatters = "gather" in name, "scatter" in name
    # A shift of 0 is the usual in-place form, with this rank's own part where it belongs.
    own, margin = rank * count, size * count + 8
    written = margin + own * scatters
    memories = [random_tensor((3 * margin * step,), torch.int32, r) for r in ranks]

    def inputs_of(r):
        start = margin + r * count * gathers + shift
        return memories[r][start:][::step][: size * count].view(size, count)

    if gathers:
        result = torch.cat([inputs_of(r)[0] for r in ranks])
    elif name == "scatter":
        result = inputs_of(root)[rank]
    elif scatters:
        result = sum(inputs_of(r)[rank] for r in ranks)
    else:
        result = torch.cat([inputs_of(r)[rank] for r in ranks])
    expected = memories[rank].clone()
    if name != "gather" or rank == root:
        expected[written:][: len(result)] = result

    output, inputs = memories[rank][written:][: len(result)], inputs_of(rank)
    outputs = list(output.split(count))
    arguments = {
        "all_gather": (outputs, inputs[0]),
        "all_gather_into_tensor": (output, inputs[0]),
        "gather": (inputs[0], outputs if rank == root else None, root),
        "scatter": (output, list(inputs) if rank == root else None, root),
        "reduce_scatter": (output, list(inputs)),
        "reduce_scatter_tensor": (output, inputs),
        "all_to_all": (outputs, list(inputs)),
        "all_to_all_single": (output, inputs.view(-1)),
    }
    getattr(group, name)(*arguments[name])
    assert_same(memories[rank], expected)


@pytest.mark.parametrize("name", ALIASED)
def test_inputs_are_read_before_outputs_are_written(pool, backend, name):
    def overlap(group):
        for count in (3, 100_003):
            for shift, step in [(0, 1), (1, 1), (-1, 1), (count, 1), (-count, 1), (0, 2)]:
                call_with_overlap(group, name, count, shift, step, root=1)

    for ranks in (2, 3):
        pool.run(overlap, ranks=ranks, backend=backend)


def test_repeated_interleaved_and_expanded_tensors(pool, backend):
    def call(group):
        twice, replica = torch.tensor([group.rank + 1]), torch.tensor([group.rank + 1])
        group.all_reduce_coalesced([twice, twice])
        group.all_reduce([replica, replica])
        columns = torch.zeros(3, 2)
        group.all_gather(list(columns.T), torch.tensor(group.rank + 1.0).expand(3))
        spread = torch.tensor(7).expand(2) if group.rank == 0 else torch.tensor([0, 0])
        group.broadcast(spread)
        return [each.tolist() for each in (twice, replica, columns, spread)]

    assert pool.run(call, ranks=2, backend=backend) == [[[3], [6], [[1, 2]] * 3, [7, 7]]] * 2


def test_parameters_inference_tensors_and_lazy_clones(pool, backend):
    def call(group):
        original = torch.ones(3)
        with torch.inference_mode():
            frozen = torch.ones(3)
        tensors = [torch.nn.Parameter(torch.ones(3)), frozen, torch._lazy_clone(original)]
        for each in tensors:
            group.all_reduce(each)
        return [each.tolist() for each in (*tensors, original)]

    assert pool.run(call, ranks=2, backend=backend) == [[[2] * 3] * 3 + [[1] * 3]] * 2


class Producer:
    """Has DLPack and nothing else."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


class OldProducer(Producer):
    def __dlpack__(self):
        return self.values.__dlpack__()


def test_foreign_memory_is_worked_on_in_place(pool, backend):
    def call(group):
        mine = [group.rank + 1, 10, 20]
        flipped, old, brain = np.array(mine[::-1]), np.array(mine), torch.tensor(mine).bfloat16()
        numbers, raw, c_array = (
            array.array("h", mine),
            bytearray(mine),
            (ctypes.c_double * 3)(*mine),
        )
        mapped, packed = mmap.mmap(-1, 3), np.zeros(3, "i1,f4,3i1")
        mapped[:], packed["f1"] = bytes(mine), mine
        producers = Producer(flipped[::-1]), Producer(brain)
        # Its capsule cannot say whether the array may be written to.
        with pytest.raises(ddpffi.InvalidArgumentError, match="read-only"):
            group.all_reduce(OldProducer(old))
        group.reduce_scatter(old, [OldProducer(old.copy())] * 2)
        for each in (*producers, numbers, raw, c_array, mapped, packed["f1"]):
            group.all_reduce(each)
        results = flipped[::-1], old, brain, numbers, raw, c_array, mapped[:], packed["f1"]
        return [[int(value) for value in each] for each in results]

    assert pool.run(call, ranks=2, backend=backend) == [[[3, 20, 40]] * 8] * 2


def test_read_only_memory_is_an_input_only(pool, backend):
    def call(group):
        frozen, gathered = np.full(2, group.rank, np.uint8), np.zeros(4, np.uint8)
        frozen.flags.writeable = False
        for each in (frozen, Producer(frozen), frozen.tobytes()):
            with pytest.raises(ddpffi.InvalidArgumentError, match="read-only"):
                group.all_reduce(each)
            group.all_gather_into_tensor(gathered, each)
            assert gathered.tolist() == [0, 0, 1, 1]
            gathered[:] = 9

    pool.run(call, ranks=2, backend=backend)


class BrainArray(np.ndarray):
    """Like JAX's bfloat16: its buffer cannot be had, and its capsule has no version."""

    def __dlpack__(self, **options):
        return torch.from_numpy(np.array(self, np.int64)).bfloat16().__dlpack__()


class Altered(Producer):
    """Sets a 32-bit word of DLManagedTensorVersioned."""

    def __init__(self, values, offset, word):
        self.values, self.offset, self.word = values, offset, word

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        pointer_of = ctypes.PyDLL(None).PyCapsule_GetPointer
        pointer_of.restype = ctypes.c_void_p
        address = pointer_of(ctypes.py_object(capsule), b"dltensor_versioned")
        ctypes.c_uint32.from_address(address + self.offset).value = self.word
        return capsule


def test_dlpack_serves_where_the_buffer_protocol_fails_and_is_checked(pool):
    def call(group):
        brain = np.full(2, group.rank + 1, object).view(BrainArray)
        group.all_gather_into_tensor(gathered := torch.zeros(4, dtype=torch.bfloat16), brain)
        for unwritable in (brain, Altered(np.ones(2), offset=24, word=2)):
            with pytest.raises(ddpffi.InvalidArgumentError, match="read-only"):
                group.all_reduce(unwritable)
        with pytest.raises(ddpffi.UnsupportedError, match=r"DLPack 2\.\d+ is not supported"):
            group.all_reduce(Altered(np.ones(2), offset=0, word=2))
        with pytest.raises(TypeError, match="not an unused DLPack capsule"):
            group.all_reduce(types.SimpleNamespace(__dlpack__=lambda **_: 5))
        return gathered.tolist()

    assert pool.run(call, ranks=2) == [[1, 1, 2, 2]] * 2


def test_no_call_keeps_a_hold_on_its_arguments(pool):
    def call(group):
        data, array, listed = bytearray(8), np.ones((4, 4))[::2], [torch.ones(1), torch.ones(1)]
        everything = data, array, listed, *listed, group
        before = [sys.getrefcount(each) for each in everything]
        for _ in range(3):
            group.all_reduce(data, timeout=30)
            group.all_reduce(Producer(array), ddpffi.ReduceOp.PREMUL_SUM(0.5))
            group.all_gather(listed, listed[group.rank])
            with pytest.raises(TypeError):
                group.all_reduce_coalesced([data, array, None], async_op=True)
            with pytest.raises(ddpffi.MismatchError):
                group.broadcast(array, group.rank)
            work = group.all_reduce(data, async_op=True)
            work.wait()
            # Python refuses this while the buffer is lent.
            data.append(0)
        del work
        return before == [sys.getrefcount(each) for each in everything]

    assert pool.run(call, ranks=2) == [True, True]


def test_pending_work_keeps_a_dropped_array_alive(pool, backend):
    def call(group):
        values, go = np.ones(100_000), torch.zeros(1)
        if group.rank == 1:
            group.recv(go, 0)
            group.all_reduce(values)
            return values.min(), values.max()
        group.all_reduce(values, async_op=True)
        reference = weakref.ref(values)
        del values
        gc.collect(0)
        alive = reference() is not None
        group.send(go, 1)
        return alive

    assert pool.run(call, ranks=2, backend=backend) == [True, (2, 2)]


def sparse_tensor(rank, dtype, shape, sparse_dim, entries):
    """Not coalesced, unless no index can repeat."""
    count = entries[rank]
    generator = torch.Generator().manual_seed(rank)
    indices = (
        torch.rand(sparse_dim, count, generator=generator).T * torch.tensor(shape[:sparse_dim])
    ).long()
    # Small whole numbers, whose sums are exact.
    values = torch.randint(0, 4, (count, *shape[sparse_dim:]), generator=generator).to(dtype)
    dense = torch.zeros(shape, dtype=torch.int64)
    for index, value in zip(indices.tolist(), values, strict=True):
        dense[tuple(index)] += value.to(torch.complex128).real.long()
    return torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=True), dense.to(dtype)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if is_reducible(d, ReduceOp.SUM)], ids=str)
@settings(max_examples=6)
@given(
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    sparse_dim=st.integers(0, 3),
    entries=st.lists(st.sampled_from([5, 0, 1, 9]), min_size=1, max_size=4),
    op=st.sampled_from([ReduceOp.SUM, ReduceOp.AVG]),
    backend=st.sampled_from(["shm", "gloo"]),
    async_op=st.booleans(),
)
def test_sparse_all_reduce(pool, dtype, shape, sparse_dim, entries, op, backend, async_op):
    op = op if is_reducible(dtype, op) else ReduceOp.SUM

    def call(group):
        arguments = dtype, shape, min(sparse_dim, len(shape)), entries
        made = [sparse_tensor(rank, *arguments) for rank in range(group.size)]
        mine = made[group.rank][0]
        if work := group.all_reduce(mine, op, async_op):
            work.wait()
        assert mine.is_coalesced()
        indices = mine.indices().T.tolist()
        assert indices == sorted(map(list, set(map(tuple, indices))))
        found = torch.zeros(shape, dtype=dtype)
        for index, value in zip(indices, mine.values(), strict=True):
            found[tuple(index)] = value
        assert_reduced(found, [dense for _, dense in made], op)

    pool.run(call, ranks=len(entries), backend=backend)


def test_sparse_tensors_that_cannot_be_reduced(pool, backend):
    def call(group):
        with pytest.raises(ddpffi.UnsupportedError, match="SUM or AVG"):
            group.all_reduce(torch.eye(2).to_sparse(), ReduceOp.MAX)
        with pytest.raises(ddpffi.UnsupportedError, match="layout"):
            group.all_reduce(torch.eye(2).to_mkldnn())
        with pytest.raises(ddpffi.MismatchError, match="sparse"):
            group.all_reduce(torch.eye(2).to_sparse() if group.rank else torch.eye(2))
        with pytest.raises(ddpffi.MismatchError, match="sparse_dim=1"):
            group.all_reduce(torch.eye(2).to_sparse(group.rank + 1))
        group.barrier()

    pool.run(call, ranks=2, backend=backend)


PLACES = st.tuples(
    st.sampled_from([0, 0, 0, 1, 2]), st.sampled_from([0, 1, 64]), st.sampled_from([1, 1, 1, 2])
)


@settings(max_examples=60)
@given(
    places=st.lists(PLACES, min_size=1, max_size=4),
    count=st.sampled_from([5000, 0, 1, 40_001]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int8, torch.complex128]),
    op=st.sampled_from([ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT, ReduceOp.PREMUL_SUM]),
    name=st.sampled_from(["all_reduce", "all_reduce_coalesced"]),
    together=st.booleans(),
)
def test_any_views_of_tensors_from_empty(pool, places, count, dtype, op, name, together):
    """Each rank takes a slice of one of two such tensors, or of an ordinary one."""

    def call(group):
        capacity, ranks = 2 * count + 100, range(group.size)
        memories = [
            group.empty(capacity, dtype),
            group.empty([capacity], dtype),
            torch.empty(capacity, dtype=dtype),
        ]
        which, start, step = places[group.rank]
        memory = memories[0 if together else which].fill_(3)
        view = memory[start :: 1 if together else step][:count]
        terms, factors = [random_tensor((count,), dtype, r) for r in ranks], [r + 2 for r in ranks]
        view.copy_(terms[group.rank])
        own_op = op(factors[group.rank]) if op is ReduceOp.PREMUL_SUM else op
        getattr(group, name)([view], own_op)
        result = view.clone()
        assert_reduced(result, terms, op, factors)
        view.fill_(3)
        assert (memory == 3).all()
        return result

    first, *others = pool.run(call, ranks=len(places), backend="shm")
    for other in others:
        assert_same(other, first)


def test_a_tensor_from_empty_outlives_its_group(pool, backend):
    def call(parent):
        with parent.split(0) as group:
            with pytest.raises(ddpffi.MismatchError):
                group.empty(group.rank + 1)
            shapes = [group.empty(shape).shape for shape in ((), np.int64(2), (0, 3))]
            assert shapes == [(), (2,), (0, 3)]
            row = group.empty((2, 5000), torch.float64).fill_(group.rank + 1)[1]
            group.all_reduce(row)
        parent.all_reduce(row)
        return row.dtype, row.unique().tolist()

    assert pool.run(call, ranks=2, backend=backend) == [(torch.float64, [6])] * 2


@pytest.mark.parametrize("shape", [(1 << 31, 1 << 31), (1 << 61,), (1 << 47,)])
def test_a_torch_tensor_whose_size_is_impossible_is_refused_at_once(pool, shape):
    def call(group):
        for use in (group.all_reduce, lambda each: group.send(each, 1 - group.rank)):
            with pytest.raises(ddpffi.InvalidArgumentError, match=r"2\^48"):
                use(torch.ones(1).expand(shape))
        with pytest.raises(ddpffi.MismatchError, match=r"2\^48"):
            group.recv(torch.ones(1), 1 - group.rank)

    pool.run(call, ranks=2)
