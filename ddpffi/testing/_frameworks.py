"""Passing on to the test's process what a rank tells Hypothesis, pytest or unittest."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import hypothesis
from hypothesis.errors import UnsatisfiedAssumption
from hypothesis.vendor.pretty import pretty


class Relayed(NamedTuple):
    """A call for the test's process to make. If it gives an exception, that is raised."""

    module: str
    name: str
    arguments: tuple[object, ...] = ()

    def make(self) -> None:
        __tracebackhide__ = True  # So that pytest reports a skip at the line of the test.
        outcome = getattr(importlib.import_module(self.module), self.name)(*self.arguments)
        if isinstance(outcome, BaseException):
            raise outcome


def as_verdict(error: BaseException) -> Relayed | None:
    """Return the call that has the same effect, if `error` ends a test without failing it."""
    if isinstance(error, UnsatisfiedAssumption):
        return Relayed("hypothesis", "reject")
    if (unittest := sys.modules.get("unittest")) and isinstance(error, unittest.SkipTest):
        return Relayed("unittest", "SkipTest", (str(error),))
    for name in ("skip", "xfail") if "pytest" in sys.modules else ():
        if isinstance(error, getattr(sys.modules["pytest"], name).Exception):
            return Relayed("pytest", name, (error.msg,))
    return None


class HypothesisRelay:
    """Replaces Hypothesis's functions that need a running test. Make it before others import them.

    A test that runs within a rank still gets the originals.
    """

    def __init__(self) -> None:
        self.send: Callable[[Relayed], None] = lambda _: None
        for name in ("assume", "reject", "note", "event", "target"):
            replacement = self._outside_tests(getattr(hypothesis, name), getattr(self, f"_{name}"))
            for module in (hypothesis, hypothesis.control):
                setattr(module, name, replacement)

    @staticmethod
    def _outside_tests(original: Callable[..., Any], ours: Callable[..., Any]) -> object:
        @functools.wraps(original)
        def call(*args: object, **kwargs: object) -> object:
            return (original if hypothesis.currently_in_test_context() else ours)(*args, **kwargs)

        return call

    def _assume(self, condition: object) -> bool:
        return bool(condition) or self._reject()

    def _reject(self) -> bool:
        raise UnsatisfiedAssumption

    def _note(self, value: object) -> None:
        self.send(Relayed("hypothesis", "note", (_as_text(value),)))

    def _event(self, value: object, payload: object = "") -> None:
        shown = payload if isinstance(payload, int | float) else str(payload)
        self.send(Relayed("hypothesis", "event", (str(value), shown)))

    def _target(self, observation: float, *, label: str = "") -> float:
        self.send(Relayed("hypothesis", "target", (observation, label)))
        return observation


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else pretty(value)


def replay(calls: dict[int, list[Relayed]]) -> None:
    """Make each rank's calls of `note`, `event` and `target`, if Hypothesis is running a test."""
    for rank in sorted(calls) if hypothesis.currently_in_test_context() else ():
        for call in calls[rank]:
            first: Any = call.arguments[0]
            if call.name == "note":
                hypothesis.note(f"rank {rank}: {first}")
            elif call.name == "target":
                # Hypothesis takes one observation for each label.
                hypothesis.target(first, label=f"rank {rank}: {call.arguments[1]}")
            else:
                call.make()
