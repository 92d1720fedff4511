"""Passing on the ranks' output in whole lines, so that it does not get mixed."""

import contextlib
import os
import re
import select
import sys
import threading
import time
from dataclasses import dataclass
from typing import BinaryIO

from ddpffi._launch.logs import Route

# An unfinished line is held back for at most this long and this size: it may be a prompt.
_HOLD_SECONDS = 1.0
_HOLD_BYTES = 1 << 20
_POLL_MILLISECONDS = 100
# Reads after the ranks have ended. This many empty any pipe, and the limit keeps a daemon that goes
# on writing from holding up the launcher.
_LAST_READS = 64
_PIECE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def say(message: str) -> None:
    """Write a line of the launcher's own."""
    with contextlib.suppress(OSError):
        sys.stderr.write(f"ddpffi run: {message}\n")
        sys.stderr.flush()


@dataclass(eq=False)
class _Source:
    prefix: bytes
    log: BinaryIO | None
    held: bytes = b""
    held_since: float = 0.0

    def copy_to_log(self, received: bytes) -> None:
        """Append to the log, or close it if `received` is empty. A failure only closes the log."""
        if self.log is None:
            return
        try:
            self.log.write(received)
            self.log.flush()
        except OSError as error:
            say(f"cannot write {self.log.name} any more: {error.strerror}")
            received = b""
        if not received:
            with contextlib.suppress(OSError):
                self.log.close()
            self.log = None


class Relay:
    """Copies pipes to one file descriptor, on a thread that runs from `start` to `finish`."""

    def __init__(self, destination: int) -> None:
        self._destination = destination
        self._sources: dict[int, _Source] = {}
        self._mid_line: _Source | None = None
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

    def finish(self, timeout: float | None) -> None:
        """Wait until what the ranks wrote has been passed on."""
        self._finishing = True
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        poller = select.poll()
        for pipe in self._sources:
            poller.register(pipe, select.POLLIN)
        reads_left = _LAST_READS
        try:
            while self._sources and reads_left:
                finishing = self._finishing
                reads_left -= finishing
                ready = poller.poll(_POLL_MILLISECONDS)
                for pipe, _ in ready:
                    if not self._read(pipe):
                        poller.unregister(pipe)
                        os.close(pipe)
                        self._release(self._sources.pop(pipe))
                for source in self._sources.values():
                    if time.monotonic() - source.held_since > _HOLD_SECONDS:
                        self._release(source)
                if finishing and not ready:
                    break
            for source in self._sources.values():
                self._release(source)
            if self._mid_line and self._mid_line.prefix:
                self._write(b"\n")
        except OSError:
            pass  # The reader has gone. Closing the pipes gives the ranks SIGPIPE, as in a shell.
        finally:
            for pipe, source in self._sources.items():
                os.close(pipe)
                source.copy_to_log(b"")

    def _read(self, pipe: int) -> bool:
        source = self._sources[pipe]
        received = os.read(pipe, 65536)
        source.copy_to_log(received)
        whole = received.rfind(b"\n") + 1
        if whole:
            source.held += received[:whole]
            self._release(source)
        if not source.held:
            source.held_since = time.monotonic()
        source.held += received[whole:]
        # A carriage return starts the next frame of a progress bar.
        if b"\r" in received[whole:] or len(source.held) > _HOLD_BYTES:
            self._release(source)
        return bool(received)

    def _release(self, source: _Source) -> None:
        text, source.held = source.held, b""
        if text and source.prefix:
            pieces = [b"\n"] if self._mid_line not in (None, source) else []
            for piece in _PIECE.findall(text):
                if self._mid_line is not source and piece != b"\r":
                    pieces.append(source.prefix)
                pieces.append(piece)
                self._mid_line = None if piece.endswith((b"\r", b"\n")) else source
            text = b"".join(pieces)
        self._write(text)

    def _write(self, text: bytes) -> None:
        unwritten = memoryview(text)
        while unwritten:
            try:
                unwritten = unwritten[os.write(self._destination, unwritten) :]
            except BlockingIOError:
                select.select([], [self._destination], [])


class Output(contextlib.AbstractContextManager["Output"]):
    """Gives each rank its standard output and error."""

    def __init__(self) -> None:
        # If output and error are the same file, they share a relay so that lines do not mix.
        first = Relay(1)
        self._relays = {1: first, 2: first if os.path.sameopenfile(1, 2) else Relay(2)}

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
        for relay in set(self._relays.values()):
            relay.start()

    def __exit__(self, exception_type: object, *exception: object) -> None:
        for relay in set(self._relays.values()):
            # A launcher that was told to stop does not wait for a reader that has stalled.
            relay.finish(timeout=2.0 if exception_type else None)
