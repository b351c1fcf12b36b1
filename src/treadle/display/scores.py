"""Which weights a run's test scores are of, and which of several runs is best."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.display.curves import Logged
from treadle.runs.run import Run, parse_rule

SIGNS = {"loss": 1, "accuracy": -1}
"""With which lower is better, for the scores that need no rule to say so."""


def tested(run: Run, logged: Logged) -> str:
    """In words. `notes["test_weights"]` is "best", "last" or words of its own: the history does not tell."""
    which, step = run.notes.get("test_weights"), _best_tested_step(run)
    if which not in (None, "best", "last"):
        return str(which)
    steps = [int(lines[0].steps[-1]) for name, lines in logged.numbers.items() if name.startswith("test/")]
    last, weights = max(steps, default=run.step), "averaged weights" if run.settings.get("average") else "weights"
    if which is None:
        return f"recorded at step {last:,}"
    return f"last {weights}, of step {last:,}" if step is None else f"best {weights}, of step {step:,}"


def place_tests(run: Run, logged: Logged) -> None:
    """A test of the best weights is recorded in the last row, but belongs at their step."""
    if (step := _best_tested_step(run)) is not None:
        for name, lines in logged.numbers.items():
            if name.startswith("test/"):
                lines[:] = [replace(line, steps=np.append(line.steps[:-1], step)) for line in lines]


def _best_tested_step(run: Run) -> int | None:
    best = next(iter(run.best.values()), None)
    return best["step"] if best and run.notes.get("test_weights") == "best" else None


def best_columns(
    runs: Mapping[str, Run], logs: Mapping[str, Logged], bests: Mapping[str, Mapping[str, Any]]
) -> dict[str, list[Any]]:
    """Each run's best of each score that has a direction, with the winner marked. The first also gets its step."""
    signs = {name: sign for run in runs.values() for sign, name in map(parse_rule, run.best)}
    for run, logged in logs.items():
        for name, best in bests[run].items():  # a validator stores its best, but not its rule
            seen = logged.numbers[name][0].values if name in logged.numbers else np.empty(0)
            if (seen != best["value"]).any():
                signs.setdefault(name, 1 if (seen > best["value"]).any() else -1)
    for name in (name for logged in logs.values() for name in logged.numbers if name.startswith("valid")):
        if sign := SIGNS.get(name.rpartition("/")[2]):
            signs.setdefault(name, sign)
    columns: dict[str, list[Any]] = {}
    for name, sign in signs.items():
        found = [bests[run].get(name) or _best_of(logs[run], name, sign) for run in runs]
        values = [best.get("value") for best in found]
        top = min((value for value in values if value is not None), key=lambda value: sign * value, default=None)
        if top is not None:
            columns[f"best {name}"] = [{"winner": value} if value == top else value for value in values]
            columns.setdefault("at step", [best.get("step") for best in found])
    return columns


def _best_of(logged: Logged, name: str, sign: int) -> dict[str, Any]:
    line = logged.numbers[name][0] if name in logged.numbers else None
    if line is None or line.element or np.isnan(line.values).all():
        return {}
    place = np.nanargmin(sign * line.values)
    return {"step": int(line.steps[place]), "value": float(line.values[place])}
