"""What the "ddpffi" backend of stock torch.distributed does beyond computing what "gloo" does."""

import gc
import importlib
import importlib.metadata
import os
import random
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from fault_support import raises_blaming
from leaks import assert_no_more_than, resources
from waiting import ended_by_ctrl_c, threads_of

import ddpffi

LONG = timedelta(minutes=5)


def total_of_ones():
    x = torch.ones(3)
    dist.all_reduce(x)
    return x.tolist()


def test_a_call_writes_its_logical_elements_only(on_stock, backend):
    def broadcast_a_column(rank, side):
        matrix = torch.full((4, 3), float(rank))
        dist.broadcast(matrix[:, 0], 1)
        return matrix.tolist()

    assert on_stock(broadcast_a_column, backend=backend) == [[[1, 0, 0]] * 4, [[1, 1, 1]] * 4]


def test_averages_and_premultiplied_sums(on_stock):
    def reduce(rank, side):
        make = dist._make_nccl_premul_sum
        results = []
        for op in (dist.ReduceOp.AVG, make(0.25), make(torch.tensor([3.0]))):
            x = torch.tensor([2.0 + 4 * rank])
            dist.all_reduce(x, op)
            results.append(x.item())
        return results

    assert on_stock(reduce) == [[4, 2, 24]] * 2


def test_the_options_choose_the_transport(on_stock):
    def has_gloo_threads(rank, side):
        return sum("gloo" in name for name, _ in threads_of())

    assert on_stock(has_gloo_threads, backend="gloo") > on_stock(has_gloo_threads)
    with pytest.raises(ddpffi.RankFailedError, match="unknown backend 'mpi'"):
        on_stock(has_gloo_threads, backend="mpi")


def test_it_can_be_named_for_one_device(on_stock):
    assert on_stock(lambda *_: total_of_ones(), name="cpu:ddpffi") == [[2, 2, 2]] * 2


@pytest.mark.parametrize("async_op", [False, True])
def test_a_mismatch_names_the_rank_and_spares_the_group(on_stock, backend, async_op):
    def disagree(rank, side):
        with raises_blaming(ddpffi.MismatchError, 2) as caught:
            dist.all_reduce(torch.ones(5 if rank == 2 else 4), async_op=async_op).wait()
        return caught.value.operation, total_of_ones()

    assert on_stock(disagree, ranks=3, backend=backend) == [("all_reduce", [3, 3, 3])] * 3


@pytest.mark.parametrize("async_op", [False, True])
def test_a_refused_call_tells_the_peers_in_call_order(on_stock, async_op):
    def refuse(rank, side):
        if rank == 0:
            side.barrier()
        earlier = [dist.all_reduce(torch.ones(2), async_op=True) for _ in range(3)]
        if rank == 1:
            with pytest.raises(ddpffi.InvalidArgumentError, match="needs one tensor or list"):
                dist.group.WORLD.reduce([torch.ones(1), torch.ones(1)])
            side.barrier()
            with pytest.raises(ddpffi.InvalidArgumentError, match="overlap"):
                dist.all_reduce(torch.ones(1).expand(4), async_op=async_op)
        else:
            for cause in ("needs one tensor or list", "overlap"):
                with pytest.raises(ddpffi.MismatchError, match=f"rank 1 .*{cause}"):
                    dist.all_reduce(torch.ones(4))
        return [work.get_future().wait()[0].tolist() for work in earlier], total_of_ones()

    assert on_stock(refuse) == [([[2, 2]] * 3, [2, 2, 2])] * 2


def test_a_future_carries_the_failure(on_stock):
    def disagree(rank, side):
        work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        with pytest.raises(RuntimeError, match="calls do not match"):
            work.get_future().wait()
        return work.is_completed()

    assert on_stock(disagree) == [True, True]


def test_a_wait_that_times_out_leaves_the_work_pending(on_stock):
    def wait_early(rank, side):
        if rank == 1:
            side.barrier()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        future = work.get_future()
        if rank == 0:
            with pytest.raises(TimeoutError, match="still pending"):
                work.wait(timedelta(milliseconds=50))
            assert not work.is_completed()
            assert not future.done()
            side.barrier()
        work.wait()
        return future.value()[0].item()

    assert on_stock(wait_early) == [2, 2]


def test_a_monitored_barrier_names_every_late_rank(on_stock):
    def arrive_alone(rank, side):
        if rank == 1:
            with raises_blaming(ddpffi.TimeoutError, 0, 2):
                dist.group.WORLD.monitored_barrier(timedelta(seconds=0.3), wait_all_ranks=True)
        side.barrier()

    on_stock(arrive_alone, ranks=3)


def test_a_subgroup_has_its_own_timeout(on_stock):
    def arrive_alone(rank, side):
        group = dist.group.WORLD.split_group([0, 1], timeout=LONG)
        group.set_timeout(timedelta(seconds=0.3))
        side.barrier()
        if rank == 0:
            with raises_blaming(ddpffi.TimeoutError, 1):
                group.allreduce([torch.ones(1)]).wait()
        return total_of_ones()

    assert on_stock(arrive_alone) == [[2, 2, 2]] * 2


def test_abort_ends_calls_on_every_rank(on_stock):
    def abort(rank, side):
        work = dist.irecv(torch.ones(1), 1 - rank)
        side.barrier()
        if rank == 1:
            dist.group.WORLD.abort()
        for call in (work.wait, dist.barrier):
            with raises_blaming(ddpffi.AbortedError, 1):
                call()

    on_stock(abort)


