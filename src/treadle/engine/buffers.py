"""A replay buffer is saved as one value. What it held on entry is restored in place, as all else in the state is."""

from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any

import numpy as np

from treadle.engine.containers import refill
from treadle.runs.plain import SCALARS

LONG = 1000  # items
FEWEST_ROWS, FEWEST_VALUES = 16, 200
LEVELS = 8  # that are looked into


def is_long(value: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> bool:
    """Whether it has many items, or like rows that hold many values, going by the first of each."""
    if not FEWEST_ROWS <= len(value) < LONG:
        return len(value) >= LONG
    items, size = [*_items(value)], len(value)
    row = items[0]
    for _ in range(LEVELS):
        if _is_container(type(row)) and row:
            size, row = size * len(row), next(iter(_items(row)))
    return size >= FEWEST_VALUES and size > len(items) and len({*map(type, items)}) == 1


def _items(container: Any) -> Any:
    return container if type(container) in (list, tuple) else container.values()


def _is_container(kind: type) -> bool:
    return kind in (list, tuple) or issubclass(kind, Mapping)


def _objects_in(value: Any) -> list[Any]:
    """All below it that might be edited in place, level by level. Stored runs hold `links` in this order."""
    found: list[Any] = []
    level = [value]
    for _ in range(LEVELS):
        containers = {*filter(_is_container, {*map(type, level)})}
        items = (_items(each) for each in level if type(each) in containers)
        if not (level := [item for item in chain.from_iterable(items) if type(item) not in SCALARS]):
            break
        found += [item for item in level if type(item) is not tuple]
    return found


def distinct_in(value: Any) -> dict[int, Any]:
    """The objects inside it, by their ids."""
    objects = _objects_in(value)
    return dict(zip(map(id, objects), objects, strict=True))


def links(buffer: Any, on_entry: dict[int, Any]) -> np.ndarray:
    """For each object that it holds, its number among those that it held on entry, or -1."""
    numbers = dict(zip(on_entry, range(len(on_entry)), strict=True))
    return np.fromiter(map(numbers.get, map(id, _objects_in(buffer)), repeat(-1)), np.int32)


def relinked(content: Any, numbers: np.ndarray, live: Any) -> Any:
    """The content, with the objects of `live` in place of their saved copies."""
    own = [*distinct_in(live).values()]
    pairs = zip(_objects_in(content), numbers.tolist(), strict=True)
    earlier = {id(new): own[number] for new, number in pairs if 0 <= number < len(own)}

    def linked(new: Any) -> Any:
        old = earlier.get(id(new))
        if type(new) in (list, tuple):
            new = type(new)(item if type(item) in SCALARS else linked(item) for item in new)
        elif isinstance(new, dict):
            dict.update(new, {key: linked(item) for key, item in new.items() if type(item) not in SCALARS})
        return refill(old, new) if isinstance(old, type(new)) else new

    return linked(content)
