"""Elastic jobs under `ddpffi run`: whether the job did its work, and who saw a rank exit."""

import contextlib
import os
import signal

import pytest
from launching import RUN, announced, finish, reserved_port, run, started, write_script
from topologies import hosts_or_skip

from ddpffi._launch.nodes import Failure
from ddpffi._launch.outcome import Ending, find_outcome, find_vanished
from ddpffi._launch.reports import Report

REPLACE = ["--on-failure", "replace", "--max-restarts"]
FAILED = Failure("it failed", 3)


def report(kind, pid, number):
    return Report(0, 9, kind, pid, [number])


@pytest.mark.parametrize(
    ("endings", "reports", "code"),
    [
        ([Ending(0, 10, FAILED), Ending(1, 11, None)], [], 3),
        ([Ending(0, 10, FAILED), Ending(1, 11, None)], [report("departed", 10, 0)], 0),
        ([Ending(0, 12, FAILED), Ending(1, 11, None)], [report("departed", 10, 0)], 3),
        ([Ending(0, None, FAILED), Ending(1, None, None)], [], 0),
        ([Ending(0, 10, None)], [report("dropped", 10, 0)], 1),
        ([Ending(1, 11, None)], [report("unfinished", 11, 7), report("finished", 11, 4)], 1),
        ([Ending(1, 11, None)], [report("finished", 11, 7), report("unfinished", 12, 7)], 0),
    ],
)
def test_a_failure_counts_unless_the_job_has_gone_on_from_it(endings, reports, code):
    failure = find_outcome(endings, reports)
    assert (failure.exit_code if failure else 0) == code


def test_members_on_a_lost_node_fail_the_job_for_good_unless_it_went_on_without_them():
    members = [Report(0, rank, "member", 10 + rank, []) for rank in range(2)]
    endings = [Ending(0, 10, None)]
    failure = find_vanished(endings, members, 3)
    assert failure.message.startswith("rank 1 and rank 2 may still be running")
    assert not failure.restartable
    assert (
        find_vanished(endings, [*members, report("dropped", 11, 1), report("departed", 12, 2)], 3)
        is None
    )
    assert find_vanished(endings, [], 3) is None


@pytest.mark.slow
def test_a_node_that_is_cut_off_with_a_minority_does_not_restart_beside_the_majority(tmp_path):
    script = write_script(tmp_path, SHRINK_AFTER_A_LOSS.replace("shrink()", "shrink(1)"))
    with hosts_or_skip(2) as hosts, contextlib.ExitStack() as stack:
        flags = [
            "--nnodes",
            "2",
            "--master-addr",
            hosts[0].address,
            "--heartbeat-timeout",
            10,
            *REPLACE,
            5,
        ]
        nodes = [
            stack.enter_context(
                started(
                    *host.launcher,
                    *RUN,
                    *flags,
                    "--node-rank",
                    node,
                    "--nproc-per-node",
                    node + 1,
                    script,
                    env={"DDPFFI_HOST_TIMEOUT": "1"},
                )
            )
            for node, host in enumerate(hosts)
        ]
        announced(tmp_path, "0-0", "1-0", "2-0")
        hosts[1].unplug()
        output, error = finish(nodes[0], 1)
        assert (output, finish(nodes[1])[0]) == ("", "went on with [1, 2]\n" * 2)
    assert "rank 1 and rank 2 may still be running" in error


@pytest.mark.parametrize("saves", ["in the last step", "on one rank"])
def test_the_exit_code_says_whether_the_model_was_saved(tmp_path, saves):
    script = write_script(
        tmp_path,
        """
        import ddpffi, torch

        def save():
            RANK == 0 and os.kill(os.getpid(), 9)
            (HERE / "model").touch()

        with ddpffi.ElasticJob(torch.nn.Linear(1, 1)) as job:
            with job.attempt():
                job.model(torch.ones(1)).backward()
                if sys.argv[1] == "in the last step" and job.rank == 0:
                    time.sleep(0.2)
                    save()
            if sys.argv[1] == "on one rank":
                job.on_one_rank(save)
        """,
    )
    is_saved = saves == "on one rank"
    words = ["--nproc-per-node", 2, "--on-failure", "continue", script, saves]
    _, error = run(*RUN, *words, code=0 if is_saved else 1)
    assert (tmp_path / "model").exists() == is_saved
    assert ("rank 0 was lost at the end of step 0" in error) != is_saved


