"""Why a rank has no result, in a form that can be sent to the process that started it."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import NamedTuple

from ddpffi._launch import bystander
from ddpffi.errors import RankFailedError


class RankFailure(NamedTuple):
    """`text` follows the words "rank N". `pickled` is the exception, if it could be pickled."""

    text: str
    is_bystander: bool = False
    pickled: bytes = b""
    exit_code: int | None = None

    @classmethod
    def of(
        cls, event: str, error: BaseException, dumps: Callable[[object], bytes] = pickle.dumps
    ) -> "RankFailure":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = dumps(error)
        text = f"{event}\n\n{''.join(traceback.format_exception(error)).rstrip()}"
        return cls(text, bystander.is_bystander(error), pickled)

    def to_error(self, rank: int, *more_lines: str) -> RankFailedError:
        message = "\n".join([f"rank {rank} {self.text}", *more_lines])
        error = RankFailedError(message, rank, self.exit_code)
        with contextlib.suppress(Exception):
            error.__cause__ = pickle.loads(self.pickled)
        return error
