"""A stop signal sets a flag, and the loop acts on it between steps."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from treadle.data.workers import STOP_SIGNALS, workers_spared

ECHO_SECONDS = 0.05  # a launcher may forward the signal that the whole group has just been sent


class Signals:
    def __init__(self) -> None:
        self.number = 0
        self._when = 0.0
        self._process = os.getpid()

    def __call__(self, number: int, frame: Any) -> None:
        if not self.number and os.getpid() == self._process:
            self.number, self._when = number, time.monotonic()
        elif number == signal.SIGINT and "ipykernel" in sys.modules:
            raise KeyboardInterrupt
        elif number != self.number or time.monotonic() - self._when > ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def ending(number: int) -> BaseException:
    """What ends the program as the signal would have."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def watching(saves: bool) -> Iterator[Signals]:
    """Inside another loop, one that saves obeys that loop's flag, and one that does not lets the outer step finish."""
    outer = signal.getsignal(signal.SIGINT)
    if isinstance(outer, Signals) and outer._process == os.getpid():
        yield outer if saves else Signals()
    elif threading.current_thread() is not threading.main_thread():
        yield Signals()
    else:
        signals = Signals()
        heard = [n for n in STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]  # nohup
        before = {number: signal.signal(number, signals) for number in heard}
        try:
            with workers_spared():
                yield signals
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            own = before.get(signals.number)  # type: ignore[call-overload]
            if callable(own) and own is not signal.default_int_handler and not isinstance(own, Signals):
                own(signals.number, None)  # the run is saved and closed, so this may requeue the job
