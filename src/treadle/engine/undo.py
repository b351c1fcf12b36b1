"""Undoing what a forward pass has edited in place: tensors, containers, generators and the user's objects."""

from collections import deque
from collections.abc import Callable, Collection
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.data.batches import NOT_DATA
from treadle.data.rng import GENERATORS, generator_state, set_generator_state
from treadle.engine.containers import MOST_ITEMS, is_users_object, items_of, levels, own_attributes, refill
from treadle.runs.weights import is_dense

MOST_BYTES = 16 << 20  # a frozen backbone must not be copied at each step
MOST_ENTERED = 1000  # nor a replay buffer walked


def restorer(modules: Collection[nn.Module], values: list[Any]) -> Callable[[], None]:
    """Returns what puts back the modules' attributes, these values, and all inside. Only small arrays are copied."""
    attributes = [value for module in modules for value in own_attributes(module).values()]
    found = {id(each): each for level in levels([*values, *attributes], _inside) for each in level}
    generators = [(each, generator_state(each)) for each in found.values() if isinstance(each, GENERATORS)]
    containers = [
        (each, dict(each) if isinstance(each, dict) else list(each))
        for each in (*found.values(), *map(vars, modules))
        if isinstance(each, list | dict | deque | set) and len(each) <= MOST_ITEMS
    ]
    arrays, room = [], MOST_BYTES
    for array in sorted(filter(_is_array, found.values()), key=lambda array: array.nbytes):
        if (room := room - array.nbytes) >= 0:
            arrays.append((array, array.clone() if isinstance(array, Tensor) else array.copy()))

    def restore() -> None:
        for generator, state in generators:
            set_generator_state(generator, state)
        for live, kept in containers:
            if len(live) != len(kept) or not all(map(is_, items_of(live), items_of(kept))):
                refill(live, kept)
        for array, copy in arrays:
            put_back(array, copy)

    return restore


def put_back(live: Any, kept: Any) -> Any:
    """What is unchanged is not written to: it may be read-only, or saved for another backward pass."""
    if isinstance(live, np.ndarray):
        return live if np.array_equal(live, kept) else refill(live, kept)
    alike = is_dense(live) and (live.dtype, live.device) == (kept.dtype, kept.device)
    return live if alike and torch.equal(live, kept) else refill(live, kept)


def _inside(value: Any) -> Any:
    if isinstance(value, list | tuple | deque | dict):
        return items_of(value) if len(value) <= MOST_ENTERED else ()
    return [vars(value)] if not isinstance(value, (Tensor, Optimizer, *NOT_DATA)) and is_users_object(value) else ()


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray or (is_dense(value) and not (value.requires_grad or value.is_meta))
