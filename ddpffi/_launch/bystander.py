"""Telling a rank that failed from one that only lost a peer.

A failing rank closes its groups before its interpreter has shut down, so a peer often exits first.
Such a bystander leaves a note in the launcher's store, and the launcher looks on for the cause.
"""

import contextlib
import os
import sys

import ddpffi
from ddpffi import errors

NOTE_VARIABLE = "DDPFFI_BYSTANDER_NOTE"


def is_bystander(error: BaseException | None) -> bool:
    """Return whether an exception, or one that led to it, is the effect of another rank's fault."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, errors.Error) and error.is_bystander:
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def note_key(attempt: int, rank: int) -> str:
    """Return the key that a bystander sets."""
    return f"ddpffi-run/{attempt}/bystander/{rank}"


def note_address(host: str, port: int, attempt: int, rank: int) -> str:
    """Return the value of `NOTE_VARIABLE` for a rank."""
    return f"{note_key(attempt, rank)} {port} {host}"


def leave_note() -> None:
    """Tell the launcher if this process is exiting with a bystander's exception."""
    if NOTE_VARIABLE in os.environ and is_bystander(getattr(sys, "last_value", None)):
        with contextlib.suppress(errors.Error, ValueError):
            key, port, host = os.environ[NOTE_VARIABLE].split()
            with ddpffi.TCPStore(host, int(port), timeout=2) as store:
                store.add(key, 1)
