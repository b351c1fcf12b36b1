"""What must stay the same for a run to continue, as a flat dict of JSON values."""

import dataclasses
import math
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from os import PathLike
from typing import Any

from torch.nn.parameter import is_lazy

from treadle.data.batches import fingerprint
from treadle.engine.checkpoint import code
from treadle.engine.checkpoint.text import concealed, revealed
from treadle.engine.state import State
from treadle.errors import Changed, UsageError
from treadle.nested import flattened
from treadle.runs.plain import MAX_DEPTH, NAMESPACES
from treadle.runs.redaction import masked

Identity = dict[str, Any]
NOT_COMPARED = ("foreach", "fused", "capturable", "differentiable", "initial_lr", "train_mode")
MOST_NAMED = 8
PROGRAM = ("model.", "loss.", "score.", "collate.", "init.", "optimizer.code.", "data.code.", "valid.code.")
"""The facts that are found in the user's program."""
GROUPS = ("schedule.", "data.", "valid.", "frozen.", "eval.", "shapes.", *PROGRAM)
"""A refusal offers to allow each of these as a whole."""


def as_json(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise UsageError(f"config and notes may be nested at most {MAX_DEPTH} deep")
    if isinstance(value, Enum):
        return value.name
    if "omegaconf" in sys.modules and isinstance(value, sys.modules["omegaconf"].Container):
        value = _resolved(value)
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


def _resolved(config: Any) -> Any:
    """One level of an OmegaConf container. What is missing or cannot be resolved stays as it was written."""
    omegaconf = sys.modules["omegaconf"]
    plain = omegaconf.OmegaConf.to_container(config)
    for key in list(plain) if isinstance(plain, dict) else range(len(plain)):
        with suppress(omegaconf.errors.OmegaConfBaseException):
            plain[key] = config[key]
    return plain


def flat(values: Mapping[str, Any]) -> Identity:
    return {key: value for key, value in flattened(as_json(values)).items() if value is not None}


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
    keys = [key for key in old | new if old.get(key) != new.get(key)]
    # An earlier release stored secrets.
    changed = {key: (masked(old.get(key), key), masked(new.get(key), key)) for key in keys}
    if "loss.code" in new and ("loss.code" in old or not code.is_code(new["loss.code"])):
        changed.pop("loss", None)  # its summary says less than its source, and a library's may be upgraded
    return {key: pair for key, pair in changed.items() if not _same(*pair) and not (None in pair and _is_optional(key))}


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, str) and isinstance(new, list):  # an earlier release stored OmegaConf's lists as they print
        return old == str(new) or (old.startswith("[") and "${" in old)
    if code.is_code(old) and code.is_code(new):
        return code.same(old, new)
    return bool(old == new) or (isinstance(old, str) and concealed(old) == new)


def _is_optional(key: str) -> bool:
    """Whether a fact that only one side has contradicts nothing.

    So it is with validation data, shapes that a lazy module had yet to choose, and what was once not recorded.
    """
    return key.startswith(("valid.", "shapes.", *PROGRAM)) or (key.startswith("data.") and "contents" in key.split("."))


def touches(changes: Iterable[str], *names: str) -> bool:
    """Whether a change is named: in full, by the start of its name, or by the end."""
    return any(
        key == name or key.startswith(f"{name}.") or key.endswith(f".{name}") for key in changes for name in names
    )


def is_allowed(key: str, allow: Iterable[str]) -> bool:
    return touches([key], *(spelling for name in allow for spelling in (name, name.replace("-", "_"))))


def refuse_unless_allowed(
    changes: Mapping[str, tuple[Any, Any]], allow: Iterable[str], folder: str, stored: bool = False
) -> None:
    """`stored` says that the error will be written in the run's folder."""
    refused = [key for key in changes if not is_allowed(key, allow)]
    if not refused:
        return
    told = "; ".join(described(key, *changes[key]) for key in refused[:MOST_NAMED])
    more = f"; and {len(refused) - MOST_NAMED} more" if len(refused) > MOST_NAMED else ""
    needed = list(dict.fromkeys(next((name[:-1] for name in GROUPS if key.startswith(name)), key) for key in refused))
    diffs = "".join(_diff(key, *changes[key]) for key in refused[:MOST_NAMED])
    message = (
        f"this run cannot continue with changes that alter its training: {told}{more}. "
        "There are three ways on: start again with restart=True, which keeps this run aside; "
        f"continue a copy in a new run folder with fork={folder!r}; or accept them with allow={needed}{diffs}"
    )
    raise Changed(message if stored else revealed(message))


def described(key: str, old: Any, new: Any) -> str:
    if _diff(key, old, new):
        return f"{key.removesuffix('.code')} was edited"
    return f"{key.removesuffix('.code')} was {_shown(old)} and is now {_shown(new)}"


def _diff(key: str, old: Any, new: Any) -> str:
    if isinstance(old, list) and isinstance(new, list):
        return next(filter(None, (_diff(key, *pair) for pair in zip(old, new, strict=False) if not _same(*pair))), "")
    return f"\n  {key.removesuffix('.code')}:{code.diff(old, new)}" if code.is_code(old) and code.is_code(new) else ""


def _shown(value: Any) -> str:
    text = "unset" if value is None else repr(value.partition("\n")[2] or value if code.is_code(value) else value)
    return text if len(text) <= 120 else text[:117] + "..."
