"""`ddpffi run --on-failure continue` and `replace`."""

import contextlib
import signal

import pytest
from launching import (
    RUN,
    announced,
    finish,
    is_alive,
    reserved_port,
    run,
    started,
    write_script,
)

OUTLIVE_RANK_1 = """
    print(RANK, ATTEMPT, os.environ.get("DDPFFI_JOIN"))
    if RANK == 1:
        announce(f"try{ATTEMPT}")
        sys.exit(3)
    await_files(sys.argv[1])
    last = Path("/proc") / (HERE / f"{sys.argv[1]}.pid").read_text()
    while last.exists():
        time.sleep(0.02)
    sys.exit(int(sys.argv[2]))
"""
# Keeps a group going until there is a file called done. With the argument "stuck", rank 1
# of the first group never makes a call.
REGROUP = """
    import contextlib, ddpffi

    joins = "DDPFFI_JOIN" in os.environ
    group = ddpffi.ProcessGroup.join() if joins else ddpffi.ProcessGroup.from_env()
    if sys.argv[1:] == ["stuck"] and not joins:
        announce(RANK)
        await_files(0, 1, 2)
        if RANK == 1:
            time.sleep(600)
        with contextlib.suppress(ddpffi.TimeoutError, ddpffi.AbortedError):
            group.barrier(timeout=1)
    while True:
        announce(f"{RANK}-of-{group.size}-{'joined' if joins else 'first'}")
        try:
            done = [(HERE / "done").exists()]
            group.broadcast_object_list(done)
            if done[0]:
                break
            following = group.grow()
        except (ddpffi.PeerLostError, ddpffi.TimeoutError, ddpffi.AbortedError):
            following = group.shrink()
        if following:
            group.close()
            group = following
        time.sleep(0.05)
    print(RANK, "ended among", group.size)
"""


@pytest.mark.parametrize("code", [0, 5])
def test_continue_ends_as_the_remaining_rank_does(tmp_path, code):
    script = write_script(tmp_path, OUTLIVE_RANK_1)
    words = ["--nproc-per-node", 2, "--on-failure", " Continue", script, "try0", code]
    output, error = run(*RUN, *words, code=code)
    assert sorted(output.splitlines()) == ["0 0 None", "1 0 None"]
    assert "rank 1 exited with code 3; going on without it" in error


def test_replace_starts_only_the_failed_rank_and_only_so_often(tmp_path):
    script = write_script(tmp_path, OUTLIVE_RANK_1)
    words = ["--nproc-per-node", 2, "--on-failure", "replace", "--max-restarts", 2]
    output, error = run(*RUN, *words, script, "try2", 0)
    assert sorted(output.splitlines()) == ["0 0 None", "1 0 None", "1 1 None", "1 2 None"]
    assert "replacement 2 of 2" in error
    assert "going on without it, as --max-restarts is 2" in error


def test_a_rank_that_is_left_out_is_killed_and_replaced(tmp_path):
    words = ["--nproc-per-node", 3, "--on-failure", "replace", "--max-restarts", 1]
    with started(*RUN, *words, write_script(tmp_path, REGROUP), "stuck") as launcher:
        (stuck,) = announced(tmp_path, 1)
        announced(tmp_path, "1-of-3-joined")
        assert not is_alive(stuck)
        (tmp_path / "done").touch()
        output, error = finish(launcher)
    assert output.count("ended among 3") == 3
    assert "have left rank 1 out" in error


