"""Lists in the messages of the launcher and of `ddpffi status`."""

from collections.abc import Iterable

_MAX_NAMED = 16


def listing(names: Iterable[str]) -> str:
    """Return "a, b and c", or the first few and then "and 5 more"."""
    names = list(names)
    if len(names) > _MAX_NAMED:
        names[_MAX_NAMED:] = [f"{len(names) - _MAX_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
