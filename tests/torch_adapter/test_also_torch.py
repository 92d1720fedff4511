"""`init_process_group(also_torch=True)`, and the warning without it."""

import sys
import time
import types
import warnings

import pytest
import torch
import torch.distributed as stock

import ddpffi
import ddpffi.distributed as dist


@pytest.mark.parametrize("meeting", ["environment", "file", "store"])
def test_stock_sees_the_job_each_time_it_forms(meeting, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def work(rank):
        place = {"rank": rank, "world_size": 2}
        seen = []
        with ddpffi.FileStore(tmp_path / "kept") as store:
            where = {
                "environment": {},
                "file": {"init_method": (tmp_path / "store").as_uri(), **place},
                "store": {"store": store, **place},
            }[meeting]
            for _ in range(2):
                dist.init_process_group(also_torch=True, **where)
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
        dist.init_process_group(also_torch=True, timeout=60)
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
        dist.init_process_group(also_torch=True)
        dist.group.WORLD.abort()
        with pytest.raises(ddpffi.AbortedError) as failure:
            stock.all_reduce(torch.ones(1))
        return str(failure.value)

    assert "rank 0 aborted the group" in ddpffi.spawn(work)[0]


def test_a_stock_group_that_exists_is_not_touched():
    def work(_):
        stock.init_process_group("gloo", store=stock.HashStore(), rank=0, world_size=1)
        with pytest.raises(ddpffi.InvalidArgumentError, match="initialised already"):
            dist.init_process_group(also_torch=True)
        return stock.get_backend(), dist.is_initialized()

    assert ddpffi.spawn(work) == [("gloo", False)]


@pytest.mark.parametrize(
    ("also_torch", "loaded", "count"),
    [
        (None, "before", 1),
        (None, "after", 1),
        (None, "never", 0),
        (False, "before", 0),
        (True, "before", 0),
    ],
)
def test_a_library_that_cannot_see_the_job_gets_one_warning(also_torch, loaded, count):
    def work(rank):
        sys.modules.pop("torch.distributed.checkpoint", None)
        library = {"torchmetrics": types.ModuleType("torchmetrics")}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                sys.modules.update(library if loaded == "before" else {})
                dist.init_process_group(also_torch=also_torch)
                sys.modules.update(library if loaded == "after" else {})
                dist.destroy_process_group()
        return [(str(each.message), each.filename) for each in caught]

    for caught in ddpffi.spawn(work, nprocs=2):
        assert len(caught) == count
        for message, file in caught:
            assert "torchmetrics will see only this rank" in message
            assert file == __file__
