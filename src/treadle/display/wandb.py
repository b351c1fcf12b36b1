"""A run's history in Weights & Biases."""

from typing import Any

from treadle.display.sinks import Reached, Tracker, Value
from treadle.errors import needs_extra

EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}
STEP = "treadle/step"
"""The axis of the charts. W&B's own step can only rise, and the user's other calls move it too."""


class WandB(Tracker):
    """A sink to W&B's active run, or else to one that it starts with `wandb.init(**keywords)`."""

    NAME, BUFFERS = "wandb", True

    def __init__(self, **keywords: Any) -> None:
        with needs_extra("wandb"):
            import wandb

        self._wandb, self._keywords = wandb, keywords

    def connect(self, known: str | None, name: str | None) -> str:
        wandb = self._wandb
        self._is_own, self._charted = wandb.run is None, set[str]()
        keywords: dict[str, Any] = {"id": known, "resume": "allow"} if known else {"name": name}
        self._remote = wandb.run or wandb.init(**keywords | self._keywords)
        return self._remote.id

    def confirmed(self, noted: Reached) -> Reached:
        if self._remote.offline:  # then the summary has nothing from earlier starts
            return noted
        summary = self._remote.summary
        return dict.fromkeys(summary.keys(), summary.get(STEP, -1))

    def describe(self, settings: dict[str, Any]) -> None:
        self._remote.config.update(settings, allow_val_change=True)

    def send(self, step: int, values: dict[str, Value]) -> None:
        for name in values.keys() - self._charted:
            if "*" not in name:  # which it would take for a pattern
                self._remote.define_metric(name, step_metric=STEP)
        self._charted.update(values)
        pictures = {name: each for name, each in values.items() if not isinstance(each, int | float | str)}
        self._remote.log({STEP: step} | values | {name: self._wandb.Image(each) for name, each in pictures.items()})

    def end(self, status: str) -> None:
        if self._is_own:
            self._remote.finish(EXIT_CODES.get(status, 1))
