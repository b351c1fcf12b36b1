"""A learning-rate range test, after Leslie Smith's "Cyclical Learning Rates for Training Neural Networks"."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any

from torch import nn
from torch.optim import Optimizer

from treadle.data.adapters import as_source
from treadle.display.pages import render
from treadle.engine.fit import fit
from treadle.engine.no_trace import undone
from treadle.engine.options import Options
from treadle.engine.schedules import Schedule
from treadle.engine.state import State
from treadle.errors import Diverged, UsageError, whole_number
from treadle.metrics.window import Gather, Window
from treadle.runs.files import local_path, write_bytes

USED = ["seed", "batch_size", "accumulate", "micro_batch_size", "shuffle", "workers", "clip", "init", "keep_modes"]
USED += ["precision", "device", "deterministic", "channels_last", "plain"]
SMOOTHED = 5
"""Losses in a running median."""
MARGIN = 10
FEWEST_POINTS = 2 * SMOOTHED


def find_rate(
    model: nn.Module,
    loss: Callable[[Any, Any], Any],
    data: Any = None,
    *,
    optimizer: Optimizer,
    state: dict[str, Any] | None = None,
    low: float = 1e-6,
    high: float = 10.0,
    points: int = 100,
    **keywords: Any,
) -> "RateTest":
    """Step at each of `points` learning rates from `low` to `high`, until the loss blows up. Then undo it all.

    It takes `fit`'s arguments, and passes over those that do not shape a step, such as the limit and the schedule.
    """
    if not 0 < low < high < math.inf:
        raise UsageError(
            f"the learning rates must rise from a low above 0 to a finite high, not from {low!r} to {high!r}"
        )
    points = whole_number("points", points, FEWEST_POINTS)
    options = Options.of(keywords | {"steps": 1, "valid": None, "score": None})  # refuses a misspelt keyword
    if not isinstance(optimizer, Optimizer) or not optimizer.param_groups[0].get("lr"):
        raise UsageError("optimizer must be a torch Optimizer whose first group has a learning rate above 0")
    source = as_source(data, collate=options.collate, drop_last=options.drop_last)
    state = {} if state is None else state
    ramp = Ramp(
        float(optimizer.param_groups[0]["lr"]), [low * (high / low) ** (n / (points - 1)) for n in range(points)]
    )
    used = {name: keywords[name] for name in USED if name in keywords}
    used |= {"steps": points + 1, "schedule": {optimizer: ramp}, "run": False, "quiet": True, "compile": False}
    diverged = None
    with undone(State(state), source, loss, model, optimizer) as left:
        if left:
            raise UsageError(left[0])
        try:
            fit(model, loss, source, optimizer=optimizer, state=state, **used)
        except Diverged as error:
            diverged = error
    if diverged and len(ramp.losses) < 2:
        raise diverged
    # A step's loss is from before its update, so it tells of the rate before.
    return RateTest(ramp.rates[: len(ramp.losses) - 1], ramp.losses[1:], bool(diverged) or _blew_up(ramp.losses))


@dataclass
class Ramp(Schedule):
    base: float
    rates: list[float] = field(repr=False)
    losses: list[float] = field(default_factory=list, repr=False)

    def factor_at(self, step: Any, total: Any) -> float:
        return self.rates[min(step.number, len(self.rates)) - 1] / self.base

    def after_step(self, step: Any, gather: Gather) -> None:
        window = Window()
        window.add("loss", step.values["loss"], step.samples)
        if not math.isfinite(loss := window.read(gather)["loss"]):
            raise Diverged(f"the loss is {loss} at step {step.number}", step.number)
        self.losses.append(loss)
        if _blew_up(self.losses):
            step.stop()


def _blew_up(losses: list[float]) -> bool:
    """For a loss above 0, whether it has come to four times its start."""
    start = median(losses[:SMOOTHED])
    return median(losses[-SMOOTHED:]) > start + 3 * max(abs(start), start - min(losses))


class RateTest:
    """`losses[i]` followed the step at `rates[i]`. `limit` is the rate at the lowest point of the `smoothed` losses.

    `suggestion` is a tenth of that. Both are None if the loss fell by no more than its noise.
    """

    def __init__(self, rates: list[float], losses: list[float], diverged: bool) -> None:
        self.rates, self.losses, self.diverged = rates, losses, diverged
        half = SMOOTHED // 2
        self.smoothed = [median(losses[max(0, place - half) : place + half + 1]) for place in range(len(losses))]
        lowest = self.smoothed.index(min(self.smoothed))
        noise = fmean(abs(losses[place] - self.smoothed[place]) for place in range(lowest + 1))
        fell = median(losses[: min(2 * SMOOTHED, lowest + 1)]) - self.smoothed[lowest] > 4 * noise
        self.limit = rates[lowest] if fell else None
        self.suggestion = rates[lowest] / MARGIN if fell else None

    def write(self, out: str | os.PathLike[str]) -> Path:
        """Write the plot as an offline HTML page."""
        out = local_path(out)
        if out.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"the plot is an HTML page, so its name must end in .html, not {out}")
        out.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(
            out, f'<!doctype html><meta charset="utf-8"><title>Learning rates</title>{self._repr_html_()}'.encode()
        )
        return out

    def __repr__(self) -> str:
        if self.limit is None:
            return (
                f"The loss did not fall by more than its noise at any learning rate from {self.rates[0]:.2g} "
                f"to {self.rates[-1]:.2g}. A larger batch_size or accumulate gives less noise."
            )
        words = f"Suggested learning rate {self.suggestion:.2g}. The loss was lowest at {self.limit:.2g}"
        falling = not self.diverged and self.limit >= self.rates[-SMOOTHED]
        return words + (", and had not begun to rise: try a larger high=." if falling else ".")

    def _repr_html_(self) -> str:
        """An SVG with no script, so every notebook shows it. The blow-up is cut off, or the fall would look flat."""
        places = list(map(math.log10, self.rates))
        bottom, start = min(self.losses), max(self.losses[:SMOOTHED])
        top = max(start + (start - bottom) / 2, median(self.losses))

        def across(place: float) -> float:
            return round(100 * (place - places[0]) / (places[-1] - places[0] or 1), 2)

        def line(losses: list[float]) -> str:
            heights = (max(-100, 100 * (top - loss) / (top - bottom or 1)) for loss in losses)
            return " ".join(f"{across(place)},{height:.2f}" for place, height in zip(places, heights, strict=True))

        powers = range(math.ceil(places[0]), math.floor(places[-1]) + 1)
        ticks = (
            {power: 10.0**power for power in powers} if len(powers) > 1 else {p: 10**p for p in (places[0], places[-1])}
        )
        marks = {"suggested": self.suggestion, "lowest": self.limit}
        return render(
            "rates.html",
            verdict=repr(self),
            raw=line(self.losses),
            smoothed=line(self.smoothed),
            rates=[(across(place), f"{rate:.2g}") for place, rate in ticks.items()],
            losses=[(share, top - (top - bottom) * share / 100) for share in range(0, 101, 25)],
            marks=[(across(math.log10(rate)), name) for name, rate in marks.items() if rate and rate >= self.rates[0]],
        )
