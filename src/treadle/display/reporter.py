"""A sink that keeps a run's report.html up to date."""

import time
from collections.abc import Callable

from treadle.runs.history import Row
from treadle.runs.run import Run


class Reporter:
    """Writes the report when a row comes `minutes` after the last one was written, and however the run ends."""

    def __init__(self, minutes: float = 1) -> None:
        self._seconds, self._run = 60 * minutes, Run(None)

    def open(self, run: Run, step: int) -> None:
        self._run, self._written = run, time.monotonic()

    def __call__(self, row: Row) -> None:
        self.refresh()

    def refresh(self, prepare: Callable[[], object] = lambda: None) -> None:
        """Write the report if it is due. `prepare` is called first, to save sections that are costly to make."""
        if self._run.path and time.monotonic() - self._written >= self._seconds:
            prepare()
            _write(self._run)
            self._written = time.monotonic()

    def close(self) -> None:
        run, self._run = self._run, Run(None)
        if run.path:
            _write(run)


def _write(run: Run) -> None:
    from treadle.display.report import report  # its libraries would delay the first step

    report(run)
