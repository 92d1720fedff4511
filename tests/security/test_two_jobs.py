"""Two jobs of one user that come to the same store."""

import contextlib
import os
import shutil
import sys
import time

import pytest
import torch.distributed
from connecting import PROMPT
from fault_support import Job, error_of, total_of_ranks
from launching import MPIRUN_PERMISSIONS, RUN, finish, run, started
from store_support import stock_master

import ddpffi
import ddpffi.distributed
import ddpffi.torch_backend

SLURM = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7"}
SLURM |= {"SLURM_STEP_ID": "0"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "7"}
PMI = {"PMI_RANK": "0", "PMI_SIZE": "2", "PMI_KVSNAME": "7"}
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}

# A launcher's variables, and one of them that differs between two jobs.
TWO_JOBS = {
    "torchrun": (TORCHRUN, "TORCHELASTIC_RUN_ID"),
    "Open MPI": (OPEN_MPI, "PMIX_NAMESPACE"),
    "PMI": (PMI, "PMI_KVSNAME"),
    "Slurm's jobs": (SLURM, "SLURM_JOB_ID"),
    "Slurm's steps": (SLURM, "SLURM_STEP_ID"),
    "mpirun in Slurm": (SLURM | OPEN_MPI, "PMIX_NAMESPACE"),
    "torchrun in Slurm": (SLURM | TORCHRUN | {"WORLD_SIZE": "16"}, "SLURM_JOB_ID"),
}
# The same, where the variable differs between the ranks of one job.
ONE_JOB = {
    "a name of the user's": (SLURM | {"TORCHELASTIC_RUN_ID": "mine"}, "SLURM_JOB_ID"),
    "a step for each torchrun": (SLURM | TORCHRUN | {"WORLD_SIZE": "16"}, "SLURM_STEP_ID"),
    "mpirun's own steps": (SLURM | OPEN_MPI, "SLURM_STEP_ID"),
}


@pytest.mark.parametrize(("variables", "name"), TWO_JOBS.values(), ids=TWO_JOBS)
def test_a_rank_of_another_job_is_turned_away_and_harms_nobody(variables, name):
    def body(me):
        os.environ.update(variables)
        if me.rank == 2:
            os.environ[name] = "8"
            me.say(error_of(me.form, rank=1, size=2))
            error = error_of(ddpffi.ProcessGroup.join, me.store)
            me.store.set("refused", "")
            return error
        if me.rank == 1:
            me.hear()
        group = me.form(size=2)
        while not all(gather(group, me.store.check(["refused"]))):
            assert group.grow() is None
            time.sleep(0.01)
        return total_of_ranks(group)

    with Job(body, 3) as job:
        at_first_meeting = job.hear(2)
        job.tell(1)
        *members, at_join = job.hear_from()
    assert members == [3, 3]
    for error in at_first_meeting, at_join:
        assert isinstance(error, ddpffi.MismatchError)
        assert "job" in str(error)


@pytest.mark.parametrize("api", ["ddpffi", "torch"])
@pytest.mark.parametrize("server", ["rank 0", "launcher", "torchrun"])
def test_a_rank_of_another_job_that_comes_late_is_refused_at_once(server, api, port):
    dist, backend = (
        (ddpffi.distributed, "auto") if api == "ddpffi" else (torch.distributed, "ddpffi")
    )

    def body(me):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(server != "rank 0")
        os.environ["TORCHELASTIC_RUN_ID"] = "late" if me.rank == 2 else "first"
        if me.rank == 2:
            me.hear()
            return error_of(dist.init_process_group, backend, rank=1, world_size=2)
        dist.init_process_group(backend, rank=me.rank, world_size=2)
        me.idle()
        dist.all_reduce(total := torch.tensor(me.rank + 1))
        return total.item()

    with Job(body, 3) as job, contextlib.ExitStack() as cleanup:
        if server == "launcher":
            cleanup.enter_context(ddpffi.TCPStore("127.0.0.1", port, is_master=True))
        elif server == "torchrun":
            cleanup.callback(stock_master(port=port).num_keys)
        job.hear_from(0, 1)
        job.tell(2)
        error = job.hear(2)
        assert isinstance(error, ddpffi.MismatchError)
        assert 'job "late", but the store is in use by the job "first"' in str(error)
        job.tell(0, 1)
        assert job.hear_from(0, 1) == [3, 3]


