"""`ddpffi run` loses neither saves nor output, however the job ends and whoever reads it."""

import json
import os
import signal
import subprocess
import time

import pytest
from launching import RUN, announced, finish, run, started, write_script

TWO = [*RUN, "--nproc-per-node", 2]
SHELL = ["--no-python", "sh", "-c"]


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("prefix", ["", "setsid"])
def test_a_child_finishes_the_save_of_a_rank_that_has_exited(tmp_path, prefix, code):
    command = f"{prefix} sh -c 'sleep 0.4; echo whole > copy; echo uploaded' & exit {code}"
    assert run(*RUN, *SHELL, command, cwd=tmp_path, code=code)[0] == "uploaded\n"
    assert (tmp_path / "copy").read_text() == "whole\n"


@pytest.mark.parametrize("seconds", [0.3, pytest.param(8, marks=pytest.mark.slow)])
def test_after_a_failure_the_others_have_the_shutdown_timeout_to_save(tmp_path, seconds):
    script = write_script(
        tmp_path,
        f"""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(time.sleep({seconds}) or print("saved")))
        announce(RANK)
        await_files(0)
        sys.exit(3) if RANK == 1 else time.sleep(600)
        """,
    )
    assert run(*TWO, script, code=3)[0] == "saved\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGQUIT])
def test_a_signal_reaches_the_ranks_as_itself(tmp_path, number):
    script = write_script(
        tmp_path,
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        announce(0)
        print(signal.sigwait(signal.valid_signals()).name)
        """,
    )
    with started(*RUN, script, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as job:
        announced(tmp_path, 0)
        job.send_signal(number)
        assert finish(job, 128 + number)[0] == f"{number.name}\n"


@pytest.mark.parametrize(("code", "expected"), [(0, 1), (3, 3)])
def test_output_to_a_full_disk_is_an_error_but_the_ranks_go_on(tmp_path, code, expected):
    command = f"head -c 1000000 /dev/zero && touch saved; exit {code}"
    with open("/dev/full", "w") as full:
        _, error = run(*RUN, *SHELL, command, stdout=full, cwd=tmp_path, code=expected)
    assert "cannot write standard output: No space left on device" in error
    assert (tmp_path / "saved").exists()


def test_a_log_that_cannot_be_written_is_an_error(tmp_path):
    limited = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh"]
    words = [*RUN, "--log-dir", tmp_path, "--tee", 1, "--no-python", "seq", 100000]
    output, error = run(*limited, *words, code=1)
    assert output.endswith(":100000\n")
    assert error.endswith("stdout.log: File too large\n")


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "<&- >&- 2>&-"])
def test_the_exit_code_is_the_jobs_without_the_launchers_own_streams(redirection):
    wrapper = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    run(*wrapper, *RUN, "--max-restarts", 1, *SHELL, "echo; exit 7", code=7)


def test_lines_do_not_mix_behind_a_slow_reader(tmp_path):
    script = write_script(
        tmp_path,
        """
        announce(RANK)
        await_files(0, 1)
        sys.stdout.write("".join(json.dumps([RANK, "x" * 5000]) + "\\n" for _ in range(60)))
        """,
    )
    with started(*TWO, script) as launcher:
        announced(tmp_path, 0, 1)
        time.sleep(1.5)
        lines = finish(launcher)[0].splitlines()
    assert sorted(json.loads(line)[0] for line in lines) == [0] * 60 + [1] * 60


def test_an_unfinished_line_is_ended_before_anyone_elses():
    command = '[ "$RANK" = 0 ] && printf unfinished || { sleep 0.2; printf other; exit 3; }'
    output, _ = run(*TWO, *SHELL, command, stderr=subprocess.STDOUT, code=3)
    assert sorted(output.splitlines()) == [
        "ddpffi run: rank 1 exited with code 3",
        "other",
        "unfinished",
    ]


def test_a_rank_that_has_the_host_to_itself_keeps_its_default_threads():
    core = min(os.sched_getaffinity(0))
    settings = {
        "env": {"OMP_NUM_THREADS": None},
        "preexec_fn": lambda: os.sched_setaffinity(0, {core}),
    }
    assert run(*RUN, *SHELL, 'echo "${OMP_NUM_THREADS-unset}"', **settings)[0] == "unset\n"
