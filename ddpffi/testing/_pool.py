"""Process ranks that stay alive from one test to the next."""

import contextlib
import itertools
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from ddpffi import errors
from ddpffi._core.resource import Closing
from ddpffi._launch.environment import reserve_port
from ddpffi._launch.pickling import from_bytes
from ddpffi.testing._command import Command
from ddpffi.testing._coverage import coverage_options
from ddpffi.testing._faults import Fault, checked_faults
from ddpffi.testing._functions import pickle_call
from ddpffi.testing._placement import GroupKind, place_ranks
from ddpffi.testing._processes import Processes
from ddpffi.testing._rank import Call, Setup

_Result = TypeVar("_Result")


class RankPool(Closing):
    """Keeps `size` processes and their groups alive, so that a run takes milliseconds.

    `timeout` is the default limit of a run in seconds, and the timeout of the groups. The ranks act
    as if they were on several `hosts`, given as a number or as each rank's host. They have the
    modules in `preload` imported, and `env` added to their environment. With `default_groups`,
    `ddpffi.distributed` and torch.distributed are initialised in each run. A pool serves one thread
    at a time.
    """

    def __init__(
        self,
        size: int,
        *,
        timeout: float = 60,
        hosts: int | Sequence[int] = 1,
        preload: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        default_groups: bool = True,
    ) -> None:
        if size < 1:
            raise errors.InvalidArgumentError(f"a pool's size must be 1 or more, but is {size}")
        place_ranks(hosts, size)
        self.size = size
        self._timeout, self._hosts, self._env = timeout, hosts, dict(env or {})
        # The kinds of group that can be reused, each with the generation of ranks that formed it.
        self._formed: dict[GroupKind, int] = {}
        self._failed_runs = 0
        self._store_numbers = itertools.count()
        has_key = {"DDPFFI_KEY", "DDPFFI_KEY_FILE"} & {*os.environ, *self._env}
        self._key = None if has_key else secrets.token_hex(32)
        self._processes = Processes(preload, self._env, bool(default_groups))
        self._folder = tempfile.TemporaryDirectory(prefix="ddpffi-pool-")

    def run(
        self,
        fn: Callable[..., _Result],
        *args: object,
        ranks: int | None = None,
        hosts: int | Sequence[int] | None = None,
        faults: Iterable[Fault] = (),
        backend: str = "auto",
        check: bool = True,
        timeout: float | None = None,
    ) -> list[_Result]:
        """Call `fn(group, *args)` on the first `ranks` ranks, or on all, and return their results.

        Arguments and results are copies, and `fn` may be a closure. A rank that one of the `faults`
        ends has the result None. Any other that raises or dies gives `RankFailedError`, and one
        that outlasts `timeout` gives `TimeoutError`. One that returns while the others are in a
        collective gives `MismatchError`, and ranks that wait for each other give `DeadlockError`.
        The pool stays usable whatever happens to the group or the processes.
        """
        __tracebackhide__ = True
        count = self.size if ranks is None else ranks
        if not 1 <= count <= self.size:
            raise errors.InvalidArgumentError(f"ranks must be 1 to {self.size}, but is {count}")
        if self._processes.closed:
            raise errors.ClosedError("the pool is closed")
        kind = GroupKind(
            place_ranks(self._hosts if hosts is None else hosts, count), backend, check
        )
        call = Call(
            pickle_call(fn, args), sys.path, checked_faults(faults, count), coverage_options()
        )
        limit = self._timeout if timeout is None else timeout
        with reserve_port() as port:
            self._prepare(kind, port)
            generation = self._processes.generation
            command = Command(self._processes, count, limit, min(limit, self._timeout))
            try:
                replies = command.run("call", call)
            except BaseException:
                self._failed_runs += 1
                raise
        self._formed[kind] = generation
        return [reply and from_bytes(reply) for reply in replies]

    def restart(self) -> None:
        """End the ranks, and whatever state they hold. The next run forks new ones."""
        self._processes.end(self._processes.ranks)

    def close(self) -> None:
        """End all processes. Closing again does nothing."""
        self._processes.close()
        self._folder.cleanup()

    def _prepare(self, kind: GroupKind, port: int) -> None:
        """Reuse the ranks' group if its last run passed and it still works, or else form one."""
        if self._formed.pop(kind, None) == self._processes.generation:
            with contextlib.suppress(errors.RankFailedError, errors.TimeoutError):
                return self._set_up("probe", kind, port)
        self._processes.start(kind.size)
        self._set_up("form", kind, port)

    def _set_up(self, name: str, kind: GroupKind, port: int) -> None:
        common: dict[str, str | None] = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        if self._key:
            # Links between hosts need a key, and a test should not make a file of the user's.
            common["DDPFFI_KEY"] = self._key if any(kind.hosts) else None
        variables = [{**common, **kind.environment(r), **self._env} for r in range(kind.size)]
        path = f"{self._folder.name}/{next(self._store_numbers)}"
        setup = Setup(
            kind, path, self._timeout, variables, self._failed_runs + self._processes.generation
        )
        Command(self._processes, kind.size, self._timeout).run(name, setup)
