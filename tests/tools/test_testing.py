"""The pool and the thread ranks of ddpffi.testing."""

import importlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from launching import is_alive, wait_until

import ddpffi
from ddpffi.testing import RankPool


def total(group):
    value = torch.tensor(group.rank + 1)
    group.all_reduce(value)
    return value.item()


@pytest.fixture(params=["processes", "threads"])
def run(request, pool, threads):
    return pool.run if request.param == "processes" else threads


@pytest.mark.parametrize("ranks", [1, 3])
def test_results_come_in_rank_order(run, backend, ranks):
    offset = 10
    results = run(
        lambda group, scale: (group.rank * scale + offset, group.size, group.backend, total(group)),
        2,
        ranks=ranks,
        backend=backend,
    )
    assert results == [(r * 2 + 10, ranks, backend, sum(range(ranks + 1))) for r in range(ranks)]


def test_the_cause_is_reported_and_not_the_waiting_peer(run, backend):
    def fail_on_rank_one(group):
        if group.rank == 1:
            raise KeyError("lost key")
        group.barrier()

    with pytest.raises(ddpffi.RankFailedError, match="lost key") as caught:
        run(fail_on_rank_one, ranks=2, backend=backend)
    assert caught.value.rank == 1
    assert isinstance(caught.value.__cause__, KeyError)
    assert run(total, ranks=2, backend=backend) == [3, 3]


def test_a_late_rank_is_named(run, tmp_path):
    def wait_on_rank_one(group):
        wait_until(lambda: group.rank == 0 or (tmp_path / "go").exists())

    with pytest.raises(ddpffi.TimeoutError) as caught:
        run(wait_on_rank_one, ranks=2, timeout=2)
    (tmp_path / "go").touch()
    assert caught.value.ranks == (1,)
    assert run(total, ranks=2) == [3, 3]


@pytest.mark.parametrize(("ranks", "skipping"), [(2, (0,)), (2, (1,)), (3, (0, 2))])
def test_a_rank_that_skips_a_collective_is_named(run, backend, ranks, skipping):
    with pytest.raises(ddpffi.MismatchError) as caught:
        run(lambda group: group.rank in skipping or total(group), ranks=ranks, backend=backend)
    assert caught.value.ranks == skipping
    assert run(total, ranks=2, backend=backend) == [3, 3]


@pytest.fixture(scope="module")
def default_pool():
    with RankPool(3) as pool:
        yield pool


def default_totals(group):
    values = torch.tensor([group.rank + 1, group.rank + 1])
    ddpffi.distributed.all_reduce(values[:1])
    torch.distributed.all_reduce(values[1:])
    return values.tolist()


def test_code_under_test_finds_default_groups(default_pool, backend):
    for ranks, expected in [(3, 6), (2, 3), (2, 3), (3, 6)]:
        assert (
            default_pool.run(default_totals, ranks=ranks, backend=backend)
            == [[expected] * 2] * ranks
        )


@pytest.mark.parametrize("name", ["ddpffi.distributed", "torch.distributed"])
def test_default_groups_outlast_what_a_run_does(default_pool, name):
    def run(action):
        return default_pool.run(lambda group: action(importlib.import_module(name), group.rank))

    with pytest.raises(ddpffi.MismatchError, match=r"^rank 1 returned") as caught:
        run(lambda dist, rank: rank == 1 or dist.barrier())
    assert caught.value.ranks == (1,)
    assert default_pool.run(default_totals) == [[6, 6]] * 3
    with pytest.raises(ddpffi.RankFailedError) as caught:
        run(lambda dist, rank: 1 / (rank - 2) and dist.barrier())
    assert (caught.value.rank, type(caught.value.__cause__)) == (2, ZeroDivisionError)
    assert default_pool.run(default_totals) == [[6, 6]] * 3
    run(lambda dist, rank: rank or dist.destroy_process_group())
    assert default_pool.run(default_totals) == [[6, 6]] * 3

    def descriptors_after_a_subgroup(dist, rank):
        dist.new_group([0, 1, 2])
        return len(os.listdir("/proc/self/fd"))

    assert run(descriptors_after_a_subgroup) == run(descriptors_after_a_subgroup)


@pytest.mark.parametrize("name", ["ddpffi.distributed", "torch.distributed"])
def test_code_under_test_may_make_and_keep_its_own_default_group(default_pool, tmp_path, name):
    def make(group):
        url, reverse = f"file://{tmp_path}/store", 2 - group.rank
        importlib.import_module(name).init_process_group("gloo", url, rank=reverse, world_size=3)

    default_pool.run(make)
    assert default_pool.run(lambda _: importlib.import_module(name).get_rank()) == [2, 1, 0]
    default_pool.run(lambda _: importlib.import_module(name).destroy_process_group())
    assert default_pool.run(default_totals) == [[6, 6]] * 3


def test_ranks_and_groups_are_reused(pool):
    def identity(group):
        return os.getpid(), id(group)

    first = pool.run(identity)
    assert len({pid for pid, _ in first} - {os.getpid()}) == 4
    assert pool.run(identity) == first


@pytest.mark.parametrize("harm", ["abort", "close"])
def test_a_spoiled_group_is_replaced(pool, backend, harm):
    pool.run(lambda group: group.rank == 0 and getattr(group, harm)(), ranks=2, backend=backend)
    assert pool.run(total, ranks=2, backend=backend) == [3, 3]


def test_a_dead_rank_is_reported_and_replaced(pool):
    with pytest.raises(ddpffi.RankFailedError) as caught:
        pool.run(lambda group: os._exit(7) if group.rank == 2 else group.barrier())
    assert (caught.value.rank, caught.value.exit_code) == (2, 7)
    victim = pool.run(lambda _: os.getpid())[1]
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: not is_alive(victim))
    assert pool.run(total) == [10] * 4


def test_a_pool_has_its_environment_and_leaves_no_process():
    # The pool outlives the thread that made it.
    with ThreadPoolExecutor(1) as thread:
        own = thread.submit(RankPool, 2, env={"POOL_COLOR": "red"}).result()
    with own:
        assert own.run(lambda _: os.environ["POOL_COLOR"]) == ["red", "red"]
        pids = own.run(lambda _: os.getpid())
        children = own.run(lambda _: subprocess.Popen(["sleep", "600"]).pid)
        with pytest.raises(ddpffi.InvalidArgumentError, match="1 to 2"):
            own.run(total, ranks=3)
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]
    assert not any(map(is_alive, children))
    with pytest.raises(ddpffi.ClosedError):
        own.run(total)
