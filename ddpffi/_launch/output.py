"""Passing on the ranks' output in whole lines, so that it does not get mixed."""

import collections
import contextlib
import functools
import os
import re
import select
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from ddpffi._launch.logs import Route
from ddpffi._launch.waiting import Stopwatch

# An unfinished line is held back for at most this long and this size: it may be a prompt.
_HOLD_SECONDS = 1.0
_HOLD_BYTES = 16 << 20
_POLL_MILLISECONDS = 100
_CHUNK_BYTES = 65536
# Reads after the ranks have ended. This many empty any pipe, and the limit keeps a daemon that goes
# on writing from holding up the launcher.
_LAST_READS = 64
# A launcher that was told to stop gives up on a reader that has taken nothing for this long.
_STALLED_SECONDS = 5.0
_PIECE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")

# The last relay that was started for standard error.
_relay_of_messages: "Relay | None" = None


def say(message: str) -> None:
    """Write a line of the launcher's own, between the ranks' lines. A failure is ignored."""
    line = f"ddpffi run: {message}\n".encode(errors="backslashreplace")
    if _relay_of_messages:
        _relay_of_messages.insert(line)
    else:
        # Not through sys.stderr: if its buffer cannot be flushed, Python changes the exit code.
        with contextlib.suppress(OSError):
            _write_all(2, line)


