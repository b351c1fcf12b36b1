"""One try at a job, in a process of its own, so that it leaves nothing behind for the next."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection, wait

import numpy as np
import torch

from treadle.catalog.jobfile import Job
from treadle.data.workers import stop_signals
from treadle.display.streams import SafeStream
from treadle.errors import Diverged, UsageError
from treadle.jobs.folder import Record, job_lock, log_file
from treadle.runs.lock import Lock
from treadle.runs.redaction import redacted
from treadle.runs.run import open as open_run

MAX_DEATHS = 10
POLL = 0.1
FORKS = hasattr(os, "fork") and sys.platform != "darwin"  # the system libraries of macOS do not survive a fork
PRELOADED = ("safetensors.torch", "numpy.ctypeslib", "treadle.engine.fit", "treadle.display.report")


@dataclass(frozen=True)
class Task:
    job: Job
    prepare: Callable[[Job], Callable[[], object]]
    """Checks a job, imports its recipe, and gives the function that runs it."""
    tries: int
    directory: str


class Attempt:
    """The parent's side. It holds the job's lock, and the child does not outlive it."""

    def __init__(self, task: Task, lock: Lock, threads: int, gpu: str | None) -> None:
        self.job, self._lock, self._asked = task.job, lock, False
        self._receiver, self._sender = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork") if FORKS else multiprocessing.get_context("spawn")
        self._process = context.Process(target=_child, args=(task, threads, gpu, self._receiver, os.getpid()))
        self._process.start()

    @classmethod
    def start(cls, task: Task, threads: int, gpu: str | None = None) -> "Attempt | None":
        """None if another worker has the job, or it needs no further try."""
        if FORKS:
            _preload()
        lock = job_lock(task.job)
        if not lock.acquire(wait=0):
            return None
        attempt = None
        try:
            if _begin(task.job):
                attempt = cls(task, lock, threads, gpu)
        finally:
            if attempt is None:
                lock.release()
        return attempt

    def stop(self) -> None:
        """Ask the job to save and end."""
        if not self._asked:
            self._asked = True
            with suppress(BrokenPipeError):  # it has just ended
                self._sender.send("stop")

    def _close(self) -> None:
        record = Record.read(self.job)
        if self._asked and record.deaths:
            record.deaths -= 1
            record.write(self.job)
        if code := self._process.exitcode:
            with suppress(OSError), log_file(self.job).open("a", encoding="utf-8") as log:
                print("--- ended:", signal.strsignal(-code) if code < 0 else f"exit status {code}", file=log)
        for resource in (self._process, self._receiver, self._sender):
            resource.close()
        self._lock.release()


def reap(attempts: list[Attempt]) -> list[Attempt]:
    """Wait a moment, and return the attempts that have ended, with their locks released."""
    # A killed job's loader workers keep its sentinel open, so the exit code decides.
    ready = wait([attempt._process.sentinel for attempt in attempts], POLL)
    for attempt in attempts:
        if attempt._process.sentinel in ready:
            attempt._process.join(POLL)
    ended = [attempt for attempt in attempts if attempt._process.exitcode is not None]
    for attempt in ended:
        attempt._close()
    return ended


@cache
def _preload() -> None:
    """Import what a run does on first use, so that each fork starts at once."""
    for module in PRELOADED:
        import_module(module)
    torch.optim.SGD([torch.empty(0)])  # the first optimizer imports the compiler, which takes seconds


def _begin(job: Job) -> bool:
    record = Record.read(job)
    if record.status != "waiting":
        return False
    if (checkpoint := _newest_checkpoint(job)) > record.checkpoint:
        record.deaths, record.checkpoint = 0, checkpoint
    if record.deaths < MAX_DEATHS:
        record.deaths += 1
    else:
        record.status = "failed"
        record.errors.append(f"its process died {MAX_DEATHS} times without a new checkpoint (out of memory?)")
    record.write(job)
    return record.status == "waiting"


def _newest_checkpoint(job: Job) -> int:
    try:
        return max(open_run(job.run).checkpoints, default=0)
    except (UsageError, OSError):
        return 0


def _child(task: Task, threads: int, gpu: str | None, requests: Connection, parent: int) -> None:
    _reset_process(task, threads, gpu)
    received, wakeup = socket.socketpair()  # Windows takes no pipe for this
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.detach(), warn_on_full_buffer=False)
    threading.Thread(target=_watch_parent, args=(requests, received, parent), daemon=True).start()
    print(f"--- started on {socket.gethostname()}, process {os.getpid()}")
    record = Record.read(task.job)
    try:
        task.prepare(task.job)()
        record.status = "finished"
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:
            raise  # a signal ended it, or one of its ranks
        record.errors.append(redacted(str(error) if isinstance(error, UsageError) else traceback.format_exc()))
        print(record.errors[-1])
        # A bad setting or a divergence would only come again.
        if isinstance(error, UsageError | Diverged) or len(record.errors) >= task.tries:
            record.status = "failed"
    record.deaths = 0
    record.write(task.job)


def _reset_process(task: Task, threads: int, gpu: str | None) -> None:
    """Give the job its log, GPU and threads, and undo what a fork inherits and a new process would not."""
    gc.freeze()  # collecting the parent's objects would copy every page that holds one
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
    multiprocessing.set_start_method(None, force=True)
    os.chdir(task.directory)
    log = log_file(task.job).open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = SafeStream(log)
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    os.environ.pop("SLURM_STEP_NUM_TASKS", None)  # a job is no rank of the srun that started its worker
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    torch.default_generator.seed()
    np.random.seed()


def _watch_parent(requests: Connection, received: socket.socket, parent: int) -> None:
    """Pass on a stop, and die with the parent, whose lock has then lapsed."""
    process = multiprocessing.parent_process()
    assert process
    # Windows never changes the parent's id, and after a fork the other jobs keep its sentinel open.
    while os.getppid() == parent and process.is_alive():
        with suppress(EOFError, BrokenPipeError):  # the parent has just died
            if not requests.poll(POLL):
                continue
            requests.recv()
            # A terminal or SLURM signals the job itself as well, and a second signal would end it unsaved.
            time.sleep(POLL)
            if not (wait([received], 0) and set(received.recv(65536)) & set(stop_signals())):
                _signal_self(signal.SIGTERM)
    os._exit(1)


def _signal_self(number: int) -> None:
    if hasattr(os, "killpg"):
        os.kill(os.getpid(), number)
    else:  # on Windows, os.kill ends a process without calling its handler
        signal.raise_signal(number)
