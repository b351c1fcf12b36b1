"""The signals that ask a command to stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from treadle.data.workers import HANGUP

TOGETHER_SECONDS = 1.0


@contextmanager
def on_stop(numbers: Iterable[int], request: Callable[[int], None]) -> Iterator[None]:
    """Call `request` at the first signal. Another ends the process, unless it came with the first or is a hangup."""
    first: float | None = None
    process = os.getpid()

    def handle(number: int, _: object) -> None:
        nonlocal first
        if os.getpid() != process:  # a fork that has set no handlers of its own
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif first is None:
            first = time.monotonic()
            request(number)
        elif number != HANGUP and time.monotonic() - first > TOGETHER_SECONDS:
            os._exit(128 + number)

    with ExitStack() as restore:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            restore.callback(signal.signal, number, signal.signal(number, handle) or signal.SIG_DFL)
        yield
