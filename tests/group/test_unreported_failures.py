"""Work that nobody waits for: it finishes, or its failure reaches the program."""

import contextlib
import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as stock
from fault_support import SHORT, Job, assert_blames, error_of, run, total_of_ranks
from waiting import wait_until

import ddpffi

NEXT_CALLS = {
    "blocking": lambda group: group.barrier(),
    "asynchronous": lambda group: group.barrier(async_op=True).wait(),
    "objects": lambda group: group.all_gather_object([0, 0], 1),
    "subgroup": lambda group: group.new_group([0, 1]),
    "through torch": lambda group: stock.barrier(group.as_torch()),
}


@pytest.mark.parametrize("through_torch", [False, True])
@pytest.mark.parametrize("call", NEXT_CALLS)
def test_the_next_call_raises_for_dropped_work_and_the_group_goes_on(backend, call, through_torch):
    def body(me):
        group, values = me.form(), np.ones(4 + me.rank)
        if through_torch:
            work = stock.all_reduce(torch.from_numpy(values), group=group.as_torch(), async_op=True)
        else:
            work = group.all_reduce(values, async_op=True)
        if me.rank == 1:
            assert isinstance(error_of(work.wait), ddpffi.MismatchError)
        # An asynchronous call does not wait for earlier ones, so it raises only for ended work.
        if call == "asynchronous":
            wait_until(work.is_completed)
        del work
        error = error_of(NEXT_CALLS[call], group)
        assert isinstance(error, ddpffi.MismatchError) and "earlier all_reduce" in str(error), error
        return total_of_ranks(group), error_of(group.close)

    assert run(body, 2, backend) == [(3, None)] * 2


@pytest.mark.parametrize("is_waited_for", [False, True])
def test_failed_work_that_is_kept_is_raised_by_its_wait_or_else_by_the_close(
    backend, is_waited_for
):
    def body(me):
        group = me.form()
        work = group.all_reduce(torch.ones(4 + me.rank), async_op=True)
        assert total_of_ranks(group) == 3
        assert not is_waited_for or isinstance(error_of(work.wait), ddpffi.MismatchError)
        return type(error_of(group.close)), group.closed

    expected = type(None) if is_waited_for else ddpffi.MismatchError
    assert run(body, 2, backend) == [(expected, True)] * 2


def test_a_close_lets_collectives_and_sends_finish(backend):
    def body(me):
        total, message = np.ones(4), np.full(100_000, 7.0 * (1 - me.rank))
        with me.form() as group:
            time.sleep(1.5 * me.rank)
            group.all_reduce(total, async_op=True)
            group.recv(message, 0) if me.rank else group.isend(message, 1)
        return total[0], message[-1]

    assert run(body, 2, backend) == [(2, 7)] * 2


def test_a_close_gives_up_at_the_groups_timeout_and_names_the_late_rank():
    def body(me):
        me.await_all_started()
        group = me.form(SHORT)
        if me.rank == 1:
            return me.idle()
        group.barrier(async_op=True)
        return error_of(group.close)

    with Job(body, 2) as job:
        assert_blames(job.hear(0), ddpffi.TimeoutError, 1)


@pytest.mark.parametrize("how", ["with", "finally", "ctrl-c", "receive"])
def test_what_does_not_wait_for_the_peer(how):
    def fail_with_work_pending(group):
        with group if how == "with" else contextlib.closing(group):
            group.barrier(async_op=True)
            raise KeyError

    def body(me):
        group = me.form()
        if me.rank == 1:
            return me.idle()
        if how in ("with", "finally"):
            return type(me.block_in(fail_with_work_pending, group))
        work = group.irecv(np.ones(1), 1) if how == "receive" else group.barrier(async_op=True)
        return type(me.block_in(group.close)) if not work.is_completed() else None

    with Job(body, 2) as job:
        job.await_blocked(0)
        if how == "ctrl-c":
            job.signal(0, signal.SIGINT)
        kinds = {"with": KeyError, "finally": ddpffi.AbortedError, "ctrl-c": KeyboardInterrupt}
        assert job.hear(0) is kinds.get(how, type(None))


