"""A validator's scores: evaluating one checkpoint, and summarizing all of them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from treadle.data.adapters import as_source
from treadle.engine.best import score_of
from treadle.engine.evaluate import Sets, evaluate
from treadle.engine.keywords import ScoringKeywords
from treadle.errors import UsageError
from treadle.jobs.rules import Rules, Scores
from treadle.metrics.plateau import has_stalled
from treadle.runs.history import finite
from treadle.runs.run import Run, parse_rule

KEYWORDS = {*ScoringKeywords.__annotations__, "state"} - {"compile"}


class Scorer:
    """Refuses at once what would otherwise fail at the first checkpoint, which may be hours away."""

    def __init__(
        self, model: Any, loss: Callable[[Any, Any], Any], data: Any, module: str | None, raw: bool, **keywords: Any
    ) -> None:
        if unknown := keywords.keys() - KEYWORDS:
            raise UsageError(f"follow has no keyword {min(unknown)!r}")
        sets = data.sets if isinstance(data, Sets) else {"": data}
        if any(isinstance(each, Iterator) for each in sets.values()):
            raise UsageError("the data is read once for each checkpoint, so it cannot be an iterator: give a list")
        self.model, self.loss, self.data, self.keywords = model, loss, data, keywords
        self.module, self.raw = module, raw
        described = {name: as_source(each).describe() for name, each in sets.items()}
        facts = {name: {key: own[key] for key in own.keys() & {"length", "sample"}} for name, own in described.items()}
        self.subject = {"data": facts.get("", facts), "module": module, "raw": raw}
        """What must stay the same for scores to be comparable."""

    def score(self, run: Run, step: int, on_batch: Callable[[], None]) -> dict[str, Any]:
        def loss(model: Any, batch: Any) -> Any:
            on_batch()
            return self.loss(model, batch)

        run.load(self.model, step, self.module, self.raw)
        return {name: finite(value) for name, value in evaluate(self.model, loss, self.data, **self.keywords).items()}


def summarize(scores: Scores, rules: Rules) -> dict[str, Any]:
    """The latest and best scores, and why the trainer should finish, if it should."""
    metric, steps = parse_rule(rules.best)[1], sorted(scores)
    if not steps:
        return {"scored": 0, "step": None, "metrics": {}, "best": None, "request": None}
    series = [score_of(rules.best, scores[step]) for step in steps]
    place = series.index(min(series))
    best = {"metric": metric, "step": steps[place], "value": scores[steps[place]][metric]}
    request = None
    if rules.patience and len(series) - 1 - place >= rules.patience:
        request = f"{rules.name}/{metric} has had no new best for {rules.patience} checkpoints"
    elif rules.stall and has_stalled(list(filter(math.isfinite, series)), rules.stall):
        request = f"{rules.name}/{metric} has not improved over {rules.stall} checkpoints"
    latest = {"scored": len(steps), "step": steps[-1], "metrics": scores[steps[-1]]}
    return latest | {"best": None if best["value"] is None else best, "request": request}
