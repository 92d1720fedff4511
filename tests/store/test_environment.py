"""Finding the store, rank and size from a URL and from each launcher's variables."""

import array
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from launching import MPIRUN_PERMISSIONS, reserved_port, started
from leaks import assert_no_more_than, resources
from store_support import LONG, Child, has_ipv6, listening_hosts
from waiting import in_thread, wait_until

import ddpffi
import ddpffi.distributed as dist

LAUNCHER_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "MASTER_",
    "TORCHELASTIC_",
    "OMPI_",
    "PMI",
    "SLURM_",
    "MPI_",
)


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(LAUNCHER_VARIABLES):
            monkeypatch.delenv(name)


def add_up(group, value):
    total = array.array("q", [value])
    group.all_reduce(total)
    return total[0]


def run_ranks(body, environments):
    """Runs `body(index)` in a process for each environment, and returns the results."""

    def run(pipe, index):
        os.environ.update({name: str(value) for name, value in environments[index].items()})
        pipe.send(body(index))

    with contextlib.ExitStack() as cleanup:
        ranks = [cleanup.enter_context(Child(run, index)) for index in range(len(environments))]
        return [rank.receive() for rank in ranks]


def form_from_env(index):
    with ddpffi.ProcessGroup.from_env(timeout=LONG) as group:
        return group.rank, group.size, add_up(group, 10**index)


def master(port):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def slurm(rank, **variables):
    job = {"SLURM_PROCID": rank, "SLURM_NTASKS": 2, "SLURM_JOB_ID": os.getpid()}
    return job | {f"SLURM_{name}": value for name, value in variables.items()}


def open_mpi(rank, job=0):
    return {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": 2,
        "OMPI_COMM_WORLD_LOCAL_SIZE": 2,
        "PMIX_NAMESPACE": f"{os.getpid()}-{job}",
    }


LAUNCHES = {
    "torchrun": lambda rank, port: {"RANK": rank, "WORLD_SIZE": 2} | master(port),
    "torchrun inside srun": lambda rank, port: (
        {"RANK": rank, "WORLD_SIZE": 2} | master(port) | slurm(0, NTASKS=1)
    ),
    "Open MPI with an address": lambda rank, port: open_mpi(rank) | master(port),
    "Open MPI with a port": lambda rank, port: open_mpi(rank) | {"MASTER_PORT": port},
    "Open MPI inside sbatch": lambda rank, port: open_mpi(rank) | slurm(0, NTASKS=8),
    "PMI with an address": lambda rank, port: {"PMI_RANK": rank, "PMI_SIZE": 2} | master(port),
    "Hydra with a port for PMI": lambda rank, port: (
        {"PMI_PORT": "a:1", "PMI_ID": rank, "WORLD_SIZE": 2} | master(port) | slurm(0, NTASKS=1)
    ),
    "srun on one node": lambda rank, port: slurm(rank, NNODES=1),
    "srun with PMI": lambda rank, port: slurm(rank, NNODES=1) | {"PMI_RANK": rank, "PMI_SIZE": 2},
    "a step of a larger job": lambda rank, port: slurm(
        rank, NTASKS=8, NNODES=4, STEP_NUM_TASKS=2, STEP_NUM_NODES=1, STEP_ID=3, JOB_NAME="a"
    ),
    "srun on two nodes": lambda rank, port: (
        slurm(rank, NNODES=2, JOB_NODELIST="127.0.0.[1-2]") | {"MASTER_PORT": port}
    ),
}


@pytest.mark.parametrize("launch", LAUNCHES.values(), ids=LAUNCHES)
def test_launchers_variables(launch, port):
    environments = [launch(rank, port) for rank in (1, 0)]
    assert run_ranks(form_from_env, environments) == [(1, 2, 11), (0, 2, 11)]


@pytest.mark.parametrize(
    "launch", [open_mpi, lambda rank, job: slurm(rank, NNODES=1, STEP_ID=job)], ids=["mpi", "slurm"]
)
def test_concurrent_jobs_with_no_address_stay_apart(launch):
    environments = [launch(rank, job) for rank in range(2) for job in range(2)]
    totals = [total for _, _, total in run_ranks(form_from_env, environments)]
    assert totals == [101, 1010, 101, 1010]


def test_mpichs_ranks_are_known_by_their_launcher():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        job = {"PMI_SIZE": 2, "MPI_LOCALNRANKS": 2, "PMI_FD": theirs.fileno()}
        environments = [job | {"PMI_RANK": rank} for rank in range(2)]
        assert run_ranks(form_from_env, environments) == [(0, 2, 11), (1, 2, 11)]


