"""The last line of `ddpffi run` names the rank at fault, and not its victim."""

import contextlib
import os
import shlex
import sys
import time
from pathlib import Path

import pytest
from launching import RUN, finish, reserved_port, run, started, write_script

from ddpffi._launch.blame import REPORT_VARIABLE, find_cause


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("blame") / "faulty"
    flags = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--cflags", "--libs")[0])
    run("cc", "-Wall", "-Werror", Path(__file__).with_name("faulty.c"), "-o", path, *flags)
    return path


ENDINGS = {
    "stuck": (1, "rank 2 did not arrive in time, so rank 0 exited with code 1"),
    "slow-to-exit": (7, "rank 2 exited with code 7"),
    "done-early": (1, "rank 2 left or aborted a group, so rank 0 exited with code 1"),
    "invalid": (7, "rank 2 exited with code 7"),
    "survived": (9, "rank 0 exited with code 9"),
}


def test_ranks_in_c_are_told_apart(program):
    command = [*RUN, "--nproc-per-node", 3, "--no-python", program]
    with contextlib.ExitStack() as stack:
        jobs = {fault: stack.enter_context(started(*command, fault)) for fault in ENDINGS}
        for fault, (code, line) in ENDINGS.items():
            assert finish(jobs[fault], code)[1].endswith(f"ddpffi run: {line}\n")


def test_a_stuck_rank_is_named_on_every_node(program):
    with reserved_port() as port, contextlib.ExitStack() as stack:
        job = [*RUN, "--nnodes", 2, "--master-port", port, "--no-python"]
        launchers = [
            stack.enter_context(
                started(*job, "--node-rank", node, "--nproc-per-node", 2 - node, program, "stuck")
            )
            for node in range(2)
        ]
        for launcher in launchers:
            assert "ddpffi run: rank 2 of node 1 did not arrive in time" in finish(launcher, 1)[1]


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
    assert error.endswith("ddpffi run: rank 1 exited with code 1\n")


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
        started(*RUN, "--nproc-per-node", 2, "--no-python", program, "absent") as job,
        started(*RUN, "--nproc-per-node", 3, "--replace-gloo", script) as subgroup,
    ):
        assert "ddpffi run: rank 1 did not arrive in time" in finish(job, 1)[1]
        assert "ddpffi run: rank 2 did not arrive in time" in finish(subgroup, 1)[1]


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
        ("1 lost 0", None),
        ("0 lost 0", None),
        ("0 bystander", ()),
        ("0 bystander; 0 lost 1; 0 lost 2", (1,)),
        ("0 late 1; 1 late 2 3", (2, 3)),
        ("0 late 1; 1 late 1", (1,)),
        ("0 lost 1; 1 bystander", (1,)),
        ("0 lost 1; 1 lost 0", (1,)),
        ("1 lost 0; 0 lost 1", None),
        ("0 lost 1; 0 well", None),
    ],
)
def test_reports_are_followed_to_their_end(reports, at_fault):
    lapsed = f"{time.time() - 100} 0 lost 9\n"
    cause = find_cause(0, lapsed + "".join(f"{time.time()} {x}\n" for x in reports.split(";")))
    assert (cause and cause.at_fault) == at_fault
