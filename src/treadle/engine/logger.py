"""Rows of the history: what was logged, validated and monitored."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from treadle.display.console import Console
from treadle.display.images import Image
from treadle.engine.best import Best
from treadle.engine.checkpoint.changes import touches
from treadle.engine.context import Context, Resume, StepRecord
from treadle.engine.options import Options
from treadle.engine.status import Status
from treadle.metrics.aggregates import Aggregate
from treadle.metrics.monitor import Monitor, written_twice
from treadle.metrics.triggers import Alarm
from treadle.metrics.values import Carry
from treadle.metrics.window import Window, plain
from treadle.runs.folder import Folder
from treadle.runs.history import Row, finite
from treadle.trees import on_tensors


class Logger:
    def __init__(
        self,
        context: Context,
        options: Options,
        folder: Folder,
        console: Console,
        status: Status,
        best: Best,
        monitors: list[Monitor],
        learning_rates: Callable[[], dict[str, float]],
        sync: Callable[[], None],
    ) -> None:
        """`sync` raises what the device has found, before a value is read."""
        self._ranks, self._folder, self._console, self._status = context.ranks, folder, console, status
        self._best, self._monitors, self._learning_rates, self._sync = best, monitors, learning_rates, sync
        self.sinks = options.sinks if context.ranks.rank == 0 else []
        self.pending: Row = {}
        """What is ready for this step's row, such as images and text."""
        self._window, self._log_due = Window(), Alarm(options.log)
        self.alarms = [self._log_due, *(monitor.due for monitor in monitors)]

    def log(self, step: StepRecord, values: Mapping[str, Any], carried: list[Any]) -> None:
        for name, value in values.items():
            if value is None or type(value) is Carry or (carried and any(value is each for each in carried)):
                continue
            if step.values.get(name) is not value:  # else an update has just made it
                value = step.values[name] = step.frozen(value)
            if type(value) is not Tensor and (isinstance(value, str | Image) or _is_picture(value)):
                self.pending[f"train/{name}"] = self.stored(name, value, step.number)
            else:
                self._window.add(name, value, step.count_of(value), step.number)

    def log_steps(self, name: str, value: Any, count: Any, rows: Mapping[int, Tensor], steps: range) -> None:
        """As `log` at each of these steps. `rows` holds, by id, what each of these tensors was at each step."""
        counts = rows[id(count)] if isinstance(count, Tensor) else count
        if isinstance(value, Tensor):
            return self._window.add_rows(name, rows[id(value)], counts)

        def at(index: int, tree: Any) -> Any:
            return on_tensors(lambda tensor: rows[id(tensor)][index].clone(), tree)

        for index, number in enumerate(steps if value is not None else ()):
            own = value.of(at(index, value.parts), value.then) if isinstance(value, Aggregate) else value
            self._window.add(name, own, at(index, count), number)

    def stored(self, name: str, value: Any, step: int) -> Any:
        """A single value as the history holds it."""
        value = Image(value) if _is_picture(value) else value
        if not isinstance(value, Image):
            return plain(getattr(value, "value", value))
        self._folder.check()
        return value.store(self._folder.path, name, step)

    def due(self, step: StepRecord) -> Row:
        """What is pending, and the records whose triggers fire at this step."""
        row, self.pending = self.pending, {}
        if self._log_due(step):
            row |= self._logged()
            self._window.clear()
        for monitor in self._monitors:
            if monitor.due(step):
                self._add(row, monitor)
                monitor.clear()
        self._observe(step, row, regular=True)
        return row

    def remaining(self, step: StepRecord, scores: Row) -> Row:
        """The records that only the run's end brings. Windows stay open, in case the run is extended."""
        row = scores | self.pending | self._logged()
        self.pending = {}
        for monitor in self._monitors:
            self._add(row, monitor)
        self._observe(step, row, regular=False)
        return row

    def _logged(self) -> Row:
        self._sync()
        values = self._window.read(self._ranks.gather_if_several)
        return {f"train/{name}": value for name, value in (self._learning_rates() | values).items()} if values else {}

    def _add(self, row: Row, monitor: Monitor) -> None:
        self._sync()
        record = monitor.read(self._ranks.gather_if_several)
        for name in record.keys() & row.keys():
            raise written_twice(name)
        row |= record

    def _observe(self, step: StepRecord, row: Row, regular: bool) -> None:
        """By the row of rank 0, since the others may have recorded other values."""
        best = self._best
        if best.watches_training and best.observe(step.number, self._ranks.on_rank0(lambda: row), False, regular):
            step.events.add("best")

    def stamped(self, step: StepRecord, records: Row) -> Row:
        if not records:
            return {}
        records = {name: finite(value) for name, value in records.items()}
        return {"step": step.number, "epoch": step.epoch, **records, **self._status.times()}

    def write(self, row: Row, shown: bool = False) -> None:
        self._folder.check()
        self._folder.history.append(row)
        self.show(row, always=shown)

    def show(self, row: Row, always: bool) -> None:
        self.remember(row)
        self._console.row(row, self._status.refresh(), always)

    def send(self, row: Row) -> None:
        for sink in self.sinks:
            sink(dict(row))

    def remember(self, row: Row) -> None:
        self._status.metrics = self._status.metrics | {name: v for name, v in row.items() if _is_metric(name, v)}

    def state_dict(self) -> dict[str, Any]:
        window = self._window.state_dict(self._ranks.gather_if_several)
        return {"window": window, "metrics": self._status.metrics, "best": self._best.state_dict()}

    def load_state_dict(self, own: dict[str, Any], resume: Resume) -> None:
        self._status.metrics = own["metrics"]
        if not touches(resume.changes, "valid", "valid_batches"):
            self._best.load_state_dict(own["best"])
        for state in resume.inherited:
            self._window.absorb(state["window"])


def _is_picture(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def _is_metric(name: str, value: Any) -> bool:
    return name not in ("step", "epoch") and not name.startswith("time/") and not isinstance(value, dict)
