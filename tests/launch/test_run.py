"""`ddpffi run` on one host."""

import contextlib
import json
import os
import pty
import re
import resource
import signal
import socket
import subprocess
import sys

import pytest
from launching import (
    RUN,
    announced,
    children,
    finish,
    is_alive,
    reserved_port,
    run,
    started,
    wait_until,
    write_script,
)

from ddpffi._launch.environment import usable_cores
from ddpffi._launch.numa import count_physical_cores
from ddpffi._tools.cli import main

TWO = [*RUN, "--nproc-per-node", 2]
SHOW_ENVIRONMENT = "print(json.dumps({**os.environ, 'argv': sys.argv[1:]}))"

# Each rank ignores SIGTERM, as do its child, its daemon, and its child with an empty environment.
STUBBORN_FAMILY = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    announce(f"child{RANK}", subprocess.Popen(["sleep", "600"]).pid)
    announce(f"bare{RANK}", subprocess.Popen(["sleep", "600"], env={}, preexec_fn=os.setpgrp).pid)
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            announce(f"daemon{RANK}")
            time.sleep(600)
        os._exit(0)
    await_files(f"daemon{RANK}")
    announce(f"rank{RANK}")
    time.sleep(float(sys.argv[1]))
"""
FAMILY = [f"{kind}{rank}" for kind in ("rank", "child", "bare", "daemon") for rank in (0, 1)]


def environments(output):
    return sorted(map(json.loads, output.splitlines()), key=lambda seen: int(seen["RANK"]))


def test_ranks_get_torchruns_variables_and_their_arguments_untouched(tmp_path):
    script = write_script(tmp_path, SHOW_ENVIRONMENT)
    arguments = ["--n", "--role", "-m", "--", "a b", "$HOME; *", "", "-h"]
    flags = ["--nproc_per_node=3", "--role", "trainer", "--rdzv_id", "job7", "--max_restarts", 2]
    output, error = run(*RUN, *flags, script, *arguments, env={"OMP_NUM_THREADS": None})

    seen, cores = environments(output), count_physical_cores(os.sched_getaffinity(0))
    assert len(seen) == 3
    assert error == ""
    for rank, variables in enumerate(seen):
        expected = {
            **dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank)),
            **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], "3"),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": "trainer",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": seen[0]["MASTER_PORT"],
            "TORCHELASTIC_RUN_ID": "job7",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "2",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "OMP_NUM_THREADS": str(max(1, min(usable_cores(), cores) // 3)),
            "argv": arguments,
        }
        assert {name: variables[name] for name in expected} == expected


def test_a_module_runs_once_per_core_on_the_given_port_with_the_users_threads(tmp_path):
    write_script(tmp_path, SHOW_ENVIRONMENT, "shown.py")
    core = min(os.sched_getaffinity(0))
    with reserved_port() as port:
        output, _ = run(
            *RUN,
            *["--nproc-per-node", "cpu", "--nnodes", "1:1", "--master-port", port, "-m", "shown"],
            cwd=tmp_path,
            env={"OMP_NUM_THREADS": "7"},
            preexec_fn=lambda: os.sched_setaffinity(0, {core}),
        )
    (seen,) = environments(output)
    assert (seen["MASTER_PORT"], seen["OMP_NUM_THREADS"]) == (str(port), "7")


def test_any_executable_runs_and_its_lines_get_prefixes():
    commands = r'printf "a\n\nb$RANK"; printf "\rbar\rbar\n" >&2'
    flags = ["--standalone", "--prefix-output", "--no-python"]
    output, error = run(*TWO, *flags, "sh", "-c", commands)
    lines = [f"[rank {rank}] {text}" for rank in (0, 1) for text in ("a", "", f"b{rank}")]
    assert sorted(output.splitlines()) == sorted(lines)
    assert sorted(filter(None, error.splitlines())) == ["[rank 0] bar"] * 2 + ["[rank 1] bar"] * 2


def test_lines_of_different_ranks_do_not_mix(tmp_path):
    script = write_script(
        tmp_path,
        """
        announce(RANK)
        await_files(0, 1)
        for line in range(200):
            print(RANK, line, str(RANK) * 5000, file=[sys.stdout, sys.stderr][line % 2])
        """,
    )
    output, _ = run(*TWO, script, stderr=subprocess.STDOUT)
    lines = sorted(output.splitlines(), key=lambda line: line[0])
    assert lines == [f"{rank} {line} {rank * 5000}" for rank in "01" for line in range(200)]


def test_ranks_share_a_terminal(tmp_path):
    script = write_script(tmp_path, "sys.exit(0 if os.isatty(1) and not os.isatty(2) else 9)")
    controller, terminal = pty.openpty()
    with open(controller), open(terminal):
        run(*RUN, script, stdout=terminal)


def test_a_reader_that_leaves_ends_the_job():
    with started(*TWO, "--no-python", "yes") as launcher:
        assert launcher.stdout.readline() == "y\n"
        launcher.stdout.close()
        assert launcher.wait(120) == 128 + signal.SIGPIPE


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [
        ("sys.exit(3)", 3, "rank 1 exited with code 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was killed by SIGKILL"),
    ],
)
def test_the_first_failure_is_reported_and_stops_the_rest(tmp_path, ending, code, message):
    script = write_script(
        tmp_path,
        f"""
        if RANK == 1:
            await_files(0)
            {ending}
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("told to stop") or 4))
        print("working")
        announce(0)
        time.sleep(600)
        """,
    )
    assert run(*TWO, script, code=code) == ("working\ntold to stop\n", f"ddpffi run: {message}\n")


def test_ranks_that_ignore_sigterm_are_killed_after_the_shutdown_timeout(tmp_path):
    script = write_script(tmp_path, STUBBORN_FAMILY)
    # The flag must win over the variable, or the launcher would outlast this test.
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600"}
    with started(*TWO, "--shutdown-timeout", 0.2, script, 600, env=env) as launcher:
        pids = announced(tmp_path, *FAMILY)
        launcher.terminate()
        finish(launcher, 128 + signal.SIGTERM)
    assert not any(map(is_alive, pids))


def test_a_preempted_program_under_a_wrapper_script_can_save(tmp_path):
    script = write_script(
        tmp_path,
        """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(await_files("go") or print("saved")))
        announce(RANK, os.getppid())
        time.sleep(600)
        """,
    )
    wrapper = ["--no-python", "sh", "-c", '"$@"; true', "sh", sys.executable, script]
    with started(*TWO, "--shutdown-timeout", 600, *wrapper) as launcher:
        wrappers = announced(tmp_path, 0, 1)
        launcher.terminate()
        wait_until(lambda: not any(map(is_alive, wrappers)))
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(0.5)
        (tmp_path / "go.pid").touch()
        assert finish(launcher, 143)[0] == "saved\nsaved\n"


def test_a_second_ctrl_c_ends_the_grace(tmp_path):
    script = write_script(
        tmp_path,
        """
        signal.signal(signal.SIGINT, lambda *_: announce("saving"))
        announce(0)
        time.sleep(600)
        """,
    )
    with started(*RUN, "--shutdown-timeout", 600, script) as launcher:
        for stage in (0, "saving"):
            announced(tmp_path, stage)
            launcher.send_signal(signal.SIGINT)
        finish(launcher, 130)


def test_user_signals_reach_the_ranks_and_end_the_job_only_if_named(tmp_path):
    script = write_script(
        tmp_path,
        """
        child = subprocess.Popen(["sleep", "600"])
        signal.signal(signal.SIGUSR1, lambda *_: announce(f"told{RANK}", child.pid))
        signal.signal(signal.SIGUSR2, lambda *_: sys.exit(print("got SIGUSR2")))
        announce(RANK)
        time.sleep(600)
        """,
    )
    with started(*TWO, "--signals-to-handle", "SIGTERM, usr2", script) as launcher:
        ranks = announced(tmp_path, 0, 1)
        launcher.send_signal(signal.SIGUSR1)
        assert all(map(is_alive, ranks + announced(tmp_path, "told0", "told1")))
        launcher.send_signal(signal.SIGUSR2)
        assert finish(launcher, 140)[0] == "got SIGUSR2\n" * 2


# A launcher that gets the signal once its rank runs, but before its call of Popen has returned.
SIGNALLED_AFTER_FORK = """
import runpy

