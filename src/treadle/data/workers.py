"""Loader processes that outlive a signal to their group, and never outlive the program.

The private names of torch's loaders are all in here, since the engine's own module for such names is a layer above.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing import forkserver, resource_tracker, util
from typing import Any
from weakref import WeakSet

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def shielded() -> Iterator[None]:
    """Hold back stop signals, here and in the processes that are started in here."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def workers_spared() -> Iterator[None]:
    """The workers of any DataLoader that starts in here ignore stop signals, so the step that needs them can finish."""
    from torch.utils.data import DataLoader

    start = DataLoader._get_iterator
    DataLoader._get_iterator = lambda self: start_spared(start, self)  # type: ignore[method-assign]
    try:
        yield
    finally:
        DataLoader._get_iterator = start  # type: ignore[method-assign]


def start_spared(start: Callable[[Any], Any], loader: Any) -> Any:
    if not loader.num_workers:
        return start(loader)
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method != "fork":  # these helpers would lift the shield, or keep it for ever
        (forkserver if method == "forkserver" else resource_tracker).ensure_running()
    own = loader.worker_init_fn
    loader.worker_init_fn = partial(_ignore_stops, own)
    try:
        with shielded():
            iterator = start(loader)
    finally:
        loader.worker_init_fn = own
    _killed_at_exit(os.getpid()).update(getattr(iterator, "_workers", ()))
    return iterator


def _ignore_stops(then: Callable[[int], None] | None, worker: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # a mask or SIG_IGN would pass to the programs that a worker starts
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if then:
        then(worker)


@cache
def _killed_at_exit(process: int) -> WeakSet[Any]:
    """At exit, multiprocessing sends SIGTERM to the workers that are left, and would wait for ours for ever."""
    workers: WeakSet[Any] = WeakSet()

    def kill() -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would report them
        for worker in workers:
            worker.kill()

    util.Finalize(None, kill, exitpriority=0)
    return workers


def end_workers(iterator: Any) -> None:
    """End the processes behind a DataLoader's iterator, if it has any. Torch has no public way."""
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()
        for worker in iterator._workers:
            worker.kill()  # torch ends a stuck one with SIGTERM, which ours ignore
            worker.join()


def forget_workers(loader: Any) -> None:
    loader._iterator = None
