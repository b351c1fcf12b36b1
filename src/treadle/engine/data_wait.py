"""Noticing that a run mostly waits for its data, and saying what to change."""

from time import monotonic

from treadle.data.advice import remedy
from treadle.data.feed import Feed

LEAST_SECONDS, LEAST_SHARE = 4.0, 0.5


class DataWait:
    def __init__(self, feed: Feed) -> None:
        self._feed, self._said = feed, False
        self._start: tuple[float, float] | None = None

    def review(self) -> None:
        """Counts from the first call, which leaves out starting workers and replaying a stream."""
        self._start = self._start or (monotonic(), self._feed.waited)
        passed, waited = monotonic() - self._start[0], self._feed.waited - self._start[1]
        if passed >= LEAST_SECONDS and waited > LEAST_SHARE * passed and not self._said:
            self._said, reading = True, self._feed.reading
            advice = remedy(self._feed.source, reading)
            reading.say(f"Note: this run waits for data {waited / passed:.0%} of the time. {advice}")
