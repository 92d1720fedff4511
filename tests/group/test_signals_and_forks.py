"""Signals, forks, and hosts on which memory cannot be shared."""

import ctypes
import errno
import gc
import os
import platform
import resource
import signal
import struct
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from fault_support import LONG, SHORT, Job, assert_blames, error_of, run, total_of_ranks
from leaks import assert_no_more_than, resources
from torch.utils.data import DataLoader
from waiting import signal_once_blocked, wait_until

import ddpffi

LIBC = ctypes.CDLL(None, use_errno=True)
CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWPID = 0x20000, 0x8000000, 0x20000000
MS_REC, MS_PRIVATE = 0x4000, 0x40000


def test_ctrl_c_in_a_collective_aborts_the_group_but_in_a_wait_harms_nothing(backend):
    def body(me):
        group = me.form()
        tensor = torch.ones(4)
        if me.rank == 1:
            me.idle()
            group.all_reduce(tensor)
            me.hear()
            return error_of(group.barrier)
        work = group.all_reduce(tensor, async_op=True)
        me.say(me.block_in(work.wait))
        work.wait()
        return tensor.tolist(), me.block_in(group.barrier), error_of(group.barrier)

    with Job(body, 2, backend) as job:
        job.await_blocked()
        job.signal(0, signal.SIGINT)
        assert type(job.hear(0)) is KeyboardInterrupt
        job.tell(1)
        job.await_blocked(0)
        job.signal(0, signal.SIGINT)
        values, interrupt, later = job.hear(0)
        job.tell(1)
        assert_blames(job.hear(1), ddpffi.AbortedError, 0)
    assert values == [2] * 4
    assert type(interrupt) is KeyboardInterrupt
    assert_blames(later, ddpffi.AbortedError, 0)


