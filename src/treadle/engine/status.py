"""status.json and the progress bar: where the run is, and how fast it goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from treadle.display.console import Console, pace, position
from treadle.display.words import duration
from treadle.engine.best import Best
from treadle.engine.context import Progress, Resume
from treadle.runs.folder import Folder
from treadle.runs.run import STATUS

TICK_SECONDS, WRITE_SECONDS = 0.2, 1.0
LONG_STEP = 10.0  # seconds


class Status:
    def __init__(self, progress: Progress, best: Best, folder: Folder, console: Console) -> None:
        self._progress, self._best, self._folder, self._console = progress, best, folder, console
        self.word = "loading"
        self.error: str | None = None
        self.metrics: dict[str, Any] = {}
        """The latest value of each name."""
        self.next_tick = self._next_write = self._measured = 0.0
        self._seconds_before = 0.0  # in earlier processes
        self._speed: float | None = None
        self._pause: tuple[str, float] | None = None  # what for, and since when
        self.begin()
        console.doing = self._doing

    def begin(self) -> None:
        self._start, self._resumed = time.monotonic(), 0.0
        self._mark = (self._progress.step, 0.0)  # the step and the clock when the speed was last taken

    def clock(self) -> float:
        return time.monotonic() - self._start

    @contextmanager
    def paused(self, doing: str) -> Iterator[None]:
        """What runs in here does not count against the speed."""
        before, outer = self.clock(), self._pause
        self._pause = doing, before
        try:
            yield
        finally:
            self._pause, self._resumed = outer, self.clock()
        self._mark = (self._mark[0], self._mark[1] + self.clock() - before)

    def _doing(self) -> str:
        """It holds no metric, since none is new, and changes nothing, since another thread calls it."""
        status, now, pause = self._status(), self.clock(), self._pause
        if pause:
            doing = f"{pause[0]} for {duration(now - pause[1])}"
        elif self._progress.finished:
            doing = "finished, and running the code after the loop"
        elif self.word != "training":
            doing = self.word
        elif (waited := now - max(self.next_tick - TICK_SECONDS, self._resumed)) > LONG_STEP:
            doing = f"working on step {status['step'] + 1} for {duration(waited)}"
        else:
            doing = pace(status) or "training"
        return f"{position(status)}  {doing}"

    def times(self) -> dict[str, float | None]:
        self._measure(min(WRITE_SECONDS, self._measured))
        return {"time/seconds": round(self.state_dict(), 3), "time/steps_per_second": self._speed}

    def _measure(self, least_seconds: float) -> None:
        steps, seconds = self._progress.step - self._mark[0], self.clock() - self._mark[1]
        if steps and seconds > least_seconds and not self._progress.finished:  # a final test is no part of a step
            self._measured += seconds
            self._speed, self._mark = float(f"{steps / seconds:.4g}"), (self._progress.step, self.clock())

    def refresh(self) -> dict[str, Any]:
        """Bring the copy in memory up to date."""
        self._folder.remember(STATUS, status := self._status())
        return status

    def _status(self) -> dict[str, Any]:
        progress = self._progress
        left = progress.total - progress.step if progress.total and self.word == "training" else None
        return {
            "status": self.word,
            "step": progress.step,
            "total": progress.total,
            "epoch": progress.epoch,
            "metrics": self.metrics,
            "best": self._best.found,
            "speed": self._speed,
            "seconds_left": round(left / self._speed, 1) if left and self._speed else None,
            "updated": time.time(),
            "error": self.error,
        }

    def tick(self) -> bool:
        """Redraw the bar. About once a second also write the file, and return True."""
        now = self.clock()
        self.next_tick = now + TICK_SECONDS
        self._measure(WRITE_SECONDS)
        self._console.progress(self.refresh())
        if now < self._next_write:
            return False
        self._next_write = now + WRITE_SECONDS
        self.write(self.word)
        return True

    def write(self, word: str) -> None:
        self.word = word
        self._folder.write(STATUS, self.refresh(), durable=word not in ("loading", "training"))

    def state_dict(self) -> float:
        """The seconds that the run has taken."""
        return self._seconds_before + self.clock()

    def load_state_dict(self, state: float, resume: Resume) -> None:
        self._seconds_before = state
