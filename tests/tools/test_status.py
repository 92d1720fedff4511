"""`ddpffi status` on jobs that are really stuck, stopped and slow."""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
from fault_support import PROMPT, Job, error_of
from launching import run, started
from topologies import hosts_or_skip

import ddpffi
from ddpffi._status.jobs import jobs_of
from ddpffi._status.pages import read_pages
from ddpffi._status.verdict import verdict_on

STATUS = [sys.executable, "-m", "ddpffi", "status"]


def await_verdict(job, pattern, visible=None):
    """Return the job's ranks once its verdict matches, going by the `visible` ranks' pages."""
    pids = [job.processes[rank].pid for rank in visible or range(job.size)]
    deadline = time.monotonic() + PROMPT
    while True:
        found = jobs_of(page for page in read_pages() if page.pid in pids)
        texts = [verdict_on(one).text for one in found]
        if len(found) == 1 and re.fullmatch(pattern, texts[0]):
            return found[0].ranks
        assert time.monotonic() < deadline, (texts, found)
        time.sleep(0.1)


def printed_job(job, *flags):
    jobs = json.loads(run(*STATUS, "--json", *flags)[0])["jobs"]
    (ours,) = (one for one in jobs if one["ranks"][0]["pid"] == job.processes[0].pid)
    return ours


def hold_pythons_lock():
    ctypes.PyDLL(None).sleep(600)


def stuck_on_rank_1(rank):
    group = rank.form()
    group.all_reduce(torch.ones(512))
    hold_pythons_lock() if rank.rank == 1 else group.all_reduce(torch.ones(256))


def test_a_rank_that_holds_pythons_lock_or_is_stopped_is_named():
    with Job(stuck_on_rank_1, 3) as job:
        await_verdict(job, "waiting for rank 1")
        pids = [process.pid for process in job.processes]
        (table,) = (text for text in run(*STATUS)[0].split("\n\n") if f" {pids[0]} " in text)
        lines = [" ".join(line.split()) for line in table.splitlines()]
        assert lines[0].startswith("job of 3 ranks: ")
        assert re.fullmatch(
            rf"0 {pids[0]} waiting 1 all_reduce #2 \(float32 \[256\]\) [\d.]+ s 1 2 3.0 KiB \d+%",
            lines[2],
        )
        assert re.fullmatch(rf"1 {pids[1]} running 1 - - - 1 2.0 KiB \d+%", lines[3])
        assert lines[-1] == "waiting for rank 1"

        job.signal(1, signal.SIGSTOP)
        await_verdict(job, "waiting for rank 1, which is stopped")
        printed = printed_job(job)
        assert (printed["verdict"]["kind"], printed["verdict"]["ranks"]) == ("waiting", [1])
        assert [rank["state"] for rank in printed["ranks"]] == ["waiting", "stopped", "waiting"]
        assert job.status(1)[0] == "T"


def test_stacks_are_those_of_the_ranks_that_are_waited_for():
    with Job(stuck_on_rank_1, 2) as job:
        await_verdict(job, "waiting for rank 1")
        done = subprocess.run([*STATUS, "--stacks", "--json"], capture_output=True, text=True)
        if "needs py-spy" in done.stderr:
            pytest.skip("py-spy is not installed")
        waiter, culprit = printed_job(job, "--stacks")["ranks"]
    if "Permission" in culprit["stack"]:
        pytest.skip("this system does not let py-spy read another process")
    assert "hold_pythons_lock" in culprit["stack"]
    assert waiter["stack"] is None


def test_a_deadlock_is_named_and_so_is_the_failure_that_ends_it():
    def body(rank):
        group = rank.form()
        error_of(group.recv, torch.ones(1), (rank.rank + 1) % 3)
        rank.hear()

    with Job(body, 3) as job:
        await_verdict(job, "rank 0 waits in recv .*: a deadlock of rank 0, rank 1 and rank 2")
        job.signal(2, signal.SIGKILL)
        await_verdict(job, "a group has failed: .*rank 2 died.*")


def test_a_meeting_shows_who_has_not_come():
    with Job(lambda rank: rank.hear() if rank.rank == 1 else rank.form(), 3) as job:
        ranks = await_verdict(job, "waiting for rank 1")
    assert (ranks[0].call, ranks[1].pid) == ("forming the process group", None)


def train_with_a_slow_rank_2(group):
    while True:
        time.sleep(0.1 if group.rank == 2 else 0.01)
        group.all_reduce(torch.ones(8))


STRAGGLER = r"rank 2 is the straggler: the others wait \d\d% of their time for it"


def test_the_straggler_is_the_rank_that_sleeps(backend):
    with Job(lambda rank: train_with_a_slow_rank_2(rank.form()), 3, backend) as job:
        await_verdict(job, STRAGGLER)


def test_one_hosts_pages_tell_of_a_slow_and_then_stopped_rank_on_another(tmp_path):
    def body(rank):
        hosts[(0, 1, 1, 0)[rank.rank]].enter()
        group = ddpffi.ProcessGroup.from_url(f"file://{tmp_path}/store", rank.rank, 4)
        train_with_a_slow_rank_2(group)

    with hosts_or_skip(2) as hosts, Job(body, 4) as job:
        ranks = await_verdict(job, STRAGGLER, visible=(0, 3))
        assert [rank.pid is None for rank in ranks] == [False, True, True, False]
        assert ranks[2].calls > 0
        job.signal(2, signal.SIGSTOP)
        await_verdict(job, "waiting for rank 2, which is not answering", visible=(0, 3))


def test_the_page_goes_with_the_group_and_is_its_users_alone():
    def body(rank):
        with rank.form():
            rank.idle()
        rank.idle()

    def sees(pid):
        return any(page.pid == pid for page in read_pages())

    with Job(body, 1) as job:
        job.await_blocked()
        pid = job.processes[0].pid
        await_verdict(job, "no rank holds the others up")
        folder = f"/proc/{pid}/fd"
        paths = [f"{folder}/{name}" for name in os.listdir(folder)]
        (page,) = (path for path in paths if "status-of-ddpffi" in os.readlink(path))
        assert os.stat(page).st_mode & 0o777 == 0o400
        job.tell()
        job.await_blocked()
        assert not sees(pid)


def test_watch_prints_again_without_torch_and_ends_with_its_reader():
    with started(
        sys.executable, "-X", "importtime", *STATUS[1:], "--json", "--watch", 0.05
    ) as watch:
        assert all("jobs" in json.loads(watch.stdout.readline()) for _ in range(3))
        watch.stdout.close()
        imports = watch.stderr.read()
        assert watch.wait(PROMPT) == 0
    assert "_status.pages" in imports
    assert "Traceback" not in imports
    assert not re.search(r"\| +torch$", imports, re.MULTILINE)
    assert "not a positive number" in run(*STATUS, "--watch", "0", code=2)[1]
