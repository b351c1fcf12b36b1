"""A sink that keeps a run's report.html up to date."""

import time
from collections.abc import Callable

import treadle
from treadle.runs.history import Row
from treadle.runs.run import Run


class Reporter:
    """Writes the report when a row comes `minutes` after the last one was written, and however the run ends.

    `prepare` is called before each of the former, to save sections that are costly to make.
    """

    def __init__(self, minutes: float = 1, prepare: Callable[[], object] = lambda: None) -> None:
        self._seconds, self._prepare = 60 * minutes, prepare
        self._run = Run(None)

    def open(self, run: Run, step: int) -> None:
        self._run, self._written = run, time.monotonic()

    def __call__(self, row: Row) -> None:
        if self._run.path and time.monotonic() - self._written >= self._seconds:
            self._prepare()
            treadle.report(self._run)
            self._written = time.monotonic()

    def close(self) -> None:
        run, self._run = self._run, Run(None)
        if run.path:
            treadle.report(run)
