"""A run's history as TensorBoard events."""

import hashlib
import os
import textwrap
import time
from typing import Any

from treadle.display.pictures import encode
from treadle.display.sinks import Reached, Value, unsent
from treadle.errors import UsageError, needs_extra
from treadle.runs.files import local_path
from treadle.runs.run import Run

with needs_extra("tensorboard"):
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.text.metadata import create_summary_metadata
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorboard.util.tensor_util import make_tensor_proto


class TensorBoard:
    """A sink that writes numbers, images and text to `folder`, by default RUN/tensorboard.

    On a resume it writes the run's events afresh from the history, so no point is doubled or missing.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = local_path(folder) if folder else None
        self._writer: Any = None

    def open(self, run: Run, step: int) -> None:
        folder = self.folder or (run.path and run.path / "tensorboard")
        if folder is None:
            raise UsageError('with run=False, name a folder for the events: treadle.TensorBoard("events")')
        folder.mkdir(parents=True, exist_ok=True)
        # A folder of the user's may hold other runs' events too.
        owner = hashlib.sha256(os.fsencode(run.path.resolve())).hexdigest()[:8] if self.folder and run.path else "run"
        for earlier in folder.glob(f"events.out.tfevents.*.treadle-{owner}") if run.path else ():
            os.truncate(earlier, 0)  # TensorBoard's Python reader never gets past a file that has vanished
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.treadle-{owner}").open("xb"))
        self._run, self._seconds = run.path, 0.0
        self._reached: Reached = {}
        self._started = time.time() - max((row.get("time/seconds") or 0 for row in run.rows()), default=0)
        self._emit(file_version="brain.Event:2")
        self._emit(session_log=SessionLog(status=SessionLog.START))  # a reader that has stayed open drops what it had
        for row in run.rows():
            self(row)

    def __call__(self, row: dict[str, Any]) -> None:
        values = unsent(row, self._reached, self._run)
        self._reached |= dict.fromkeys(values, row["step"])
        self._seconds = row.get("time/seconds") or self._seconds
        self._emit(step=row["step"], summary=Summary(value=[_summary(*pair) for pair in values.items()]))

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _emit(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=self._started + self._seconds, **fields).SerializeToString())
        self._writer.flush()


def _summary(name: str, value: Value) -> Any:
    if isinstance(value, int | float):
        return Summary.Value(tag=name, simple_value=value)
    if isinstance(value, str):
        text = textwrap.indent(value, "    ", lambda line: True)  # a code block, else it is read as Markdown
        metadata = create_summary_metadata(display_name="", description="")
        return Summary.Value(tag=name, metadata=metadata, tensor=make_tensor_proto(text.encode()))
    image = Summary.Image(height=value.height, width=value.width, encoded_image_string=encode(value))
    return Summary.Value(tag=name, image=image)
