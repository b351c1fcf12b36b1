"""Keeping a tracker up to date from a thread, so that its server never holds up the training."""

import copy
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar, Self

from treadle.display.panels import settings_of
from treadle.display.sinks import Reached, Value, unsent
from treadle.runs.files import read_json, write_json
from treadle.runs.history import Row
from treadle.runs.redaction import redacted
from treadle.runs.run import Run

Batch = list[tuple[int, dict[str, Value]]]
ANSWER_SECONDS = 2
"""A server that takes longer is not waited for at a run's start."""
LONGEST_REST, MOST_WAITING_ROWS, BATCH_VALUES = 60, 1000, 900


class Tracker(ABC):
    """A sink to a service that cannot take a value back. The abstract methods are called on the sender's thread."""

    NAME: str
    BUFFERS = False
    """Whether a kill may lose what was sent. Then that is noted only at the end."""
    PATIENCE = 5.0
    """The end of a run gives up on a server that has answered nothing for these seconds."""
    _open: ClassVar[list["Sender"]] = []
    _sender: "Sender | None" = None

    @abstractmethod
    def prepare(self, outer: Self | None) -> bool:
        """On the user's thread, and with no call to a server. Returns whether the store is on this machine.

        `outer` is the sink of a run that this one is nested in. The client's active run is then not for this one.
        """

    @abstractmethod
    def address(self) -> str:
        """The server's."""

    @abstractmethod
    def connect(self, known: str | None, name: str | None) -> str:
        """Take up the user's active run, else the one with the `known` id, else a new one. Returns its id."""

    @abstractmethod
    def confirmed(self, noted: Reached) -> Reached:
        """What a continued run has. The service knows better than the note, which a kill may have left behind."""

    @abstractmethod
    def describe(self, settings: dict[str, Any]) -> None: ...

    @abstractmethod
    def send(self, batch: Batch) -> None: ...

    @abstractmethod
    def end(self, status: str) -> None:
        """End the remote run, unless it is the user's."""

    @abstractmethod
    def leave(self) -> None:
        """On the user's thread: leave the client nothing to wait for at the exit."""

    def open(self, run: Run, step: int) -> None:
        outer = next((each for each in reversed(self._open) if each.remote.NAME == self.NAME and each.is_alive()), None)
        # A copy, because a thread that is stuck in a call may outlive this run, and the sink may serve the next.
        self._sender = Sender(copy.copy(self), run, step, outer)
        self._open.append(self._sender)
        self._sender.begin()

    def __call__(self, row: Row) -> None:
        if self._sender:
            self._sender.add(row)

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender:
            self._open.remove(sender)
            sender.finish()


