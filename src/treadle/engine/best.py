"""The best scores so far, and how long since the last one."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from treadle.engine.options import listed
from treadle.errors import UsageError
from treadle.runs.run import parse_rule

DEFAULT = "min:valid/loss"


def score_of(rule: str, scores: Mapping[str, Any]) -> float:
    """The rule's score, signed so that lower is better. One that is not finite is the worst."""
    sign, name = parse_rule(rule)
    if name not in scores:
        raise UsageError(f"there is no metric {name!r}; the metrics are {', '.join(scores)}")
    if not isinstance(scores[name], int | float | None):
        raise UsageError(f"{name!r} is not a single number, so it cannot be ranked")
    return math.inf if scores[name] is None or not math.isfinite(scores[name]) else sign * scores[name]


class Best:
    def __init__(self, rules: Any, patience: int | None, say: Callable[[str], None]) -> None:
        self._optional = rules is None and patience is None
        self.rules = {rule: parse_rule(rule)[1] for rule in listed(DEFAULT if rules is None else rules)}
        names_a_score = rules is not None and any(map(_validated, self.rules.values()))
        self.needs_validation = names_a_score or patience is not None
        self.watches_training = not all(map(_validated, self.rules.values()))
        self._say, self._unseen = say, set(self.rules)
        self.found: dict[str, dict[str, Any]] = {}
        self.waited = 0
        # The validation at a run's end would not have happened in a longer run, so patience keeps records without it.
        self._records: dict[str, float] = {}

    def observe(self, step: int, scores: Mapping[str, Any], validation: bool, regular: bool) -> bool:
        """Whether there is a new best among these scores."""
        improved = False
        self.waited += validation and regular
        for rule, name in self.rules.items():
            if _validated(name) != validation:
                continue
            if name not in scores and (self._optional or rule in self.found or not validation):
                if rule in self._unseen - self.found.keys() and (validation or any("train/" in key for key in scores)):
                    self._unseen.remove(rule)
                    self._say(f"Note: there is no {name} so far, so no best is kept by it. See best=.")
                continue
            score = score_of(rule, scores)
            if regular and score < self._records.get(rule, math.inf):
                self._records[rule], self.waited = score, 0
            if score < (parse_rule(rule)[0] * self.found[rule]["value"] if rule in self.found else math.inf):
                self.found = self.found | {rule: {"step": step, "value": scores[name]}}
                improved = True
        self.found = {rule: self.found[rule] for rule in self.rules if rule in self.found}
        return improved

    def state_dict(self) -> dict[str, Any]:
        return {"found": self.found, "waited": self.waited, "records": self._records}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.found = {rule: state["found"][rule] for rule in self.rules if rule in state["found"]}
        self.waited, self._records = state["waited"], state["records"]


def _validated(name: str) -> bool:
    return name.startswith("valid/") or "/" not in name
