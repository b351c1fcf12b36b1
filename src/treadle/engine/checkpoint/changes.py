"""What must stay the same for a run to continue, as a flat dict of JSON values."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from enum import Enum
from os import PathLike
from typing import Any

from torch.nn.parameter import is_lazy

from treadle.data.batches import fingerprint
from treadle.engine.checkpoint.code import comparable
from treadle.engine.state import State
from treadle.errors import Changed, UsageError
from treadle.runs.plain import MAX_DEPTH, NAMESPACES
from treadle.runs.redaction import masked

Identity = dict[str, Any]
NOT_COMPARED = ("foreach", "fused", "capturable", "differentiable", "initial_lr", "train_mode")
MOST_NAMED = 8


def as_json(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise UsageError(f"config and notes may be nested at most {MAX_DEPTH} deep")
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, bool | int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    value = vars(value) if isinstance(value, NAMESPACES) else value
    if isinstance(value, Mapping):
        return {str(key): as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = [as_json(item, depth + 1) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=str)
    if isinstance(value, PathLike):
        return str(value)
    if type(value).__repr__ is object.__repr__ and getattr(value, "__dict__", None):
        return as_json(vars(value), depth + 1)
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def flat(values: Mapping[str, Any], prefix: str = "") -> Identity:
    found: Identity = {}
    for key, value in as_json(values).items():
        found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return {key: value for key, value in found.items() if value is not None}


def of_state(state: State, optimizer_settings: Mapping[str, list[dict[str, Any]]]) -> Identity:
    parameters = state.parameters()
    names = {parameter: name for name, parameter in parameters.items()}
    facts: dict[str, Any] = {
        "shapes": {name: f"{list(p.shape)} {p.dtype}" for name, p in parameters.items() if not is_lazy(p)},
        "frozen": {name: True for name, parameter in parameters.items() if not parameter.requires_grad},
        "eval": {name: True for name, training in state.modes().items() if not training},
        "modules": sorted(state.modules),
    }
    for name, optimizer in state.optimizers.items():
        facts[f"{name}.type"] = type(optimizer).__name__
        for index, (group, settings) in enumerate(zip(optimizer.param_groups, optimizer_settings[name], strict=False)):
            # A newer torch may bring new flags, which are off.
            chosen = {key: value for key, value in settings.items() if key not in NOT_COMPARED and value is not False}
            chosen["parameters"] = _summary([names.get(parameter, "?") for parameter in group["params"]])
            facts[f"{name}.{index}" if index else name] = chosen
    return flat(facts)


def _summary(names: list[str]) -> str:
    return f"{len(names)} ({fingerprint(names)})"


def differences(old: Identity, new: Identity) -> dict[str, tuple[Any, Any]]:
    old, new = masked(old), masked(new)  # an earlier release stored secrets
    changed = {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
    # Validation data that only one of them has, and shapes that a lazy module had yet to choose, contradict nothing.
    return {
        key: pair
        for key, pair in changed.items()
        if comparable(*pair) and not (None in pair and key.startswith(("valid.", "shapes.")))
    }


def touches(changes: Iterable[str], *names: str) -> bool:
    """Whether a change is named: in full, by the start of its name, or by the end."""
    return any(
        key == name or key.startswith(f"{name}.") or key.endswith(f".{name}") for key in changes for name in names
    )


def refuse_unless_allowed(changes: Mapping[str, tuple[Any, Any]], allow: Iterable[str]) -> None:
    names = [spelling for name in allow for spelling in (name, name.replace("-", "_"))]
    refused = [key for key in changes if not touches([key], *names)]
    if not refused:
        return
    told = [f"{key} was {_shown(changes[key][0])} and is now {_shown(changes[key][1])}" for key in refused[:MOST_NAMED]]
    more = f"; and {len(refused) - MOST_NAMED} more" if len(refused) > MOST_NAMED else ""
    grouped = ("schedule", "data", "valid", "loss", "frozen", "eval", "shapes")
    needed = list(dict.fromkeys(start if (start := key.split(".")[0]) in grouped else key for key in refused))
    raise Changed(
        f"this run cannot continue with changes that alter its training: {'; '.join(told)}{more}. "
        f"Use a new run folder, or accept them with allow={needed}"
    )


def _shown(value: Any) -> str:
    text = "unset" if value is None else repr(value)
    return text if len(text) <= 120 else text[:117] + "..."
