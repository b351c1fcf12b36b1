"""State as the plain values that `torch.load(weights_only=True)` accepts, and back. No code runs either way."""

import dataclasses
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from enum import Enum, Flag
from functools import reduce
from itertools import repeat
from operator import or_
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from treadle.errors import UsageError
from treadle.runs import columns
from treadle.runs.subclasses import loaded_class, put_together

KIND, SUBCLASS = "__kind__", "subclass"
SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
NAMESPACES = (SimpleNamespace, Namespace)
FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, set, dict, deque, Counter)}
MAX_DEPTH = 100
LONG_LIST, LONG_DICT = 64, 1000
"""From these lengths on, items are stored as columns."""
Copy = Callable[[str, torch.Tensor], Any]


class Unsavable(UsageError):
    """`value` cannot be saved, and `why` says so without saying where it is."""

    value: Any = None
    why = ""


def _unsavable(value: Any, path: str, why: str) -> Unsavable:
    error = Unsavable(f"{path[:120]}{'...' * (len(path) > 120)} {why}")
    error.value, error.why = value, why
    return error


def encode(value: Any, path: str, copy: Copy, depth: int = 0) -> Any:
    """A copy that shares nothing with the value. `copy` gives a tensor's copy on the CPU."""

    def inner(item: Any, key: Any) -> Any:
        return item if type(item) in SCALARS else encode(item, f"{path}.{key}", copy, depth + 1)

    def each(items: Any) -> Any:
        if len(items) >= LONG_LIST and (packed := _as_columns(list(items), inner)):
            return packed
        return [inner(item, index) for index, item in enumerate(items)]

    if type(value) in SCALARS:
        return value
    if depth > MAX_DEPTH:
        raise _unsavable(value, path, f"is nested more than {MAX_DEPTH} deep, or holds itself")
    if isinstance(value, torch.Tensor):
        if value.is_cpu and not value.requires_grad:
            return copy(path, value)
        return {KIND: "tensor", "value": copy(path, value), "cpu": value.is_cpu, "grad": value.requires_grad}
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject or value.dtype.names:
            raise _unsavable(value, path, f"is an array of {value.dtype}, which cannot be saved")
        return _array(np.array(value, order="C"), np.isscalar(value))
    if isinstance(value, Mapping):
        long = len(value) >= LONG_DICT
        items = each(value.items()) if long else [(inner(key, key), inner(item, key)) for key, item in value.items()]
        if isinstance(value, defaultdict) and value.default_factory in FACTORIES.values():
            return {KIND: "defaultdict", "value": items, "of": value.default_factory.__name__}  # type: ignore[union-attr]
        return {KIND: type(value).__name__ if type(value) in (Counter, OrderedDict) else "dict", "value": items}
    if type(value) in (list, tuple):
        items = each(value)
        return (
            items if type(value) is list else tuple(items) if type(items) is list else {KIND: "tuple", "value": items}
        )
    if type(value) in (set, frozenset, deque):
        return {KIND: type(value).__name__, "value": each(value), "most": getattr(value, "maxlen", None)}
    if isinstance(value, PurePath):
        return {KIND: "path", "value": str(value)}
    if _is_record(type(value)):
        of = _class_of(value)
        fields = value.name if of[2] == "enum" else value._asdict() if of[2] == "tuple" else _fields(value)
        return {KIND: "record", "value": inner(fields, ""), "of": of}
    remedy = "give it state_dict and load_state_dict, or keep it out of the state"
    raise _unsavable(value, path, f"is a {type(value).__name__}, which cannot be saved: {remedy}")


def _array(array: np.ndarray, scalar: bool = False) -> dict[str, Any]:
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return {KIND: "array", "value": raw, "dtype": array.dtype.str, "shape": array.shape, "scalar": scalar}


def _as_columns(items: list[Any], inner: Callable[[Any, Any], Any]) -> dict[str, Any] | None:
    def column(index: int, part: Any) -> Any:
        if isinstance(part, torch.Tensor):  # it is a copy already
            return {KIND: "tensor", "value": part.cpu(), "cpu": part.is_cpu, "grad": False}
        return _array(part) if isinstance(part, np.ndarray) else inner(part, index)

    if found := columns.split(items):
        return {KIND: "columns", "how": found[0], "value": [column(*pair) for pair in enumerate(found[1])]}
    if not _is_record(type(first := items[0])):
        return None
    names = [*type(items[0])._fields] if isinstance(first, tuple) else None
    rows = [*map(tuple if names is not None else vars if hasattr(first, "__dict__") else _fields, items)]
    return {KIND: "records", "value": inner(rows, ""), "of": _class_of(first), "names": names}


def decode(saved: Any, device: torch.device) -> Any:
    if type(saved) in (list, tuple):
        return type(saved)(item if type(item) in SCALARS else decode(item, device) for item in saved)
    if type(saved) is not dict:
        return saved
    kind, value = saved[KIND], decode(saved["value"], device)
    if kind == "tensor":
        return (value if saved["cpu"] else value.to(device)).requires_grad_(saved["grad"])
    if kind == SUBCLASS:
        return put_together(value)
    if kind == "array":
        array = value.numpy().view(np.dtype(saved["dtype"])).reshape(saved["shape"])
        return array[()] if saved["scalar"] else array
    if kind == "record":
        return _record(_record_class(saved["of"], value), value)
    if kind == "columns":
        return columns.join(saved["how"], value)
    if kind == "records":
        made = _record_class(saved["of"], saved["names"])
        return [*map(tuple.__new__ if issubclass(made, tuple) else _record, repeat(made), value)]
    if kind == "tuple":
        return tuple(value)
    if kind == "deque":
        return deque(value, saved["most"])
    if kind == "defaultdict":
        return defaultdict(FACTORIES[saved["of"]], value)
    if kind == "Counter":
        return Counter(dict(value))
    return {"dict": dict, "OrderedDict": OrderedDict, "set": set, "frozenset": frozenset, "path": Path}[kind](value)


def _is_record(kind: Any) -> bool:
    if not isinstance(kind, type):
        return False
    named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return named_tuple or issubclass(kind, (Enum, *NAMESPACES)) or dataclasses.is_dataclass(kind)


def _fields(record: Any) -> dict[str, Any]:
    names = vars(record) if hasattr(record, "__dict__") else [field.name for field in dataclasses.fields(record)]
    return {name: getattr(record, name) for name in names}


def _class_of(record: Any) -> tuple[str, str, str]:
    base = "enum" if isinstance(record, Enum) else "tuple" if isinstance(record, tuple) else "object"
    return type(record).__module__, type(record).__qualname__, base


def _record_class(of: tuple[str, str, str], fields: Any) -> Any:
    module, name, base = of
    if not _is_record(kind := loaded_class(module, name)):  # as with a class that is defined inside a function
        if base == "enum":
            raise UsageError(f"the run holds a {module}.{name}: define that class at the top of a module")
        kind = namedtuple("Record", fields, rename=True) if base == "tuple" else SimpleNamespace
    return kind


def _record(kind: Any, fields: Any) -> Any:
    """Its constructor is not called."""
    if issubclass(kind, Flag):  # several are named as "A|B", and none as None
        return reduce(or_, (kind[name] for name in fields.split("|"))) if fields else kind(0)
    if issubclass(kind, Enum):
        return kind[fields]
    if issubclass(kind, tuple):
        return tuple.__new__(kind, fields.values())
    record = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    for field, value in fields.items():
        object.__setattr__(record, field, value)
    return record
