"""What the sinks share: a row as numbers, pictures and text, each given out once; and keeping up with a tracker."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import PIL.Image

from treadle.display.curves import MOST_LINES
from treadle.display.panels import settings_of
from treadle.display.pictures import logged_picture
from treadle.runs.files import read_json, write_json
from treadle.runs.history import Row
from treadle.runs.run import Run

LONGEST_SIDE = 2048
Value = float | str | PIL.Image.Image
Reached = dict[str, int]
"""The last step at which each name was sent. A step's row may come again: with more in it, or after a resume."""


def unsent(row: Row, reached: Reached, run: Path | None) -> dict[str, Value]:
    """A vector becomes a number for each element. Long vectors and matrices are left out."""
    flat = {}
    for name, value in row.items():
        if not isinstance(value, list):
            flat[name] = value
        elif len(value) <= MOST_LINES and not any(isinstance(element, list) for element in value):
            flat |= {f"{name}/{place}": element for place, element in enumerate(value)}
    values: dict[str, Value] = {}
    for name, value in flat.items():
        if name == "step" or row["step"] <= reached.get(name, -1):
            continue
        if isinstance(value, str):
            values[name] = value.encode(errors="replace").decode()
        elif not isinstance(value, dict):
            values[name] = math.nan if value is None else value
        elif picture := logged_picture(run, value, LONGEST_SIDE):
            values[name] = picture
    return values


class Tracker(ABC):
    """A sink to a service that cannot take a value back. RUN/NAME.json holds the remote run's id, and what it has.

    After a failure it rests until the training ends, since each call to a dead server may wait for minutes. What is
    missing is sent from the history: then, or at the next start.
    """

    NAME: str
    BUFFERS = False
    """Whether a kill may lose what was sent. Then that is noted only at the end."""
    _run: Run | None = None

    @abstractmethod
    def connect(self, known: str | None, name: str | None) -> str:
        """Take up the user's active run, else the one with the `known` id, else a new one. Returns its id."""

    @abstractmethod
    def confirmed(self, noted: Reached) -> Reached:
        """What a continued run has. The service knows better than the note, which a kill may have left behind."""

    @abstractmethod
    def describe(self, settings: dict[str, Any]) -> None: ...

    @abstractmethod
    def send(self, step: int, values: dict[str, Value]) -> None: ...

    @abstractmethod
    def end(self, status: str) -> None:
        """End the remote run, unless it is the user's."""

    def open(self, run: Run, step: int) -> None:
        self._run, self._file, self._first_step = run, run.path and run.path / f"{self.NAME}.json", step
        self._note: dict[str, Any] = {}
        self._catch_up(run)

    def __call__(self, row: Row) -> None:
        if self._run and not self._behind:
            with self._guarded():
                self._forward(self._run, row)

    def close(self) -> None:
        run, self._run = self._run, None
        if run and self._behind:
            self._catch_up(run)
        if run and self._note:
            with self._guarded():
                self.end(run.status)
                self._keep(status=run.status)

    def _catch_up(self, run: Run) -> None:
        self._behind = False
        with self._guarded():
            if not self._note:
                self._begin(run)
            self.describe(settings_of(run))
            for row in run.rows():
                self._forward(run, row)

    def _begin(self, run: Run) -> None:
        earlier = read_json(self._file) if self._file and self._file.exists() else {}
        if earlier.get("status") == "failed" and not self._first_step:  # it starts afresh, perhaps on other settings
            earlier = {}
        remote = self.connect(earlier.get("id"), run.path.name if run.path else None)
        self._note = {"id": remote, "reached": {}}
        if remote == earlier.get("id"):
            self._note["reached"] = earlier["reached"]  # this stands if the next line fails
            self._note["reached"] = self.confirmed(earlier["reached"])
        self._keep()

    def _forward(self, run: Run, row: Row) -> None:
        if values := unsent(row, self._note["reached"], run.path):
            self.send(row["step"], values)
            self._note["reached"] |= dict.fromkeys(values, row["step"])
            if not self.BUFFERS:
                self._keep()

    def _keep(self, **more: str) -> None:
        if self._file:
            write_json(self._file, self._note | more, durable=False)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._behind = True
            with suppress(ValueError):  # stderr may be closed
                warnings.warn(
                    f"{self.NAME} failed, which does not stop the training. What it misses is sent when the run "
                    f"ends, or is next started. {type(error).__name__}: {error}",
                    stacklevel=1,
                )
