"""What modules keep in plain attributes as they train: a counter, a temperature, a running tensor."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from treadle._torch import eager
from treadle.engine.context import Resume
from treadle.engine.state_io import refill

MOST_ITEMS, MAX_DEPTH = 1_000_000, 4
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
CONTAINERS = (list, tuple, deque, set, dict, defaultdict, OrderedDict, Counter)
Key = tuple[str, str]  # a module's path, and the attribute's name


class NotPlain(Exception):
    pass


class Attributes:
    """Only those that the run has changed are saved. The others are the program's to give."""

    def __init__(self, modules: Callable[[], dict[str, nn.Module]]) -> None:
        """`modules` gives every submodule by its path."""
        self._modules = modules
        self._first = {key: (_mark(value), _kept(value)) for key, value in self._items()}
        self._saved: set[Key] = set()

    def _items(self) -> Iterator[tuple[Key, Any]]:
        for path, module in self._modules().items():
            yield from (((path, name), value) for name, value in vars(module).items() if name not in OF_EVERY_MODULE)

    def _changed(self) -> dict[Key, Any]:
        changed, incomplete = {}, set()
        for key, value in self._items():
            mark, first = _mark(value), self._first.get(key)
            if mark is not NotPlain and (key in self._saved or not first or mark != first[0]):
                changed[key] = value
            elif mark is NotPlain and (not first or first[0] is not NotPlain) and not isinstance(value, Tensor):
                incomplete.add(key[0])
        # A flag may say that an object has been built, which a resumed run must then build again.
        return {key: value for key, value in changed.items() if key[0] not in incomplete or type(value) is not bool}

    def state_dict(self) -> dict[Key, Any]:
        changed = self._changed()
        self._saved = set(changed)
        return changed

    def load_state_dict(self, state: dict[Key, Any], resume: Resume) -> None:
        modules, self._saved = self._modules(), set(state)
        for (path, name), value in state.items():
            if path in modules:
                live = vars(modules[path]).get(name)
                shared = isinstance(value, list | dict | deque | set) and type(live) is type(value)
                vars(modules[path])[name] = refill(live, value) if shared else value

    def revert_unsaved(self) -> None:
        """After an error, so that the same objects continue as fresh ones would."""
        modules = self._modules()
        for path, name in self._changed().keys() - self._saved:
            if (path, name) in self._first:
                vars(modules[path])[name] = self._first[path, name][1]
            else:
                del vars(modules[path])[name]


def _kept(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | deque | set) else value


def _mark(value: Any) -> Any:
    """Equal for as long as the value is unchanged. NotPlain for what cannot be saved."""
    try:
        return _marks(value, 0)
    except NotPlain:
        return NotPlain


def _marks(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in (bool, int, float, str, type(None)) or isinstance(value, np.number | np.bool_):
        return repr(value)
    if kind is Tensor and not value.requires_grad and not value.is_meta:
        return {value: eager.version(value)}  # equal by identity, and it keeps the tensor's id from being used again
    if kind is np.ndarray and value.dtype.kind in "biufc" and value.size <= MOST_ITEMS:
        return hash(value.tobytes())
    if kind in CONTAINERS and len(value) <= MOST_ITEMS and depth < MAX_DEPTH:
        return [_marks(item, depth + 1) for item in (value.items() if isinstance(value, dict) else value)]
    raise NotPlain
