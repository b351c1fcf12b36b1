"""A stop signal sets a flag, and the loop acts on it between steps. A second request ends the process."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from treadle.data.workers import HANGUP, STOP_SIGNALS, stop_signals, workers_spared

ECHO_SECONDS = 0.05  # a launcher may forward the signal that the whole group has just been sent
TOGETHER_SECONDS = 0.5  # a scheduler may send two different ones
PATIENCE_SECONDS = 1.0  # for the main thread to act, before a thread does


class Signals:
    def __init__(self) -> None:
        self.number = 0
        self.at_once: Callable[[], None] | None = None
        """Set while the state is whole but the loop may be kept waiting, and called as soon as a signal comes."""
        self._when, self._process = 0.0, os.getpid()

    def __call__(self, number: int, frame: Any) -> None:
        if not self.number and os.getpid() == self._process:
            self.number, self._when = number, time.monotonic()
            if self.at_once:
                self.at_once()
        elif _interrupts_cell(number):
            raise KeyboardInterrupt
        elif os.getpid() != self._process or _is_new_request(self.number, number, self.waited()):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def waited(self) -> float:
        """Seconds since the first signal."""
        return time.monotonic() - self._when if self.number else 0.0


def _interrupts_cell(number: int) -> bool:
    return number == signal.SIGINT and "ipykernel" in sys.modules


def _is_new_request(first: int, number: int, seconds: float) -> bool:
    """A terminal that closes, and then its shell, each send a hang-up."""
    return number != HANGUP and seconds > (ECHO_SECONDS if number == first else TOGETHER_SECONDS)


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
        before = {number: signal.signal(number, signals) for number in stop_signals()}
        try:
            with workers_spared(), _watchdog():
                yield signals
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            own = before.get(signals.number)  # type: ignore[call-overload]
            if callable(own) and own is not signal.default_int_handler and not isinstance(own, Signals):
                own(signals.number, None)  # the run is saved and closed, so this may requeue the job


@contextmanager
def _watchdog() -> Iterator[None]:
    """Python runs no handler while the main thread waits in a collective or a kernel. So a thread listens too."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    previous, done = signal.set_wakeup_fd(theirs.fileno(), warn_on_full_buffer=False), threading.Event()

    def listen() -> None:
        first = None
        while (number := ours.recv(1)[0]) or not done.is_set():
            with suppress(OSError):
                os.write(previous, bytes([number]))  # an event loop may be waiting for it
            if number in STOP_SIGNALS and not _interrupts_cell(number):
                again = first and _is_new_request(first[0], number, time.monotonic() - first[1])
                if again and not done.wait(PATIENCE_SECONDS):
                    os._exit(128 + number)
                first = first or (number, time.monotonic())

    thread = threading.Thread(target=listen, name="treadle-signals", daemon=True)
    thread.start()
    _listening.append(os.getpid())
    try:
        yield
    finally:
        _listening.pop()
        signal.set_wakeup_fd(previous)
        done.set()
        with ours, theirs:
            theirs.send(bytes(1))
            thread.join()


def _stop_reporting() -> None:
    """A forked child's signals are not its parent's."""
    if _listening:
        signal.set_wakeup_fd(-1)


_listening: list[int] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_reporting)
