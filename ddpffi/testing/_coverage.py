"""Adding the lines that ranks run to what coverage.py measures in the test's process."""

import sys
import threading
from typing import Any

# For each file, its line numbers, or with branch coverage its pairs of them.
Measured = dict[str, set[Any]]

_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit", "cover_pylib")


def _current() -> Any:
    return sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None


def coverage_options() -> dict[str, object] | None:
    """Return how this process is being measured, or None if it is not."""
    if (measuring := _current()) is None:
        return None
    return {name: measuring.get_option(f"run:{name}") for name in _OPTIONS}


def add_coverage(measured: Measured) -> None:
    if (measuring := _current()) is not None:
        data = measuring.get_data()
        (data.add_arcs if measuring.get_option("run:branch") else data.add_lines)(measured)


class RankCoverage:
    """Measures a rank from its first run that asks for that."""

    def __init__(self) -> None:
        self._measuring: Any = None
        self._taken: Measured = {}
        self._lock = threading.Lock()

    def start(self, options: dict[str, Any] | None) -> None:
        if options is not None and self._measuring is None:
            import coverage

            self._measuring = coverage.Coverage(data_file=None, config_file=False, **options)
            # Only the test's process knows whether any rank ran the measured code.
            quiet = ["no-data-collected", "module-not-imported", "module-not-measured"]
            self._measuring.set_option("run:disable_warnings", quiet)
            self._measuring.start()

    def take(self) -> Measured:
        """Return what has been run for the first time since the last call. Any thread may call."""
        if self._measuring is None:
            return {}
        with self._lock:
            data, new = self._measuring.get_data(), {}
            read = data.arcs if data.has_arcs() else data.lines
            for file in data.measured_files():
                taken = self._taken.setdefault(file, set())
                if added := set(read(file) or ()) - taken:
                    new[file] = added
                    taken |= added
            return new
