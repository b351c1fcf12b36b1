"""Which weights a run's test scores are of, and which of several runs is best."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.display.curves import Logged
from treadle.runs.run import Run, parse_rule

LOWER = ("loss", "perplexity", "error", "mae", "mse", "rmse", "wer", "cer")
HIGHER = ("accuracy", "acc", "f1", "auc", "auroc", "iou", "miou", "dice", "bleu")
SIGNS = dict.fromkeys(LOWER, 1) | dict.fromkeys(HIGHER, -1)
"""With which lower is better, for the scores that need no rule to say so."""
Bests = Mapping[str, Mapping[str, Any]]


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


def directions(runs: Mapping[str, Run], logs: Mapping[str, Logged], bests: Bests) -> dict[str, int]:
    """The sign of each score that runs can be ranked by. Training scores count only if there are no others."""
    signs = {name: sign for run in runs.values() for sign, name in map(parse_rule, run.best)}
    for run, logged in logs.items():
        for name, best in bests[run].items():  # a validator stores its best, but not its rule
            seen = logged.numbers[name][0].values if name in logged.numbers else np.empty(0)
            if (seen != best["value"]).any():
                signs.setdefault(name, 1 if (seen > best["value"]).any() else -1)
    names = (name for logged in logs.values() for name in logged.numbers)
    known = {name: sign for name in names if (sign := SIGNS.get(name.rpartition("/")[2]))}
    signs |= {name: sign for name, sign in known.items() if name.startswith("valid") and name not in signs}
    return signs or known


def best_columns(logs: Mapping[str, Logged], bests: Bests, signs: Mapping[str, int]) -> dict[str, list[Any]]:
    """Each run's best of each score, with the winner marked. The first also gets its step."""
    columns: dict[str, list[Any]] = {}
    for name, sign in signs.items():
        found = [bests[run].get(name) or _best_of(logged, name, sign) for run, logged in logs.items()]
        values = [best.get("value") for best in found]
        if any(value is not None for value in values):
            columns[f"best {name}"] = marked(values, values, sign)
            columns.setdefault("at step", [best.get("step") for best in found])
    return columns


def marked(cells: Sequence[Any], values: Sequence[float | None], sign: int) -> list[Any]:
    """A table's column, where the cells with the best value are winners."""
    top = sign * min((sign * value for value in values if value is not None and value == value), default=np.nan)
    return [{"winner": cell} if value == top else cell for cell, value in zip(cells, values, strict=True)]


def _best_of(logged: Logged, name: str, sign: int) -> dict[str, Any]:
    line = logged.numbers[name][0] if name in logged.numbers else None
    if line is None or line.element or np.isnan(line.values).all():
        return {}
    place = np.nanargmin(sign * line.values)
    return {"step": int(line.steps[place]), "value": float(line.values[place])}
