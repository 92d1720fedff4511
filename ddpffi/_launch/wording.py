"""Lists in the launcher's messages."""

from collections.abc import Iterable

_MAX_NAMED = 8


def listing(names: Iterable[str]) -> str:
    """Return "a and b", or the first few and then "and others"."""
    names = list(names)
    return " and ".join(names[:_MAX_NAMED] + ["others"] * (len(names) > _MAX_NAMED))
