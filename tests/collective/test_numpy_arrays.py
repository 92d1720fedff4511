"""NumPy's dtypes, DLPack's kinds of memory, and the calls that return their results."""

import collections
import ctypes
import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import ddpffi

RECORD = np.dtype([("energy", "f8"), ("cell", "i1"), ("when", "M8[s]"), ("pair", "u2", 2)])
MOVED = [
    *map(np.dtype, ["M8[ns]", "m8[D]", "U3", "S5", "V257", ">f4", ">c16", np.longdouble]),
    *map(np.dtype, [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]),
    RECORD,
    np.dtype([("flag", "?"), ("inner", RECORD)]),
]


def random_array(seed, shape, dtype):
    size = int(np.prod(shape)) * dtype.itemsize
    return np.ndarray(shape, dtype, bytearray(np.random.default_rng(seed).bytes(size)))


def test_every_dtype_of_fixed_size_is_moved_in_any_layout(pool, backend):
    def call(group):
        for dtype in MOVED:
            both = [random_array(rank, (4, 6), dtype) for rank in range(2)]
            mine, expected = (random_array(group.rank, (4, 6), dtype) for _ in range(2))
            group.broadcast(mine[::-1, ::2].T, src=1)
            raw = f"V{dtype.itemsize}"
            expected.view(raw)[:, ::2] = both[1].view(raw)[:, ::2]
            assert mine.tobytes() == expected.tobytes(), dtype

            gathered = group.empty((2, 4, 6), dtype)
            assert (gathered.dtype, gathered.shape) == (dtype, (2, 4, 6))
            group.all_gather_into_tensor(gathered, both[group.rank])
            assert gathered.tobytes() == both[0].tobytes() + both[1].tobytes(), dtype

            one = random_array(group.rank, (), dtype)
            group.send(one, 1) if group.rank == 0 else group.recv(one, 0)
            assert one.tobytes() == random_array(0, (), dtype).tobytes(), dtype

    pool.run(call, ranks=2, backend=backend)


def test_dtypes_of_one_size_that_differ_are_a_mismatch(pool):
    alike = ["M8[s]", "M8[ns]", "m8[s]", "U2", "S8", ">f8", "f8", [("a", "f8")], [("b", "f8")]]

    def call(group):
        for pair in itertools.combinations(alike, 2):
            array = np.zeros(2, pair[group.rank])
            with pytest.raises(ddpffi.MismatchError):
                group.broadcast(array)
            with pytest.raises(ddpffi.MismatchError):
                group.send(array, 1) if group.rank == 0 else group.recv(array, 0)

    pool.run(call, ranks=2)


def test_what_cannot_be_moved_or_reduced_is_refused(pool):
    def call(group):
        records = np.zeros(2, RECORD)
        for array in (np.zeros(2, object), np.zeros(2, "f4,O"), np.array(["a"], "T")):
            with pytest.raises(ddpffi.UnsupportedError, match="not supported"):
                group.broadcast(array)
        with pytest.raises(ddpffi.UnsupportedError, match="hold pointers"):
            group.empty(2, object)
        with pytest.raises(ddpffi.UnsupportedError, match="only some fields"):
            group.broadcast(records[["energy", "when"]])
        with pytest.raises(ddpffi.InvalidArgumentError, match="read-only"):
            group.all_gather_into_tensor(records[0], records[1])
        for array in (records, np.ones(2, ">f4"), np.ones(2, "m8[s]")):
            with pytest.raises(ddpffi.UnsupportedError, match="another byte order can only be"):
                group.all_reduce(array)
        for returning in (group.all_reduce_tree, group.all_gather_ragged):
            with pytest.raises(TypeError, match="lose its mask"):
                returning(np.ma.array([1.0, 5.0], mask=[False, True]))

    pool.run(call, ranks=1)


def test_ml_dtypes_meet_torchs(pool, backend):
    def call(group):
        # In bfloat16 itself, 256 + 1 + 1 would be 256.
        values = [256, 0.5] if group.rank == 0 else [1, 0.25]
        shared = group.empty(2, ml_dtypes.bfloat16)
        shared[:] = values
        array = torch.tensor(values).bfloat16() if group.rank else shared.copy()
        eight = (
            torch.zeros(1, dtype=torch.float8_e5m2) if group.rank else np.full(1, 3, "float8_e5m2")
        )
        group.all_reduce(array)
        group.all_reduce(shared)
        group.broadcast(eight)
        return [[float(value) for value in each] for each in (array, shared, eight)]

    assert pool.run(call, ranks=3, backend=backend) == [[[258, 1], [258, 1], [3]]] * 3


def test_bfloat16_arrays_train_under_a_hook(pool):
    def call(group):
        weights, gradient = (np.full(2, group.rank + 1, ml_dtypes.bfloat16) for _ in range(2))
        with ddpffi.ArrayDataParallel({"w": weights}, {"w": gradient}, process_group=group) as ddp:
            ddp.register_comm_hook(None, lambda _, bucket: group.all_reduce(bucket.array()))
            ddp.mark_ready("w")
            ddp.sync()
        return weights.astype(float).tolist(), gradient.astype(float).tolist()

    assert pool.run(call, ranks=2) == [([1, 1], [3, 3])] * 2


