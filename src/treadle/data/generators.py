"""Finding what data holds, however deep: its random generators, and the parts that have `set_epoch`."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch.utils.data import Dataset

from treadle.data.functions import UNWATCHED, loaded, named
from treadle.data.rng import GENERATORS

MAX_DEPTH, MAX_OBJECT_DEPTH = 8, 24
MAX_BRANCHES = 64
SCALARS = (int, float, bool, str, bytes, type(None))
LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "treadle", "pandas", "pyarrow", "PIL", "fsspec"}
LIBRARIES |= {"datasets", "transformers", "torchdata", "webdataset", "torch_geometric"}
"""Their code is not searched: it names no generator of its own, and reading it takes seconds."""


def generators_of(owner: Any, skip: Any = None) -> dict[str, Any]:
    """Each generator that it holds or that its code names, by the shortest path to it."""
    found = _search(owner, skip, _parts, MAX_DEPTH)
    return {path: v for path, v in found if isinstance(v, GENERATORS) and not isinstance(v, random.SystemRandom)}


def objects_in(owner: Any, skip: Any = None, depth: int = MAX_OBJECT_DEPTH) -> list[Any]:
    """It and the objects that it holds, outermost first."""
    found = _search(owner, skip, lambda value: () if isinstance(value, type | FunctionType) else _parts(value), depth)
    return [value for _, value in found]


def epoch_parts(owner: Any, skip: Any = None) -> dict[str, Any]:
    """What has `set_epoch`, of all that it holds or that its code names, outermost first."""
    found = _search(owner, skip, _parts, MAX_OBJECT_DEPTH)
    return {path: value for path, value in found if callable(getattr(type(value), "set_epoch", None))}


def _search(owner: Any, skip: Any, parts: Callable[[Any], Any], deepest: int) -> Iterator[tuple[str, Any]]:
    seen, queue = {id(skip): skip}, deque([("", owner, 0)])
    while queue:
        path, value, depth = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            if depth < deepest and not isinstance(value, GENERATORS):
                queue.extend((f"{path}.{name}", p, depth + 1) for name, p in parts(value) if type(p) not in SCALARS)


def branches(value: list[Any] | tuple[Any, ...] | dict[Any, Any]) -> Iterable[tuple[int, Any]]:
    """A long container is taken to hold samples, unless it begins with a dataset."""
    items = value.values() if isinstance(value, dict) else value
    return enumerate(items if len(value) <= MAX_BRANCHES or isinstance(next(iter(items)), Dataset) else ())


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
        return _reachable(vars(value).get(UNWATCHED, value)).items()
    members = [(name, getattr(part, "__func__", part)) for name, part in vars(value).items() if name != "__init__"]
    return [*members, *enumerate(value.__bases__)]


def _reachable(function: FunctionType) -> dict[Any, Any]:
    found: dict[Any, Any] = named(function)
    attributes = loaded(function.__code__, "LOAD_ATTR", "LOAD_METHOD")
    for name in loaded(function.__code__, "LOAD_GLOBAL"):
        if isinstance(module := found.get(name), ModuleType) and name not in LIBRARIES:
            found |= {f"{name}.{inner}": vars(module)[inner] for inner in attributes if inner in vars(module)}
    return found | dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {})