@pytest.mark.parametrize("forms_a_group", [False, True])
def test_a_program_that_is_not_elastic_is_restarted_as_a_whole_for_one_restart(
    tmp_path, forms_a_group
):
    script = write_script(
        tmp_path,
        """
        if sys.argv[1] == "True":
            import ddpffi
            group = ddpffi.ProcessGroup.from_env()
            RANK == 1 and ATTEMPT == 0 and sys.exit(3)
            group.barrier()
        elif ATTEMPT == 0:
            RANK == 1 or await_files("replaced")
            sys.exit(3)
        else:
            # As a stock rank would, a replacement waits for ranks that are long past this point.
            RANK == 1 and announce("replaced")
            announce(f"{os.environ['MASTER_PORT']}-{RANK}")
            await_files(*(f"{os.environ['MASTER_PORT']}-{rank}" for rank in range(4)))
        print(RANK, ATTEMPT)
        """,
    )
    output, error = run(*RUN, "--nproc-per-node", 4, *REPLACE, 1, script, forms_a_group)
    assert sorted(output.splitlines()) == [f"{rank} 1" for rank in range(4)]
    assert "restart 1 of 1" in error


@pytest.mark.parametrize(
    "module", ["torch.distributed", pytest.param("ddpffi.distributed", marks=pytest.mark.slow)]
)
def test_a_script_with_its_own_default_group_is_replaced_and_libraries_see_the_job(
    tmp_path, module
):
    script = write_script(
        tmp_path,
        """
        import importlib, ddpffi, torch
        import torch.distributed as stock

        dist = importlib.import_module(sys.argv[1])
        dist.init_process_group("gloo")
        dist.barrier()
        assert (dist.get_rank(), dist.get_world_size()) == (RANK, 2)
        if ATTEMPT:
            try:
                dist.all_reduce(torch.ones(1))
            except ddpffi.UnsupportedError as error:
                print("refused:", "ElasticJob" in str(error))
        with ddpffi.ElasticJob(torch.nn.Linear(1, 1), min_size=2) as job:
            while job.step < 4:
                job.step == 2 and (RANK, ATTEMPT) == (0, 0) and os.kill(os.getpid(), 9)
                with job.attempt():
                    for each in stock, ddpffi.distributed:
                        each.all_reduce(total := torch.tensor([job.rank + 1]))
                        assert (each.get_rank(), each.get_world_size(), total) == (job.rank, 2, 3)
            stock.all_reduce(total, group=stock.new_group([0, 1]))
        dist.all_reduce(total)
        dist.destroy_process_group()
        print(RANK, job.step, total.item(), stock.is_initialized())
        """,
    )
    output, _ = run(*RUN, "--nproc-per-node", 2, *REPLACE, 1, script, module)
    assert sorted(output.splitlines()) == ["0 4 12 False", "1 4 12 False", "refused: True"]


