"""Every collective, on any tensor, against plain torch in one process."""

import dataclasses
import itertools

import pytest
import torch
from collective_cases import MOVING, REDUCING, Case, cases, check, every_reduction, perform
from hypothesis import given, settings
from hypothesis import strategies as st

import ddpffi
from ddpffi import ReduceOp
from ddpffi.testing import DTYPES, Layout, RankPool, is_reducible, random_tensor


@pytest.mark.parametrize("name", REDUCING + MOVING)
@settings(max_examples=80)
@given(data=st.data(), ranks=st.sampled_from([2, 3, 4, 1]), compared=st.booleans())
def test_any_call_gives_what_torch_does(pool, name, data, ranks, compared):
    case = data.draw(cases(name))
    check(pool.run, [case], ranks=ranks, backend="shm")
    check(pool.run, [case], ranks=ranks, backend="gloo", check=compared)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_reduction_of_every_dtype_twice_with_the_same_bits(pool, backend, ranks):
    first = check(pool.run, every_reduction(), ranks=ranks, backend=backend)
    again = [dataclasses.replace(case, async_op=True) for case in every_reduction()]
    assert check(pool.run, again, ranks=ranks, backend=backend) == first


def vector_level(_):
    level = ddpffi.ffi.new("const char**")
    assert not ddpffi.lib.ddpffi_info(b"vector_level", level)
    return ddpffi.ffi.string(level[0]).decode()


@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_lower_vector_levels_give_the_same_bits(pool, level):
    levels = ["baseline", "avx2", "avx512"]
    if levels.index(level) >= levels.index(pool.run(vector_level, ranks=1)[0]):
        pytest.skip(f"this processor has nothing above {level}")
    with RankPool(3, env={"DDPFFI_VECTOR_LEVEL": level}) as lower:
        for ranks in (2, 3):
            options = {"ranks": ranks, "backend": "shm"}
            found = check(lower.run, every_reduction(), **options)
            assert found == check(pool.run, every_reduction(), **options)
        assert lower.run(vector_level, ranks=1) == [level]


def test_reductions_without_a_meaning_name_the_operation_and_the_dtype(pool, backend):
    def refuse_all(group):
        for dtype, op in itertools.product(DTYPES, ReduceOp):
            if not is_reducible(dtype, op):
                words = f"{op.name} .* {str(dtype).removeprefix('torch.')}"
                with pytest.raises(ddpffi.UnsupportedError, match=words):
                    tensor = random_tensor((2,), dtype, 0)
                    group.all_reduce(tensor, op(2) if op is ReduceOp.PREMUL_SUM else op)
        perform(group, [Case("all_reduce")])

    pool.run(refuse_all, ranks=2, backend=backend)


def test_sixteen_ranks_share_memory(threads):
    strided = (Layout(), Layout(steps=(2,)))
    small = [Case(name, root=11, rows=(2, 0, 1), layouts=strided) for name in REDUCING + MOVING]
    large = [Case(name, torch.int32, (70_001,), root=5) for name in ("all_reduce", "broadcast")]
    check(threads, small + large, ranks=16, backend="shm")
