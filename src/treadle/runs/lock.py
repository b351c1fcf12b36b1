"""A file lock that ends with the process that took it, and that readers can probe without writing."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self
from urllib.parse import quote

from treadle.runs.files import POSIX_FILES, UNSUPPORTED, retried
from treadle.runs.lease import Lease, locks_locally

Unlock = Callable[[], None]
_held: dict["Lock", tuple[Unlock, os.stat_result]] = {}


class Lock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lease: Lease | None = None

    def acquire(self, wait: float = 0.5) -> bool:
        """Whether the lock was taken. The short wait outlasts a reader's probe."""
        deadline = time.monotonic() + wait
        if wait:
            Lease(self.path).outwait()
        while not (unlock := self._try()):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        _held[self] = unlock, self.path.stat()
        return True

    def _try(self) -> Unlock | None:
        if not (unlock := _try_lock(self.path, exclusive=True)):
            return None
        lease, self._lease = Lease(self.path), None
        if lease.path.exists() or locks_locally(self.path) or not _is_locked(self.path):
            if not lease.take():
                unlock()
                return None
            self._lease = lease
        return unlock

    def is_intact(self) -> bool:
        """Whether this process holds the lock, and the path still names the file that was locked."""
        if self._lease:  # the mounts that need one may also number their files anew
            return self in _held and self._lease.is_ours()
        try:
            return self in _held and os.path.samestat(_held[self][1], retried(self.path.stat))
        except (FileNotFoundError, NotADirectoryError):
            return False

    def release(self, remove: bool = False) -> None:
        if self in _held:
            unlock, _ = _held.pop(self)
            # Windows cannot delete an open file. Elsewhere, someone could lock it between the two steps.
            steps: list[Unlock] = [self.path.unlink] * remove + [unlock]
            for step in steps if POSIX_FILES else reversed(steps):
                with suppress(OSError):
                    step()
            if self._lease:
                self._lease.release()

    def __enter__(self) -> Self:
        self.acquire(wait=float("inf"))
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def is_held(path: Path) -> bool:
    return _is_locked(path) or Lease(path).is_held()


def _is_locked(path: Path) -> bool:
    try:
        unlock = _try_lock(path, exclusive=False)
    except FileNotFoundError:
        return False
    if unlock:
        unlock()
    return not unlock


def _try_flock(path: Path, exclusive: bool) -> Unlock | None:
    descriptor = retried(lambda: os.open(path, os.O_RDWR | os.O_CREAT if exclusive else os.O_RDONLY, 0o666))
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in UNSUPPORTED:  # if it is, the lock excludes nobody, and so a lease is taken
            os.close(descriptor)
            if isinstance(error, BlockingIOError | PermissionError):  # CIFS says the latter
                return None
            raise
    return partial(os.close, descriptor)


def _try_sqlite_lock(path: Path, exclusive: bool) -> Unlock | None:
    """For Windows. msvcrt has no shared locks, so two readers would take each other for a writer. SQLite has both."""
    import sqlite3

    uri = f"file:{quote(os.fspath(path.absolute()), safe='')}?mode={'rwc' if exclusive else 'ro'}"
    try:
        database = sqlite3.connect(uri, timeout=0, uri=True, check_same_thread=False)
    except sqlite3.OperationalError:
        path.open("ab" if exclusive else "rb").close()  # raises the OSError that names the cause
        raise
    try:
        database.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE" if exclusive else "PRAGMA schema_version")
    except sqlite3.OperationalError as error:
        database.close()
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            return None
        raise
    return database.close


def _release_all() -> None:
    for lock in list(_held):
        lock.release()


try:
    import fcntl
except ImportError:
    _try_lock = _try_sqlite_lock
else:
    _try_lock = _try_flock
    if hasattr(os, "register_at_fork"):
        # A forked loader worker shares its parent's locks, and would keep them after the parent was killed.
        os.register_at_fork(after_in_child=_release_all)
