"""The reducer on plain memory, as NumPy arrays reach it."""

import numpy as np
import pytest
from ddp_oracle import BUCKET_CAPS
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpffi
from ddpffi import ArrayDataParallel

LAYOUTS = {
    "plain": lambda array: array,
    "transposed": np.asfortranarray,
    "reversed": lambda array: array[::-1].copy()[::-1],
    "gaps": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
}


def drawn(shape, dtype, *seed):
    return np.random.default_rng(seed).integers(-8, 8, shape).astype(dtype)


@st.composite
def runs(draw):
    tensor = st.tuples(
        st.sampled_from([(1,), (0, 2), (3, 4), (2, 3, 2), (512, 512)]),
        st.sampled_from(["float16", "float32", "float64", "complex64"]),
        st.sampled_from(sorted(LAYOUTS)),
    )
    tensors, ranks = draw(st.lists(tensor, min_size=1, max_size=4)), draw(st.integers(1, 4))
    # A rank adds to a gradient and marks it once for each time that it is listed.
    route = st.lists(st.integers(0, len(tensors) - 1), max_size=5)
    step = st.tuples(st.lists(route, min_size=ranks, max_size=ranks), st.integers(0, 5))
    return tensors, ranks, draw(st.sampled_from(BUCKET_CAPS)), draw(st.lists(step, max_size=5))


def run_generated(group, tensors, cap, steps):
    def arrays():
        return {
            str(index): LAYOUTS[layout](drawn(shape, dtype, group.rank, index))
            for index, (shape, dtype, layout) in enumerate(tensors)
        }

    parameters, gradients = arrays(), arrays()
    options = {"process_group": group, "bucket_cap_mb": cap, "on_divergence": "raise"}
    with ArrayDataParallel(parameters, gradients, **options) as ddp:
        for index, (shape, dtype, _) in enumerate(tensors):
            np.testing.assert_array_equal(parameters[str(index)], drawn(shape, dtype, 0, index))
        for step, (routes, unsynced) in enumerate(steps):
            mine = routes[group.rank]
            for index, gradient in enumerate(gradients.values()):
                gradient[...] = 0 if index in mine else 99

            def backward(indices, step=step):
                for index in indices:
                    gradients[str(index)] += drawn(*tensors[index][:2], group.rank, index, step)
                    ddp.mark_ready(str(index))

            with ddp.no_sync():
                backward(mine[:unsynced])
            backward(mine[unsynced:])
            ddp.sync()
            for index, (shape, dtype, _) in enumerate(tensors):
                used = any(index in route for route in routes)
                total = sum(
                    route.count(index) * drawn(shape, dtype, rank, index, step)
                    for rank, route in enumerate(routes)
                )
                assert ddp.has_gradient(str(index)) == used
                expected = total / group.size if used else 99
                np.testing.assert_allclose(gradients[str(index)], expected, rtol=1e-3)


@settings(max_examples=25)
@given(run=runs())
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_generated_models_and_routes(pool, transport, run):
    tensors, ranks, cap, steps = run
    pool.run(run_generated, tensors, cap, steps, ranks=ranks, backend=transport)


def small(group, size=3, **options):
    weight, gradient, count = np.ones(size, "f"), np.zeros(size, "f"), np.zeros(1, "i")
    ddp = ArrayDataParallel(
        {"w": weight}, {"w": gradient}, {"count": count}, process_group=group, **options
    )
    return ddp, weight, gradient, count


def test_join_and_buffers(pool, backend):
    def rank(group):
        ddp, weight, gradient, count = small(group)
        with ddp, ddp.join(divide_by_initial_world_size=False):
            for _ in range(1 + 2 * group.rank):
                gradient[:], count[:] = group.rank + 1, count + 1
                ddp.mark_ready("w"), ddp.sync()
                weight -= gradient
        return weight[0], count[0]

    assert pool.run(rank, ranks=2, backend=backend) == [(1 - 1.5 - 2 - 2, 3)] * 2


def test_hooks_and_new_gradient_memory(pool, backend):
    def rank(group):
        ddp, weight, _, _ = small(group)

        def add_up(group, bucket):
            assert bucket.parameters()[0] is weight
            group.all_reduce(bucket.buffer())

        results = []
        for hook in (add_up, ddpffi.comm_hooks.bf16_compress_hook):
            ddp.register_comm_hook(group, hook)
            ddp.set_gradient("w", gradient := np.full(3, group.rank + 1 + 2**-12, "f"))
            ddp.mark_ready("w"), ddp.sync()
            results.append(gradient[0])
        return results

    assert pool.run(rank, ranks=2, backend=backend) == [[3 + 2**-11, 1.5]] * 2


def test_models_and_replicas_are_compared(pool):
    def rank(group):
        with pytest.raises(ddpffi.MismatchError, match=r"w \(float32\[4\]"):
            small(group, 3 + group.rank)
        ddp, weight, _, _ = small(group)
        weight += group.rank
        with pytest.raises(ddpffi.MismatchError, match="of w is 1 on rank 0, 2 on rank 1"):
            ddp.sync()
        ddp.set_process_group(group)
        assert weight.tolist() == [1] * 3

    pool.run(rank, ranks=2)


def test_bad_arguments_are_named(pool):
    def rank(group):
        ddp, weight, _, _ = small(group)
        for wrong, words in [
            (np.zeros(4, "f"), r"must be float32\[3\], but is float32\[4\]"),
            (np.zeros(3), "but is float64"),
            (weight, "overlaps"),
            (np.frombuffer(bytes(12), "f"), "read-only"),
        ]:
            with pytest.raises(ddpffi.InvalidArgumentError, match=words):
                ddp.set_gradient("w", wrong)
        with pytest.raises(ddpffi.InvalidArgumentError, match='no parameter is named "count"'):
            ddp.mark_ready("count")
        with pytest.raises(ddpffi.InvalidArgumentError, match="w needs a parameter and a gradient"):
            ArrayDataParallel({"w": weight}, {}, process_group=group)
        with pytest.raises(ddpffi.UnsupportedError, match="make it a buffer"):
            ArrayDataParallel({"w": bytearray(1)}, {"w": bytearray(1)}, process_group=group)

    pool.run(rank, ranks=1)
