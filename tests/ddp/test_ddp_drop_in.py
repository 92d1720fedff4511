"""The lines of a script that was written for stock DDP."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from ddp_oracle import (
    Branches,
    assert_same_gradients,
    assert_same_on_all_ranks,
    batch,
    mean_backward,
    stock_world,
    wrapped_and_plain,
)
from torch import nn
from torch.distributed.algorithms.join import Join

import ddpffi
from ddpffi import DistributedDataParallel as DDP


def compare_a_step(group, ddp):
    plain = copy.deepcopy(ddp.module)
    ddp.zero_grad()
    ddp(batch(group.rank)).backward()
    mean_backward(group, plain, lambda model, rank: model(batch(rank)))
    assert_same_gradients(group, ddp, plain)


@pytest.mark.parametrize("stock_backend", ["gloo", "ddpffi"])
def test_stock_groups_and_meshes(pool, tmp_path, stock_backend):
    def rank(group):
        from torch.distributed.checkpoint.state_dict import get_model_state_dict
        from torch.distributed.device_mesh import DeviceMesh

        with stock_world(group, tmp_path, stock_backend), group.split(group.rank % 2) as half:
            ddp = DDP(Branches())
            assert ddp.process_group is dist.group.WORLD
            compare_a_step(group, ddp)
            assert list(get_model_state_dict(ddp)) == list(ddp.module.state_dict())
            halves = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
            compare_a_step(half, DDP(Branches(), process_group=halves[group.rank % 2]))
            mesh = DeviceMesh.from_group(halves[group.rank % 2], "cpu")
            compare_a_step(half, DDP(Branches(), device_mesh=mesh))
            with pytest.raises(ValueError, match="not both"):
                DDP(Branches(), process_group=group, device_mesh=mesh)

    pool.run(rank, ranks=4)


def test_it_has_stocks_class_and_public_attributes(pool, tmp_path):
    def rank(group):
        with stock_world(group, tmp_path):
            model = Branches()
            ours, stock = DDP(model), nn.parallel.DistributedDataParallel(copy.deepcopy(model))
            assert isinstance(ours, type(stock))
            names = (
                "device device_ids device_type dim output_device is_multi_device_module "
                "broadcast_buffers find_unused_parameters gradient_as_bucket_view static_graph "
                "require_backward_grad_sync require_forward_param_sync parameters_to_ignore "
                "bucket_bytes_cap mixed_precision process_group join_device join_process_group"
            )
            for name in names.split():
                assert getattr(ours, name) == getattr(stock, name), name
            ours._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
            with pytest.raises(ddpffi.UnsupportedError, match="manual_backward_finalization"):
                ours.require_manual_backward_finalization = True
            ours.reducer.prepare_for_backward([])
            compare_a_step(group, ours)

    pool.run(rank, ranks=2)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_one_rank_may_copy_alone_and_a_copy_syncs_when_all_train_it(pool, backend, tmp_path):
    def rank(group):
        ddp, plain = wrapped_and_plain(group, bucket_cap_mb=1e-6)
        compare_a_step(group, ddp)
        if group.rank == 0:
            averaged = torch.optim.swa_utils.AveragedModel(ddp)
            averaged.update_parameters(ddp)
            assert averaged(batch(0)) == plain(batch(0))
            # There is no default group, so this is an ordinary model.
            saved_and_loaded(ddp)(batch(0)).backward()
        copied, loaded_early = copy.deepcopy(ddp), saved_and_loaded(ddp)
        for model in (copied, copied, ddp):
            compare_a_step(group, model)
        with stock_world(group, tmp_path):
            compare_a_step(group, loaded_early)
            compare_a_step(group, saved_and_loaded(ddp))

    pool.run(rank, ranks=2, backend=backend)


@pytest.mark.parametrize("own_group", [False, True])
@pytest.mark.parametrize("over_all_ranks", [True, False])
def test_stocks_join_beside_a_sharded_optimizer(pool, tmp_path, own_group, over_all_ranks):
    batches = (2, 4, 1)

    def rank(group):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        with stock_world(group, tmp_path):
            ddp = DDP(Branches(), process_group=group if own_group else None, on_divergence="raise")
            plain = copy.deepcopy(ddp.module)
            ours = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, lr=0.01)
            theirs = torch.optim.Adam(plain.parameters(), lr=0.01)
            for _ in range(2):
                with Join([ddp, ours], divide_by_initial_world_size=over_all_ranks):
                    for step in range(batches[group.rank]):
                        with ddp.no_sync():
                            ddp(batch(group.rank, step)).backward()
                        ddp(batch(group.rank, step)).backward()
                        ours.step(), ours.zero_grad()
                for step in range(max(batches)):
                    active = [rank for rank, count in enumerate(batches) if step < count]
                    total = sum(2 * plain(batch(rank, step)) for rank in active)
                    (total / len(batches if over_all_ranks else active)).backward()
                    theirs.step(), theirs.zero_grad()
            torch.testing.assert_close(list(ddp.parameters()), list(plain.parameters()))

    pool.run(rank, ranks=3)


def test_throwing_when_a_rank_runs_out(pool, tmp_path):
    def rank(group):
        with stock_world(group, tmp_path):
            ddp, done = DDP(Branches()), 0
            joining = ddp.join(throw_on_early_termination=True)
            with pytest.raises(RuntimeError, match="exhausted"), joining:
                for _ in range(2 + 3 * group.rank):
                    ddp(batch(0)).backward()
                    done += 1
            with ddp.join():
                compare_a_step(group, ddp)
            return done

    assert pool.run(rank, ranks=2) == [2, 2]


class Quantised(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes = codes
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].codes)
        return op(*(a.codes / 8 if isinstance(a, cls) else a for a in args), **(kwargs or {}))


def test_a_frozen_subclass_gets_rank_0s_values_and_must_stay_frozen(pool):
    def rank(group):
        model = nn.Linear(1, 1, bias=False)
        codes = torch.full((1, 1), 8 * (group.rank + 2), dtype=torch.int8)
        model.base = nn.Parameter(Quantised(codes), requires_grad=False)
        ddp = DDP(model, process_group=group)
        ddp(torch.tensor([[group.rank + 1.0]]) @ model.base).sum().backward()
        assert (codes.item(), model.weight.grad.item()) == (16, 3)
        model.base.requires_grad_(group.rank == 1)
        with pytest.raises(
            ddpffi.UnsupportedError if group.rank else ddpffi.MismatchError, match="base"
        ):
            ddp.sync()
        group.barrier()

    pool.run(rank, ranks=2)


def test_a_non_persistent_buffer_is_broadcast_only_while_its_size_is_common(pool, backend):
    def rank(group):
        model, own = Branches(), float(group.rank)
        model.register_buffer("grows", torch.full([1 + group.rank], own), persistent=False)
        model.register_buffer("lazy", None, persistent=False)
        model.register_buffer("common", torch.tensor(own), persistent=False)
        ddp = DDP(model, process_group=group)
        model.common += own
        if group.rank == 1:
            model.lazy = torch.ones(2)
        compare_a_step(group, ddp)
        assert (model.grows.tolist(), model.common) == ([own] * (1 + group.rank), 0)
        model.grows = torch.full([3], own)
        compare_a_step(group, ddp)
        assert model.grows.tolist() == [0] * 3

    pool.run(rank, ranks=2, backend=backend)


def test_the_broadcast_of_buffers_can_be_paused(pool):
    def rank(group):
        ddp, _ = wrapped_and_plain(group, lambda: nn.BatchNorm1d(1, momentum=1))
        means = []
        for ddp.broadcast_buffers in (False, True):
            ddp(torch.full((2, 1), group.rank + 1.0)).sum().backward()
            means.append(ddp.module.running_mean.item())
        return means

    assert pool.run(rank, ranks=2) == [[1, 1], [2, 1]]


@pytest.mark.parametrize("ending", ["failed", "closed"])
def test_wrapping_again_takes_over_from_a_wrapper_whose_group_is_gone(pool, backend, ending):
    def rank(whole):
        group = whole.new_group([0, 1, 2])
        old, _ = wrapped_and_plain(group, bucket_cap_mb=1e-6)
        compare_a_step(group, old)
        whole.barrier()
        group.abort() if ending == "failed" else group.close()
        if pair := whole.new_group([0, 1]):
            with pair, DDP(old.module, process_group=pair) as new:
                compare_a_step(pair, new)
                with pytest.raises(ddpffi.ClosedError, match="wrapped again"):
                    old.sync()
        whole.barrier()
        group.close()

    pool.run(rank, ranks=3, backend=backend)


def test_wrapping_again_after_stocks_group_was_destroyed(pool, tmp_path):
    def rank(group):
        with stock_world(group, tmp_path):
            old = DDP(Branches())
        with group.split(group.rank) as alone:
            new = DDP(old.module, process_group=alone)
            for _ in range(group.rank):
                compare_a_step(alone, new)
        group.barrier()

    pool.run(rank, ranks=2)


def test_two_wrappers_on_working_groups_both_average(pool):
    def rank(group):
        with group.split(group.rank % 2) as column, group.split(group.rank // 2) as row:
            model = Branches()
            ddp = DDP(DDP(model, process_group=row), process_group=column)
            assert_same_on_all_ranks(group, model.parameters())
            ddp.zero_grad()
            ddp(batch(group.rank)).backward()
            mean_backward(group, plain := copy.deepcopy(model), lambda m, rank: m(batch(rank)))
            assert_same_gradients(group, model, plain)

    pool.run(rank, ranks=4)


def test_replacing_each_layer_looks_at_each_a_few_times(pool):
    class Counted(nn.Linear):
        visits = 0

        def named_modules(self, *arguments, **keywords):
            Counted.visits += 1
            return super().named_modules(*arguments, **keywords)

    def rank(group):
        model = nn.Sequential(*(Counted(4, 4) for _ in range(100)))
        ddp, Counted.visits = DDP(model, process_group=group), 0
        torch.manual_seed(0)
        for name, layer in list(model.named_children()):
            setattr(model, name, nn.Sequential(layer, nn.Linear(4, 4)))
        assert Counted.visits <= 400
        model(batch(group.rank)).sum().backward()
        assert_same_on_all_ranks(group, (p.grad for p in ddp.parameters()))

    pool.run(rank, ranks=2)
