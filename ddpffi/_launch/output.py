"""Passing on the ranks' output in whole lines, so that it does not get mixed."""

import os
import re
import select
import threading
import time
from dataclasses import dataclass

# An unfinished line may be a prompt, or may never end.
_HOLD_SECONDS = 1.0
_HOLD_BYTES = 1 << 20
_POLL_MILLISECONDS = 100
# Enough to empty any pipe. A daemon that outlives the job must not hold up the launcher.
_LAST_READS = 64
_PIECE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


@dataclass
class _Source:
    prefix: bytes
    held: bytes = b""
    held_since: float = 0.0


class Relay:
    """Copies pipes to one file descriptor, on a thread that runs from `start` to `finish`."""

    def __init__(self, destination: int) -> None:
        self._destination = destination
        self._sources: dict[int, _Source] = {}
        self._mid_line: _Source | None = None
        self._finishing = False
        self._thread = threading.Thread(target=self._run, name="ddpffi-output", daemon=True)

    def new_pipe(self, prefix: str) -> int:
        """Return the end of a pipe for a rank to write to. The caller closes it."""
        read_end, write_end = os.pipe()
        self._sources[read_end] = _Source(prefix.encode())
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
            pass  # Nobody reads any more. The closed pipes tell the ranks so, as in a pipeline.
        finally:
            for pipe in self._sources:
                os.close(pipe)

    def _read(self, pipe: int) -> bool:
        source = self._sources[pipe]
        received = os.read(pipe, 65536)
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


class Output:
    """Gives each rank its standard output and error. A terminal is shared unless `prefixed`."""

    def __init__(self, prefixed: bool) -> None:
        self._prefixed = prefixed
        self._relays = {fd: Relay(fd) for fd in (1, 2) if prefixed or not os.isatty(fd)}
        # One pipe for both keeps a rank's messages in order.
        self._merged = len(self._relays) == 2 and os.path.sameopenfile(1, 2)
        if self._merged:
            del self._relays[2]

    @property
    def environment(self) -> dict[str, str]:
        """Variables for the ranks, so that a stopped one loses nothing that it printed."""
        return {"PYTHONUNBUFFERED": "1"} if 1 in self._relays else {}

    def open(self, rank: int) -> tuple[int, int]:
        """Return the descriptors of a rank's output and error. The caller closes them."""
        prefix = f"[rank {rank}] " if self._prefixed else ""

        def open_one(fd: int) -> int:
            return self._relays[fd].new_pipe(prefix) if fd in self._relays else os.dup(fd)

        output = open_one(1)
        return output, os.dup(output) if self._merged else open_one(2)

    def start(self) -> None:
        """Start passing on output, once every rank has been opened."""
        for relay in self._relays.values():
            relay.start()

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, exception_type: object, *exception: object) -> None:
        for relay in self._relays.values():
            # A launcher that was told to stop does not wait for a reader that has stalled.
            relay.finish(timeout=2.0 if exception_type else None)
