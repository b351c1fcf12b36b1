"""A run's history as TensorBoard events."""

import hashlib
import math
import os
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.display.curves import MOST_LINES
from treadle.display.pictures import encode, logged_picture
from treadle.errors import UsageError, needs_extra
from treadle.runs.run import Run

with needs_extra("tensorboard"):
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.text.metadata import create_summary_metadata
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorboard.util.tensor_util import make_tensor_proto

LONGEST_SIDE = 2048


class TensorBoard:
    """A sink that writes numbers, images and text to `folder`, by default RUN/tensorboard.

    On a resume it writes the run's events afresh from the history, so no point is doubled or missing.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = folder
        self._writer: Any = None

    def open(self, run: Run, step: int) -> None:
        folder = Path(self.folder) if self.folder else run.path and run.path / "tensorboard"
        if folder is None:
            raise UsageError('with run=False, name a folder for the events: treadle.TensorBoard("events")')
        folder.mkdir(parents=True, exist_ok=True)
        # A folder of the user's may hold other runs' events too.
        owner = hashlib.sha256(os.fsencode(run.path.resolve())).hexdigest()[:8] if self.folder and run.path else "run"
        for earlier in folder.glob(f"events.out.tfevents.*.treadle-{owner}") if run.path else ():
            os.truncate(earlier, 0)  # TensorBoard's Python reader never gets past a file that has vanished
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.treadle-{owner}").open("xb"))
        self._run, self._step, self._written = run.path, -1, set[str]()
        self._seconds = 0.0
        self._started = time.time() - max((row.get("time/seconds") or 0 for row in run.rows()), default=0)
        self._emit(file_version="brain.Event:2")
        self._emit(session_log=SessionLog(status=SessionLog.START))  # a reader that has stayed open drops what it had
        for row in run.rows():
            self(row)

    def __call__(self, row: dict[str, Any]) -> None:
        if row["step"] != self._step:
            self._step, self._written = row["step"], {"step"}
        fresh = [name for name in row if name not in self._written]  # a step's row may come again, with more in it
        self._written.update(fresh)
        self._seconds = row.get("time/seconds") or self._seconds
        values = [value for name in fresh for value in self._values(name, row[name])]
        self._emit(step=self._step, summary=Summary(value=values))

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _values(self, name: str, value: Any) -> Iterator[Any]:
        if isinstance(value, int | float | None):
            yield Summary.Value(tag=name, simple_value=math.nan if value is None else value)
        elif isinstance(value, str):
            text = textwrap.indent(value, "    ", lambda line: True)  # a code block, else it is read as Markdown
            metadata = create_summary_metadata(display_name="", description="")
            yield Summary.Value(tag=name, metadata=metadata, tensor=make_tensor_proto(text.encode(errors="replace")))
        elif isinstance(value, dict):
            if picture := logged_picture(self._run, value, LONGEST_SIDE):
                image = Summary.Image(height=picture.height, width=picture.width, encoded_image_string=encode(picture))
                yield Summary.Value(tag=name, image=image)
        elif len(value) <= MOST_LINES and not any(isinstance(element, list) for element in value):
            for place, element in enumerate(value):
                yield from self._values(f"{name}/{place}", element)

    def _emit(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=self._started + self._seconds, **fields).SerializeToString())
        self._writer.flush()
