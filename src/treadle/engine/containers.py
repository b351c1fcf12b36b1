"""Looking into what modules and the state hold, and putting earlier contents back in place."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import is_dataclass
from enum import Enum
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.data.batches import attributes_of
from treadle.engine.checkpoint.source import is_library
from treadle.runs.weights import sharded_like

MOST_ITEMS, MAX_DEPTH = 1_000_000, 4
SCALARS = {bool, int, float, str, type(None)}
OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def levels(values: Iterable[Any], inside: Callable[[Any], Iterable[Any]]) -> Iterator[list[Any]]:
    """Those that are no scalars, then what is `inside` them, and so on. This is quick for a replay buffer too."""
    for _ in range(MAX_DEPTH + 1):
        if not (level := [*{id(each): each for each in values if type(each) not in SCALARS}.values()]):
            return
        yield level
        values = chain.from_iterable(map(inside, level))


def items_of(container: Any) -> Any:
    return [*container, *container.values()] if isinstance(container, dict) else container


def own_attributes(owner: Any) -> dict[str, Any]:
    """Less those that every module has."""
    return {name: value for name, value in vars(owner).items() if name not in OF_EVERY_MODULE}


def is_users_object(value: Any) -> bool:
    """Whether it is of the user's own class, and keeps what may change in its attributes."""
    module = type(value).__module__
    has_attributes = module != "builtins" and hasattr(value, "__dict__") and not isinstance(value, Enum | tuple)
    return has_attributes and not is_library(module)


def refill(live: Any, content: Any) -> Any:
    if isinstance(live, Tensor) and isinstance(content, Tensor):
        if live.layout not in (torch.strided, torch.sparse_coo):
            with torch.no_grad():
                live.resize_as_sparse_(content.to(live.device)).copy_(content)
        elif (live.shape, live.dtype) == (content.shape, content.dtype) and 0 not in live.stride():
            live.detach().copy_(sharded_like(live, content.detach()))
        else:
            live.data = content.detach().to(live.device)
    elif isinstance(live, np.ndarray) and live.shape == np.shape(content) and live.flags.writeable:
        live[...] = content
    elif isinstance(live, list | deque):
        live.clear()
        live.extend(content)
    elif isinstance(live, MutableMapping | set):
        live.clear()
        live.update(content)
    elif not isinstance(live, Enum) and getattr(live, "__dict__", None):
        vars(live).update(vars(content))
    elif is_dataclass(live) and type(live) is type(content):  # it has slots
        for name, value in attributes_of(content).items():
            object.__setattr__(live, name, value)
    else:
        return content
    return live
