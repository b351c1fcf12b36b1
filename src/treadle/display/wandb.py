"""A run's history in Weights & Biases."""

import os
import secrets
from typing import Any, Self

from treadle.display.sinks import Reached
from treadle.display.tracker import Batch, Tracker
from treadle.errors import needs_extra

EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}
SERVER_SECONDS = 10
"""For starting and for finishing a run. The client waits for both at the exit, by default without a limit."""
STEP = "treadle/step"
"""The axis of the charts. W&B's own step can only rise, and the user's other calls move it too."""


class WandB(Tracker):
    """A sink to W&B's active run, or else to one that it starts with `wandb.init(**keywords)`."""

    NAME, BUFFERS, PATIENCE = "wandb", True, 12.0

    def __init__(self, **keywords: Any) -> None:
        with needs_extra("wandb"):
            import wandb

        self._wandb, self._keywords = wandb, keywords

    def prepare(self, outer: Self | None) -> bool:
        self._is_nested, self._charted = outer is not None, set[str]()
        self._users = None if outer else self._wandb.run
        if self._users:
            return bool(self._users.offline)
        mode = self._keywords.get("mode") or os.environ.get("WANDB_MODE")
        return mode in ("offline", "dryrun", "disabled")

    def address(self) -> str:
        settings = (self._users or self._wandb.setup()).settings
        return str(self._settings().get("base_url") or settings.base_url)

    def connect(self, known: str | None, name: str | None) -> str:
        keywords: dict[str, Any] = {"id": known, "resume": "allow"} if known else {"name": name}
        if self._is_nested:  # with an id, since WANDB_RUN_ID is the outer run's
            keywords = {"id": secrets.token_hex(4), "reinit": "create_new"} | keywords
        keywords |= self._keywords | {"settings": self._settings()}
        self._remote = self._users or self._wandb.init(**keywords)
        return str(self._remote.id)

    def _settings(self) -> dict[str, Any]:
        limits = {"init_timeout": SERVER_SECONDS, "finish_timeout": SERVER_SECONDS, "finish_timeout_raises": True}
        known = self._wandb.Settings.model_fields
        limits = {name: v for name, v in limits.items() if name in known and f"WANDB_{name.upper()}" not in os.environ}
        given = self._keywords.get("settings") or {}
        return limits | (given if isinstance(given, dict) else {n: getattr(given, n) for n in given.model_fields_set})

    def confirmed(self, noted: Reached) -> Reached:
        if self._remote.offline:  # then the summary has nothing from earlier starts
            return noted
        summary = self._remote.summary
        return dict.fromkeys(summary.keys(), summary.get(STEP, -1))

    def describe(self, settings: dict[str, Any]) -> None:
        self._remote.config.update(settings, allow_val_change=True)

    def send(self, batch: Batch) -> None:
        for step, values in batch:
            for name in values.keys() - self._charted:
                if "*" not in name:  # which it would take for a pattern
                    self._remote.define_metric(name, step_metric=STEP)
            self._charted.update(values)
            images = {name: self._wandb.Image(v) for name, v in values.items() if not isinstance(v, int | float | str)}
            self._remote.log({STEP: step} | values | images)

    def end(self, status: str) -> None:
        if not self._users:
            self._remote.finish(EXIT_CODES.get(status, 1))

    def leave(self) -> None:
        """Its waits have limits already."""