class OnDevice:
    """A producer of CPU memory that calls it another of DLPack's device types."""

    def __init__(self, values, device_type):
        self.values, self.device_type, self.asked = values, device_type, []

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, dl_device=None, **options):
        self.asked.append(dl_device)
        if dl_device:
            raise BufferError("it cannot be moved")
        capsule = self.values.__dlpack__(**options)
        pointer_of = ctypes.PyDLL(None).PyCapsule_GetPointer
        pointer_of.restype = ctypes.c_void_p
        address = pointer_of(ctypes.py_object(capsule), b"dltensor_versioned")
        ctypes.c_int32.from_address(address + 40).value = self.device_type
        return capsule


class OnlyCopies:
    """A producer that cannot share its memory, and does not flag its copy."""

    def __dlpack__(self, copy=None, **options):
        if copy is False:
            raise BufferError("it needs a copy")
        return np.arange(2.0).__dlpack__(**options)


def test_pinned_and_managed_memory_is_cpu_memory_and_a_copy_is_an_input(pool):
    def call(group):
        for device_type in (3, 11, 13):
            values = np.ones(2)
            producer = OnDevice(values, device_type)
            group.all_reduce(producer if group.rank else values)
            assert values.tolist() == [2, 2]
        assert producer.asked == [(1, 0), None] * group.rank
        with pytest.raises(ddpffi.UnsupportedError, match="device type 10"):
            group.all_reduce(OnDevice(values, 10))
        with pytest.raises(ddpffi.InvalidArgumentError, match="read-only"):
            group.all_reduce(OnlyCopies())
        group.all_gather_into_tensor(gathered := np.empty(4), OnlyCopies())
        return gathered.tolist()

    assert pool.run(call, ranks=2) == [[0, 1, 0, 1]] * 2


Pair = collections.namedtuple("Pair", "first second")


def test_a_tree_is_reduced_in_one_call_and_keeps_its_kinds(pool, backend):
    def call(group):
        n = group.rank + 1
        frozen = np.full((2, 3), n, ml_dtypes.bfloat16).T
        frozen.flags.writeable = False
        tensor = torch.full((2,), float(n), requires_grad=True)
        items = [
            ("w", frozen),
            ("x", [Pair(n, 0.5 * n), None, (np.float32(n), n == 1)]),
            (7, tensor),
        ]
        tree = dict(items[:: 1 if group.rank else -1])
        calls = group.stats()["calls"]
        total = group.all_reduce_tree(tree)
        assert group.stats()["calls"] == calls + 1
        assert list(total) == list(tree)
        assert repr(total["x"]) == repr([Pair(3, 1.5), None, (np.float32(3), True)])
        assert (total["w"].dtype, total["w"].astype(int).tolist()) == (frozen.dtype, [[3, 3]] * 3)
        assert total[7].equal(torch.full((2,), 3.0))
        assert (frozen == n).all()
        assert (tensor == n).all()
        assert group.all_reduce_tree({}) == {}
        return group.all_reduce_tree(float(n), ddpffi.ReduceOp.AVG)

    assert pool.run(call, ranks=2, backend=backend) == [1.5, 1.5]


def test_trees_that_differ_are_a_mismatch(pool, backend):
    def call(group):
        for trees in [({"loss": 1.0}, {"accuracy": 1.0}), ([[1], [2, 3]], [[1, 2], [3]])]:
            with pytest.raises(ddpffi.MismatchError, match="the tree's paths"):
                group.all_reduce_tree(trees[group.rank])
        with pytest.raises([TypeError, ddpffi.MismatchError][group.rank], match="not str"):
            group.all_reduce_tree([["text", 1][group.rank]])
        return group.all_reduce_tree([1])

    assert pool.run(call, ranks=2, backend=backend) == [[2]] * 2


def test_a_ragged_gather_finds_the_shapes(pool, backend):
    def call(group):
        shapes = [(2, 3), (0, 3), (1, 5)]
        for dtype in (np.dtype("i2"), RECORD):
            arrays = [random_array(rank, shape, dtype) for rank, shape in enumerate(shapes)]
            gathered = group.all_gather_ragged(arrays[group.rank])
            assert [(each.shape, each.dtype, each.tobytes()) for each in gathered] == [
                (each.shape, dtype, each.tobytes()) for each in arrays
            ]
        assert torch.cat(group.all_gather_ragged(torch.arange(group.rank))).tolist() == [0, 0, 1]
        for odd in (np.ones((1, 1)), np.ones(1, "f4")):
            with pytest.raises(ddpffi.MismatchError):
                group.all_gather_ragged(odd if group.rank == 2 else np.ones(1))
        return group.all_gather_ragged(10 * group.rank)

    assert pool.run(call, ranks=3, backend=backend) == [[0, 10, 20]] * 3
