"""Two jobs of one user that come to the same store."""

import os
import time

import pytest
from connecting import PROMPT
from fault_support import Job, error_of, total_of_ranks
from launching import RUN, finish, run, started

import ddpffi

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
