"""Groups form under every launcher, and stock torch.distributed works under ours."""

import contextlib
import json
import os
import shutil
import sys
import sysconfig

import pytest
import torch
import torch.distributed as stock
from launching import RUN, finish, reserved_port, run, started, write_script

import ddpffi
import ddpffi.distributed as dist

# With no torch, so that a rank starts quickly.
SUM_OF_RANKS = """
    import array, ddpffi
    with ddpffi.ProcessGroup.from_env() as group:
        value = array.array("q", [group.rank + 1])
        group.all_reduce(value)
        if ATTEMPT < int(sys.argv[1]):
            if group.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            group.barrier()
        line = json.dumps([group.rank, group.size, group.backend, value[0], ATTEMPT])
        os.write(1, f"{line}\\n".encode())
"""


def results(output):
    return sorted(map(json.loads, output.splitlines()))


def expected(size, attempt=0):
    return [[rank, size, "shm", sum(range(size + 1)), attempt] for rank in range(size)]


def test_ddpffi_run_with_restarts(tmp_path):
    script = write_script(tmp_path, SUM_OF_RANKS)
    output, error = run(*RUN, "--nproc-per-node", 3, "--max-restarts", 2, script, 2)
    assert results(output) == expected(3, attempt=2)
    assert error.count("ddpffi run: rank 1 ") == 2


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_torchrun_with_restarts(tmp_path, rendezvous):
    script = write_script(tmp_path, SUM_OF_RANKS)
    with reserved_port() as port:
        output, _ = run(
            *[sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2],
            *["--rdzv-backend", rendezvous, "--rdzv-endpoint", f"127.0.0.1:{port}"],
            *["--local-addr", "127.0.0.1", "--max-restarts", 2, script, 2],
        )
    assert results(output) == expected(2, attempt=2)


def test_mpirun_needs_no_address(tmp_path):
    mpirun = shutil.which("mpirun", path=sysconfig.get_path("scripts")) or shutil.which("mpirun")
    if mpirun is None:
        pytest.skip("needs mpirun")
    permissions = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    script = write_script(tmp_path, SUM_OF_RANKS)
    with contextlib.ExitStack() as stack:
        jobs = {
            size: stack.enter_context(
                started(mpirun, "-n", size, sys.executable, script, 0, env=permissions)
            )
            for size in (2, 3)
        }
        for size, job in jobs.items():
            assert results(finish(job)[0]) == expected(size)


def test_slurms_variables_on_one_node(tmp_path):
    script = write_script(tmp_path, SUM_OF_RANKS)
    step = {
        "SLURM_JOB_ID": str(os.getpid()),
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NODELIST": "localhost",
    }
    with contextlib.ExitStack() as stack:
        tasks = [
            stack.enter_context(started(sys.executable, script, 0, env=step | {"SLURM_PROCID": n}))
            for n in "01"
        ]
        assert results("".join(finish(task)[0] for task in tasks)) == expected(2)


def test_stock_torch_distributed_runs_beside_ours_and_survives_a_restart(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as stock, ddpffi.distributed as ours
        values = torch.tensor([RANK + 1])
        for dist in (stock, ours):
            dist.init_process_group("gloo")
            dist.all_reduce(values)
        if ATTEMPT == 0:
            os._exit(1)
        print(values.item())
        stock.destroy_process_group()
        """,
    )
    assert run(*RUN, "--nproc-per-node", 2, "--max-restarts", 1, script)[0] == "6\n6\n"


@pytest.mark.parametrize(("module", "times"), [(dist, 3), (stock, 1)], ids=["ours", "stock"])
@pytest.mark.parametrize("own_port", [False, True])
def test_ranks_of_spawn_form_the_default_group(module, times, own_port):
    def work(rank, port):
        if own_port:
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=str(port))
        values = torch.tensor([rank + 1])
        for _ in range(times):
            module.init_process_group("gloo")
            module.all_reduce(values)
            module.destroy_process_group()
        return values.item()

    with reserved_port() as port:
        assert ddpffi.spawn(work, [port], nprocs=2) == [3 * 2 ** (times - 1)] * 2
