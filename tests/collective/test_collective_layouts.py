"""Tensors whose layouts are large enough for tiles, and for calls that skip their copies."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpffi


@pytest.fixture(scope="module")
def alone():
    with ddpffi.HashStore() as store, ddpffi.ProcessGroup(store, 0, 1) as group:
        yield group


@st.composite
def views(draw):
    """Return a function that takes a view of an array, and the array's shape."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 17, 67]), min_size=1, max_size=4))
    while np.prod(shape) > 100_000:
        shape.pop()
    order = draw(st.permutations(range(len(shape))))
    cuts = st.sampled_from([slice(None)] * 3 + [slice(None, None, -1), slice(0, None, 2), slice(2)])
    index = tuple(draw(cuts) for _ in shape)
    return lambda array: array[index].transpose(order), shape


@settings(max_examples=300)
@given(views(), st.sampled_from(["u1", "i2", "f4", "f8", "c16"]))
def test_any_view_is_read_and_written_as_numpy_does(alone, view, dtype):
    take, shape = view
    whole = np.random.default_rng(0).integers(1, 250, shape).astype(dtype)
    dense = np.zeros(take(whole).shape, dtype)
    alone.all_gather([dense], take(whole))
    np.testing.assert_array_equal(dense, take(whole))

    found, expected = np.zeros_like(whole), np.zeros_like(whole)
    alone.all_gather([take(found)], dense)
    take(expected)[...] = dense
    np.testing.assert_array_equal(found, expected)


def test_outputs_are_refused_exactly_if_they_share_an_element(threads):
    matrix = np.arange(120).reshape(4, 5, 6)
    cuts = [slice(0, 2), slice(1, 3), slice(2, 4), slice(0, 4, 2), slice(3, 0, -2)]
    indices = list(itertools.product(cuts, repeat=3))
    generator = np.random.default_rng(0)
    pairs = [[indices[i] for i in generator.integers(len(indices), size=2)] for _ in range(300)]

    def refusals(group):
        found = []
        for pair in pairs:
            whole = matrix.copy()
            try:
                group.all_gather([whole[index] for index in pair], np.zeros((2, 2, 2), int))
                found.append(False)
            except ddpffi.InvalidArgumentError as error:
                found.append("share memory" in str(error))
        return found

    expected = [np.shares_memory(matrix[first], matrix[second]) for first, second in pairs]
    assert 50 < sum(expected) < 250
    assert threads(refusals, ranks=2) == [expected] * 2


@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "reduce"])
@pytest.mark.parametrize(
    "orders",
    [[(2, 0, 1)] * 3, [(2, 0, 1), (0, 1, 2), (2, 0, 1)], [(1, 0, 2), (1, 0, 2), (0, 2, 1)]],
    ids=["alike", "one contiguous", "different"],
)
def test_permuted_tensors_meet_by_their_indices(threads, backend, call, orders):
    values = torch.arange(32.0**3).view(32, 32, 32)

    def perform(group):
        tensor = torch.empty(values.shape).permute(orders[group.rank]).copy_(values + group.rank)
        getattr(group, call)(tensor, *[1] * (call != "all_reduce"))
        return tensor

    total = 3 * values + 3
    expected = {
        "all_reduce": [total] * 3,
        "broadcast": [values + 1] * 3,
        "reduce": [values, total, values + 2],
    }
    torch.testing.assert_close(threads(perform, ranks=3, backend=backend), expected[call])