def test_a_preempted_job_with_loader_workers_redoes_no_step(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ddpffi, torch

        with ddpffi.ElasticJob(torch.nn.Linear(1, 1), checkpoint=HERE / "run") as job:
            # Held here, its workers are still running when the interpreter exits.
            batches = job.batches(torch.ones(40, 1), 2, num_workers=1)
            for rows in batches:
                with job.attempt():
                    job.model(rows).sum().backward()
                    job.rank == 0 and print(job.step)
                    if job.step == 5:
                        announce(RANK)
                        await_files("signalled")
                time.sleep(0.01)
        """,
    )
    with started(*RUN, "--nproc-per-node", 2, script) as launcher:
        ranks = announced(tmp_path, 0, 1)
        # As a scheduler does, which signals every process of the job.
        for pid in ranks:
            os.killpg(pid, signal.SIGTERM)
        launcher.terminate()
        (tmp_path / "signalled.pid").touch()
        before, _ = finish(launcher, 128 + signal.SIGTERM)
    after, _ = run(*RUN, script)
    assert (before.split(), after.split()) == ([*"012345"], [str(step) for step in range(6, 20)])


SHRINK_AFTER_A_LOSS = """
    import ddpffi

    group = ddpffi.ProcessGroup.from_env()
    announce(f"{RANK}-{ATTEMPT}")
    if ATTEMPT == 0:
        try:
            while True:
                group.barrier()
                time.sleep(0.01)
        except ddpffi.PeerLostError:
            group = group.shrink()
    print("went on with", group.global_ranks)
"""


@pytest.mark.parametrize(
    "fault", ["rank 0", "rank 1", "node 1 is stopped", "rank 1 under a script"]
)
def test_two_hosts_of_one_rank_outlive_a_crash_that_a_launcher_saw(tmp_path, fault):
    program = [write_script(tmp_path, SHRINK_AFTER_A_LOSS)]
    if "script" in fault:
        program = ["--no-python", "sh", "-c", f'"{RUN[0]}" "{program[0]}"; exit $?']
    with hosts_or_skip(2) as hosts, contextlib.ExitStack() as stack:
        flags = ["--nnodes", 2, "--master-addr", hosts[0].address, "--on-failure", "continue"]
        nodes = [
            stack.enter_context(
                started(*host.launcher, *RUN, *flags, "--node-rank", number, *program)
            )
            for number, host in enumerate(hosts)
        ]
        pids, victim = announced(tmp_path, "0-0", "1-0"), int(fault.split()[1])
        nodes[1].terminate() if "node" in fault else os.kill(pids[victim], signal.SIGKILL)
        assert finish(nodes[1 - victim])[0] == f"went on with [{1 - victim}]\n"


def test_all_nodes_restart_when_all_ranks_are_lost(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ddpffi

        with ddpffi.ProcessGroup.from_env() as group:
            group.barrier()
            ATTEMPT or os.kill(os.getpid(), 9)
            print(group.rank, group.size, ATTEMPT)
        """,
    )
    with reserved_port() as port, contextlib.ExitStack() as stack:
        flags = ["--nnodes", 2, "--master-port", port, *REPLACE, 3]
        nodes = [
            stack.enter_context(
                started(*RUN, *flags, "--node-rank", node, "--nproc-per-node", node + 1, script)
            )
            for node in (0, 1)
        ]
        outputs = [sorted(finish(node)[0].splitlines()) for node in nodes]
    assert outputs == [["0 3 1"], ["1 3 1", "2 3 1"]]


@pytest.mark.slow
def test_a_newcomer_that_hangs_while_it_joins_is_ended_and_replaced(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ddpffi, torch

        class Hanging:
            def state_dict(self):
                return {"value": 1}

            def load_state_dict(self, state):
                if ATTEMPT == 1:
                    os.kill(os.getpid(), signal.SIGSTOP)

        with ddpffi.ElasticJob(torch.nn.Linear(1, 1), Hanging(), timeout=3) as job:
            while job.step < 2 or job.size < 2 or not (HERE / "back.pid").exists():
                with job.attempt():
                    if RANK == 1 and ATTEMPT == 0:
                        os._exit(3)
                    ATTEMPT == 2 and announce("back")
                    time.sleep(0.05)
        """,
    )
    words = ["--nproc-per-node", 2, "--on-failure", "replace", "--max-restarts", 2]
    _, error = run(*RUN, *words, script)
    assert error.count("rank 1 hung while it was joining") == 1
