"""Calling `set_epoch` on the parts of the data, except where the program calls it itself."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

import numpy as np

from treadle.data.functions import UNWATCHED

Calls = Mapping[str, tuple[tuple[Any, ...], dict[str, Any]] | None]
"""The arguments of the program's last call, by the path to the part. None if they cannot be saved."""

HELD_AS = ("epoch", "_epoch", "current_epoch", "cur_epoch")

_ours = ContextVar("ours", default=False)
_watching: list["Epochs"] = []
_left: dict[int, int | None] = {}
"""The epochs that runs in this process have left in their datasets."""


def set_epoch(parts: Mapping[str, Any], epoch: int, calls: Calls) -> None:
    """Last first, so that a wrapper which passes on an epoch has the last word, unless the program has."""
    token = _ours.set(True)
    try:
        for path, part in reversed([*parts.items()]):
            if path not in calls and _takes_epoch(part):
                part.set_epoch(epoch)
        for path, call in calls.items():
            if call and path in parts:
                parts[path].set_epoch(*call[0], **call[1])
    finally:
        _ours.reset(token)


def given_before(parts: Mapping[str, Any], say: Callable[[str], None]) -> Calls:
    """The parts that were told an epoch before the run. They keep it for the first."""
    kept = {path: part for path, part in parts.items() if _held(part) not in (None, _left.get(id(part)))}
    for part in kept.values():
        say(f"Note: the {type(part).__name__} holds epoch {_held(part)} already, and keeps it for this epoch.")
    return dict.fromkeys(kept)


class Epochs:
    """The program's own calls during a run, which are repeated at each epoch's start, in workers and on resume."""

    def __init__(self) -> None:
        self.calls: dict[str, Any] = {}
        self.at_start: dict[str, Any] = {}
        self._paths: dict[int, tuple[str, Any]] = {}
        self._replaced: dict[Any, Any] = {}
        self._epoch = 0

    def begin(self, parts: Mapping[str, Any], epoch: int, resumed: bool, say: Callable[[str], None]) -> None:
        for part in parts.values():
            if id(part) not in self._paths and not _takes_epoch(part):
                say(f"Note: {type(part).__name__}.set_epoch takes more than an epoch, so the program must call it.")
            self._watch(next(kind for kind in type(part).__mro__ if "set_epoch" in vars(kind)))
        self._paths, self._epoch = {id(part): (path, part) for path, part in parts.items()}, epoch
        self.at_start = self.at_start if resumed else dict(self.calls)
        if self not in _watching:
            _watching.append(self)

    def _watch(self, kind: Any) -> None:
        """Nothing but a wrapper can see a call. It is on the class, since an instance may be copied or pickled."""
        original = vars(kind)["set_epoch"]
        if not inspect.isfunction(original) or UNWATCHED in vars(original):
            return

        @wraps(original)
        def watched(part: Any, *args: Any, **keywords: Any) -> Any:
            result = original(part, *args, **keywords)
            for epochs in () if _ours.get() else _watching:
                epochs.heard(part, args, keywords)
            return result

        vars(watched)[UNWATCHED] = original
        self._replaced[kind], kind.set_epoch = original, watched

    def heard(self, part: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if id(part) in self._paths:
            path, values = self._paths[id(part)][0], [*args, *keywords.values()]
            plain = all(isinstance(value, int | float | str | np.number | None) for value in values)
            if path in self.calls or not plain or values != [self._epoch]:  # else it only agrees
                self.calls[path] = (args, keywords) if plain else None

    def state_dict(self) -> dict[str, Any]:
        return {"calls": dict(self.calls), "at_start": self.at_start}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state:
            self.calls, self.at_start = dict(state["calls"]), state["at_start"]

    def close(self) -> None:
        if self in _watching:
            _watching.remove(self)
        for _, part in self._paths.values() if self._epoch or self.calls else ():
            with suppress(TypeError):  # it has slots
                weakref.finalize(part, _left.pop, id(part), None)
                _left[id(part)] = _held(part)
        for kind, original in self._replaced.items():
            kind.set_epoch = original
        self.calls, self._paths, self._replaced = {}, {}, {}


def _held(part: Any) -> int | None:
    held = [value for name, value in getattr(part, "__dict__", {}).items() if name in HELD_AS and type(value) is int]
    return held[0] if held and held[0] > 0 else None


def _takes_epoch(part: Any) -> bool:
    try:
        inspect.signature(part.set_epoch).bind(0)
    except TypeError:
        return False
    return True