def test_a_store_that_no_job_serves_takes_one_job_after_another():
    def body(me):
        totals = []
        for os.environ["TORCHELASTIC_RUN_ID"] in "first", "second":
            with me.form() as group:
                totals.append(total_of_ranks(group))
        return totals

    with Job(body, 2) as job:
        assert job.hear_from() == [[3, 3]] * 2


@pytest.mark.skipif(not shutil.which("mpirun"), reason="no mpirun")
def test_two_mpiruns_that_share_a_port_do_not_mix(port, tmp_path):
    # Rank 0 of the first job and rank 1 of the second start together.
    program = """
import os, pathlib, sys, time, ddpffi
job, rank, turn = sys.argv[1], os.environ["OMPI_COMM_WORLD_RANK"], pathlib.Path(sys.argv[2])
if job + rank == "second0":
    sys.exit()
while job + rank == "first1" and not turn.exists():
    time.sleep(0.01)
try:
    with ddpffi.ProcessGroup.from_env(timeout=60) as group:
        group.all_gather_object(jobs := [None, None], job)
        os.write(1, f"{jobs}\\n".encode())
except ddpffi.MismatchError as error:
    print(error)
    turn.touch()
"""
    settings = MPIRUN_PERMISSIONS | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    mpirun = "mpirun", "-n", 2, sys.executable, "-c", program
    with started(*mpirun, "first", tmp_path / "turn", env=settings) as first:
        refusal, _ = run(*mpirun, "second", tmp_path / "turn", env=settings)
        assert 'the store is in use by the job "PMIX_NAMESPACE=' in refusal
        assert finish(first)[0] == "['first', 'first']\n" * 2


def gather(group, value):
    group.all_gather_object(values := [None] * group.size, value)
    return values


@pytest.mark.parametrize(("variables", "name"), ONE_JOB.values(), ids=ONE_JOB)
def test_ranks_of_one_job_meet(variables, name):
    def body(me):
        os.environ.update(variables | {name: str(me.rank)})
        return total_of_ranks(me.form())

    with Job(body, 2) as job:
        assert job.hear_from() == [3, 3]


def test_what_a_killed_job_left_in_the_store_does_not_stop_the_next():
    def body(me):
        os.environ["TORCHELASTIC_RUN_ID"] = "killed" if me.rank == 2 else "next"
        if me.rank < 2:
            me.hear()
        return total_of_ranks(me.form(rank=me.rank % 2, size=2))

    with Job(body, 3) as job:
        name = job.store.get("ddpffi/meeting").decode()
        job.processes[2].kill()
        job.processes[2].join()
        job.tell(1)
        job.store.wait([f"ddpffi/{name}/which-job"], PROMPT)
        job.tell(0)
        assert job.hear_from(0, 1) == [3, 3]


def test_launchers_make_up_one_name_and_refuse_a_node_of_another_slurm_job(port):
    def node(number):
        flags = ["--nnodes", 2, "--node-rank", number, "--master-port", port]
        return *RUN, *flags, "--no-python", "printenv", "TORCHELASTIC_RUN_ID"

    ours = {"SLURM_JOB_ID": "7"}
    with started(*node(0), env=ours) as first:
        _, error = run(*node(1), env={"SLURM_JOB_ID": "8"}, code=1)
        assert "SLURM_JOB_ID, which names a job that has no --rdzv-id, is 8 here" in error
        assert run(*node(1), env=ours)[0] == finish(first)[0] != "none\n"


def test_launchers_with_no_name_refuse_a_node_that_runs_another_program(port):
    def node(number, program):
        flags = ["--nnodes", 2, "--node-rank", number, "--master-port", port]
        return *RUN, *flags, "--no-python", program

    with started(*node(0, "true")) as first:
        _, error = run(*node(1, "echo"), code=1)
        assert "the program, which names a job that has no --rdzv-id, is echo here" in error
        run(*node(1, shutil.which("true")))
        finish(first)
