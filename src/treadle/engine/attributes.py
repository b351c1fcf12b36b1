"""What modules keep in plain attributes as they train: a counter, a temperature, a running tensor."""

import copy
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from treadle._torch import eager
from treadle.data.batches import attributes_of, fingerprint
from treadle.engine.checkpoint.source import is_library
from treadle.engine.containers import (
    MAX_DEPTH,
    MOST_ITEMS,
    SCALARS,
    is_users_object,
    items_of,
    levels,
    own_attributes,
    refill,
)
from treadle.engine.context import Resume
from treadle.runs.subclasses import loaded_class
from treadle.trees import walk

MOST_COPIED = 1000  # items; of more, the copy is shallow
CONTAINERS = (list, tuple, deque, set, dict, defaultdict, OrderedDict, Counter)
Key = tuple[str, str]  # a module's path, and the attribute's name


class Flaw(Enum):
    NOT_PLAIN = "it holds an object that cannot be saved"
    ACTIVATION = "it holds a tensor of a forward pass, which the next one replaces"


class Attributes:
    """Only those that the run has changed are saved. The others are the program's to give."""

    def __init__(self, modules: Callable[[], dict[str, Any]]) -> None:
        """`modules` gives every submodule by its path."""
        self._modules = modules
        self._first = {key: _on_entry(value) for key, value in self._items()}
        self._saved: set[Key] = set()

    def _held(self) -> dict[str, Any]:
        """The objects of the user's own classes that the modules hold. Their attributes count as a module's do."""
        return {
            f"{path}.{name}": value
            for path, module in self._modules().items()
            for name, value in vars(module).items()
            if is_users_object(value)
        }

    def _items(self) -> Iterator[tuple[Key, Any]]:
        for path, owner in (self._held() | self._modules()).items():
            yield from (((path, name), value) for name, value in own_attributes(owner).items())

    def _changed(self) -> dict[Key, Any]:
        changed, incomplete = {}, set()
        for key, value in self._items():
            first, kept = self._first.get(key, (None, None))
            if first is Flaw.NOT_PLAIN and value is kept and is_users_object(value) and key not in self._saved:
                continue  # only its attributes are saved
            if (flaw := _flaw(value)) is Flaw.NOT_PLAIN and first is not flaw:
                incomplete.add(key[0])
            elif not flaw and (key in self._saved or _differs(value, first)):
                changed[key] = value
        # A flag may say that an object has been built, which a resumed run must then build again.
        return {key: value for key, value in changed.items() if key[0] not in incomplete or type(value) is not bool}

    def state_dict(self) -> dict[Key, Any]:
        changed = self._changed()
        self._saved = set(changed)
        return changed

    def load_state_dict(self, state: dict[Key, Any], resume: Resume) -> None:
        self._saved = set(state)
        self._put(state)

    def _put(self, values: dict[Key, Any]) -> None:
        for find in (self._modules, self._held):  # in turn, since a module may get another object to hold
            owners = find()
            for (path, name), value in values.items():
                if path in owners:
                    live = vars(owners[path]).get(name)
                    # A defaultdict whose factory is code was stored as a dict.
                    alike = type(live) is type(value) or (type(live), type(value)) == (defaultdict, dict)
                    shared = alike and isinstance(value, list | dict | deque | set)
                    vars(owners[path])[name] = refill(live, value) if shared else value

    def revert_unsaved(self) -> None:
        """After an error, so that the same objects continue as fresh ones would."""
        unsaved, owners = self._changed().keys() - self._saved, self._held() | self._modules()
        self._put({key: self._first[key][1] for key in unsaved & self._first.keys()})
        for path, name in unsaved - self._first.keys():
            del vars(owners[path])[name]


def _on_entry(value: Any) -> tuple[Any, Any]:
    """Its mark or flaw, and what to put back."""
    if type(value) in SCALARS:
        return _mark(value), value
    if is_users_object(value):
        return Flaw.NOT_PLAIN, value
    if flaw := _flaw(value):
        return flaw, _copied(value)
    objects = [each for level in levels([value], _inside) for each in level]
    numbers = sum(math.prod(each.shape) for each in objects if isinstance(each, Tensor | np.ndarray))
    if numbers > MOST_ITEMS or sum(len(_inside(each)) for each in objects) > MOST_COPIED:
        return _mark(value), _copied(value)
    return _mark(value), walk(_copied, value, is_leaf=lambda each: type(each) not in CONTAINERS)


def _copied(value: Any) -> Any:
    if type(value) is Tensor and not value.requires_grad and value.numel() <= MOST_ITEMS:
        return value.clone()
    is_record = is_dataclass(value) and _is_container(type(value))
    return copy.copy(value) if is_record or isinstance(value, list | dict | deque | set | np.ndarray) else value


def _flaw(value: Any) -> Flaw | None:
    """Why it cannot be saved."""
    if type(value) in SCALARS:  # as most attributes are
        return None
    for depth, level in enumerate(levels([value], _inside)):
        for item in level:
            if (kind := type(item)) is np.ndarray:
                is_plain = item.dtype.kind in "biufc"
            elif _is_container(kind):
                is_plain = depth < MAX_DEPTH and (kind not in CONTAINERS or len(item) <= MOST_ITEMS)
            elif isinstance(item, Tensor) and item.requires_grad:
                return Flaw.ACTIVATION
            elif isinstance(item, Enum):
                is_plain = _is_found(kind)
            else:
                is_plain = (kind is Tensor and not item.is_meta) or isinstance(item, np.number | np.bool_)
            if not is_plain:
                return Flaw.NOT_PLAIN
    return None


def _may_hold_others(kind: type) -> bool:
    if is_dataclass(kind):
        return not (issubclass(kind, Mapping) or is_library(kind.__module__)) and _is_found(kind)
    return kind in CONTAINERS or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


_is_container: Callable[[type], bool] = lru_cache(256)(_may_hold_others)


def _is_found(kind: type) -> bool:
    """Whether a resume can make another, as it cannot of a class that is defined inside a function."""
    return loaded_class(kind.__module__, kind.__qualname__) is kind


def _inside(value: Any) -> Any:
    if not _is_container(type(value)):
        return ()
    if isinstance(value, tuple):
        return value
    return items_of(value if type(value) in CONTAINERS else attributes_of(value))


def _differs(value: Any, mark: Any) -> bool:
    return (type(mark) is list and len(_inside(value)) != len(mark)) or _mark(value) != mark


def _mark(value: Any) -> Any:
    """Equal for as long as a value without a flaw is unchanged. A container's has one for each item."""
    if isinstance(value, Tensor | np.ndarray):
        # An edit through `.data` leaves a tensor's version alone, so it is read unless it is large.
        small = math.prod(value.shape) <= MOST_ITEMS
        return fingerprint(value) if small else (id(value), eager.version(value) if isinstance(value, Tensor) else 0)
    if not _is_container(type(value)):
        return repr(value)
    items = [*_inside(value)]
    return items if {*map(type, items)} <= SCALARS else [*map(_mark, items)]
