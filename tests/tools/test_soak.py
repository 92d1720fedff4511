"""`ddpffi soak`."""

import subprocess
import sys

import pytest
from topologies import hosts_or_skip

from ddpffi import errors
from ddpffi._tools.soak.elastic import StepChecker
from ddpffi._tools.soak.plan import FAULTS, draw_trial
from ddpffi._tools.soak.rank import Ending
from ddpffi._tools.soak.trial import PROBLEMS, Verdict, check_ending


def soak(*arguments):
    command = [sys.executable, "-m", "ddpffi", "soak", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("hosts", [1, 3])
def test_a_short_run_finds_nothing(hosts):
    if hosts > 1:
        with hosts_or_skip(1):
            pass
    choices = "--hosts", str(hosts), "--kinds", ",".join(FAULTS)
    done = soak("--faults", "16", "--seed", "1", "--timeout", "3", *choices)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"\n{problem}: 0\n" in done.stdout for problem in PROBLEMS)
    assert "kill to PeerLostError: median" in done.stdout


@pytest.mark.parametrize("hosts", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_an_elastic_job_lives_through_a_short_run(hosts):
    if hosts > 1:
        with hosts_or_skip(1):
            pass
    done = soak("--elastic", "--faults", "16", "--timeout", "5", "--hosts", str(hosts))
    assert done.returncode == 0, done.stdout + done.stderr
    assert " join, " in done.stdout


def test_the_elastic_soak_notices_a_wrong_step_and_a_split():
    checker = StepChecker()
    assert [problem for problem, _ in checker.check(0, {1, 2}, 1e9)] == ["wrong steps"]
    assert [problem for problem, _ in checker.check(0, {2, 3}, 1e9)] == ["wrong steps"]
    assert [problem for problem, _ in checker.check(0, {4}, 1e9)] == ["wrong steps", "split jobs"]


def test_errors_that_the_fault_did_not_cause_fail_the_run():
    done = soak("--faults", "2", "--kinds", "stop", "--backends", "gloo", "--timeout", "0.001")
    assert done.returncode == 1
    assert "wrong errors: 0" not in done.stdout
    assert "trial " in done.stdout


@pytest.mark.parametrize(
    ("kind", "shift", "problems"),
    [(errors.PeerLostError, 0, 0), (errors.PeerLostError, 1, 1), (errors.AbortedError, 0, 1)],
)
def test_only_the_right_error_for_the_right_rank_passes(kind, shift, problems):
    trial, verdict = draw_trial(0, 0, ["shm"], ["kill"], 1), Verdict()
    ending = Ending(kind, "", (trial.victim + shift,), when=2, steps=0)
    check_ending(trial, trial.victim + 1, ending, 1, verdict)
    assert len(verdict.problems) == problems


def test_the_seed_decides_the_trials():
    def draw(seed):
        return [draw_trial(seed, number, ["shm", "gloo"], FAULTS, 1) for number in range(20)]

    assert draw(5) == draw(5) != draw(6)


@pytest.mark.parametrize("arguments", [["--faults", "0"], ["--kinds", "x"], ["--timeout", "99"]])
def test_bad_options_are_refused(arguments):
    done = soak(*arguments)
    assert done.returncode == 2
    assert arguments[0] in done.stderr.splitlines()[-1]
