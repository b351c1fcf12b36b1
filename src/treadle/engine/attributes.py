"""What modules keep in plain attributes as they train: a counter, a temperature, a running tensor."""

import copy
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np
from torch import Tensor, nn

from treadle._torch import eager
from treadle.data.batches import fingerprint
from treadle.engine.checkpoint.source import is_library
from treadle.engine.context import Resume
from treadle.engine.state_io import refill

MOST_ITEMS, MAX_DEPTH = 1_000_000, 4
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
SCALARS = {bool, int, float, str, type(None)}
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
        self._first = {key: (_flaw(value) or _mark(value), _kept(value)) for key, value in self._items()}
        self._saved: set[Key] = set()

    def _owners(self) -> dict[str, Any]:
        """The modules, and the objects of the user's own classes that they hold."""
        owners = self._modules()
        held = {
            f"{path}.{name}": value
            for path, module in owners.items()
            for name, value in vars(module).items()
            if is_users_object(value)
        }
        return held | owners

    def _items(self) -> Iterator[tuple[Key, Any]]:
        for path, owner in self._owners().items():
            yield from (((path, name), value) for name, value in vars(owner).items() if name not in OF_EVERY_MODULE)

    def _changed(self) -> dict[Key, Any]:
        changed, incomplete = {}, set()
        for key, value in self._items():
            flaw, first = _flaw(value), self._first.get(key, [None])[0]
            if flaw is Flaw.NOT_PLAIN and first is not flaw:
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
        owners = self._owners()
        for (path, name), value in values.items():
            if path in owners:
                live = vars(owners[path]).get(name)
                shared = isinstance(value, list | dict | deque | set) and type(live) is type(value)
                vars(owners[path])[name] = refill(live, value) if shared else value

    def revert_unsaved(self) -> None:
        """After an error, so that the same objects continue as fresh ones would."""
        unsaved, owners = self._changed().keys() - self._saved, self._owners()
        self._put({key: self._first[key][1] for key in unsaved & self._first.keys()})
        for path, name in unsaved - self._first.keys():
            del vars(owners[path])[name]


def is_users_object(value: Any) -> bool:
    module = type(value).__module__
    return module != "builtins" and hasattr(value, "__dict__") and not is_library(module)


def _kept(value: Any) -> Any:
    if type(value) is Tensor and not value.requires_grad and value.numel() <= MOST_ITEMS:
        return value.clone()
    return copy.copy(value) if isinstance(value, list | dict | deque | set | np.ndarray) else value


def _flaw(value: Any) -> Flaw | None:
    """Why it cannot be saved. It is read level by level, which is quick for a replay buffer too."""
    level = [value]
    for depth in range(MAX_DEPTH + 1):
        items, level = {id(each): each for each in level if type(each) not in SCALARS}, []
        for item in items.values():
            if (kind := type(item)) is np.ndarray:
                if item.dtype.kind not in "biufc":
                    return Flaw.NOT_PLAIN
            elif _is_container(item) and len(item) <= MOST_ITEMS and depth < MAX_DEPTH:
                level += items_of(item)
            elif isinstance(item, Tensor) and item.requires_grad:
                return Flaw.ACTIVATION
            elif not ((kind is Tensor and not item.is_meta) or isinstance(item, np.number | np.bool_)):
                return Flaw.NOT_PLAIN
        if not level:
            break
    return None


def _is_container(value: Any) -> bool:
    return type(value) in CONTAINERS or (isinstance(value, tuple) and hasattr(value, "_fields"))


def items_of(container: Any) -> Any:
    return [*container, *container.values()] if isinstance(container, dict) else container


def _differs(value: Any, mark: Any) -> bool:
    return (type(mark) is list and _is_container(value) and len(items_of(value)) != len(mark)) or _mark(value) != mark


def _mark(value: Any) -> Any:
    """Equal for as long as a value without a flaw is unchanged. A container's has one for each item."""
    if isinstance(value, Tensor | np.ndarray):
        # An edit through `.data` leaves a tensor's version alone, so it is read unless it is large.
        small = math.prod(value.shape) <= MOST_ITEMS
        return fingerprint(value) if small else (id(value), eager.version(value) if isinstance(value, Tensor) else 0)
    if not _is_container(value):
        return repr(value)
    items = [*items_of(value)]
    return items if {*map(type, items)} <= SCALARS else [*map(_mark, items)]
