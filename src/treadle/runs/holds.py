"""What separate validators ask of a trainer: checkpoints to keep, and early stopping.

Each writes under validation/NAME/, and everyone else only reads. Damage there must not end the training.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.runs.files import read_dict
from treadle.runs.lock import is_held

FOLDER = "validation"
MOST_HELD = 100
"""How many unscored checkpoints a validator that is not running can hold."""


@dataclass(frozen=True)
class ValidatorFolder:
    """One validator's folder: a file for each scored checkpoint, a summary of them, and a lock."""

    path: Path

    @property
    def lock(self) -> Path:
        """Held while the validator runs. Its modification time is the validator's heartbeat."""
        return self.path / "lock"

    @property
    def summary_file(self) -> Path:
        return self.path / "status.json"

    def score_file(self, step: int) -> Path:
        return self.path / f"step-{step:09d}.json"

    def scored(self) -> list[int]:
        digits = (file.stem.removeprefix("step-") for file in self.path.glob("step-*.json"))
        return sorted(int(step) for step in digits if step.isdecimal())

    def scores(self) -> dict[int, dict[str, Any]]:
        """The records by step, in order. One that cannot be read counts as not written."""
        return {step: record for step in self.scored() if (record := read_dict(self.score_file(step)))}

    def summary(self) -> dict[str, Any]:
        summary = _checked(read_dict(self.summary_file))
        if summary.get("status") == "running" and not is_held(self.lock):
            # It may have ended cleanly since the first read.
            summary = _checked(read_dict(self.summary_file))
            return summary | {"status": "died"} if summary.get("status") == "running" else summary
        return summary

    def held(self, steps: list[int]) -> set[int]:
        # Listing before reading the summary is safe: a validator records a new best before it writes the score.
        waiting = sorted(set(steps).difference(self.scored()))
        summary = self.summary()
        if summary.get("status") != "running":
            waiting = waiting[-MOST_HELD:] if self._minutes_since_heartbeat() < summary.get("hold", 0) else []
        best = summary.get("best")
        return {*waiting, best["step"]} if best else set(waiting)

    def _minutes_since_heartbeat(self) -> float:
        try:
            return (time.time() - self.lock.stat().st_mtime) / 60
        except FileNotFoundError:
            return float("inf")


def validator_folders(folder: Path | None) -> dict[str, ValidatorFolder]:
    """A run's validators, by the name of their data set."""
    files = sorted((folder / FOLDER).glob("*/status.json")) if folder else []
    return {file.parent.name: ValidatorFolder(file.parent) for file in files}


def held_steps(folder: Path, steps: list[int]) -> set[int]:
    """Those of a run's checkpoints that a validator has yet to score, or scored best."""
    return {step for each in validator_folders(folder).values() for step in each.held(steps)} & set(steps)


def finish_request(folder: Path) -> str | None:
    """Why a validator asks the trainer to finish, if one does. Changing the run's limit voids the request."""
    for validator in validator_folders(folder).values():
        summary = validator.summary()
        if summary.get("request") and summary.get("limit") == limit(folder):
            return str(summary["request"])
    return None


def limit(folder: Path) -> list[str]:
    settings = read_dict(folder / "run.json").get("settings", {})
    return [str(settings.get(name)) for name in ("epochs", "steps")]


def _checked(summary: dict[str, Any]) -> dict[str, Any]:
    """A summary of the wrong shape counts as not written."""
    match {"hold": 0, "metrics": {}, "best": None, "error": None} | summary:
        case {
            "hold": int() | float(),
            "metrics": dict(),
            "error": None | str(),
            "best": None | {"metric": str(), "step": int(), "value": int() | float()},
        }:
            return summary
    return {}
