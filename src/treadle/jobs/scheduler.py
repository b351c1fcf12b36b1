"""Works through jobs until each has finished or failed."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from treadle.catalog.jobfile import Job, read_job
from treadle.data.workers import stop_signals
from treadle.errors import UsageError
from treadle.jobs.attempt import Task
from treadle.jobs.folder import Record, job_lock, log_file, reset_if_failed, run_status
from treadle.jobs.signals import on_stop
from treadle.runs.files import read_json
from treadle.runs.lock import is_held
from treadle.runs.run import ACTIVE


class Executor(Protocol):
    workers: int

    def start(self, task: Task) -> None: ...

    def collect(self) -> list[tuple[Job, bool]]:
        """Wait a moment. Return the jobs that have left their workers, and whether each was tried there."""

    def stop(self) -> None:
        """Ask the running jobs to save and end."""


class JobSource(Protocol):
    def paths(self) -> Sequence[Path]:
        """The job files so far."""

    def grow(self) -> bool:
        """Called when a worker is idle. Whether that added a job."""


@dataclass
class Scheduler:
    source: JobSource
    prepare: Callable[[Job], Callable[[], object]]
    say: Callable[[str], None]
    tries: int = 3
    retry: bool = False
    wait: bool = True
    """Whether to outwait jobs that other commands hold, in case their workers die."""
    finished: set[Path] = field(default_factory=set, init=False)
    failed: dict[Path, str] = field(default_factory=dict, init=False)
    _running: set[Path] = field(default_factory=set, init=False)
    _seen: set[Path] = field(default_factory=set, init=False)

    def work(self, executor: Executor) -> None:
        """On a stop signal, running jobs save first, and then this raises SystemExit."""
        queue: deque[Path] = deque()
        signals: list[int] = []
        with on_stop(stop_signals(), signals.append):
            try:
                while not signals:
                    self._fill(executor, queue, signals)
                    if not self._running and not (self.wait and self._pending()):
                        break
                    self._collect(executor, queue)
            finally:
                executor.stop()
                while self._running:
                    self._collect(executor, queue)
        if signals:
            self.say("Stopped. The same command continues.")
            raise SystemExit(128 + signals[0])

    def _pending(self) -> list[Path]:
        known = self.finished | self.failed.keys() | self._running
        return [path for path in self.source.paths() if path not in known]

    def _fill(self, executor: Executor, queue: deque[Path], signals: list[int]) -> None:
        scanned = False
        while len(self._running) < executor.workers and not signals:
            if queue:
                self._try_start(queue.popleft(), executor)
            elif not scanned or self.source.grow():
                queue.extend(self._pending())
                scanned = True
            else:
                return

    def _try_start(self, path: Path, executor: Executor) -> None:
        try:
            job = read_job(path)
            if self.retry and path not in self._seen:
                reset_if_failed(job)
            self._seen.add(path)
            if self._read_outcome(job).status != "waiting" or _is_busy(job):
                return
            self.prepare(job)
        except FileNotFoundError:
            return  # deleting a waiting job withdraws it
        except (UsageError, OSError) as error:
            self.failed[path] = str(error)
            return
        executor.start(Task(job, self.prepare, self.tries, os.getcwd()))
        self._running.add(path)

    def _collect(self, executor: Executor, queue: deque[Path]) -> None:
        for job, tried in executor.collect():
            self._running.remove(job.path)
            status = self._read_outcome(job).status
            if tried:
                self.say(f"{job.name}: {'did not finish' if status == 'waiting' else status}{_unsent(job)}")
            if tried and status == "waiting":
                queue.appendleft(job.path)

    def _read_outcome(self, job: Job) -> Record:
        record = Record.read(job)
        if record.status == "finished":
            self.finished.add(job.path)
        elif record.status == "failed":
            self.failed[job.path] = f"{_last_exception(record.errors[-1])} (see {log_file(job)})"
        return record


def _unsent(job: Job) -> str:
    """A tracker's failure is a warning in the job's own log, where nobody would look."""
    for tracker in ("mlflow", "wandb"):
        with suppress(OSError, UsageError):
            if read_json(job.run / f"{tracker}.json").get("complete") is False:
                return f", but {tracker} lacks some of its rows (see {log_file(job)})"
    return ""


def _is_busy(job: Job) -> bool:
    """A run may be alive with no job lock: someone resumed it by hand, or its ranks have outlived their worker."""
    return is_held(job_lock(job).path) or run_status(job) in ACTIVE


def _last_exception(error: str) -> str:
    """Of a traceback, the line that names the last exception."""
    lines = error.rpartition("Traceback (most recent call last):\n")[2].splitlines()
    return next((line for line in lines if not line.startswith(" ")), error)
