"""status.json and the progress bar: where the run is, and how fast it goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from treadle.runs.run import STATUS

if TYPE_CHECKING:
    from treadle.engine.session import Session

TICK_SECONDS, WRITE_SECONDS = 0.2, 1.0


class Status:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.word = "loading"
        self.error: str | None = None
        self.seconds_before = 0.0
        """The time that earlier processes spent on the run."""
        self.next_tick = 0.0
        self._next_write = 0.0
        self._speed: float | None = None
        self._measured = 0.0
        self.begin()

    def begin(self) -> None:
        self._start = time.monotonic()
        self._mark = (self._session.number, 0.0)  # the step and the clock when the speed was last taken

    def clock(self) -> float:
        return time.monotonic() - self._start

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What runs in here does not count against the speed."""
        before = self.clock()
        yield
        self._mark = (self._mark[0], self._mark[1] + self.clock() - before)

    def times(self) -> dict[str, float | None]:
        self._measure(min(WRITE_SECONDS, self._measured))
        return {"time/seconds": round(self.seconds_before + self.clock(), 3), "time/steps_per_second": self._speed}

    def _measure(self, least_seconds: float) -> None:
        steps, seconds = self._session.number - self._mark[0], self.clock() - self._mark[1]
        if steps and seconds > least_seconds and not self._session.finished:  # a final test is no part of a step
            self._measured += seconds
            self._speed, self._mark = float(f"{steps / seconds:.4g}"), (self._session.number, self.clock())

    def refresh(self) -> dict[str, Any]:
        """Bring the copy in memory up to date."""
        session = self._session
        left = session.total - session.number if session.total and self.word == "training" else None
        status = session.folder.run._documents[STATUS] = {
            "status": self.word,
            "step": session.number,
            "total": session.total,
            "epoch": session.epoch,
            "metrics": session.recorder.metrics,
            "best": session.recorder.best.found,
            "speed": self._speed,
            "seconds_left": round(left / self._speed, 1) if left and self._speed else None,
            "updated": time.time(),
            "error": self.error,
        }
        return status

    def tick(self) -> bool:
        """Redraw the bar. About once a second also write the file, and return True."""
        now = self.clock()
        self.next_tick = now + TICK_SECONDS
        self._measure(WRITE_SECONDS)
        self._session.console.progress(self.refresh())
        if now < self._next_write:
            return False
        self._next_write = now + WRITE_SECONDS
        self.write(self.word)
        return True

    def write(self, word: str) -> None:
        self.word = word
        self._session.folder.write(STATUS, self.refresh(), durable=word not in ("loading", "training"))