def test_a_close_ends_its_receive_although_a_model_goes_on(backend):
    def body(me):
        group, memory, gradient = me.form(), np.zeros(4), np.full(1, 1.0 + me.rank)
        ddp = ddpffi.ArrayDataParallel({"w": np.zeros(1)}, {"w": gradient}, process_group=group)
        if me.rank == 1:
            receive = group.irecv(memory, 0)
            group.close()
            assert isinstance(receive.exception(), ddpffi.AbortedError)
        ddp.sync()
        if me.rank == 0:
            group.isend(np.ones(4), 1)
            time.sleep(0.1)
        ddp.mark_ready("w")
        ddp.sync()
        return memory.tolist(), gradient[0]

    assert run(body, 2, backend) == [([0] * 4, 1.5)] * 2


@pytest.mark.parametrize(("extra", "code"), [(0, 0), (1, 1)])
def test_a_forked_child_of_multiprocessing_finishes_its_work(tmp_path, extra, code):
    def rank(number):
        global kept
        kept = ddpffi.ProcessGroup.from_url((tmp_path / "store").as_uri(), number, 2)
        time.sleep(0.3 * number)
        kept.all_reduce(np.ones(4 + extra * number), async_op=True)

    children = [multiprocessing.get_context("fork").Process(target=rank, args=(n,)) for n in (0, 1)]
    for step in ("start", "join"):
        for child in children:
            getattr(child, step)()
    assert [child.exitcode for child in children] == [code] * 2


def test_through_torch_a_receive_times_out_only_from_its_wait():
    def body(me):
        me.await_all_started()
        view, received = me.form(SHORT).as_torch(), torch.zeros(1)
        if me.rank == 1:
            me.store.get("the timeout has passed")
            stock.send(torch.ones(1), 0, view)
            me.store.set("sent", "")
            return me.idle()
        first, second = (stock.irecv(received, 1, view, tag) for tag in (0, 1))
        time.sleep(1.5 * SHORT)
        me.store.set("the timeout has passed", "")
        me.store.get("sent")
        first.wait()
        return received.item(), type(error_of(second.wait))

    with Job(body, 2) as job:
        assert job.hear(0) == (1, ddpffi.TimeoutError)


def in_two_threads(calls, order, has_main):
    """Each call has its own thread, which are started in one order and then run in `order`."""
    may_start, errors = [threading.Event() for _ in range(3)], []

    def call_in_order(index):
        may_start[order.index(index)].wait()
        errors.append(error_of(calls[index]))
        may_start[order.index(index) + 1].set()

    threads = [threading.Thread(target=call_in_order, args=(i,)) for i in range(has_main, 2)]
    for thread in threads:
        thread.start()
    may_start[0].set()
    if has_main:
        call_in_order(0)
    for thread in threads:
        thread.join()
    return errors


@pytest.mark.parametrize("has_main", [False, True])
@pytest.mark.parametrize("through_torch", [False, True])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_threads_that_swap_places_are_an_error(backend, is_swapped, through_torch, has_main):
    def body(me):
        group, values = me.form(), [torch.tensor(1.0), torch.tensor(10.0)]
        view = group.as_torch()
        reduce = (
            (lambda each: stock.all_reduce(each, group=view)) if through_torch else group.all_reduce
        )
        calls = [lambda each=each: reduce(each) for each in values]
        errors = in_two_threads(calls, [1, 0] if is_swapped and me.rank else [0, 1], has_main)
        if is_swapped:
            return "two threads" in str(errors[1]), "two threads" in str(error_of(group.barrier))
        return errors == [None, None], values == [2, 20]

    assert run(body, 2, backend) == [(True, True)] * 2


def test_ranks_may_call_from_unlike_threads_and_from_any_worker_of_a_pool(backend):
    def body(me):
        group = me.form()
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            workers = [first, second][:: 1 if me.rank else -1] * 3
            totals = [each.submit(total_of_ranks, group).result() for each in workers]
            for _ in range(2):
                totals.append(total_of_ranks(group))
                on_one_rank = first.submit(total_of_ranks, group).result if me.rank else None
                totals.append(on_one_rank() if on_one_rank else total_of_ranks(group))
        return totals

    assert run(body, 2, backend) == [[3] * 10] * 2


def test_a_mismatch_between_threads_says_so():
    def body(me):
        group = me.form()
        group.barrier()
        with ThreadPoolExecutor(1) as pool:
            return str(pool.submit(error_of, group.all_reduce, torch.ones(1 + me.rank)).result())

    assert all("Several threads" in message for message in run(body, 2))
