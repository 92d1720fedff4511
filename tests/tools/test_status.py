"""`ddpffi status` on jobs that are really stuck, stopped and slow."""

import array
import contextlib
import ctypes
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from fault_support import PROMPT, Job, error_of
from launching import run, started
from topologies import hosts_or_skip

import ddpffi
from ddpffi._tools.status.jobs import jobs_of
from ddpffi._tools.status.pages import read_pages
from ddpffi._tools.status.timeline import collect_calls, trace_of
from ddpffi._tools.status.verdict import verdict_on

STATUS = [sys.executable, "-m", "ddpffi", "status"]


def printed_job(job, output):
    """Return the job's part of a line of `status --json`, or None."""
    pids = {process.pid for process in job.processes}
    jobs = json.loads(output)["jobs"]
    return next((one for one in jobs if pids & {rank["pid"] for rank in one["ranks"]}), None)


def await_verdict(job, kind, ranks, states=None):
    """Return what `status --json` prints of the job, once it has this verdict and these states."""
    deadline = time.monotonic() + PROMPT
    with started(*STATUS, "--json", "--watch", 0.1) as status:
        while True:
            found = printed_job(job, status.stdout.readline())
            if (
                found
                and (found["verdict"]["kind"], found["verdict"]["ranks"]) == (kind, ranks)
                and states in (None, [rank["state"] for rank in found["ranks"]])
            ):
                return found
            assert time.monotonic() < deadline, found


def floats(count):
    return array.array("f", [0] * count)


def hold_pythons_lock():
    ctypes.PyDLL(None).sleep(600)


def stuck_on_rank_1(rank):
    group = rank.form()
    group.all_reduce(floats(512))
    hold_pythons_lock() if rank.rank == 1 else group.all_reduce(floats(256))


def test_a_rank_that_holds_pythons_lock_or_is_stopped_is_named():
    with Job(stuck_on_rank_1, 3) as job:
        await_verdict(job, "waiting", [1], ["waiting", "running", "waiting"])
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
        printed = await_verdict(job, "waiting", [1], ["waiting", "stopped", "waiting"])
        assert printed["verdict"]["text"] == "waiting for rank 1, which is stopped"
        assert job.status(1)[0] == "T"


def test_stacks_are_those_of_the_ranks_that_are_waited_for():
    with Job(stuck_on_rank_1, 2) as job:
        await_verdict(job, "waiting", [1])
        done = subprocess.run([*STATUS, "--stacks", "--json"], capture_output=True, text=True)
        if "needs py-spy" in done.stderr:
            pytest.skip("py-spy is not installed")
        waiter, culprit = printed_job(job, done.stdout)["ranks"]
    if "Permission" in culprit["stack"]:
        pytest.skip("this system does not let py-spy read another process")
    assert "hold_pythons_lock" in culprit["stack"]
    assert waiter["stack"] is None


def test_a_deadlock_is_named_and_so_is_the_failure_that_ends_it():
    def body(rank):
        group = rank.form()
        error_of(group.recv, floats(1), (rank.rank + 1) % 3)
        rank.hear()

    with Job(body, 3) as job:
        text = await_verdict(job, "deadlock", [0, 1, 2])["verdict"]["text"]
        assert re.fullmatch(r"rank \d waits in recv .*: a deadlock of .*", text)
        job.signal(2, signal.SIGKILL)
        text = await_verdict(job, "failed", [])["verdict"]["text"]
        assert re.fullmatch("a group has failed: .*rank 2.*", text)


def test_a_rendezvous_shows_who_has_not_come():
    with Job(lambda rank: rank.hear() if rank.rank == 1 else rank.form(), 3) as job:
        ranks = await_verdict(job, "waiting", [1])["ranks"]
    assert (ranks[0]["call"], ranks[1]["pid"]) == ("forming the process group", None)


def train_with_a_slow_rank_2(group):
    while True:
        time.sleep(0.1 if group.rank == 2 else 0.01)
        group.all_reduce(floats(8))


def test_the_straggler_is_the_rank_that_sleeps(backend):
    with Job(lambda rank: train_with_a_slow_rank_2(rank.form()), 3, backend) as job:
        text = await_verdict(job, "straggler", [2])["verdict"]["text"]
    assert re.fullmatch(r"rank 2 is the straggler: the others wait \d+% of their time for it", text)


