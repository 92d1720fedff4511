"""Whether the launcher has started this process to join a job that is running."""

import os
from typing import NoReturn

from ddpffi.errors import UnsupportedError

JOIN_VARIABLE = "DDPFFI_JOIN"


def is_joining() -> bool:
    return os.environ.get(JOIN_VARIABLE, "").strip() == "1"


def is_launchers_place(rank: int | None, size: int) -> bool:
    """Return whether this is the rank and the size that the launcher gave this process."""
    return [str(rank), str(size)] == [
        os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE")
    ]


def refuse_collective() -> NoReturn:
    raise UnsupportedError(
        f"this process is to join a running job ({JOIN_VARIABLE}=1), whose ranks have passed this "
        "call: it can communicate only once it has made its ElasticJob. For a program that has "
        "none, use --on-failure restart"
    )