@pytest.mark.parametrize(
    ("task", "is_typed"), [("sh -i", True), ("sh -c cat", False), ("cat", False)]
)
def test_a_program_typed_into_the_shell_of_srun_is_not_one_of_its_tasks(
    task, is_typed, monkeypatch
):
    with started(*task.split(), stdin=subprocess.PIPE, start_new_session=True) as process:
        step = slurm(0, NNODES=1, STEP_ID=0, STEP_NUM_TASKS=2, PTY_PORT=1, TASK_PID=process.pid)
        wait_until(Path(f"/proc/{process.pid}/cmdline").read_text)
        for name, value in step.items():
            monkeypatch.setenv(name, str(value))
        expected = "started once, in the shell of srun --pty" if is_typed else "waiting for rank 1"
        with pytest.raises(ddpffi.Error, match=expected):
            ddpffi.ProcessGroup.from_env(timeout=0.05)
        process.stdin.close()


@pytest.mark.parametrize("step", [{}, {"STEP_ID": 0}], ids=["batch script", "srun"])
def test_processes_that_one_slurm_task_starts_get_their_own_local_ranks(step, port):
    def local_rank(rank):
        dist.init_process_group(init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        return dist.get_node_local_rank()

    task = slurm(0, NTASKS=1, LOCALID=0, JOB_NAME="job", **step)
    assert run_ranks(local_rank, [task] * 2) == [0, 1]


def test_slurms_port_comes_from_the_job_and_step():
    with contextlib.ExitStack() as cleanup:
        for job in range(os.getpid(), os.getpid() + 100):
            with contextlib.suppress(OSError):
                port = cleanup.enter_context(reserved_port(15000 + (101 * job + 7) % 14000))
                break

        def form(_index):
            with ddpffi.ProcessGroup.from_env(timeout=LONG) as group:
                return add_up(group, 1)

        rank_0 = slurm(0, JOB_ID=job, STEP_ID=7, NNODES=2, STEP_NODELIST="localhost,other")
        rank_1 = slurm(1, JOB_ID=job, STEP_ID=7) | master(port)
        assert run_ranks(form, [rank_0, rank_1]) == [2, 2]


@pytest.mark.parametrize(
    ("node_list", "first"),
    [("127.0.0.4,127.0.0.5", "127.0.0.4"), ("127.0.[03,05-07].[2-9],b", "127.0.03.2")],
)
def test_slurms_first_host(node_list, first, port, monkeypatch):
    variables = slurm(1, NNODES=2, STEP_NODELIST=node_list, JOB_NODELIST="127.0.0.9")
    for name, value in (variables | {"MASTER_PORT": port}).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ddpffi.TimeoutError, match=f"{first}:{port}, which rank 0 serves") as caught:
        ddpffi.ProcessGroup.from_env(timeout=0.05)
    assert caught.value.ranks == (0,)


def test_a_launchers_store_is_joined_again_and_again():
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as agent:
        job = master(agent.port) | {"WORLD_SIZE": 2, "TORCHELASTIC_USE_AGENT_STORE": "True"}
        for _restart in range(2):
            results = run_ranks(form_from_env, [job | {"RANK": rank} for rank in range(2)])
            assert results == [(0, 2, 11), (1, 2, 11)]