number = int(sys.argv[1])
os.register_at_fork(after_in_parent=lambda: await_files(0) or signal.raise_signal(number))
sys.argv[1:] = ["run", str(HERE / "script.py")]
runpy.run_module("ddpffi", run_name="__main__")
"""


@pytest.mark.parametrize(("number", "code"), [(signal.SIGUSR1, 0), (signal.SIGTERM, 143)])
def test_a_signal_reaches_a_rank_that_has_only_just_started(tmp_path, number, code):
    write_script(
        tmp_path,
        f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}])
        announce(0)
        print("told" if signal.sigtimedwait([{number:d}], 20) else "missed")
        """,
    )
    launcher = write_script(tmp_path, SIGNALLED_AFTER_FORK, "launcher.py")
    assert run(sys.executable, launcher, int(number), code=code)[0] == "told\n"


def test_ranks_may_open_as_many_files_as_the_hard_limit_allows():
    output, _ = run(
        *[*RUN, "--no-python", "sh", "-c", "ulimit -Sn"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000)),
    )
    assert output == "1000\n"


def test_ctrl_c_stops_the_ranks(tmp_path):
    with started(*TWO, write_script(tmp_path, "announce(RANK); time.sleep(600)")) as launcher:
        pids = announced(tmp_path, 0, 1)
        launcher.send_signal(signal.SIGINT)
        assert finish(launcher, 130)[1].endswith("KeyboardInterrupt\nddpffi run: got SIGINT\n")
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_launcher(tmp_path, kill):
    script = write_script(tmp_path, STUBBORN_FAMILY)
    with started(*TWO, script, 600, start_new_session=True) as launcher:
        pids = announced(tmp_path, *FAMILY) + children(launcher.pid)
        assert all(map(is_alive, pids))
        kill(launcher.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)))


