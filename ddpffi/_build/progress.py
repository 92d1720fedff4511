"""Showing how far a build has come."""

import contextlib
import re
import sys


class Progress:
    """One line on standard error that is rewritten in place, if that is a terminal."""

    NINJA_STATUS = "[%f/%t] "
    """What `follow` reads. A user's own NINJA_STATUS could be anything."""

    def __init__(self) -> None:
        self._shown = ""

    def follow(self, line: bytes) -> None:
        """Take a line of ninja's output."""
        if step := re.match(rb"\[(\d+)/(\d+)\] ", line):
            self._show(f"ddpffi: built {int(step[1])} of {int(step[2])}")

    def close(self) -> None:
        """Erase the line."""
        if self._shown:
            self._show("")

    def _show(self, text: str) -> None:
        # A build goes on when its terminal has gone, or when there is no standard error.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if sys.stderr.isatty():
                sys.stderr.write(f"\r{text:<{len(self._shown)}}\r")
                sys.stderr.flush()
                self._shown = text
