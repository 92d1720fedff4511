"""The reducer as a runtime other than the Python wrapper drives it: through the C ABI alone."""

import gc

import pytest
import torch
from c_calls import check, result

import ddpffi
from ddpffi import ffi, lib


def named(**tensors):
    """Return the descriptors, which borrow the tensors, and the names that they point to."""
    names = [ffi.new("char[]", name.encode()) for name in tensors]
    items = [
        {
            "name": name,
            "tensor": {"kind": lib.DDP_TENSOR_IMPL, "data": ffi.cast("void*", each._cdata)},
        }
        for name, each in zip(names, tensors.values(), strict=True)
    ]
    return ffi.new("DdpNamedTensor[]", items), names


def wrap(group, model):
    tensors, _names = named(**model)
    return result(
        "DdpReducer*", lib.DDP_New, group.handle, tensors, len(model), ffi.NULL, 0, ffi.NULL
    )


def loss_of(model, rank):
    return sum(model.values()).sum() * (1 + rank)


@pytest.mark.parametrize("replaced", ["a", "ab"])
def test_a_parameter_that_is_replaced_without_rebinding_fails_the_backward(pool, replaced):
    def rank(group):
        lib, ffi = ddpffi.lib, ddpffi.ffi
        model = {name: torch.ones(2, requires_grad=True) for name in "ab"}
        reducer = wrap(group, model)
        loss_of(model, group.rank).backward()
        # A backward that has nothing to do with the model is no error.
        torch.ones(1, requires_grad=True).sum().backward()
        model |= {name: torch.ones(2, requires_grad=True) for name in replaced}
        gc.collect()
        with pytest.raises(RuntimeError, match=r"parameter a.*DDP_rebind"):
            loss_of(model, group.rank).backward()
        tensors, _names = named(**model)
        check(lib.DDP_rebind(reducer, tensors, 2, ffi.NULL, 0))
        model["a"].grad = None
        loss_of(model, group.rank).backward()
        check(lib.DDP_Free(reducer))
        return model["a"].grad.tolist()

    assert pool.run(rank, ranks=2) == [[1.5, 1.5]] * 2


@pytest.mark.parametrize("then", ["backward", "collective"])
def test_a_sync_that_fails_under_compiled_autograd_leaves_no_gradient_and_is_reported(pool, then):
    def rank(group):
        from torch._dynamo import compiled_autograd

        lib = ddpffi.lib
        torch._dynamo.reset()
        model = {"a": torch.ones(2, requires_grad=True)}
        reducer = wrap(group, model)

        def backward():
            loss = loss_of(model, group.rank)
            with compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()

        model["a"].data += group.rank
        backward()
        assert model["a"].grad is None
        with pytest.raises(RuntimeError, match="parameters differ"):
            backward() if then == "backward" else group.barrier()
        check(lib.DDP_Free(reducer))

    pool.run(rank, ranks=2)


def test_arrays_copy_their_optimizers_state_after_a_join(pool):
    def rank(group):
        weight, gradient, momentum = torch.zeros(3, 1).numpy()
        with ddpffi.ArrayDataParallel({"w": weight}, {"w": gradient}, process_group=group) as ddp:
            for _ in range(2):
                with ddp.join(False, state=[momentum]):
                    for _ in range(1 + group.rank):
                        gradient[:] = 1
                        ddp.mark_ready("w")
                        ddp.sync()
                        momentum += gradient
                        weight -= momentum
        return weight.item(), momentum.item()

    assert pool.run(rank, ranks=2) == [(-1 - 2 - 3 - 4, 4)] * 2


def test_gradient_as_bucket_view_is_refused_for_plain_memory(pool):
    def rank(group):
        lib, ffi = ddpffi.lib, ddpffi.ffi
        name, values, shape = ffi.new("char[]", b"w"), ffi.new("float[2]"), ffi.new("int64_t*", 2)
        tensor = {"data": values, "dtype": lib.DDP_FLOAT32, "ndim": 1, "shape": shape}
        tensors = ffi.new("DdpNamedTensor[]", [{"name": name, "tensor": tensor}])
        fields = {"struct_size": ffi.sizeof("DdpReducerOptions"), "gradient_as_bucket_view": 1}
        options = ffi.new("DdpReducerOptions*", fields)
        with pytest.raises(AssertionError, match="the parameter w is in plain memory"):
            result("DdpReducer*", lib.DDP_New, group.handle, tensors, 1, ffi.NULL, 0, options)

    pool.run(rank, ranks=1)