def test_no_interrupt_is_lost_between_asynchronous_calls():
    def body(me):
        group = me.form()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        tensor, caught = torch.ones(1), 0

        # Apart from the `try`, which in Python 3.13.0 does not cover a loop's jump back.
        def call_until_interrupted(seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                group.all_reduce(tensor, async_op=True).wait()
            time.sleep(1)

        for attempt in range(300):
            try:
                call_until_interrupted(0.0005 + attempt * 1e-6)
            except KeyboardInterrupt:
                caught += 1
        return caught

    assert run(body, 1) == [300]


def test_harmless_signals_break_nothing(backend):
    def body(me):
        handled = []
        signal.signal(signal.SIGALRM, lambda *_: handled.append(None))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        group = me.form()
        part = group.new_group([1, 0])
        totals = {total_of_ranks(each, count) for each in (group, part) for count in (1, 10**6)}
        data = torch.full((10**6,), float(me.rank))
        (group.recv if me.rank else group.send)(data, 1 - me.rank)
        time.sleep(0.2 * me.rank)
        group.barrier()
        signal.setitimer(signal.ITIMER_REAL, 0)
        return totals, data.any().item(), len(handled) > 0

    assert run(body, 2, backend) == [({3}, False, True)] * 2


def test_a_job_that_is_suspended_and_resumed_goes_on(backend):
    def body(me):
        group = me.form()
        if me.rank == 1:
            me.idle()
            return total_of_ranks(group)
        return me.block_in(total_of_ranks, group)

    with Job(body, 2, backend) as job:
        job.await_blocked()
        for number in (signal.SIGSTOP, signal.SIGCONT):
            for rank in range(2):
                job.signal(rank, number)
            time.sleep(0.1)
        job.tell(1)
        assert job.hear_from() == [3, 3]


@pytest.mark.parametrize("behind_work", [False, True])
@pytest.mark.parametrize(
    ("action", "raised"),
    [
        (lambda group: group.close(), ddpffi.AbortedError),
        (lambda group: group.abort(), ddpffi.AbortedError),
        (lambda group: group.barrier(), ddpffi.InvalidArgumentError),
        (lambda _: sys.exit(3), SystemExit),
    ],
    ids=["close", "abort", "collective", "exit"],
)
def test_a_signal_handler_may_act_during_a_collective(backend, action, raised, behind_work):
    def body(me):
        group = me.form()
        if me.rank == 1:
            return me.idle()
        if behind_work:
            group.barrier(async_op=True)
        with signal_once_blocked(lambda *_: action(group)), pytest.raises(raised):
            group.barrier()
        group.close()
        return "ended"

    with Job(body, 2, backend) as job:
        assert job.hear(0) == "ended"


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
@pytest.mark.parametrize("call", ["broadcast", "recv"])
@pytest.mark.parametrize("check", [True, False])
def test_a_call_that_gave_up_leaves_its_memory_alone(backend, ending, call, check):
    def body(me):
        group = me.form(check=check)
        data = np.full(100_000, me.rank, np.float32)
        if me.rank == 1:
            me.idle()
            counterpart = (
                (group.broadcast, data, 1) if call == "broadcast" else (group.send, data, 0)
            )
            return error_of(*counterpart)
        timeout = SHORT / 5 if ending == "timeout" else LONG
        me.say(me.block_in(getattr(group, call), data, 1, timeout=timeout))
        me.hear()
        return bool(data.any())

    with Job(body, 2, backend) as job:
        job.await_blocked()
        if ending == "interrupt":
            job.signal(0, signal.SIGINT)
        assert isinstance(job.hear(0), KeyboardInterrupt | ddpffi.TimeoutError)
        job.tell(1)
        assert isinstance(job.hear(1), ddpffi.AbortedError | ddpffi.TimeoutError)
        job.tell(0)
        assert job.hear(0) is False


def test_dropped_work_keeps_its_array_until_it_ends(backend):
    def body(me):
        group = me.form()
        if me.rank == 1:
            me.store.get("dropped")
            group.all_reduce(np.ones(10**6, np.float32))
            return True
        freed = threading.Event()

        class Tracked(np.ndarray):
            def __del__(self):
                freed.set()

        work = group.all_reduce(np.ones(10**6, np.float32).view(Tracked), async_op=True)
        assert isinstance(error_of(work.wait, 0.01), ddpffi.TimeoutError)
        del work
        gc.collect()
        assert not freed.is_set()
        me.store.set("dropped", "")
        return freed.wait(LONG)

    assert run(body, 2, backend) == [True, True]


def test_data_loader_workers_are_harmless(backend):
    def body(me):
        group = me.form()
        loader = DataLoader(range(8), batch_size=2, num_workers=2, multiprocessing_context="fork")
        seen = []
        for _ in range(2):
            pending = group.barrier(async_op=True)
            for batch in loader:
                group.all_reduce(batch)
                seen += batch.tolist()
            pending.wait()
        return seen

    assert run(body, 2, backend) == [list(range(0, 16, 2)) * 2] * 2


def test_a_forked_child_gets_errors_and_spoils_nothing(backend):
    def body(me):
        group = me.form()
        work = group.barrier(async_op=True)
        if (child := os.fork()) == 0:
            errors = [error_of(use) for use in (group.barrier, work.wait, me.store.num_keys)]
            for handle in (work, group, me.store):
                handle.close()
            with ddpffi.HashStore() as store, ddpffi.ProcessGroup(store, 0, 1, backend) as own:
                me.say((errors, total_of_ranks(own)))
            os._exit(0)
        os.waitpid(child, 0)
        return total_of_ranks(group)

    with Job(body, 2, backend) as job:
        for errors, own_total in job.hear_from():
            assert all(isinstance(e, ddpffi.ClosedError) and "forked" in str(e) for e in errors)
            assert own_total == 1
        assert job.hear_from() == [3, 3]


def test_a_group_has_no_file_or_process_that_a_kill_could_leave(backend):
    def holdings():
        links = {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
        maps = Path("/proc/self/maps").read_text().splitlines()
        shared = {line.split(maxsplit=5)[-1] for line in maps if line.split()[1].endswith("s")}
        return links | shared

    def body(me):
        before = holdings()
        group = me.form()
        tensor = group.empty(100_000).fill_(1)
        group.all_reduce(tensor)
        opened = holdings() - before
        named = [path for path in opened if os.path.exists(path) and not path.startswith("/proc")]
        return len(opened) > 0, named, type(error_of(os.waitpid, -1, os.WNOHANG))

    assert run(body, 2, backend) == [(True, [], ChildProcessError)] * 2


def test_closing_gives_back_descriptors_threads_and_memory(backend):
    def body(me):
        before = resources()
        for number in range(3):
            with me.form() as group:
                group.barrier(async_op=True).get_future().wait()
                if me.rank == 0:
                    # A `get` that has to wait would leave the store a second connection.
                    wait_until(lambda key=f"used {number}": me.store.check([key]))
                    group.abort()
                else:
                    me.store.set(f"used {number}", "")
                error_of(total_of_ranks, group)
        assert_no_more_than(before)

    run(body, 2, backend)


def refuse_system_call(name):
    """Install a seccomp filter under which one system call fails with EPERM."""
    numbers = {
        "x86_64": {"memfd_create": 319, "fallocate": 285, "pidfd_open": 434},
        "aarch64": {"memfd_create": 279, "fallocate": 47, "pidfd_open": 434},
    }
    load_number, jump_if_equal, give = 0x20, 0x15, 0x06
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, numbers[platform.machine()][name]),
        (give, 0, 0, 0x50000 | errno.EPERM),
        (give, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    set_no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    LIBC.prctl(set_no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return LIBC.prctl(set_seccomp, ctypes.c_ulong(filter_mode), program) == 0


def limit_file_sizes():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    return True


def mount_tiny_dev_shm():
    return (
        LIBC.unshare(CLONE_NEWNS) == 0
        and LIBC.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None) == 0
        and LIBC.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), b"size=4k") == 0
    )