def test_a_hung_rank_that_leaves_no_majority_does_not_hold_the_job_up(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ddpffi
        group = ddpffi.ProcessGroup.from_env()
        if RANK == 1:
            announce(1)
            time.sleep(600)
        await_files(1)
        try:
            group.barrier(timeout=0.2)
        except ddpffi.TimeoutError:
            group.shrink(timeout=0.2)
        """,
    )
    _, error = run(*RUN, "--nproc-per-node", 2, "--on-failure", "continue", script, code=1)
    assert "no majority" in error
    assert "rank 1 was killed" in error


def test_a_rank_that_is_shrinking_is_not_killed_for_its_silence(tmp_path):
    """As across a partition, where rank 0 gives up on a rank 1 that is alive and well."""
    script = write_script(
        tmp_path,
        """
        def report(*lines):
            with open(os.environ["DDPFFI_FAULT_REPORT"].split()[1], "a") as file:
                file.write("".join(f"{RANK} v2:{line}\\n" for line in lines))

        if RANK == 1:
            report(f"member {os.getpid()}", f"timed_out {os.getpid()} 0")
            report(f"regrouping {os.getpid()}")
            announce(1)
            await_files("go")
            print("alive")
        else:
            await_files(1)
            report(f"silent {(HERE / '1.pid').read_text()} 1")
            sys.exit(3)
        """,
    )
    with started(*RUN, "--nproc-per-node", 2, "--on-failure", "continue", script) as launcher:
        # The launcher acts on a rank's reports before it acts on that rank's exit.
        assert launcher.stderr.readline().startswith("ddpffi run: rank 0 ")
        (tmp_path / "go.pid").touch()
        assert finish(launcher)[0] == "alive\n"


def test_a_rank_that_left_the_job_does_not_decide_its_end_by_exiting_last(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ddpffi
        with ddpffi.ProcessGroup.from_env() as group:
            if RANK == 0:
                try:
                    group.barrier()
                except ddpffi.PeerLostError:
                    group.shrink().close()
                sys.exit(announce(0))
        await_files(0)
        while Path("/proc", (HERE / "0.pid").read_text()).exists():
            time.sleep(0.02)
        sys.exit(3)
        """,
    )
    _, error = run(*RUN, "--nproc-per-node", 2, "--on-failure", "continue", script)
    assert "code 3" in error


def test_replace_restarts_a_job_that_has_lost_all_ranks_only_so_often(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ddpffi
        with ddpffi.ProcessGroup.from_env() as group:
            print(RANK, ATTEMPT)
            group.barrier()
            os.kill(os.getpid(), 9)
        """,
    )
    words = ["--nproc-per-node", 2, "--on-failure", "replace", "--max-restarts", 2]
    output, error = run(*RUN, *words, script, code=128 + signal.SIGKILL)
    assert sorted(output.splitlines()) == [f"{rank} {count}" for rank in "01" for count in "012"]
    assert "restart 2 of 2" in error


def test_nodes_come_late_leave_and_are_limited(tmp_path):
    script = write_script(tmp_path, REGROUP)
    with reserved_port() as port, contextlib.ExitStack() as stack:

        def node():
            flags = ["--nnodes", "1:2", "--rdzv-endpoint", f"127.0.0.1:{port}"]
            return stack.enter_context(started(*RUN, *flags, "--on-failure", "continue", script))

        first = node()
        announced(tmp_path, "0-of-1-first")
        second = node()
        announced(tmp_path, "1-of-2-joined")
        assert "already has all its nodes" in finish(node(), 1)[1]
        second.terminate()
        finish(second, 128 + signal.SIGTERM)
        third = node()
        announced(tmp_path, "2-of-2-joined")
        (tmp_path / "done").touch()
        assert finish(first)[0] == "0 ended among 2\n"
        assert finish(third)[0] == "2 ended among 2\n"


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_counts_as_its_ranks(tmp_path, lost):
    script = write_script(tmp_path, REGROUP)
    with reserved_port() as port, contextlib.ExitStack() as stack:
        flags = ["--nnodes", 2, "--master-port", port, "--on-failure", "continue"]
        flags += ["--heartbeat-timeout", 10]
        nodes = [
            stack.enter_context(started(*RUN, *flags, "--node-rank", number, script))
            for number in (0, 1)
        ]
        announced(tmp_path, "0-of-2-first", "1-of-2-first")
        nodes[lost].kill()
        announced(tmp_path, f"{1 - lost}-of-1-first")
        (tmp_path / "done").touch()
        output, error = finish(nodes[1 - lost])
    assert output == f"{1 - lost} ended among 1\n"
    assert f"node {lost}" in error
