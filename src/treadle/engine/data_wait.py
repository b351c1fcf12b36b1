"""Noticing that a run mostly waits for its data, and saying what to change."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from treadle.data.advice import remedy
from treadle.data.feed import Feed
from treadle.engine.backend.device import is_idle

LEAST_SECONDS, LEAST_SHARE = 4.0, 0.5


class DataWait:
    def __init__(self, feed: Feed) -> None:
        self._feed, self._seconds, self._said = feed, 0.0, False
        self._start: tuple[float, float] | None = None

    def timed(self, read: Callable[[], Any]) -> Callable[[], Any]:
        device = self._feed.reading.device
        on_cpu = device.type == "cpu"

        def timed() -> Any:
            began, idle = monotonic(), on_cpu or is_idle(device)
            result = read()
            # A device that is still busy has not been kept waiting. But this batch's own copy may be what busies it.
            if idle or is_idle(device):
                self._seconds += monotonic() - began
            return result

        return timed

    def review(self) -> None:
        """Counts from the first call, which leaves out starting workers and replaying a stream."""
        self._start = self._start or (monotonic(), self._seconds)
        passed, waited = monotonic() - self._start[0], self._seconds - self._start[1]
        if passed >= LEAST_SECONDS and waited > LEAST_SHARE * passed and not self._said:
            self._said, reading = True, self._feed.reading
            advice = remedy(self._feed.source, reading)
            reading.say(f"Note: this run waits for data {waited / passed:.0%} of the time. {advice}")
