"""The last line of `ddpffi run` names the rank at fault, and not its victim."""

import contextlib
import os
import re
import shlex
import sys
import time
from pathlib import Path

import pytest
from launching import RUN, finish, reserved_port, run, started, write_script

from ddpffi._launch.blame import find_cause
from ddpffi._launch.reports import REPORT_VARIABLE, Report

# A launcher that waits only briefly for a stuck rank to fail by itself.
IMPATIENT = [
    sys.executable,
    "-c",
    "import runpy, ddpffi._launch.job as job; job.CAUSE_SECONDS = 1.5\n"
    "runpy.run_module('ddpffi', run_name='__main__')",
    "run",
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("blame") / "faulty"
    flags = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--cflags", "--libs")[0])
    run("cc", "-Wall", "-Werror", Path(__file__).with_name("faulty.c"), "-o", path, *flags)
    return path


def blamed(error):
    """Return the rank with which the launcher's last line starts."""
    return int(re.match(r"ddpffi run: rank (\d+) ", error.splitlines()[-1])[1])


# The exit code, the rank at fault, and for two of them the form of the launcher's sentence.
ENDINGS = {
    "stuck": (1, 2, "rank 2 did not arrive in time, so rank 0 exited with code 1"),
    "slow-to-exit": (7, 2, ""),
    "done-early": (1, 2, "rank 2 left or aborted a group, so rank 0 exited with code 1"),
    "invalid": (7, 2, ""),
    "survived": (9, 0, ""),
}


def test_ranks_in_c_are_told_apart(program):
    command = [*RUN, "--nproc-per-node", 3, "--no-python", program]
    with contextlib.ExitStack() as stack:
        jobs = {fault: stack.enter_context(started(*command, fault)) for fault in ENDINGS}
        for fault, (code, rank, sentence) in ENDINGS.items():
            _, error = finish(jobs[fault], code)
            assert blamed(error) == rank
            assert error.endswith(f"{sentence}\n")


def test_a_stuck_rank_is_named_on_every_node(program):
    with reserved_port() as port, contextlib.ExitStack() as stack:
        job = [*IMPATIENT, "--nnodes", 2, "--master-port", port, "--no-python"]
        launchers = [
            stack.enter_context(
                started(*job, "--node-rank", node, "--nproc-per-node", 2 - node, program, "stuck")
            )
            for node in range(2)
        ]
        for launcher in launchers:
            assert "ddpffi run: rank 2 of node 1 " in finish(launcher, 1)[1]


def test_stock_ddp_on_the_backend(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if RANK == 0:
            announce(0)
            try:
                model(torch.ones(2)).sum().backward()
            finally:
                os._exit(1)
        dist.destroy_process_group()
        await_files(0)
        while Path("/proc", (HERE / "0.pid").read_text()).exists():
            time.sleep(0.02)
        os._exit(1)
        """,
    )
    _, error = run(*RUN, "--nproc-per-node", 2, "--replace-gloo", script, code=1)
    assert blamed(error) == 1


def test_a_rank_that_never_comes_to_a_group_is_named(program, tmp_path):
    script = write_script(
        tmp_path,
        """
        import datetime, torch.distributed as dist
        dist.init_process_group("gloo")
        if RANK != 0:
            time.sleep(600)
        dist.new_group([0, 2], datetime.timedelta(seconds=0.2))
        """,
    )
    with (
        started(*IMPATIENT, "--nproc-per-node", 2, "--no-python", program, "absent") as job,
        started(*IMPATIENT, "--nproc-per-node", 3, "--replace-gloo", script) as subgroup,
    ):
        assert blamed(finish(job, 1)[1]) == 1
        assert blamed(finish(subgroup, 1)[1]) == 2


def test_a_file_that_is_not_the_launchers_is_left_alone(program, tmp_path):
    (file := tmp_path / "file").touch()
    command = [
        "--no-python",
        "env",
        f"{REPORT_VARIABLE}=0 {os.fspath(file)}",
        program,
        "done-early",
    ]
    run(*RUN, "--nproc-per-node", 3, *command, code=1)
    assert file.read_text() == ""


@pytest.mark.parametrize(
    ("reports", "at_fault"),
    [
        ("1 lost_peer 0", None),
        ("0 lost_peer 0", None),
        ("0 bystander", ()),
        ("0 bystander; 0 lost_peer 1; 0 lost_peer 2", (1,)),
        ("0 timed_out 1; 1 timed_out 2 3", (2, 3)),
        ("0 timed_out 1; 1 timed_out 1", (1,)),
        ("0 lost_peer 1; 1 bystander", (1,)),
        ("0 lost_peer 1; 1 lost_peer 0", (1,)),
        ("1 lost_peer 0; 0 lost_peer 1", None),
        ("0 lost_peer 1; 0 regrouping", None),
    ],
)
def test_reports_are_followed_to_their_end(reports, at_fault):
    expired = Report(time.monotonic() - 100, 0, "lost_peer", 1, [9])
    recent = [
        Report(time.monotonic(), int(reporter), kind, 1, list(map(int, ranks)))
        for reporter, kind, *ranks in map(str.split, reports.split(";"))
    ]
    cause = find_cause(0, [expired, *recent])
    assert (cause and tuple(cause.ranks)) == at_fault


@pytest.mark.parametrize("line", ["0 late 1", "0 v3:timed_out 77 1", "0 v2:new_kind 77 1"])
def test_reports_of_another_release_are_ignored_with_one_message(tmp_path, line):
    script = write_script(
        tmp_path,
        """
        with open(os.environ["DDPFFI_FAULT_REPORT"].split()[1], "a") as file:
            file.write(f"{sys.argv[1]}\\n" * 2)
        sys.exit(3)
        """,
    )
    warning, ending = run(*RUN, script, line, code=3)[1].splitlines()
    assert "another release of ddpffi" in warning
    assert ending.startswith("ddpffi run: rank 0 ")
