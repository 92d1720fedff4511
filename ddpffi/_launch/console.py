"""Lending the console of a process that calls `spawn` to its ranks: for printing, and for pdb."""

import codecs
import contextlib
import io
import multiprocessing
import os
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TextIO, cast

from ddpffi._launch.logs import Route
from ddpffi._launch.output import Relay

# A rank that steps through its code keeps the prompt, if it stops again within this time.
_STEP_SECONDS = 0.5


class _DebuggerStreams(io.StringIO):
    """Pdb's input and output. What it writes goes to the parent as the prompt of its next read."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        sys.stderr.flush()
        self._pipe.send(self.getvalue())
        self.seek(0)
        self.truncate()
        if (line := self._pipe.recv()) is None:
            raise EOFError(
                "breakpoint() needs commands, but the process that called ddpffi.spawn has no "
                "more input: run it in a terminal or a notebook, or set PYTHONBREAKPOINT=0"
            )
        return f"{line}\n"


@dataclass
class RankConsole:
    """A rank's ends of the pipes. `streams` has those that replace `sys.stdout` or `sys.stderr`."""

    rank: int
    debugger: Connection
    streams: dict[str, Connection]

    def take_over(self) -> None:
        """Call it in the rank."""
        for name in ("stdout", "stderr"):
            if pipe := self.streams.get(name):
                stream = os.fdopen(os.dup(pipe.fileno()), "w", 1, "utf-8", "backslashreplace")
                setattr(sys, name, stream)
            elif isinstance(stream := getattr(sys, name), io.TextIOWrapper):
                # One write for each line keeps the ranks' lines apart.
                stream.reconfigure(line_buffering=True, write_through=False)
        if not os.environ.get("PYTHONBREAKPOINT"):
            sys.breakpointhook = self._break

    def close(self) -> None:
        """Call it in the parent, once the rank has started."""
        for pipe in (self.debugger, *self.streams.values()):
            pipe.close()

    def _break(self, *, header: str | None = None) -> None:
        import pdb

        streams = cast(TextIO, _DebuggerStreams(self.debugger))
        debugger = pdb.Pdb(stdin=streams, stdout=streams, nosigint=True)
        debugger.prompt = f"(Pdb, rank {self.rank}) "
        if header is not None:
            debugger.message(header)
        debugger.set_trace(sys._getframe(1))


def _relay_to(name: str, stream: TextIO) -> Relay:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(text: bytes) -> None:
        stream.write(decoder.decode(text))
        stream.flush()

    return Relay(f"sys.{name}", write)


class Console(contextlib.AbstractContextManager["Console"]):
    """The parent's side. A stream that the program has replaced, as a notebook does, is relayed."""

    def __init__(self) -> None:
        streams: dict[str, Any] = {name: getattr(sys, name) for name in ("stdout", "stderr")}
        self._relays = {
            name: _relay_to(name, stream)
            for name, stream in streams.items()
            if stream not in (None, getattr(sys, f"__{name}__"))
        }
        #: The pipes on which a rank may ask for a debugger's command.
        self.debuggers: list[Connection] = []

    def for_rank(self, rank: int) -> RankConsole:
        """Return what to give to a rank that is about to start."""
        ours, theirs = multiprocessing.Pipe()
        self.debuggers.append(ours)
        route = Route(shown=True, prefix="", file=None)
        streams = {
            name: Connection(relay.new_pipe(route), readable=False)
            for name, relay in self._relays.items()
        }
        return RankConsole(rank, theirs, streams)

    def start(self) -> None:
        """Start passing on output, once every rank has started."""
        for relay in self._relays.values():
            relay.start()

    def serve_debuggers(self) -> None:
        """Prompt the user for each rank that waits for a command."""
        for pipe in list(self.debuggers):
            try:
                seconds = 0.0
                while pipe.poll(seconds):
                    pipe.send(self._ask(pipe.recv()))
                    seconds = _STEP_SECONDS
            except (EOFError, ConnectionError):
                self.debuggers.remove(pipe)
                pipe.close()

    @staticmethod
    def _ask(text: str) -> str | None:
        output, newline, prompt = text.rpartition("\n")
        print(output, end=newline, flush=True)
        try:
            return input(prompt)
        # A notebook that is run with no front end raises a RuntimeError.
        except (EOFError, OSError, RuntimeError, ValueError):
            return None

    def __exit__(self, exception_type: type[BaseException] | None, *exception: object) -> None:
        for pipe in self.debuggers:
            pipe.close()
        for relay in self._relays.values():
            relay.finish(exception_type is None)
