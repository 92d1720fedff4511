"""The Job_* functions as a C program uses them. job_rank.c is one rank."""

import contextlib
import itertools
import json
import shlex
import signal
import sys
from pathlib import Path

import pytest
from building import needs_system_gloo
from launching import run, started
from topologies import hosts_or_skip
from waiting import wait_until

pytestmark = pytest.mark.timeout(120)

STEPS = 12
# A rank exits with the code of its error.
MISMATCH, INTERRUPTED, SYSTEM = 4, 7, 9
KILLED = -signal.SIGKILL


def state_after(steps):
    """Return what one process has after that many steps."""
    weights, momentum, history = [0, 0], [], []
    for step in range(steps):
        xs = [(step + 5 * row) % 17 / 17 for row in range(step % 5 + 1)]
        misses = [weights[0] * x + weights[1] - (3 * x + 1) for x in xs]
        change = [sum(m * x for m, x in zip(misses, xs, strict=True)), sum(misses)]
        change = [each / len(xs) for each in change]
        if step >= 2:
            change = momentum = [m / 2 + c for m, c in zip(momentum or [0, 0], change, strict=True)]
        weights = [weight - each / 100 for weight, each in zip(weights, change, strict=True)]
        history = [*history, weights[0]] if len(history) < 3 else []
    state = {"weights": weights, "momentum": momentum, "history": history, "step": steps}
    return {name: pytest.approx(value, abs=1e-12) for name, value in state.items()}


class Rank:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def said(self, key):
        """Return the values that the rank has printed under a key."""
        lines = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [line[key] for line in lines if key in line]

    def exits_with(self, code):
        """Return what the rank wrote to stderr."""
        error = self.process.communicate(timeout=100)[1]
        assert self.process.returncode == code, error
        return error

    def ends_at(self, step, code=0):
        self.exits_with(code)
        assert self.said("state") == [state_after(step)]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("c") / "job_rank"
    flags = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--cflags", "--libs")[0])
    source = Path(__file__).with_name("job_rank.c")
    run("cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", source, "-o", path, *flags)
    return path


class Jobs:
    """Starts ranks, whose options are those of job_rank.c."""

    def __init__(self, program, folder, cleanup):
        self._program, self._folder, self._cleanup = program, folder, cleanup
        self._numbers = itertools.count()

    def form(self, *own_options, **options):
        """Start a job with a rank for each dict of options. Rank r's counter starts at 100 r."""
        store = self._folder / f"{next(self._numbers)}.store"
        self._options = {"store": store, "steps": STEPS, **options}
        return [
            self.add(**{"rank": rank, "size": len(own_options), "counter": 100 * rank} | own)
            for rank, own in enumerate(own_options)
        ]

    def add(self, host=None, **options):
        """Start a process of the last job. With no size, it is a newcomer."""
        words = [f"{name}={value}" for name, value in (self._options | options).items()]
        log = self._folder / f"{next(self._numbers)}.log"
        command = [*(host.launcher if host else []), self._program, *words]
        with log.open("w") as file:
            process = self._cleanup.enter_context(started(*command, stdout=file))
        return Rank(process, log)


