"""Our groups as torch.distributed sees them: the default group, and `as_torch()`."""

import time

import pytest
import torch
import torch.distributed as stock
from fault_support import error_of, total_of_ranks
from gpus import take_gpu
from torch import nn

import ddpffi
import ddpffi.distributed as dist


@pytest.mark.parametrize("rendezvous", ["environment", "file", "store"])
def test_stock_sees_the_job_each_time_it_forms(rendezvous, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def work(rank):
        place = {"rank": rank, "world_size": 2}
        seen = []
        with ddpffi.FileStore(tmp_path / "kept") as store:
            where = {
                "environment": {},
                "file": {"init_method": (tmp_path / "store").as_uri(), **place},
                "store": {"store": store, **place},
            }[rendezvous]
            for _ in range(2):
                dist.init_process_group(**where)
                first, second, third = (torch.tensor(rank + n) for n in (1, 10, 100))
                # Pending on one side while the other is used.
                pending = stock.all_reduce(first, async_op=True)
                dist.all_reduce(second)
                stock.all_reduce(third, group=stock.new_group(backend="gloo"))
                pending.wait()
                seen.append((stock.get_rank(), first.item(), second.item(), third.item()))
                dist.barrier()
                dist.destroy_process_group()
                assert not stock.is_initialized()
        return seen

    assert ddpffi.spawn(work, nprocs=2) == [[(rank, 3, 21, 201)] * 2 for rank in range(2)]


def test_both_interfaces_call_one_group():
    def work(rank):
        dist.init_process_group(timeout=60)
        sums = [torch.full((size,), rank + 1.0) for size in range(1, 41)]
        sides = [dist if index % 3 == 0 else stock for index in range(len(sums))]
        time.sleep(0.1 * rank)
        works = [
            side.all_reduce(each, async_op=True) for side, each in zip(sides, sums, strict=True)
        ]
        for each in works:
            each.wait()
        # A library is called on one rank only, where the other goes on with the program.
        with pytest.raises(ddpffi.MismatchError, match="barrier"):
            stock.all_reduce(sums[0]) if rank == 0 else dist.barrier()
        # Some libraries do this when they are done.
        stock.destroy_process_group()
        dist.all_reduce(sums[0])
        dist.destroy_process_group()
        return [each.unique().tolist() for each in sums]

    assert ddpffi.spawn(work, nprocs=2) == [[[6]] + [[3]] * 39] * 2


def test_aborting_the_group_fails_stocks_calls():
    def work(_):
        dist.init_process_group()
        dist.group.WORLD.abort()
        with pytest.raises(ddpffi.AbortedError) as failure:
            stock.all_reduce(torch.ones(1))
        return failure.value.ranks

    assert ddpffi.spawn(work) == [(0,)]


def test_a_stock_group_that_exists_is_not_touched():
    def work(_):
        stock.init_process_group("gloo", store=stock.HashStore(), rank=0, world_size=1)
        with pytest.raises(ddpffi.InvalidArgumentError, match="initialised already"):
            dist.init_process_group(also_torch=True)
        return stock.get_backend(), dist.is_initialized()

    assert ddpffi.spawn(work) == [("gloo", False)]


def test_stock_is_left_alone_if_it_has_a_group_or_on_request():
    def work(_):
        dist.init_process_group(also_torch=False)
        assert ddpffi.DistributedDataParallel(nn.Linear(1, 1)).process_group.size() == 1
        was_initialized = stock.is_initialized()
        dist.destroy_process_group()
        stock.init_process_group("gloo", store=stock.HashStore(), rank=0, world_size=1)
        dist.init_process_group()
        dist.destroy_process_group()
        return was_initialized, stock.get_backend()

    assert ddpffi.spawn(work) == [(False, "gloo")]


def test_a_default_group_forms_with_ranks_that_know_nothing_of_torch():
    def work(rank):
        group = ddpffi.ProcessGroup.from_env() if rank else dist.init_process_group()
        return total_of_ranks(group or dist.group.WORLD)

    assert ddpffi.spawn(work, nprocs=2) == [3, 3]


def train_with_zero_and_a_checkpoint(group, folder, device):
    """Return whether torch's clients, given the model's group, end at one process's weights."""
    from torch.distributed import checkpoint
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ddp, plain = (nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)).to(device) for _ in range(2))
    ddp = ddpffi.DistributedDataParallel(ddp, process_group=group)
    plain.load_state_dict(ddp.module.state_dict())
    view = ddp.process_group
    assert view is group.as_torch() and ddp.group is group
    assert (stock.get_rank(view), stock.get_world_size(view)) == (group.rank, group.size)
    ours = ZeroRedundancyOptimizer(ddp.parameters(), torch.optim.Adam, process_group=view)
    theirs = torch.optim.Adam(plain.parameters())
    inputs = torch.arange(2.0 * group.size, device=device).view(-1, 2)
    for model, optimizer, rows in (ddp, ours, inputs[group.rank]), (plain, theirs, inputs):
        for _ in range(3):
            optimizer.zero_grad()
            model(rows).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(list(ddp.parameters()), list(plain.parameters()))
    checkpoint.save({f"part{group.rank}": inputs}, checkpoint_id=folder, process_group=view)
    return sorted(checkpoint.FileSystemReader(folder).read_metadata().state_dict_metadata)


