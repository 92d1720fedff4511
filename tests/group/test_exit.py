"""Exiting without closing anything."""

import json
import subprocess
import sys

import exiting_ranks
import pytest


@pytest.fixture(scope="module")
def server():
    with subprocess.Popen(
        [sys.executable, exiting_ranks.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


@pytest.mark.parametrize("scenario", exiting_ranks.SCENARIOS)
def test_the_exit_is_clean_and_silent(server, backend, scenario):
    print(scenario, backend, file=server.stdin, flush=True)
    assert json.loads(server.stdout.readline()) == [[0, 0], ""]