def test_a_launchers_missing_store_is_not_blamed_on_a_rank(port, monkeypatch):
    job = master(port) | {"RANK": 0, "WORLD_SIZE": 1, "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in job.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ddpffi.TimeoutError, match=f"127.0.0.1:{port}: ") as caught:
        ddpffi.ProcessGroup.from_env(timeout=0.05)
    assert caught.value.ranks == ()
    # At any other port there is no launcher, so rank 0 hosts.
    with reserved_port() as other:
        dist.init_process_group(init_method=f"tcp://127.0.0.1:{other}", timeout=LONG)
        dist.destroy_process_group()


@pytest.mark.skipif(not shutil.which("mpirun"), reason="no mpirun")
def test_under_a_bare_mpirun(tmp_path):
    program = """
import array, pathlib, sys, ddpffi
with ddpffi.ProcessGroup.from_env() as group:
    total = array.array("q", [group.rank + 1])
    group.all_reduce(total)
    pathlib.Path(sys.argv[1], str(group.rank)).write_text(str(total[0]))
"""
    command = ["mpirun", "-n", "2", sys.executable, "-c", program, tmp_path]
    subprocess.run(command, env=os.environ | MPIRUN_PERMISSIONS, timeout=LONG, check=True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"0": "3", "1": "3"}


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "RANK is not set"),
        ({"RANK": "", "WORLD_SIZE": 2}, "RANK is not set"),
        ({"RANK": 0, "SLURM_NTASKS": 2}, "WORLD_SIZE is not set"),
        ({"RANK": "one", "WORLD_SIZE": 2}, 'RANK must be a whole number, but is "one"'),
        ({"RANK": 2, "WORLD_SIZE": 2}, "RANK must be 0 to 1"),
        ({"RANK": 0, "WORLD_SIZE": 0}, "WORLD_SIZE must be 1 or more"),
        ({"RANK": 0, "WORLD_SIZE": 2}, "MASTER_ADDR is not set"),
        ({"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "::1"}, "MASTER_PORT is not set"),
        ({"RANK": 0, "WORLD_SIZE": 2} | master(123456), "MASTER_PORT must be 1 to 65535"),
        ({"RANK": 0, "WORLD_SIZE": 2} | master(0), "MASTER_PORT must be 1 to 65535"),
        ({"RANK": 0, "WORLD_SIZE": 2} | master("80x"), "MASTER_PORT must be a whole number"),
        (open_mpi(0) | {"MASTER_ADDR": "a b", "MASTER_PORT": 1}, "MASTER_ADDR is malformed"),
        (open_mpi(0) | {"OMPI_COMM_WORLD_LOCAL_SIZE": 1}, "MASTER_ADDR is not set"),
        ({"PMI_RANK": 0}, "PMI_SIZE is not set"),
        ({"SLURM_PROCID": 0}, "SLURM_NTASKS is not set"),
        (slurm(0, NNODES=1, JOB_NAME="batch"), "2 tasks, but .* without srun"),
        (slurm(0, NNODES=1, JOB_NAME="shell", STEP_ID=0xFFFFFFFA), "without srun"),
        (slurm(0, NNODES=2), "SLURM_NODELIST is not set"),
        (slurm(0, NNODES=2, JOB_NODELIST="gpu[1-"), "SLURM_JOB_NODELIST is malformed"),
    ],
)
def test_errors_name_the_variable(variables, cause, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ddpffi.InvalidArgumentError, match=cause):
        ddpffi.ProcessGroup.from_env(timeout=1)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("127.0.0.1:80", "must be env://"),
        ("http://127.0.0.1:80", "must be env://"),
        ("tcp://127.0.0.1", "has no port"),
        ("tcp://[::1]", "has no port"),
        ("tcp://::1:80", "in brackets"),
        ("tcp://127.0.0.1:", "must be a whole number"),
        ("tcp://127.0.0.1:123456", "0 to 65535"),
        ("tcp://127.0.0.1:0", "has port 0"),
        ("file://store", "absolute path"),
        ("env://?rank=1", "rank is 0, but rank in the URL"),
        ("env://?world_size=two", "world_size in the URL"),
    ],
)
def test_bad_urls(url, cause):
    with pytest.raises(ddpffi.InvalidArgumentError, match=cause):
        dist.init_process_group(init_method=url, rank=0, world_size=2, timeout=1)


@pytest.mark.parametrize(
    "url",
    [
        "env://",
        "tcp://127.0.0.1:{port}",
        pytest.param(
            "tcp://[::1]:{port}", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6")
        ),
        "file://{folder}/store",
    ],
)
def test_twenty_rounds_at_one_url(url, port, tmp_path):
    def form_repeatedly(rank):
        full = url.format(port=port, folder=tmp_path) + f"?world_size=3&rank={rank}"
        before = resources()
        totals = []
        for round_number in range(20):
            dist.init_process_group(init_method=full, timeout=LONG)
            total = array.array("q", [round_number + rank])
            dist.all_reduce(total)
            totals.append(total[0])
            # Each rank in turn still has the old group while the others form the next.
            time.sleep(0.01 if round_number % 3 == rank else 0)
            dist.destroy_process_group()
        assert_no_more_than(before)
        return totals

    expected = [3 * round_number + 3 for round_number in range(20)]
    assert run_ranks(form_repeatedly, [master(port)] * 3) == [expected] * 3
    assert os.listdir(tmp_path) == []


def test_a_second_group_while_the_first_is_open(port):
    def form_twice(_rank):
        with (
            ddpffi.ProcessGroup.from_env(timeout=LONG) as first,
            ddpffi.ProcessGroup.from_env(timeout=LONG) as second,
        ):
            totals = add_up(first, 1), add_up(second, 2)
        wait_until(lambda: not listening_hosts(port))
        return totals

    environments = [LAUNCHES["torchrun"](rank, port) for rank in range(2)]
    assert run_ranks(form_twice, environments) == [(2, 4)] * 2


def test_a_server_that_only_clients_keep_gives_way_to_a_new_master(port):
    url = f"tcp://127.0.0.1:{port}"
    joining = in_thread(ddpffi.TCPStore, "127.0.0.1", port, timeout=LONG)
    # Rank 0 hosts for as long as it waits for rank 1.
    while not joining.done():
        with pytest.raises(ddpffi.TimeoutError) as caught:
            dist.init_process_group(init_method=url, rank=0, world_size=2, timeout=0.2)
        assert caught.value.ranks == (1,)
    with joining.result() as client:
        client.set("a", "1")
        with ddpffi.TCPStore("127.0.0.1", port, is_master=True) as fresh:
            assert fresh.num_keys() == 0
            with pytest.raises(ddpffi.PeerLostError):
                client.get("a")