@pytest.mark.usefixtures("preloaded_dynamo")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("start", ["default group", "no default group"])
def test_torchs_clients_take_a_group_and_a_subgroup(tmp_path, start, device):
    def work(rank):
        if device == "cuda":
            take_gpu(rank)
        if start == "default group":
            dist.init_process_group()
        with dist.group.WORLD or ddpffi.ProcessGroup.from_env() as whole:
            pair = whole.new_group([0, 2])
            keys = [pair and train_with_zero_and_a_checkpoint(pair, tmp_path / "pair", device)]
            keys.append(train_with_zero_and_a_checkpoint(whole, tmp_path / "whole", device))
        assert not stock.is_initialized()
        return keys

    pair, whole = ["part0", "part1"], ["part0", "part1", "part2"]
    assert ddpffi.spawn(work, nprocs=3) == [[pair, whole], [None, whole], [pair, whole]]


def test_torch_cannot_form_groups_from_a_view_that_has_no_store():
    def work(_):
        with ddpffi.ProcessGroup.from_env() as group:
            group.as_torch()
            return str(error_of(stock.new_group))

    assert all("init_process_group" in each for each in ddpffi.spawn(work, nprocs=2))


def test_the_module_has_torchs_other_names_and_takes_their_groups():
    def work(rank):
        dist.init_process_group()
        assert dist.breakpoint is stock.breakpoint and "init_device_mesh" in dir(dist)
        assert not hasattr(dist, "pigeon")
        column = dist.init_device_mesh("cpu", (2, 2)).get_group(0)
        total, sent, names = torch.tensor(rank), torch.tensor(rank), [None, None]
        dist.all_reduce(total, dist.ReduceOp.MAX, column)
        dist.broadcast(sent, rank % 2 + 2, column)
        dist.all_gather_object(names, rank, column)
        dist.barrier(column)
        sender = dist.recv(sent, group=column) if rank >= 2 else dist.send(sent, rank + 2, column)
        return total.item(), sent.item(), names, dist.get_rank(column), sender

    expected = [
        (r % 2 + 2, r % 2 + 2, [r % 2, r % 2 + 2], r // 2, None if r < 2 else r - 2)
        for r in range(4)
    ]
    assert ddpffi.spawn(work, nprocs=4) == expected


@pytest.mark.usefixtures("preloaded_dynamo")
def test_the_module_compiles_to_one_graph():
    def work(rank):
        dist.init_process_group()
        subgroup = dist.new_group([0, 1])

        def layer(x):
            total, largest = 2 * x, x + dist.get_rank()
            dist.all_reduce(total)
            dist.all_reduce(largest, dist.ReduceOp.MAX, subgroup)
            rows, parts = x.new_empty(dist.get_world_size()), [x.clone(), x.clone()]
            dist.all_gather_into_tensor(rows, x)
            dist.all_gather(parts, x)
            own, swapped = torch.empty_like(x), torch.empty_like(rows)
            dist.reduce_scatter_tensor(own, rows)
            dist.all_to_all_single(swapped, rows)
            return torch.cat([total, largest, rows, *parts, own, swapped]) * dist.is_initialized()

        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        return compiled(torch.tensor([rank + 1.0])).tolist()

    expected = [[6, 3, 1, 2, 1, 2, 2 * value, value, value] for value in (1, 2)]
    assert ddpffi.spawn(work, nprocs=2) == expected


def test_a_forked_child_can_ask_but_not_call_and_may_start_afresh():
    def child(_):
        group = dist.group.WORLD
        facts = dist.is_initialized(), dist.get_rank(), dist.get_world_size(), dist.get_backend()
        facts += group.local_rank, group.global_ranks, type(error_of(dist.barrier))
        dist.init_process_group()
        return *facts, stock.get_world_size()

    def work(_):
        dist.init_process_group()
        (facts,) = ddpffi.spawn(child)
        return *facts, total_of_ranks(dist.group.WORLD)

    expected = [(True, r, 2, "shm", r, [0, 1], ddpffi.ClosedError, 1, 3) for r in range(2)]
    assert ddpffi.spawn(work, nprocs=2) == expected


def test_ranks_that_give_torchs_new_group_different_lists_are_told_so():
    def work(rank):
        dist.init_process_group()
        error = rank % 2 or error_of(stock.new_group, [0, 3] if rank == 0 else [1, 2])
        dist.barrier()
        return str(error)

    for message in ddpffi.spawn(work, nprocs=4)[::2]:
        assert "new_group([0, 3])" in message and "new_group([1, 2])" in message