def test_a_job_that_succeeds_leaves_nothing_behind_and_spares_other_jobs(tmp_path):
    (other := tmp_path / "other").mkdir()
    with started(*RUN, write_script(other, "announce(0); time.sleep(600)")):
        script = write_script(tmp_path, STUBBORN_FAMILY)
        _, error = run(*TWO, "--shutdown-timeout", 0.1, script, 0)
        pids = announced(tmp_path, *FAMILY)
        assert not any(map(is_alive, pids))
        assert sorted(map(int, re.findall(r"process (\d+) \(", error))) == sorted(pids[2:])
        assert is_alive(*announced(other, 0))


def test_a_daemon_without_the_jobs_variable_is_spared_and_not_waited_for(tmp_path):
    script = write_script(
        tmp_path,
        """
        if os.fork() == 0:
            announce(0, subprocess.Popen(["sleep", "600"], env={}, start_new_session=True).pid)
            os._exit(0)
        os.wait()
        print("done", end="")
        """,
    )
    output, _ = run(*RUN, script)
    (daemon,) = announced(tmp_path, 0)
    assert is_alive(daemon)
    os.kill(daemon, signal.SIGKILL)
    assert output == "done"


@pytest.mark.parametrize(("restarts", "code"), [(1, 6), (3, 0)])
def test_restarts_go_on_until_success_or_the_limit(tmp_path, restarts, code):
    script = write_script(tmp_path, "print(ATTEMPT); sys.exit([5, 6, 0][ATTEMPT])")
    flags = ["--max-restarts", restarts, "--monitor-interval", 0.01]
    output, error = run(*RUN, *flags, script, code=code)
    assert output.split() == ["0", "1", "2"][: restarts + 1]
    assert f"code 5; restart 1 of {restarts}" in error


def test_eight_jobs_at_once_each_get_a_store_of_their_own(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ddpffi
        with ddpffi.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])) as store:
            print(store.add("visitors", 1))
        announce(sys.argv[1])
        await_files(*range(8))
        """,
    )
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started(*RUN, script, job)) for job in range(8)]
        assert [finish(job)[0] for job in jobs] == ["1\n"] * 8


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        _, error = run(*RUN, "--master-port", port, "--no-python", "true", code=1)
    assert f"cannot listen at 127.0.0.1:{port}" in error


def test_a_file_that_cannot_be_executed_is_named(tmp_path):
    (program := tmp_path / "program").write_bytes(b"\0\0\0\0")
    program.chmod(0o755)
    _, error = run(*TWO, "--max-restarts", 3, "--no-python", program, code=126)
    assert error == f"ddpffi run: cannot start {program}: Exec format error\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name a program"),
        ("missing.py", "no such script: missing.py"),
        ("--no-python missing-program", "no such executable: missing-program"),
        ("--no-python -m true", "exclude each other"),
        ("--nnodes 1:4 -m x", "torchrun's job"),
        ("--nnodes 3:2 -m x", "MIN:MAX"),
        ("--on-failure retry -m x", "restart or replace or continue"),
        ("--nnodes 0 -m x", "'0' is not a number from 1"),
        ("--nproc-per-node many -m x", "'many' is not a number"),
        ("--nproc-per-node 100000 -m x", "from 1 to 1024"),
        ("--nnodes 2 --node-rank 2 -m x", "--nnodes is only 2"),
        ("--nnodes 2 --standalone -m x", "--standalone means one node"),
        ("--nnodes 2 --master-port 0 -m x", "a port that they all know"),
        ("--master-port 70000 -m x", "from 0 to 65535"),
        ("--rdzv-endpoint localhost:port -m x", "is not HOST"),
        ("--monitor-interval nan -m x", "positive number of seconds"),
        ("--heartbeat-timeout 1 -m x", "10 or more"),
        ("--master-addr a..b -m x", "--master-addr: 'a..b' is not a host's name"),
        ("--master-addr= -m x", "--master-addr: '' is not"),
        ("--nnodes 2 --master-addr local\rhost -m x", r"'local\rhost' is not"),
        ("--rdzv-endpoint a..b:1 -m x", "is not HOST"),
        ("--rdzv-backend etcd -m x", "use static or c10d"),
        ("--rdzv-conf join_timeout=soon -m x", "join_timeout: 'soon' is not"),
        ("--rdzv-conf protocol=https -m x", "'protocol' is not supported"),
        ("--signals-to-handle SIGKILL -m x", "'SIGKILL' is not a signal that"),
        ("--tee 4 -m x", "3 (both)"),
        ("--redirects 0:1,2 -m x", "as in 0:1,1:3"),
    ],
)
def test_bad_options_are_refused(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["run", *filter(None, words.split(" "))]))
    assert message in capsys.readouterr().err
