"""Telling the exception of a rank that failed from that of one which only lost a peer."""

from ddpffi import errors


def is_bystander(error: BaseException | None) -> bool:
    """Return whether an exception, or one that led to it, is the effect of another rank's fault."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, errors.Error) and error.is_bystander:
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
