"""A folder of jobs: adding one, and the record of how each has fared."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from treadle.catalog.jobfile import Job, job_files, read_job
from treadle.errors import UsageError
from treadle.runs.files import local_path, read_json, write_json
from treadle.runs.lock import Lock
from treadle.runs.run import open as open_run


def submit(folder: str | PathLike[str], name: str, recipe: str, settings: Mapping[str, Any]) -> Path:
    """Write a job for `treadle jobs FOLDER`, and return where its run will be. Doing so twice is harmless."""
    if not name or name.startswith(".") or Path(name).name != name:
        raise UsageError(f"{name!r} cannot name a job: give a plain file name that does not start with a dot")
    try:
        plain = json.loads(json.dumps(dict(settings), default=_path_as_text))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the settings of job {name} must be JSON values: {error}") from error
    job = Job(local_path(folder) / f"{name}.json", plain, recipe)
    with folder_lock(job.path.parent):
        if not job.path.exists():
            write_json(job.path, job.content)
        elif read_job(job.path).digest != job.digest:
            raise UsageError(f"{job.path} already holds a different job")
    return job.run


def _path_as_text(value: object) -> str:
    if not isinstance(value, Path):
        raise TypeError(f"a {type(value).__name__} is not one")
    return str(value)


@dataclass
class JobFolder:
    """A folder's jobs, also those that are added while it is worked through."""

    folder: Path

    def paths(self) -> list[Path]:
        return job_files(self.folder)

    def grow(self) -> bool:
        return False


def folder_lock(folder: Path) -> Lock:
    """Held while jobs are added."""
    return Lock(_state_folder(folder) / ".lock")


def job_lock(job: Job) -> Lock:
    """Held while a job runs. Only its holder writes the job's record."""
    return Lock(_state_folder(job.path.parent) / f"{job.name}.lock")


def log_file(job: Job) -> Path:
    return job.path.with_suffix(".log")


def run_status(job: Job) -> str | None:
    try:
        return open_run(job.run).status
    except (UsageError, OSError):
        return None


def _state_folder(folder: Path) -> Path:
    private = folder / ".jobs"
    try:
        private.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{folder} cannot hold jobs: {error.strerror}") from error
    return private


@dataclass
class Record:
    digest: str
    status: Literal["waiting", "finished", "failed"] = "waiting"
    errors: list[str] = field(default_factory=list)
    deaths: int = 0
    """Tries since `checkpoint` that left no outcome. A try counts here from its start, as the dead write nothing."""
    checkpoint: int = 0

    @classmethod
    def read(cls, job: Job) -> "Record":
        """A job starts afresh when its file is edited, or when its finished run is deleted."""
        path = cls._path(job)
        try:
            record = cls(**read_json(path))
        except FileNotFoundError:
            return cls(job.digest)
        except TypeError as error:
            raise UsageError(f"{path} is not a job's record; delete it") from error
        stale = record.digest != job.digest or (record.status == "finished" and not job.run.exists())
        return cls(job.digest) if stale else record

    def write(self, job: Job) -> None:
        write_json(self._path(job), asdict(self))

    @staticmethod
    def _path(job: Job) -> Path:
        return _state_folder(job.path.parent) / f"{job.name}.json"


def reset_if_failed(job: Job) -> None:
    """Give a failed job all its tries again."""
    lock = job_lock(job)
    if lock.acquire(wait=0):
        try:
            if Record.read(job).status == "failed":
                Record(job.digest).write(job)
        finally:
            lock.release()
