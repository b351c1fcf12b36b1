"""What modules keep in plain attributes as they train: a counter, a temperature, a running tensor."""

import copy
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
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


class NotPlain(Exception):
    """It holds an object that cannot be saved."""


class Activation(Exception):
    """It holds a tensor of a forward pass, which the next one replaces."""


class Attributes:
    """Only those that the run has changed are saved. The others are the program's to give."""

    def __init__(self, modules: Callable[[], dict[str, Any]]) -> None:
        """`modules` gives every submodule by its path."""
        self._modules = modules
        self._first = {key: (_mark(value), _kept(value)) for key, value in self._items()}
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
            mark, first = _mark(value), self._first.get(key, [None])[0]
            if mark is NotPlain and first is not NotPlain:
                incomplete.add(key[0])
            elif mark not in (NotPlain, Activation) and (key in self._saved or mark != first):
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


def _mark(value: Any) -> Any:
    """Equal for as long as the value is unchanged. For what cannot be saved, the class of the reason."""
    try:
        return _marks(value, 0)
    except (NotPlain, Activation) as reason:
        return type(reason)


def _marks(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in SCALARS or isinstance(value, np.number | np.bool_):
        return repr(value)
    if isinstance(value, Tensor) and value.requires_grad:
        raise Activation
    if (kind is Tensor and not value.is_meta) or (kind is np.ndarray and value.dtype.kind in "biufc"):
        # An edit through `.data` leaves a tensor's version alone, so it is read unless it is large.
        small = math.prod(value.shape) <= MOST_ITEMS
        return fingerprint(value) if small else (id(value), eager.version(value) if kind is Tensor else 0)
    if kind not in CONTAINERS or len(value) > MOST_ITEMS or depth >= MAX_DEPTH:
        raise NotPlain
    items = [*value, *value.values()] if isinstance(value, dict) else [*value]
    return items if {*map(type, items)} <= SCALARS else [_marks(item, depth + 1) for item in items]
