"""Ranks as forks of the test's process, for tests that kill, stop and signal them."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback

import pytest
import torch
from launching import started
from waiting import send_signal, stat_of, wait_until

import ddpffi

# The group's timeout where none should run out. An answer within PROMPT did not wait for it.
LONG = 600
PROMPT = 30
# The timeout where one should.
SHORT = 1.0

_PR_SET_PDEATHSIG = 1
_FORK = multiprocessing.get_context("fork")
# Imported once here, rather than in every rank.
ProcessGroup = ddpffi.ProcessGroup


class Rank:
    """What a rank's function is given."""

    def __init__(self, rank, job, pipe):
        self.rank, self.size, self.backend = rank, job.size, job.backend
        self.store = ddpffi.TCPStore("127.0.0.1", job.port, timeout=LONG)
        self.say, self.hear = pipe.send, pipe.recv

    def form(self, timeout=LONG, *, rank=None, size=None, backend=None, **options):
        rank = self.rank if rank is None else rank
        backend = backend or self.backend
        return ProcessGroup(self.store, rank, size or self.size, backend, timeout, **options)

    def await_all_started(self):
        """Call this before forming a group with a short timeout."""
        if self.store.add("started", 1) == self.size:
            self.store.set("all have started", "")
        self.store.wait(["all have started"])

    def block_in(self, call, *args, **keywords):
        """Tell the test that this rank is about to block, and return what the call raises."""
        try:
            self.say("blocking")
            return call(*args, **keywords)
        except (Exception, KeyboardInterrupt) as error:
            return error

    def idle(self):
        """Do nothing until the test says so."""
        self.say("blocking")
        return self.hear()


def error_of(call, *args, **keywords):
    try:
        call(*args, **keywords)
    except (Exception, KeyboardInterrupt) as error:
        return error
    return None


def total_of_ranks(group, count=3):
    """Return the all-reduced ranks plus one, as proof that a group works."""
    tensor = torch.full((count,), group.rank + 1.0)
    group.all_reduce(tensor)
    (value,) = tensor.unique().tolist()
    return value


def assert_blames(error, kind, rank):
    assert isinstance(error, kind), repr(error)
    assert error.ranks == (rank,), repr(error)
    assert f"rank {rank}" in str(error)


@contextlib.contextmanager
def raises_blaming(kind, *ranks):
    """The block must raise a `kind` whose `ranks` are these."""
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.ranks == ranks, repr(caught.value)


class _Raised(str):
    pass


def _run(body, rank, job, pipe):
    # The test kills the session, to reach this rank's children. If the test dies, so does the rank.
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    try:
        pipe.send(body(Rank(rank, job, pipe)))
    except BaseException:
        pipe.send(_Raised(traceback.format_exc()))


class Job:
    """Runs `body(Rank)` in each of `size` processes. What it returns is its last message."""

    def __init__(self, body, size, backend="auto"):
        self.size, self.backend = size, backend
        self.store = ddpffi.TCPStore("127.0.0.1", 0, is_master=True, timeout=PROMPT)
        self.port = self.store.port
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _FORK.Pipe()
            process = _FORK.Process(target=_run, args=(body, rank, self, theirs))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            pipe.close()
        self.store.close()

    def hear(self, rank):
        assert self.pipes[rank].poll(PROMPT), f"rank {rank} hangs"
        message = self.pipes[rank].recv()
        assert not isinstance(message, _Raised), message
        return message

    def hear_from(self, *ranks):
        """Return the next message of each of `ranks`, or of all."""
        return [self.hear(rank) for rank in ranks or range(self.size)]

    def tell(self, *ranks):
        for rank in ranks or range(self.size):
            self.pipes[rank].send(None)

    def await_blocked(self, *ranks):
        for rank in ranks or range(self.size):
            assert self.hear(rank) == "blocking"
            wait_until(lambda rank=rank: self.status(rank)[0] == "S", PROMPT)

    def await_status(self, rank, **fields):
        """Wait until `ddpffi status --json` shows `rank` with these fields."""
        pid, deadline = self.processes[rank].pid, time.monotonic() + PROMPT
        with started(sys.executable, "-m", "ddpffi", "status", "--json", "--watch", 0.05) as status:
            while True:
                jobs = json.loads(status.stdout.readline())["jobs"]
                shown = [each for job in jobs for each in job["ranks"] if each["pid"] == pid]
                if any(fields.items() <= each.items() for each in shown):
                    return
                assert time.monotonic() < deadline, shown

    def status(self, rank):
        return stat_of(f"/proc/{self.processes[rank].pid}")

    def cpu_seconds(self, rank):
        return sum(map(int, self.status(rank)[11:13])) / os.sysconf("SC_CLK_TCK")

    def signal(self, rank, number):
        send_signal(self.processes[rank].pid, number)


def run(body, size, backend="auto"):
    """Return what each rank's `body` returns."""
    with Job(body, size, backend) as job:
        return job.hear_from()
