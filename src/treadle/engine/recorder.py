"""Rows of the history: what was logged, validated and monitored."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from treadle.display.images import Image
from treadle.engine.best import Best
from treadle.engine.scoring import Scorer, sources_of
from treadle.errors import UsageError
from treadle.metrics.triggers import Alarm
from treadle.metrics.values import Carry, frozen
from treadle.metrics.window import Window, plain
from treadle.runs.history import Row, finite

if TYPE_CHECKING:
    from treadle.engine.session import Session
    from treadle.engine.step import Step


class Recorder:
    def __init__(self, session: "Session") -> None:
        self._session, options = session, session.options
        self.sources = {} if options.valid is None else sources_of(options.valid)
        self.best = Best(options.best, options.patience, session.console.say)
        self.steered = options.patience is not None or any(each.needs_validation for each in session.rates.distinct)
        if (self.steered or self.best.needs_validation) and not self.sources:
            raise UsageError("best, patience and schedules that follow validation scores need valid=")
        self.metrics: Row = {}
        self.pending: Row = {}
        """Images and text for this step's row."""
        self._window = Window()
        self._log_due, self._validation_due = Alarm(options.log), Alarm(options.validate)

    def log(self, step: "Step", values: Mapping[str, Any], carried: list[Any]) -> None:
        for name, value in values.items():
            if value is None or type(value) is Carry or (carried and any(value is each for each in carried)):
                continue
            if step.values.get(name) is not value:  # else an update has just made it
                value = step.values[name] = frozen(value)
            if type(value) is not Tensor and (isinstance(value, str | Image) or _is_picture(value)):
                self.pending[f"train/{name}"] = self.stored(name, value, step.number)
            else:
                self._window.add(name, value, step.samples)

    def stored(self, name: str, value: Any, step: int) -> Any:
        """A single value as the history holds it."""
        value = Image(value) if _is_picture(value) else value
        return (
            value.store(self._session.folder.path, name, step)
            if isinstance(value, Image)
            else plain(getattr(value, "value", value))
        )

    def alarms(self) -> list[Alarm]:
        return [self._log_due, self._validation_due, *(monitor.due for monitor in self._session.hooks.monitors)]

    def due(self, step: "Step") -> Row:
        """The records whose triggers fire at this step."""
        session, row, self.pending = self._session, self.pending, {}
        if self.sources and self._validation_due(step):
            row |= self.validate(step, regular=True)
            session.agree(step)  # a signal may have come meanwhile
        if self._log_due(step):
            row |= self._logged(step)
            self._window.clear()
        for monitor in session.hooks.monitors:
            if monitor.due(step):
                self._add(row, monitor.read(session.ranks.gather_if_several), step)
                monitor.clear()
        self._rank(step, row, regular=True)
        return row

    def remaining(self, step: "Step", regular: Row) -> Row:
        """The records that only the run's end brings. Windows stay open, in case the run is extended."""
        row = self.validate(step, regular=False) if self.sources and "validation" not in step.events else {}
        row |= self._logged(step)
        for monitor in self._session.hooks.monitors:
            self._add(row, monitor.read(self._session.ranks.gather_if_several), step)
        self._rank(step, row, regular=False)
        return regular | row

    def validate(self, step: "Step", regular: bool) -> Row:
        session = self._session
        session.updates.guard.settle(step.number)
        scorer = Scorer(session.state.modules.values(), session.feed.reading, session.precision)
        assert session.options.score
        with session.status.paused(), session.average.applied():
            scores = scorer.scores(session.options.score, self.sources, session.state)
        scores |= {name: self.stored(f"valid/{name}", value, step.number) for name, value in scorer.shown.items()}
        scores = {f"valid/{name}": value for name, value in scores.items()}
        step.events.add("validation")
        if self.best.observe(step.number, scores, validation=True, regular=regular):
            step.events.add("best")
        for schedule in session.rates.distinct if regular else ():
            schedule.after_validation(step, scores)
        if regular and session.options.patience and self.best.waited >= session.options.patience:
            step.stop(f"no new best in {self.best.waited} validations")
        return scores

    def _logged(self, step: "Step") -> Row:
        session = self._session
        session.updates.guard.settle(step.number)
        values = self._window.read(session.ranks.gather_if_several)
        return {f"train/{name}": value for name, value in (session.rates.current() | values).items()} if values else {}

    def _rank(self, step: "Step", row: Row, regular: bool) -> None:
        """By the first rank's row, since the others may have recorded other values."""
        if self.best.watches_training and self.best.observe(
            step.number, self._session.ranks.lead(lambda: row), validation=False, regular=regular
        ):
            step.events.add("best")

    def _add(self, row: Row, record: Row, step: "Step") -> None:
        self._session.updates.guard.settle(step.number)
        for name in record.keys() & row.keys():
            raise UsageError(f"{name!r} would be written twice: give the monitor another prefix or suffix")
        row |= record

    def stamped(self, step: "Step", records: Row) -> Row:
        if not records:
            return {}
        records = {name: finite(value) for name, value in records.items()}
        return {"step": step.number, "epoch": step.epoch, **records, **self._session.status.times()}

    def write(self, row: Row, shown: bool = False) -> None:
        if row:
            self._session.saver.wait_for_start()
            self._session.folder.history.append(row)
            self.publish(row, shown)

    def publish(self, row: Row, shown: bool) -> None:
        session = self._session
        self.remember(row)
        session.console.row(row, session.status.refresh(), shown)
        for sink in session.options.sinks if session.ranks.rank == 0 else ():
            sink(dict(row))

    def remember(self, row: Row) -> None:
        self.metrics = self.metrics | {name: value for name, value in row.items() if _is_metric(name, value)}

    def state_dict(self) -> dict[str, Any]:
        return {"window": self._window.state_dict(), "metrics": self.metrics, "best": self.best.state_dict()}

    def load_state_dict(self, own: dict[str, Any], windows_of: list[dict[str, Any]], same_scores: bool) -> None:
        self.metrics = own["metrics"]
        if same_scores:
            self.best.load_state_dict(own["best"])
        for state in windows_of:
            self._window.absorb(state["window"])


def _is_picture(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def _is_metric(name: str, value: Any) -> bool:
    return name not in ("step", "epoch") and not name.startswith("time/") and not isinstance(value, dict)
