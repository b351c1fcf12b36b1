"""Loader processes that outlive a signal to their group, and never outlive the program."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from multiprocessing import util
from typing import Any
from weakref import WeakSet

STOP_SIGNALS: tuple[signal.Signals, ...] = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
)
HANGUP = getattr(signal, "SIGHUP", None)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def stop_signals() -> list[signal.Signals]:
    """Those to act on: all but SIGHUP under nohup."""
    return [number for number in STOP_SIGNALS if number != HANGUP or signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def shielded() -> Iterator[None]:
    """Hold back stop signals, here and in the processes that are started in here. Windows cannot."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def workers_spared() -> AbstractContextManager[None]:
    """The workers of any DataLoader that starts in here ignore stop signals, so the step that needs them can finish."""
    from treadle._torch.loader import iterators_made_by  # the job runner reads STOP_SIGNALS without torch

    return iterators_made_by(start_spared)


def start_spared(start: Callable[[Any], Any], loader: Any) -> Any:
    """`start` a copy of the loader whose workers ignore stop signals."""
    from treadle._torch.loader import loader_with, workers_of

    if not loader.num_workers:
        return start(loader)
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method != "fork" and hasattr(signal, "pthread_sigmask"):
        from multiprocessing import forkserver, resource_tracker

        # Started inside the shield, these helpers would lift it, or keep it for ever.
        (forkserver if method == "forkserver" else resource_tracker).ensure_running()
    with shielded():
        iterator = start(loader_with(loader, worker_init_fn=partial(_ignore_stops, loader.worker_init_fn)))
    _killed_at_exit(os.getpid()).update(workers_of(iterator))
    return iterator


def _ignore_stops(then: Callable[[int], None] | None, worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # a mask or SIG_IGN would pass to the programs that a worker starts
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if then:
        then(worker)


@cache
def _killed_at_exit(process: int) -> WeakSet[Any]:
    """At exit, multiprocessing sends SIGTERM to the workers that are left, and would wait for ours for ever."""
    workers: WeakSet[Any] = WeakSet()

    def kill() -> None:
        if hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would report them
        for worker in workers:
            worker.kill()

    util.Finalize(None, kill, exitpriority=0)
    return workers