class Sender(threading.Thread):
    """RUN/NAME.json holds the remote run's id, and what it has. After a failure, the history supplies the rest."""

    def __init__(self, remote: Tracker, run: Run, step: int, outer: "Sender | None") -> None:
        super().__init__(name=f"treadle-{remote.NAME}", daemon=True)
        self.remote, self._run, self._outer, self._settings = remote, run, outer, settings_of(run)
        self._file = run.path and run.path / f"{remote.NAME}.json"
        self._label: str | None = run.path.name if run.path else None
        if outer and outer._label and self._label:
            self._label = f"{outer._label}/{self._label}"
        self._is_local = remote.prepare(outer.remote if outer else None)
        self._note: dict[str, Any] = {"id": None, "reached": {}}
        with suppress(Exception):  # without a note that can be read, the history goes to a new remote run
            earlier = read_json(self._file) if self._file else {}
            if step or earlier.get("status") != "failed":  # else it starts afresh, perhaps on other settings
                self._note = {"id": earlier["id"], "reached": dict(earlier["reached"])}
        self._rows: deque[Row] = deque()
        self._wake, self._closing, self._tried = threading.Event(), threading.Event(), threading.Event()
        self._noting = threading.Lock()
        self._connected = self._complete = self._abandoned = self._warned = False
        self._behind, self._status = True, ""
        self._error: Exception | None = None
        self._silent_since: float | None = None

    def begin(self) -> None:
        """Unless the server is down, wait for the remote run, so that the user's own calls to the client find it."""
        self.start()
        self._tried.wait(None if self._is_local else 2 * self.remote.PATIENCE)

    def add(self, row: Row) -> None:
        if len(self._rows) < MOST_WAITING_ROWS:
            self._rows.append(row)
        else:
            self._behind = True
        self._wake.set()
        if (error := self._error) and not self._warned:
            self._warn("failed, which does not stop the training. What it misses is sent once it is back", error)
        self._warned = error is not None

    def finish(self) -> None:
        self._status = self._run.status
        self._closing.set()
        self._wake.set()
        try:
            while self.is_alive() and (self._is_local or self._silence() < self.remote.PATIENCE):
                self.join(0.05)
        finally:
            with suppress(OSError):
                self._keep(last=True)
            self.remote.leave()
        if not self._complete:
            later = "What it misses is sent when the run is next started" if self._file else "It misses rows"
            error = self._error or TimeoutError(f"no answer for {self._silence():.0f} seconds")
            self._warn(f"failed, which does not stop the training. {later}", error)

    def run(self) -> None:
        rest, self._silent_since = 1.0, time.monotonic()
        if not self._is_local and self._is_down():
            self._tried.set()
        while not self._abandoned:
            self._wake.clear()
            is_last, self._silent_since = self._closing.is_set(), time.monotonic()
            try:
                self._update()
                if is_last:
                    self.remote.end(self._status)
                    self._complete = True
            except Exception as error:
                self._error, self._behind = error, True
                was_silent = not self._is_local and self._silence() > ANSWER_SECONDS
                is_last = is_last or (self._closing.is_set() and was_silent)
            else:
                self._error, rest = None, 1.0
            self._silent_since = None
            self._tried.set()
            if is_last:
                break
            (self._closing if self._error else self._wake).wait(rest if self._error else None)
            rest = min(2 * rest, LONGEST_REST)
        if self._connected and not self._complete:
            with suppress(Exception):  # else the client may take it for the next run's
                self.remote.end(self._status)

    def _is_down(self) -> bool:
        """The clients themselves would retry for minutes."""
        import requests  # both need it

        try:
            with requests.get(self.remote.address(), timeout=ANSWER_SECONDS, allow_redirects=False) as answer:
                return bool(answer.status_code >= 500)
        except Exception as error:  # a certificate or a scheme that only the client knows shows nothing
            is_lost = isinstance(error, requests.ConnectionError | requests.Timeout)
            return is_lost and not isinstance(error, requests.exceptions.SSLError)

    def _update(self) -> None:
        if self._behind:
            self._behind = False
            self._rows.clear()
            self._connect()
            self._tried.set()
            self._forward(self._run.rows())
        waiting = [self._rows.popleft() for _ in range(len(self._rows))]
        if self._behind:  # rows were dropped meanwhile, and later ones must not pass them
            return self._update()
        return self._forward(waiting)

    def _connect(self) -> None:
        known = self._note["id"]
        if not self._connected:
            if self._outer and known == self._outer._note["id"]:
                known = None
            found = self.remote.connect(known, self._label)
            self._connected, self._silent_since = True, time.monotonic()
            if found != known:
                self._note = {"id": found, "reached": {}}
            self._keep()
        if known == self._note["id"]:
            self._note["reached"] = self.remote.confirmed(self._note["reached"])
        self.remote.describe(self._settings)

    def _forward(self, rows: Iterable[Row]) -> None:
        """Rows of numbers go together, so that a slow server does not fall ever further behind."""
        batch: Batch = []
        reached, size = dict(self._note["reached"]), 0
        for row in rows:
            self._silent_since = time.monotonic()
            if values := unsent(row, reached, self._run.path):
                batch.append((row["step"], values))
                reached |= dict.fromkeys(values, row["step"])
                size += len(values)
                if size >= BATCH_VALUES or not all(isinstance(each, int | float) for each in values.values()):
                    self._send(batch, reached)
                    batch, size = [], 0
        if batch:
            self._send(batch, reached)

    def _send(self, batch: Batch, reached: Reached) -> None:
        if self._abandoned:
            raise TimeoutError("the run has ended")
        self.remote.send(batch)
        self._note["reached"], self._silent_since = dict(reached), time.monotonic()
        if not self.remote.BUFFERS:
            self._keep()

    def _keep(self, last: bool = False) -> None:
        """Nothing is written after the last time, when the folder may have another writer."""
        with self._noting:
            was_abandoned, self._abandoned = self._abandoned, self._abandoned or last
            if self._file and not was_abandoned:
                ending = {"status": self._status, "complete": self._complete} if last else {}
                write_json(self._file, self._note | ending, durable=False)

    def _silence(self) -> float:
        since = self._silent_since
        return 0 if since is None else time.monotonic() - since

    def _warn(self, text: str, error: Exception) -> None:
        with suppress(ValueError):  # stderr may be closed
            warnings.warn(redacted(f"{self.remote.NAME} {text}. {type(error).__name__}: {error}"), stacklevel=1)
