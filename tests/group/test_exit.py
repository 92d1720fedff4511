"""Exiting without closing anything."""

import json
import subprocess
import sys

import exiting_ranks
import pytest
from launching import reserved_port


@pytest.fixture(scope="module")
def server():
    with subprocess.Popen(
        [sys.executable, exiting_ranks.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


def outcome_of(server, scenario, backend):
    with reserved_port() as port:
        print(scenario, backend, port, file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())


@pytest.mark.parametrize(
    "scenario",
    [
        "unclosed",
        "work_in_flight",
        "unmatched_receive",
        "late_peer",
        "daemon_blocked",
        "daemon_busy",
        "daemon_at_rendezvous",
        "forked_child_exits",
        "raw_handle",
    ],
)
def test_the_exit_is_clean_and_silent(server, backend, scenario):
    assert outcome_of(server, scenario, backend) == [[0, 0], ""]


def test_the_exit_waits_for_a_slow_callback(server, backend):
    assert outcome_of(server, "slow_callback", backend) == [[0, 0], "returned\n"]


@pytest.mark.parametrize("scenario", ["work_that_cannot_end", "dropped_mismatch", "dropped_group"])
def test_lost_work_is_named_and_fails_the_exit(server, backend, scenario):
    codes, errors = outcome_of(server, scenario, backend)
    assert codes == [1, 1]
    assert errors.count("nobody waited") >= 2
    assert "Traceback" not in errors


def test_an_exit_by_an_error_does_not_wait_and_keeps_its_code(server):
    assert outcome_of(server, "exit_by_an_error", "shm")[0] == [3, 3]


def test_a_hooks_state_is_released(server):
    assert outcome_of(server, "hook_state", "shm") == [[0, 0], "released\n" * 2]


def test_a_stock_rank_that_exits_by_an_error_with_work_pending_is_named(server):
    codes, errors = outcome_of(server, "stock_error_with_work_pending", "ddpffi")
    assert codes == [1, 0]
    assert "ended\n" in errors
    assert "(0,) " in errors and "rank 0 closed the group with a call pending" in errors


def test_the_exit_waits_until_a_stock_receives_tensor_has_been_let_go(server):
    assert outcome_of(server, "stock_tensor_slow_to_free", "ddpffi") == [[0, 0], "freed\n"]


def test_modules_that_outlive_the_interpreter_print_nothing():
    program = (
        "import sys, ddpffi\n"
        "group = ddpffi.ProcessGroup(ddpffi.HashStore(), 0, 1)\n"
        "sys.kept = [*sys.modules.values()]\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
