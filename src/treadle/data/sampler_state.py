"""The attributes of a sampler or iterable at the start of an epoch, so that a resume can replay that epoch."""

import copy
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from treadle.data.base import Reading
from treadle.data.batches import fingerprint
from treadle.data.contents import sample_of
from treadle.data.generators import branches, generators_of
from treadle.data.libraries import is_hugging_face
from treadle.data.rng import GENERATORS, generator_state, set_generator_state
from treadle.data.snapshots import NotCopied, copy_of, hash_of, preview, refilled

MAX_DEPTH = 5
NOT_ENTERED = (type, ModuleType, FunctionType, torch.nn.Module, torch.optim.Optimizer, *GENERATORS)
CONTAINERS = (list, tuple, dict, np.ndarray, torch.Tensor)
Hashes = tuple[str, ...]  # of a value's contents, and of their order too; none if it cannot be copied

_before_runs: dict[tuple[int, str, Hashes], Hashes] = {}
"""The hashes that attributes had before a run changed them, since a notebook brings the same objects again."""


def attributes(
    owner: Any, skip: Any = None, path: str = "", depth: int = 0, defaults: bool = False
) -> Iterator[tuple[str, Any, str, Any]]:
    """(path, holder, name, value) for an object's attributes, and for those of the objects that it holds.

    With `defaults`, also for the numbers that it takes from its class.
    """
    if depth > MAX_DEPTH or owner is skip or isinstance(owner, NOT_ENTERED):
        return
    if is_hugging_face(owner):  # its order follows from set_epoch alone
        return
    if isinstance(owner, list | tuple | dict):
        for index, branch in branches(owner):
            yield from attributes(branch, skip, f"{path}{index}.", depth + 1, defaults)
        return
    own = getattr(owner, "__dict__", None)
    kinds = type(owner).__mro__ if defaults and own is not None else ()
    numbers = {name: value for kind in kinds for name, value in vars(kind).items() if type(value) in (int, float)}
    for name, value in (numbers | dict(own or {})).items():
        if value is not skip or value is None:
            yield f"{path}{name}", owner, name, value
            yield from attributes(value, skip, f"{path}{name}.", depth + 1, defaults)


class SamplerState:
    """An object's generators, counters and lists, as they were when the current epoch began.

    A value is put back only if the user gave the same one as when the run began. Otherwise it is theirs.
    """

    def __init__(self, owner: Any, skip: Any = None, longest: float = float("inf")) -> None:
        self._owner, self._skip, self._longest = owner, skip, longest
        self._at_start: dict[str, Any] | None = None
        self._first: str | None = None  # a fingerprint of what this epoch began with
        self._objects: dict[str, Any] = {}
        self._previews: dict[str, Any] = {}
        self._unsaved: set[str] = set()  # what the run has changed, and cannot copy
        self._warnings: list[str] = []
        self._borrowed: list[tuple[Any, Any]] = []

    @cached_property
    def given(self) -> dict[str, Hashes]:
        """Each value as the user gave it."""
        self._objects = {path: value for path, _, _, value in attributes(self._owner, self._skip)}
        self._previews = self._copies()[1]
        return {path: _before_runs.get(key, key[-1]) for path, key in self._hashes().items()}

    def begin_epoch(self, reading: Reading, also_drawn: Iterable[Any] = ()) -> None:
        if not reading.training:  # scoring leaves the generators as they were, for the training may share them
            drawn = (*generators_of(self._owner, self._skip).values(), *also_drawn)
            self._borrowed = [(generator, generator_state(generator)) for generator in drawn]
            return
        self._at_start = self._look()
        while self._warnings:
            reading.say(f"{self._warnings.pop()}, so this run may no longer be bit for bit.")

    def compare_first(self, batch: Any, resumed: bool, reading: Reading) -> None:
        first = fingerprint(batch)
        if resumed and self._first not in (None, first) and self._first != sample_of(batch):  # as it once was stored
            reading.say("The data gave other batches when played again, so this run is no longer bit for bit.")
        self._first = first

    def end_epoch(self) -> None:
        self._at_start = None
        while self._borrowed:
            set_generator_state(*self._borrowed.pop())

    def close(self) -> None:
        if "given" in vars(self):
            hashes = self._hashes()  # the run may have made a second path to a value that was given
            given = {key: self.given[path] for path, key in hashes.items() if path in self.given}
            _before_runs.update({key: first for key in hashes.values() if key[-1] != (first := given.get(key, ()))})

    def state_dict(self) -> dict[str, Any]:
        return (self._at_start or self._look()) | {"first": self._first}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        given, self._first, self._unsaved = self.given, state["first"], set(state["lost"])
        self._warnings = [f"The data changes its {path}, which is not saved" for path in state["lost"]]
        for path, generator in generators_of(self._owner, self._skip).items():
            if path in state["generators"]:
                set_generator_state(generator, state["generators"][path])
        # Many lists are shuffled as they are made. Rows that belong together must stay so, though: lists are put back
        # all or none, and into another order only if none is beyond copying.
        live, depth = list(attributes(self._owner, self._skip)), 2 if self._previews else 1
        new = {path: v for path, _, _, v in live if given.get(path, ())[:depth] != state["given"].get(path, ())[:depth]}
        places = {path: (id(holder), name) for path, holder, name, _ in live}
        known = {places[path] for path in places.keys() & state["given"].keys()}
        new = {path: value for path, value in new.items() if path in state["given"] or places[path] not in known}
        self._warnings += [f"The data's {path} has changed, and the new value is used" for path in new]
        numbers_only = self._unsaved or any(isinstance(value, CONTAINERS) for value in new.values())
        for path, holder, name, value in live:
            if path not in state["values"] or path in new:
                continue
            saved = state["values"][path]
            if not (numbers_only and isinstance(saved, CONTAINERS)):
                apart = path in state["replaced"] or given.get(path) != state["given"].get(path)
                target = copy.copy(value) if isinstance(value, dict) else None
                vars(holder)[name] = refilled(target if apart else value, saved)
        for path, holder, name, _ in list(attributes(self._owner, self._skip, defaults=True)):
            if path in state["values"] and path not in state["given"]:  # a counter that began as its class's
                vars(holder).setdefault(name, state["values"][path])

    def _look(self) -> dict[str, Any]:
        given, (values, previews) = self.given, self._copies()
        self._unsaved |= {path for path in self._objects if previews.get(path) != self._previews.get(path)}
        live = attributes(self._owner, self._skip)
        return {
            "given": given,
            "values": values,
            "replaced": [path for path, _, _, value in live if value is not self._objects.get(path)],
            "generators": {path: generator_state(g) for path, g in generators_of(self._owner, self._skip).items()},
            "lost": sorted(self._unsaved),
        }

    def _copies(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Copies by their paths, and previews of the values that cannot be copied."""
        values, previews = {}, {}
        for path, _, _, value in attributes(self._owner, self._skip):
            # Flags are left out, since one may stand for a handle.
            if type(value) in (int, float) or isinstance(value, (np.integer, *CONTAINERS)):
                try:
                    values[path] = copy_of(value, self._longest)
                except NotCopied:
                    previews[path] = preview(value)
        return values, previews

    def _hashes(self) -> dict[str, tuple[int, str, Hashes]]:
        values = self._copies()[0]
        return {
            path: (id(holder), name, (hash_of(values[path], in_order=False), hash_of(values[path], in_order=True)))
            for path, holder, name, _ in attributes(self._owner, self._skip)
            if path in values
        }
