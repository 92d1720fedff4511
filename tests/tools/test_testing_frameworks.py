"""Hypothesis, pytest and coverage.py work in a pool's ranks as they do without ranks."""

import json
import linecache
import sys
import threading
import unittest

import pytest
import torch
from hypothesis import assume, event, given, note, settings, target
from hypothesis import strategies as st
from launching import run

import ddpffi
from ddpffi.testing import Fault, run_in_threads

kept = None
options = {"scale": 1}


def failure_of(pool, function, **keywords):
    @settings(max_examples=20)
    @given(st.integers(-9, 9))
    def test(value):
        pool.run(function, value, ranks=2, **keywords)

    with pytest.raises(Exception) as caught:
        test()
    return caught.value


def test_assume_on_one_rank_discards_the_example(rank_pool):
    passed = set()

    def program(group, value):
        assume(group.rank == 0 or value % 2)
        event("odd"), target(value)
        group.barrier()

    @settings(max_examples=10)
    @given(st.integers(0, 9))
    def test(value):
        rank_pool.run(program, value, ranks=2)
        passed.add(value)

    test()
    assert passed == {1, 3, 5, 7, 9}


def test_notes_are_shown_even_of_a_killed_rank(rank_pool):
    def program(group, value):
        note({"value": value})
        group.barrier()

    notes = "\n".join(failure_of(rank_pool, program, faults=[Fault(1, 1)]).__notes__)
    assert "rank 0: {'value': 0}\nrank 1: {'value': 0}\n" in notes
    assert "kind='kill') struck before barrier\n" in notes
    assert "in program\n    group.barrier()" in notes


def test_two_bugs_of_one_class_are_two_and_show_their_lines(rank_pool):
    def program(group, value):
        if value > 0:
            raise KeyError(value)
        if value < 0:
            raise KeyError(threading.Lock(), "cannot be pickled")
        group.barrier()

    def both_picklable(group, value):
        assert value <= 0
        assert value >= 0

    for function, line in (program, "raise KeyError(value)"), (both_picklable, "assert value >= 0"):
        errors = failure_of(rank_pool, function).exceptions
        assert sorted(f"    {line}\n" in str(error) for error in errors) == [False, True]


@pytest.mark.parametrize(
    ("end", "kind"),
    [
        (lambda: pytest.skip("why"), pytest.skip.Exception),
        (lambda: pytest.xfail("why"), pytest.xfail.Exception),
        (lambda: unittest.TestCase().skipTest("why"), unittest.SkipTest),
    ],
)
def test_one_rank_skips_the_test(rank_pool, end, kind):
    for run_ranks in (rank_pool.run, run_in_threads):
        with pytest.raises(kind, match="why"):
            run_ranks(lambda group: end() if group.rank else group.barrier(), ranks=2)


def test_a_global_lasts_until_the_test_changes_its_own(rank_pool, monkeypatch):
    def put(group):
        global kept
        kept = group.rank + 10
        options["scale"] += 1

    def get():
        return rank_pool.run(lambda _: (kept, options["scale"]), ranks=2)

    rank_pool.run(put, ranks=2)
    assert get() == get() == [(10, 2), (11, 2)]
    monkeypatch.setitem(options, "scale", 5)
    assert get() == [(10, 5), (11, 5)]
    rank_pool.restart()
    assert get() == [(None, 5)] * 2


def test_a_notebooks_cell_shows_its_line(rank_pool, monkeypatch):
    source, cell = "def program(group):\n    return group.size // 0\n", {}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, source.splitlines(True), "<cell 1>"))
    exec(compile(source, "<cell 1>", "exec"), cell)
    with pytest.raises(ddpffi.RankFailedError, match=r"group\.size // 0"):
        rank_pool.run(cell["program"], ranks=1)


def test_a_mismatch_is_not_hidden_by_the_abort_that_follows(rank_pool):
    def program(group):
        if group.rank == 0:
            group.recv(torch.ones(1), 1)
        elif group.rank == 1:
            group.recv(torch.ones(1), 2)
        else:
            with pytest.raises(TypeError):
                group.send("no tensor", 1)

    for run_ranks in (rank_pool.run, run_in_threads):
        with pytest.raises(ddpffi.RankFailedError) as caught:
            run_ranks(program, ranks=3)
        assert isinstance(caught.value.__cause__, ddpffi.MismatchError)


def test_threads_do_not_wait_for_a_stuck_rank_once_another_has_raised(monkeypatch):
    monkeypatch.setattr("ddpffi.testing._threads.GRACE_SECONDS", 0.1)
    released = threading.Event()
    with pytest.raises(ddpffi.RankFailedError, match="ZeroDivisionError"):
        run_in_threads(lambda group: 1 / group.rank and released.wait(), timeout=3600)
    released.set()


def test_the_plug_in_loads_nothing_until_its_fixture_is_used(tmp_path):
    (tmp_path / "test_idle.py").write_text(
        "import sys\n"
        "def test_idle(pytestconfig):\n"
        "    assert pytestconfig.getini('ddpffi_pool_size') == '4'\n"
        "    assert not {'torch', 'cffi', 'ddpffi.testing', 'ddpffi._core'} & sys.modules.keys()\n"
    )
    pytest_alone = "--disable-plugin-autoload", "-p", "ddpffi.pytest_plugin"
    run(sys.executable, "-m", "pytest", *pytest_alone, cwd=tmp_path)


MEASURED = """\
import pytest
from ddpffi.testing import DeadlockError, Fault

def test_measured(rank_pool):
    def program(group, how):
        if group.rank == 0 and how == "kill":
            group.barrier()
        elif how == "deadlock":
            group.recv(bytearray(1))
        elif group.rank == 2:
            print("only on a third rank")
    rank_pool.run(program, "kill", faults=[Fault(0, 1)])
    with pytest.raises(DeadlockError):
        rank_pool.run(program, "deadlock")
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--branch"]])
def test_coverage_has_the_lines_that_ranks_ran_even_if_they_were_killed(tmp_path, flags):
    (tmp_path / "test_measured.py").write_text(MEASURED)
    tests = "-m", "pytest", "-p", "ddpffi.pytest_plugin", "-o", "ddpffi_pool_size=2"
    run(sys.executable, "-m", "coverage", "run", "--source=.", *flags, *tests, cwd=tmp_path)
    run(sys.executable, "-m", "coverage", "json", cwd=tmp_path)
    files = json.loads((tmp_path / "coverage.json").read_text())["files"]
    assert {name: each["missing_lines"] for name, each in files.items()} == {
        "test_measured.py": [11]
    }
