"""Waiting for work without blocking a thread: asyncio, the descriptor, and bounded waits."""

import asyncio
import os
import select
import threading

import numpy as np
import pytest
import torch
from c_calls import check, result
from fault_support import error_of, raises_blaming

import ddpffi


@pytest.fixture
def run(pool, backend):
    return lambda fn: pool.run(fn, ranks=2, backend=backend)


def test_other_tasks_run_while_one_awaits(run):
    async def main(group):
        values, go = np.full(3, group.rank + 1), np.zeros(1)
        if group.rank == 1:
            await group.irecv(go, 0)

        async def let_the_peer_start():
            await asyncio.sleep(0.02)
            await group.isend(go, 1)

        work = group.all_reduce(values, async_op=True)
        others = [] if group.rank else [let_the_peer_start()]
        outputs, *_ = await asyncio.gather(work, *others)
        assert outputs[0] is (await work)[0] is values
        with pytest.raises(ddpffi.MismatchError):
            await group.all_reduce(np.ones(group.rank + 1), async_op=True)
        return values.tolist()

    assert run(lambda group: asyncio.run(main(group))) == [[3, 3, 3]] * 2


def test_a_cancelled_await_leaves_the_call_to_a_later_loop(run):
    def call(group):
        value, go = torch.tensor(group.rank + 1), torch.zeros(1)
        if group.rank == 1:
            group.recv(go, 0)
        work = group.all_reduce(value, async_op=True)
        if group.rank == 0:
            with pytest.raises(asyncio.TimeoutError):
                asyncio.run(asyncio.wait_for(work, 0.02))
            group.send(go, 1)
        return asyncio.run(asyncio.wait_for(work, 60))[0].item()

    assert run(call) == [3, 3]


def test_closing_the_group_ends_an_await(threads):
    async def main(group):
        work = group.irecv(np.zeros(1))
        asyncio.get_running_loop().call_soon(lambda: (group.abort(), group.close()))
        with pytest.raises(ddpffi.AbortedError):
            await work

    threads(lambda group: group.rank or asyncio.run(main(group)))


def test_a_wait_that_runs_out_is_told_from_work_that_does(run):
    def call(group):
        with group.split(0) as doomed:
            if group.rank == 0:
                work, completed = doomed.irecv(np.zeros(1), 1), ddpffi.ffi.new("int32_t*", 7)
                check(ddpffi.lib.Work_wait_for(work.handle, 0, completed))
                assert (completed[0], work.wait_for(0), work.wait_for(0.01)) == (0, False, False)
            ended = group.barrier(async_op=True)
            assert ended.wait_for(60) is ended.wait_for(None) is True
            if group.rank == 0:
                with raises_blaming(ddpffi.TimeoutError, 1):
                    doomed.irecv(np.zeros(1), 1, tag=1, timeout=0.1).wait_for(60)
            group.barrier()

    run(call)


@pytest.mark.parametrize("loop_reads", [False, True])
def test_the_descriptor_is_readable_while_there_is_work_to_collect(run, loop_reads):
    def call(group):
        lib, go = ddpffi.lib, np.zeros(1)
        if group.rank == 1:
            for tag in (2, 0, 1):
                group.recv(go, 0)
                error = error_of(group.send, np.zeros(1 if tag else 2), 0, tag)
                assert (error is None) == (tag != 0)
            return
        works = [group.irecv(np.zeros(1), 1, tag) for tag in range(3)]
        for work in works:
            check(lib.PG_watch_work(group.handle, work.handle))
        descriptor = result("int32_t", lib.PG_completion_fd, group.handle)
        for tag in (2, 0, 1):
            assert not select.select([descriptor], [], [], 0.01)[0]
            group.send(go, 1)
            assert select.select([descriptor], [], [], 60)[0]
            if loop_reads:
                os.read(descriptor, 99)
            collected = [result("DdpWork*", lib.PG_collect_work, group.handle) for _ in range(2)]
            assert collected == [works[tag].handle, ddpffi.ffi.NULL]
            assert works[tag].is_success() == (tag != 0)

    run(call)


def test_work_that_ended_before_it_was_watched_is_reported_until_the_group_is_freed(threads):
    def call(group):
        lib, works = ddpffi.lib, [group.barrier(async_op=True) for _ in range(3)]
        for work in works:
            work.wait()
            check(lib.PG_watch_work(group.handle, work.handle))
        with open(os.dup(result("int32_t", lib.PG_completion_fd, group.handle)), "rb", 0) as pipe:
            for work in works:
                assert select.select([pipe], [], [], 0)[0]
                assert result("DdpWork*", lib.PG_collect_work, group.handle) == work.handle
            assert not select.select([pipe], [], [], 0)[0]
            group.close()
            assert select.select([pipe], [], [], 60)[0]
            assert pipe.read() == b""

    threads(call, ranks=1)


def test_closing_does_not_wait_for_a_callback_that_waits_for_it(threads):
    closed, waited = threading.Event(), []

    def call(group):
        if group.rank == 1:
            group.barrier()
            return group.send(np.zeros(1), 0)
        work = group.irecv(np.zeros(1), 1)
        later = work.get_future().then(lambda _: waited.append(closed.wait(30)))
        group.barrier()
        work.wait()
        group.close()
        closed.set()
        later.wait()

    threads(call)
    assert waited == [True]


def test_the_error_of_watched_work_is_left_to_its_loop_and_not_raised_by_the_close(threads):
    def call(group):
        work = group.all_reduce(np.zeros(group.rank + 1), async_op=True)
        check(ddpffi.lib.PG_watch_work(group.handle, work.handle))
        group.close()
        return type(work.exception())

    assert threads(call) == [ddpffi.MismatchError] * 2
