"""Finding the random generators that an object holds, or that its code names."""

import random
import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from treadle.data.functions import loaded, named
from treadle.data.rng import GENERATORS

MAX_DEPTH = 8
MAX_BRANCHES = 64
LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "treadle"}


def generators_of(owner: Any, skip: Any = None) -> dict[str, Any]:
    """Each generator, by the shortest path to it."""
    found, seen, queue = {}, {id(skip): skip}, deque([("", owner, 0)])
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            found[path] = value
        elif depth < MAX_DEPTH:
            queue.extend((f"{path}.{name}", part, depth + 1) for name, part in _parts(value))
    return found


def branches(value: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> Iterable[tuple[int, Any]]:
    """A long container is taken to hold data, and nothing that moves."""
    return enumerate(() if len(value) > MAX_BRANCHES else value.values() if isinstance(value, dict) else value)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list | tuple | dict):
        return branches(value)
    if isinstance(value, MethodType):
        return enumerate((value.__func__, value.__self__))
    if isinstance(value, partial):
        return enumerate((value.func, *value.args, *value.keywords.values()))
    if isinstance(value, ModuleType):
        return ()
    if not isinstance(value, type | FunctionType):
        return [*getattr(value, "__dict__", {}).items(), ("class", type(value))]
    if str(value.__module__).partition(".")[0] in LIBRARIES:
        return ()
    if isinstance(value, FunctionType):
        return _reachable(value).items()
    members = [(name, getattr(part, "__func__", part)) for name, part in vars(value).items() if name != "__init__"]
    return [*members, *enumerate(value.__bases__)]


def _reachable(function: FunctionType) -> dict[Any, Any]:
    found: dict[Any, Any] = named(function)
    attributes = loaded(function.__code__, "LOAD_ATTR", "LOAD_METHOD")
    for name in loaded(function.__code__, "LOAD_GLOBAL"):
        if isinstance(module := found.get(name), ModuleType) and name not in LIBRARIES:
            found |= {f"{name}.{inner}": vars(module)[inner] for inner in attributes if inner in vars(module)}
    return found | dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