def test_one_hosts_pages_tell_of_a_slow_and_then_stopped_rank_on_another(tmp_path):
    def body(rank):
        hosts[(0, 1, 1, 0)[rank.rank]].enter()
        group = ddpffi.ProcessGroup.from_url(f"file://{tmp_path}/store", rank.rank, 4)
        train_with_a_slow_rank_2(group)

    def await_on_host_0(kind, silent):
        # Simulated hosts share /proc, so the command itself would see the pages of both.
        pids = job.processes[0].pid, job.processes[3].pid
        deadline = time.monotonic() + PROMPT
        while True:
            for found in jobs_of(page for page in read_pages() if page.pid in pids):
                verdict = verdict_on(found)
                states = {rank.rank: rank.state for rank in found.ranks}
                if (verdict.kind, verdict.ranks, states.get(2) == "silent") == (kind, [2], silent):
                    return found.ranks, verdict.text
            assert time.monotonic() < deadline
            time.sleep(0.1)

    with hosts_or_skip(2) as hosts, Job(body, 4) as job:
        ranks, _ = await_on_host_0("straggler", silent=False)
        assert [rank.pid is None for rank in ranks] == [False, True, True, False]
        assert ranks[2].calls > 0
        job.signal(2, signal.SIGSTOP)
        _, text = await_on_host_0("waiting", silent=True)
    assert text == "waiting for rank 2, which is not answering"


def test_a_job_in_which_no_rank_makes_a_call_is_stalled():
    def body(rank):
        os.environ["DDPFFI_WARN_AFTER"] = "0.5"
        with rank.form() as group:
            group.barrier()
            rank.hear()

    with Job(body, 2) as job:
        text = await_verdict(job, "stalled", [0, 1])["verdict"]["text"]
    assert re.fullmatch(r"no rank makes progress: none has made a call for \d+ s", text)


def test_ranks_that_are_slow_by_turns_are_told_from_a_straggler(backend):
    def body(rank):
        group = rank.form()
        for step in itertools.count():
            time.sleep(0.05 * (step % 2 == group.rank))
            group.all_reduce(floats(8))

    with Job(body, 2, backend) as job:
        text = await_verdict(job, "uneven", [])["verdict"]["text"]
    assert re.fullmatch(r"the ranks are slow by turns: each waits about [3-6]\d% of its .*", text)


def slices_by_rank(trace):
    names = {
        e["pid"]: e["args"]["name"] for e in trace["traceEvents"] if e["name"] == "process_name"
    }
    slices = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    return {name: [each for each in slices if each["pid"] == pid] for pid, name in names.items()}


def test_a_timeline_has_the_calls_of_all_hosts_on_one_clock(tmp_path):
    def body(rank):
        hosts[rank.rank].enter()
        group = ddpffi.ProcessGroup.from_url(f"file://{tmp_path}/store", rank.rank, 2)
        time.sleep(0.3 * rank.rank)
        group.all_reduce(floats(8))
        group.send(floats(1), 1, tag=7) if rank.rank == 0 else group.recv(floats(1), 0, tag=7)
        rank.hear() if rank.rank == 1 else group.barrier()

    with hosts_or_skip(2) as hosts, Job(body, 2) as job:
        await_verdict(job, "waiting", [1])
        # Simulated hosts share /proc, so the command itself would see the pages of both.
        found = slices_by_rank(trace_of(collect_calls(frozenset([job.processes[0].pid]))))
        run(*STATUS, "--timeline", tmp_path / "trace.json")
    assert "recv" in (tmp_path / "trace.json").read_text()
    first, second = (
        {each["args"].get("call"): each for each in found[f"[rank {r}]"]} for r in (0, 1)
    )
    reduction = "all_reduce #1 (float32 [8])"
    assert first.keys() - {None} == {reduction, "barrier #2", "send (rank 1, tag 7)"}
    assert second.keys() - {None} == {reduction, "recv (rank 0, tag 7)"}
    assert first["barrier #2"]["name"] == "barrier (unfinished)"
    early, late, wait = first[reduction], second[reduction], found["[rank 0]"][1]
    assert wait["name"] == "waiting for peers"
    assert 200_000 < wait["dur"] <= early["dur"]
    assert late["ts"] == pytest.approx(wait["ts"] + wait["dur"], abs=100_000)


def test_the_page_goes_with_the_group_and_is_its_users_alone():
    def body(rank):
        with rank.form():
            rank.idle()
        rank.idle()

    with Job(body, 1) as job:
        job.await_blocked()
        assert await_verdict(job, "fine", [])["verdict"]["text"] == "no rank holds the others up"
        modes = []
        for path in Path(f"/proc/{job.processes[0].pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "status-of-ddpffi" in os.readlink(path):
                    modes.append(path.stat().st_mode & 0o777)
        assert modes == [0o400]
        job.tell()
        job.await_blocked()
        assert printed_job(job, run(*STATUS, "--json")[0]) is None


def test_watch_prints_again_and_ends_quietly_with_its_reader():
    with started(*STATUS, "--json", "--watch", 0.05) as status:
        assert all("jobs" in json.loads(status.stdout.readline()) for _ in range(3))
        status.stdout.close()
        assert status.stderr.read() == ""
        assert status.wait(PROMPT) == 0
    run(*STATUS, "--watch", "0", code=2)