@pytest.mark.parametrize("behind_another", [False, True])
def test_ctrl_c_in_a_collective_aborts_the_group(on_stock, behind_another):
    def interrupt(rank, side):
        if rank == 0:
            if behind_another:
                dist.barrier(async_op=True)
            with ended_by_ctrl_c():
                total_of_ones()
        side.barrier()
        if rank == 1:
            with raises_blaming(ddpffi.AbortedError, 0):
                # It may finish the one call that rank 0 had entered.
                dist.barrier() if behind_another else total_of_ones()
                dist.barrier()

    on_stock(interrupt)


def test_ctrl_c_in_a_wait_harms_nothing(on_stock):
    def interrupt(rank, side):
        x = torch.ones(1)
        if rank == 1:
            side.barrier()
        work = dist.all_reduce(x, async_op=True)
        if rank == 0:
            with ended_by_ctrl_c():
                work.wait()
            side.barrier()
        work.wait()
        return x.item()

    assert on_stock(interrupt) == [2, 2]


def test_collectives_from_callbacks_keep_one_order_on_all_ranks(on_stock, backend):
    """Each call has its own size, so that any change of order is a mismatch."""

    def race(rank, side):
        delays = random.Random(rank)

        def reduce(count):
            time.sleep(delays.choice([0, 0, 0, 0.002]))
            return dist.all_reduce(torch.ones(count), async_op=True).get_future()

        def chain(count):
            first = reduce(count)
            time.sleep(delays.choice([0, 0, 0.004]))
            second = first.then(lambda _: reduce(count + 1).wait())
            return second.then(lambda _: reduce(count + 2).wait()[0].sum().item())

        futures = []
        for index in range(60):
            futures.append(chain(10 + 3 * index))
            if index % 7 == 0:
                assert total_of_ones() == [3, 3, 3]
        return [future.wait() for future in futures]

    expected = [3 * (12 + 3 * index) for index in range(60)]
    assert on_stock(race, ranks=3, backend=backend) == [expected] * 3


def test_a_callback_can_wait_for_a_later_call(on_stock):
    def wait_ahead(rank, side):
        if rank == 1:
            side.barrier()
        x = torch.ones(1)
        first, later = dist.barrier(async_op=True), dist.all_reduce(x, async_op=True)
        future = first.get_future().then(lambda _: later.wait() and x.item())
        if rank == 0:
            side.barrier()
        return future.wait()

    assert on_stock(wait_ahead) == [2, 2]


def test_destroying_lets_pending_work_end(on_stock):
    def destroy_early(rank, side):
        # Longer than closing a group of our own would wait.
        time.sleep(1.5 * rank)
        x = torch.ones(1)
        dist.all_reduce(x, async_op=True)
        group = dist.group.WORLD
        dist.destroy_process_group()
        with pytest.raises(ddpffi.ClosedError):
            group.allreduce([torch.ones(1)]).wait()
        return x.item()

    assert on_stock(destroy_early) == [2, 2]


def test_a_group_may_be_dropped_with_callbacks_pending(on_stock):
    def drop(rank, side):
        before = resources()
        group, called = dist.group.WORLD.split_group([0, 1]), threading.Event()
        if rank == 1:
            side.barrier()
        group.allreduce([torch.ones(1)]).get_future().then(lambda _: called.set())
        del group
        if rank == 0:
            side.barrier()
        assert called.wait(50)
        assert_no_more_than(before)

    on_stock(drop)


def test_one_store_serves_many_rounds_and_nothing_leaks(on_stock):
    def cycle(rank, side):
        store = dist.PrefixStore("again", dist.distributed_c10d._get_default_store())
        held = []
        for _ in range(10):
            dist.destroy_process_group()
            dist.init_process_group("ddpffi", store=store, rank=rank, world_size=2)
            assert total_of_ones() == [2, 2, 2]
            held.append(resources())
            # The link to a peer that has left already would be missing from the count.
            side.barrier()
        assert_no_more_than(held[0])
        side.barrier()

    on_stock(cycle)


def test_a_forked_child_is_refused(on_stock):
    def fork(rank, side):
        dist.barrier(async_op=True).wait()
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(ddpffi.ClosedError):
                    total_of_ones()
                dist.destroy_process_group()
                gc.collect()
                os._exit(7)
            finally:
                os._exit(1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), total_of_ones()

    assert on_stock(fork) == [(7, [2, 2, 2])] * 2


def test_the_entry_point_registers_the_backend(pool):
    def load(side):
        [entry] = importlib.metadata.entry_points(group="torch.distributed.backends", name="ddpffi")
        dist.Backend._plugins.pop("DDPFFI", None)
        entry.load()()
        return "DDPFFI" in dist.Backend._plugins

    assert pool.run(load, ranks=1) == [True]


def test_attaching_needs_a_registered_group():
    error = ddpffi.lib.ddpffi_attach_torch_backend(b"nobody", ddpffi.ffi.NULL)
    assert ddpffi.lib.Error_code(error) == ddpffi.InvalidArgumentError.code
    assert b'registered as "nobody"' in ddpffi.ffi.string(ddpffi.lib.Error_message(error))
    ddpffi.lib.Error_Free(error)