def fill_dev_shm():
    return mount_tiny_dev_shm() and Path("/dev/shm/full").write_bytes(bytes(4096)) > 0


def enter_container():
    """Share only the network, as the containers of a pod do."""
    if not (mount_tiny_dev_shm() and LIBC.unshare(CLONE_NEWIPC | CLONE_NEWPID) == 0):
        return False
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    return True


@pytest.mark.parametrize(
    ("hinder", "ranks", "chosen"),
    [
        (lambda: refuse_system_call("memfd_create"), {0, 1}, "gloo"),
        (lambda: refuse_system_call("fallocate"), {1}, "gloo"),
        (lambda: refuse_system_call("pidfd_open"), {0, 1}, "shm"),
        (limit_file_sizes, {0, 1}, "gloo"),
        (mount_tiny_dev_shm, {0, 1}, "shm"),
        (fill_dev_shm, {0, 1}, "shm"),
        (enter_container, {0, 1}, "shm"),
    ],
    ids=["memfd", "fallocate", "pidfd", "ulimit", "tiny /dev/shm", "full /dev/shm", "containers"],
)
def test_auto_works_whatever_hinders_sharing_memory(hinder, ranks, chosen):
    def body(me):
        me.store.close()
        me.say(me.rank not in ranks or hinder())
        me.store = ddpffi.TCPStore("127.0.0.1", me.hear())
        with me.form() as group:
            tensor = group.empty(10**6).fill_(me.rank + 1)
            group.all_reduce(tensor)
            seen = group.backend, tensor.unique().tolist(), total_of_ranks(group, 10**6)
        return seen, error_of(me.form, backend="shm")

    with Job(body, 2) as job:
        if not all(job.hear_from()):
            pytest.skip("this process lacks the privilege")
        for pipe in job.pipes:
            pipe.send(job.port)
        for seen, refusal in job.hear_from():
            assert seen == (chosen, [3], 3)
            assert type(refusal) is (ddpffi.UnsupportedError if chosen == "gloo" else type(None))


def test_a_forked_child_has_its_own_copy_of_gradients_and_shared_tensors():
    def body(me):
        group = me.form()
        model = ddpffi.DistributedDataParallel(torch.nn.Linear(4, 1), process_group=group)
        model(torch.ones(4)).backward()
        held = [model.module.weight.grad.numpy(), group.empty(1000).fill_(1).numpy()]
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.read(reader, 1)
            is_unchanged = all((each == 1).all() for each in held)
            for each in held:
                each[:] = 9
            os._exit(0 if is_unchanged else 1)
        for each in held:
            each += 1
        os.write(writer, b".")
        status = os.waitpid(child, 0)[1]
        group.all_reduce(held[1])
        return status, [np.unique(each).tolist() for each in held]

    assert run(body, 2, "shm") == [(0, [[2], [4]])] * 2


def test_a_peer_that_was_stopped_in_mid_reduction_writes_nothing_after_the_failure():
    def body(me):
        group = me.form()
        tensor = group.empty(4 << 20).zero_()
        group.barrier()
        me.say("reducing")
        while not error_of(group.all_reduce, tensor, timeout=SHORT / 4):
            pass
        tensor.fill_(7 + me.rank)
        me.idle()
        return tensor.unique().tolist()

    with Job(body, 2, "shm") as job:
        job.hear_from()
        time.sleep(0.05)
        job.signal(1, signal.SIGSTOP)
        assert job.hear(0) == "blocking"
        job.signal(1, signal.SIGCONT)
        assert job.hear(1) == "blocking"
        job.tell()
        assert job.hear_from() == [[7], [8]]
