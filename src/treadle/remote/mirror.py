"""The threads of a remote run's writer: one uploads, and one watches for another writer."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from treadle.errors import UsageError
from treadle.remote import manifest
from treadle.remote.store import Outage, RemoteError, Store
from treadle.remote.upload import Uploader

T = TypeVar("T")
WATCH_SECONDS, UPLOAD_SECONDS, WAIT_NOTE_SECONDS = 5.0, 30.0, 5.0
PAUSE_SECONDS, LONGEST_PAUSE = 1.0, 15.0
"""Between uploads. It doubles with each that fails."""
PATIENCE = "TREADLE_OUTAGE_SECONDS"


def patience() -> float:
    """For how long an outage is waited out, where training cannot go on meanwhile."""
    text = os.environ.get(PATIENCE) or "300"
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise UsageError(f"{PATIENCE} must be a number of seconds above 0, not {text!r}")


def patiently(operation: Callable[[], T], warn: Callable[[str], None]) -> T:
    deadline, pause = time.monotonic() + patience(), PAUSE_SECONDS
    while True:
        try:
            return operation()
        except Outage as error:
            if time.monotonic() > deadline:
                raise
            if pause == PAUSE_SECONDS:
                warn(f"{error}. Trying again for {patience():g} seconds.")
        time.sleep(max(0, min(pause, deadline - time.monotonic())))
        pause = min(2 * pause, LONGEST_PAUSE)


class Mirror:
    def __init__(
        self,
        connect: Callable[[], Store],
        writer: str,
        uploader: Uploader,
        check_folder: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self._store, self._writer, self._uploader = connect(), writer, uploader
        self._check_folder, self._warn = check_folder, warn
        self.displaced: str | None = None
        """Why this process may no longer write the run."""
        self._due, self._hurried, self._closed = threading.Event(), threading.Event(), threading.Event()
        self._begun = self._whole = self._ended = 0  # the numbers of the last uploads to begin, arrive and end
        self._failure: tuple[str, float, float] | None = None  # the last one, and the times of the first and the last
        self._due.set()
        threading.Thread(target=self._keep_uploading, name="treadle-upload", daemon=True).start()
        threading.Thread(target=self._keep_watching, args=[connect()], name="treadle-watch", daemon=True).start()

    def wake(self) -> None:
        self._due.set()

    def flush(self) -> None:
        """Wait until the folder, as it is now, has been uploaded."""
        start, needed, seconds = time.monotonic(), self._begun + 1, patience()
        is_told = False
        self._hurried.set()
        self._due.set()
        while self._ended < needed and not self.displaced:
            error, first, last = self._failure or ("it does not answer", start, start)
            stalled = time.monotonic() - max(start, self._uploader.moved) > seconds
            if stalled or last - max(start, first) > seconds:
                if self._whole >= needed:  # only the clean-up is left
                    return
                raise RemoteError(f"the run's last state has not reached {self._store.url}: {error}")
            if not is_told and (is_told := time.monotonic() - start > WAIT_NOTE_SECONDS):
                self._warn(f"Waiting for the last upload to {self._store.url}.")
            time.sleep(0.005)
        if self._whole < needed:
            raise RemoteError(self.displaced)

    def close(self) -> None:
        self._closed.set()
        self._hurried.set()
        self._due.set()

    def _keep_uploading(self) -> None:
        pause = PAUSE_SECONDS
        while True:
            self._due.wait(UPLOAD_SECONDS)
            if self._closed.is_set() or self.displaced:
                return
            self._due.clear()
            pause = PAUSE_SECONDS if self._upload() else min(2 * pause, LONGEST_PAUSE)
            if self._hurried.wait(pause) and self._failure:
                self._closed.wait(PAUSE_SECONDS)

    def _upload(self) -> bool:
        self._begun += 1
        try:
            self._uploader.upload(self._check)
        except Exception as error:  # even a refusal may pass, as when credentials are renewed
            if not (self._failure or self.displaced or self._closed.is_set()):
                self._warn(f"{error}. The upload is tried again until it succeeds.")
            self._failure = str(error), self._failure[1] if self._failure else time.monotonic(), time.monotonic()
            self._due.set()
            return False
        if self._failure:
            self._warn(f"Uploads to {self._store.url} work again.")
        self._failure, self._whole = None, self._begun
        with suppress(OSError, UsageError):
            self._uploader.prune(at_once=self._hurried.is_set())
        self._ended = self._begun
        return True

    def _keep_watching(self, store: Store) -> None:
        """A thread of its own, since one upload may take an hour."""
        while not (self._closed.wait(WATCH_SECONDS) or self.displaced):
            with suppress(OSError, UsageError):
                self._check_writer(store)
                if not self._closed.is_set():
                    manifest.sign(store, self._writer)

    def _check(self) -> None:
        self._check_writer(self._store)
        self._check_folder()
        if self._closed.is_set():  # the folder may have a new writer
            raise RemoteError("the run is closed")

    def _check_writer(self, store: Store) -> None:
        if (last := manifest.last_writer(store)) != self._writer:
            facts = manifest.signature(store, last)
            who = f"process {facts['pid']} on {facts['host']}" if facts else "another process"
            what = f"was taken over by {who}" if last else "was deleted"
            self.displaced = f"{store.url} {what} while this process trained, so it stops writing"
            raise RemoteError(self.displaced)
