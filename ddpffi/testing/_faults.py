"""Faults that strike a rank before one of its calls."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

from ddpffi import errors
from ddpffi._core.callbacks import implements, lend
from ddpffi._core.calls import CData, check
from ddpffi._core.native import ffi, lib

FaultKind = Literal["kill", "stall", "delay"]
KINDS: tuple[FaultKind, ...] = get_args(FaultKind)
DELAY_SECONDS = 0.05


@dataclass(frozen=True)
class Fault:
    """Strikes `rank` just before its call number `call` in a run, counted from 1.

    A "kill" ends the rank's process, a "stall" stops it for the rest of the run, and a "delay"
    holds the call back for 50 ms. A fault whose call never comes does nothing.
    """

    rank: int
    call: int
    kind: FaultKind = "kill"

    def __post_init__(self) -> None:
        if operator.index(self.rank) < 0 or operator.index(self.call) < 1:
            raise errors.InvalidArgumentError(f"ranks count from 0 and calls from 1, unlike {self}")
        if self.kind not in KINDS:
            raise errors.InvalidArgumentError(
                f"a fault's kind must be one of {KINDS}, unlike {self}"
            )

    @property
    def ends_rank(self) -> bool:
        """Whether the rank does not come back from this fault."""
        return self.kind != "delay"


def checked_faults(faults: Iterable[Fault], ranks: int) -> list[Fault]:
    """Return a run's faults as a list, or refuse them."""
    if isinstance(faults, Fault):
        raise TypeError(f"faults must be a list, as in faults=[{faults}]")
    listed = list(faults)
    for fault in listed:
        if not isinstance(fault, Fault):
            raise TypeError(f"expected a Fault, not {fault!r}")
        if fault.rank >= ranks:
            raise errors.InvalidArgumentError(f"the run has {ranks} ranks, too few for {fault}")
    return listed


@contextmanager
def injecting(faults: list[Fault], strike: Callable[[Fault, str], None]) -> Iterator[None]:
    """Count this process's calls, and give `strike` each fault that is due, and its call's name."""
    if not faults:
        yield
        return
    numbers = itertools.count(1)

    def on_call(name: str) -> None:
        number = next(numbers)
        for fault in faults:
            if fault.call == number:
                strike(fault, name)

    with lend(on_call) as user_data:
        check(lib.ddpffi_set_call_hook(lib.py_call_hook, user_data, lib.py_release))
    try:
        yield
    finally:
        check(lib.ddpffi_set_call_hook(ffi.NULL, ffi.NULL, ffi.NULL))


@implements("py_call_hook")
def _call_hook(user_data: CData, name: CData) -> None:
    ffi.from_handle(user_data)(ffi.string(name).decode())