@pytest.fixture
def jobs(program, tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Jobs(program, tmp_path, cleanup)


@pytest.mark.parametrize("size", [1, 3])
def test_weighted_ranks_train_as_one_process_does(jobs, size):
    for rank in jobs.form(*[{}] * size):
        rank.ends_at(STEPS)
        assert rank.said("began") == [[step, size] for step in range(STEPS)]


@pytest.mark.parametrize("reports_changes", [0, 1])
@pytest.mark.parametrize(
    ("place", "step", "barriers_from"),
    [
        ("die_before_sync", 5, STEPS),
        ("die_after_update", 5, STEPS),
        ("die_between_barriers", 0, 0),
        # Undoing these steps removes an entry, brings one back, and shortens one.
        ("die_between_barriers", 2, 0),
        ("die_between_barriers", 3, 0),
        ("die_between_barriers", 5, 0),
        # No earlier step has had a collective after its change.
        ("die_between_barriers", 6, 6),
    ],
)
def test_a_step_with_a_kill_is_applied_once(jobs, reports_changes, place, step, barriers_from):
    options = {"reports_changes": reports_changes, "barriers_from": barriers_from}
    victim, *others = jobs.form({place: step}, {}, {}, **options)
    victim.exits_with(KILLED)
    for rank, counter in zip(others, (100, 200), strict=True):
        rank.ends_at(STEPS)
        assert rank.said("counter") == [counter + STEPS]
        assert rank.said("began")[-1] == [STEPS - 1, 2]
        if place == "die_between_barriers":
            assert [step, 3] in rank.said("began")
            assert [step, 2] in rank.said("began")


@pytest.mark.parametrize("step", [1, 4, 6])
def test_a_newcomer_gets_the_entries_that_earlier_steps_made(jobs, step):
    victim, member = jobs.form({"die_before_sync": step}, {}, min_size=2)
    victim.exits_with(KILLED)
    newcomer = jobs.add(counter=900)
    for rank in member, newcomer:
        rank.ends_at(STEPS)
    assert newcomer.said("began") == [[each, 2] for each in range(step, STEPS)]
    assert newcomer.said("counter") == [900 + STEPS - step]


MISFITS = [{"weight_count": 3}, {"name": "slopes"}, {"model": "a curve"}, {"settings": "fast"}]


def test_newcomers_that_do_not_fit_are_refused_and_the_job_goes_on(jobs, tmp_path):
    members = jobs.form({}, {}, steps=10**9, stop_file=tmp_path / "stop")
    for misfit in MISFITS:
        (value,) = misfit.values()
        assert str(value) in jobs.add(**misfit).exits_with(MISMATCH)
    newcomer = jobs.add()
    wait_until(lambda: newcomer.said("began"), 60)
    (tmp_path / "stop").touch()
    for rank in *members, newcomer:
        rank.exits_with(INTERRUPTED)
        (state,) = rank.said("state")
        assert state == state_after(state["step"])
    assert newcomer.said("began")[0][1] == 3


@pytest.mark.parametrize("misfit", MISFITS, ids=lambda misfit: next(iter(misfit)))
def test_a_first_rank_that_does_not_fit_is_refused_and_the_job_goes_on(jobs, misfit):
    first, refused, last = jobs.form({}, misfit, {})
    refused.exits_with(MISMATCH)
    for rank in first, last:
        rank.ends_at(STEPS)


@pytest.mark.parametrize("step", [4, STEPS])
def test_one_rank_runs_a_function_and_all_get_its_bytes(jobs, step):
    ranks = jobs.form({}, {}, {}, call_after=step)
    for rank in ranks:
        rank.ends_at(STEPS)
    (runner,) = (index for index, rank in enumerate(ranks) for _ in rank.said("ran"))
    assert [rank.said("result") for rank in ranks] == [[[runner, 0, step]]] * 3


def test_all_ranks_get_the_function_s_error_and_go_on(jobs):
    ranks = jobs.form({}, {}, {}, call_after=4, function_fails=1)
    for rank in ranks:
        rank.ends_at(STEPS)
        assert rank.said("error") == [[SYSTEM, "the disk is full"]]
    assert sum(len(rank.said("ran")) for rank in ranks) == 1


@pytest.mark.parametrize("step", [4, STEPS])
@pytest.mark.parametrize("kills", [1, 2])
def test_another_rank_runs_the_function_if_its_rank_is_killed(jobs, step, kills):
    ranks = jobs.form(*[{"die_in_function": step}] * kills, {}, {}, call_after=step)
    for rank in ranks[:kills]:
        rank.exits_with(KILLED)
    for rank in ranks[kills:]:
        rank.ends_at(STEPS)
        assert rank.said("result") == [[kills, 0, step]]
    assert [rank.said("ran") for rank in ranks] == [[step]] * (kills + 1) + [[]]


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 3), (2, 1)])
def test_a_stopped_job_resumes_on_other_ranks_with_no_step_redone(jobs, tmp_path, before, after):
    folder = tmp_path / "checkpoints"
    for rank in jobs.form(*[{}] * before, checkpoint=folder, stop_in=6):
        rank.ends_at(7, INTERRUPTED)
    assert [path.name for path in folder.iterdir()] == ["step-7.safetensors"]
    for index, rank in enumerate(jobs.form(*[{}] * after, checkpoint=folder)):
        rank.ends_at(STEPS)
        assert rank.said("began") == [[step, after] for step in range(7, STEPS)]
        assert rank.said("counter") == [100 * index + (STEPS if index < before else STEPS - 7)]


def test_the_others_go_on_when_one_rank_is_stopped(jobs, tmp_path):
    stopped, *others = jobs.form({"stop_in": 6}, {}, {}, checkpoint=tmp_path / "checkpoints")
    stopped.ends_at(7, INTERRUPTED)
    for rank in others:
        rank.ends_at(STEPS)
        assert rank.said("began") == [[step, 3 if step < 7 else 2] for step in range(STEPS)]


def test_a_job_whose_ranks_were_all_killed_resumes_from_its_last_checkpoint(jobs, tmp_path):
    options = {"checkpoint": tmp_path / "checkpoints", "checkpoint_every": 3}
    for rank in jobs.form({}, {}, die_before_sync=8, **options):
        rank.exits_with(KILLED)
    (misfit,) = jobs.form({}, weight_count=3, **options)
    assert "step-6.safetensors" in misfit.exits_with(MISMATCH)
    for rank in jobs.form({}, {}, {}, **options):
        rank.ends_at(STEPS)
        assert rank.said("began")[0] == [6, 3]


@needs_system_gloo
@pytest.mark.parametrize("topology", [(0, 1, 2), (0, 0, 1, 2)], ids=str)
def test_a_job_on_several_hosts_outlives_a_kill_without_torch(jobs, monkeypatch, topology):
    monkeypatch.setenv("DDPFFI_GLOO", "system")
    with hosts_or_skip(3) as hosts:
        places = [{"host": hosts[number]} for number in topology]
        *survivors, lost = jobs.form(*places[:-1], places[-1] | {"die_before_sync": 5})
        lost.exits_with(KILLED)
        for rank in survivors:
            rank.ends_at(STEPS)