def fill_closed_streams() -> None:
    """Open the null device as each closed standard stream, so that no socket takes its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _write_all(descriptor: int, text: bytes) -> None:
    unwritten = memoryview(text)
    while unwritten:
        try:
            unwritten = unwritten[os.write(descriptor, unwritten) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


@dataclass(eq=False)
class _Source:
    prefix: bytes = b""
    log: BinaryIO | None = None
    held: bytearray = field(default_factory=bytearray)
    held_since: float = 0.0


class Relay:
    """Copies pipes to `write`, on a thread that runs from `start` to `finish`.

    Output that cannot be written is dropped, so that the ranks go on, and `losses` says why.
    """

    def __init__(self, name: str, write: Callable[[bytes], object]) -> None:
        #: The reason for each destination that has lost output.
        self.losses: dict[str, str] = {}
        self._name, self._write_to_destination = name, write
        self._sources: dict[int, _Source] = {}
        self._mid_line: _Source | None = None
        self._inserted: collections.deque[bytes] = collections.deque()
        self._seconds_writing = 0.0
        self._finishing = False
        self._thread = threading.Thread(target=self._run, name="ddpffi-output", daemon=True)

    def new_pipe(self, route: Route) -> int:
        """Return the end of a pipe for a rank to write to. The caller closes it."""
        log = route.file.open("wb") if route.file else None
        read_end, write_end = os.pipe()
        self._sources[read_end] = _Source(os.fsencode(route.prefix), log)
        return write_end

    def start(self) -> None:
        """Start copying."""
        self._thread.start()

    def insert(self, line: bytes) -> None:
        """Write a line between those of the pipes. While the thread runs, this does not wait."""
        self._inserted.append(line)
        if not self._thread.is_alive():
            self._write_inserted()

    def finish(self, is_patient: bool, pause: Callable[[], object] = lambda: None) -> None:
        """Wait until what the ranks wrote has been passed on, and call `pause` now and then."""
        self._finishing = True
        if self._thread.ident is None:
            self.start()
        progress, stalled = self._seconds_writing, Stopwatch()
        while True:
            self._thread.join(2 * _POLL_MILLISECONDS / 1000)
            if not self._thread.is_alive():
                break
            if progress != self._seconds_writing:
                progress, stalled = self._seconds_writing, Stopwatch()
            elif not is_patient and stalled.read() > _STALLED_SECONDS:
                return
            pause()
        self._write_inserted()

    def _run(self) -> None:
        poller = select.poll()
        for pipe in self._sources:
            poller.register(pipe, select.POLLIN)
        reads_left = _LAST_READS
        try:
            while self._sources and reads_left:
                finishing = self._finishing
                reads_left -= finishing
                ready = poller.poll(0 if finishing else _POLL_MILLISECONDS)
                for pipe, _ in ready:
                    if not self._read(pipe):
                        poller.unregister(pipe)
                        os.close(pipe)
                        self._close(self._sources.pop(pipe))
                self._write_inserted()
                for source in self._sources.values():
                    if self._reading_time() - source.held_since > _HOLD_SECONDS:
                        self._release(source)
                if finishing and not ready:
                    break
            for source in self._sources.values():
                self._release(source)
            if self._mid_line and self._mid_line.prefix:
                self._mid_line = None
                self._write(b"\n")
            self._write_inserted()
        except BrokenPipeError:
            pass  # The reader has gone. Closing the pipes gives the ranks SIGPIPE, as in a shell.
        finally:
            for pipe, source in self._sources.items():
                os.close(pipe)
                self._close_log(source)

    def _reading_time(self) -> float:
        """A clock that stands still during writes, when no rank can get the rest of its line in."""
        return time.monotonic() - self._seconds_writing

    def _read(self, pipe: int) -> bool:
        source = self._sources[pipe]
        received = os.read(pipe, _CHUNK_BYTES)
        if source.log:
            with self._writing(source.log.name):
                source.log.write(received)
                source.log.flush()
        whole = received.rfind(b"\n") + 1
        if whole:
            source.held += received[:whole]
            self._release(source)
        if not source.held:
            source.held_since = self._reading_time()
        unsearched = max(0, len(source.held) - 1)
        source.held += received[whole:]
        # A carriage return starts the next frame of a progress bar, unless a line feed follows it.
        if source.held.find(b"\r", unsearched, -1) >= 0 or len(source.held) > _HOLD_BYTES:
            self._release(source)
        return bool(received)

    def _close(self, source: _Source) -> None:
        self._close_log(source)
        self._release(source)

    def _close_log(self, source: _Source) -> None:
        if source.log:
            with self._writing(source.log.name):
                source.log.close()

    def _write_inserted(self) -> None:
        while self._inserted:
            # The launcher's own words are not the job's output. Another thread may take the line.
            with contextlib.suppress(OSError, IndexError):
                line = b"\n" * (self._mid_line is not None) + self._inserted.popleft()
                self._mid_line = None
                self._write_to_destination(line)

    def _release(self, source: _Source) -> None:
        text = bytes(source.held)
        if not text:
            return
        source.held.clear()
        # Ranks that each redraw a progress bar share one line, unless they have prefixes.
        is_redrawn = text.startswith(b"\r") and not source.prefix
        pieces = [b"\n"] if self._mid_line not in (None, source) and not is_redrawn else []
        for piece in _PIECE.findall(text) if source.prefix else [text]:
            if self._mid_line is not source and piece != b"\r":
                pieces.append(source.prefix)
            pieces.append(piece)
            self._mid_line = None if piece.endswith((b"\r", b"\n")) else source
        self._write(b"".join(pieces))

    def _write(self, text: bytes) -> None:
        for start in range(0, len(text), _CHUNK_BYTES):
            with self._writing(self._name):
                self._write_to_destination(text[start : start + _CHUNK_BYTES])

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            if name not in self.losses:
                self.losses[name] = f"cannot write {name}: {error.strerror}"
                say(f"{self.losses[name]}; the job goes on, but loses that output")
        finally:
            self._seconds_writing += time.monotonic() - start


class Output(contextlib.AbstractContextManager["Output"]):
    """Gives each rank its standard output and error.

    `pause` is called now and then while the end of the `with` block waits for a slow reader.
    """

    def __init__(self, pause: Callable[[], object]) -> None:
        self._pause = pause
        first = Relay("standard output", functools.partial(_write_all, 1))
        second = Relay("standard error", functools.partial(_write_all, 2))
        # If output and error are the same file, they share a relay so that lines do not mix.
        self._relays = {1: first, 2: first if os.path.sameopenfile(1, 2) else second}

    @property
    def losses(self) -> list[str]:
        """Why output has been lost, if any has."""
        return [reason for relay in self._distinct() for reason in relay.losses.values()]

    def open(self, stdout: Route, stderr: Route) -> tuple[int, int]:
        """Return the descriptors of a rank's output and error. The caller closes them."""
        first = self._open(1, stdout)
        # One pipe for both keeps a rank's messages in order.
        if stdout == stderr and self._relays[1] is self._relays[2]:
            return first, os.dup(first)
        return first, self._open(2, stderr)

    def _open(self, descriptor: int, route: Route) -> int:
        if not route.shown:
            return os.open(route.file or os.devnull, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if os.isatty(descriptor) and not route.prefix and not route.file:
            return os.dup(descriptor)
        return self._relays[descriptor].new_pipe(route)

    def start(self) -> None:
        """Start passing on output, once every rank has been opened."""
        global _relay_of_messages
        for relay in self._distinct():
            relay.start()
        _relay_of_messages = self._relays[2]

    def _distinct(self) -> list[Relay]:
        return list(dict.fromkeys(self._relays.values()))

    def __exit__(self, exception_type: type[BaseException] | None, *exception: object) -> None:
        for relay in self._distinct():
            relay.finish(exception_type is None, self._pause)
