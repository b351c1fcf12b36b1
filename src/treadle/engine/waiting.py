"""Noticing that a run mostly waits for its data, and saying what to change."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from treadle.data.advice import remedy
from treadle.data.feed import Feed

LEAST_SECONDS, LEAST_SHARE = 4.0, 0.5


class Waiting:
    def __init__(self, feed: Feed) -> None:
        self._feed, self._seconds, self._said = feed, 0.0, False
        self._start: tuple[float, float] | None = None
        vars(feed).update(next=self._timed(feed.next), ends_epoch=self._timed(feed.ends_epoch))

    def _timed(self, read: Callable[[], Any]) -> Callable[[], Any]:
        on_cpu = self._feed.reading.device.type == "cpu"

        def timed() -> Any:
            began = monotonic() - self._seconds  # so a read inside another counts once
            result = read()
            if on_cpu or torch.cuda.current_stream().query():  # a GPU that is still busy has not been kept waiting
                self._seconds = monotonic() - began
            return result

        return timed

    def review(self) -> None:
        """Counts from the first call, which leaves out starting workers and replaying a stream."""
        self._start = self._start or (monotonic(), self._seconds)
        passed, waited = monotonic() - self._start[0], self._seconds - self._start[1]
        if passed >= LEAST_SECONDS and waited > LEAST_SHARE * passed and not self._said:
            self._said, reading = True, self._feed.reading
            reading.say(
                f"Note: this run waits for data {waited / passed:.0%} of the time. {remedy(self._feed.source, reading)}"
            )
