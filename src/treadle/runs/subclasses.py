"""Tensor subclasses that wrap other tensors, as torchao's do. They are stored as what they wrap."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from treadle.errors import UsageError


def is_wrapper(tensor: Any) -> bool:
    """A DTensor is one too."""
    return hasattr(tensor, "__tensor_flatten__")


def unwrapped(tensor: Any) -> Iterator[Tensor]:
    """The plain tensors that hold its values on this rank."""
    if not is_wrapper(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, name), Tensor):
            yield from unwrapped(inner)


def taken_apart(tensor: Any) -> dict[str, Any]:
    names, context = tensor.__tensor_flatten__()
    return {
        "of": (type(tensor).__module__, type(tensor).__qualname__),
        "tensors": {name: getattr(tensor, name) for name in names},
        "context": context,
        "shape": tensor.shape,
        "stride": tensor.stride(),
    }


def loaded_class(module: str, name: str) -> Any:
    """Only what the program has already loaded is found, since an import would run code."""
    found: Any = sys.modules.get(module)
    for word in name.split("."):
        found = getattr(found, "__dict__", {}).get(word)
    return found


def put_together(parts: dict[str, Any]) -> Tensor:
    module, name = parts["of"]
    kind = loaded_class(module, name)
    if not (isinstance(kind, type) and issubclass(kind, Tensor) and is_wrapper(kind)):
        raise UsageError(f"the run holds tensors of the class {module}.{name}: import {module} first")
    build = kind.__tensor_unflatten__  # type: ignore[attr-defined]
    return build(parts["tensors"], parts["context"], parts["shape"], parts["stride"])


def plain_values(tensor: Any) -> Tensor:
    if not is_wrapper(tensor):
        return tensor
    with suppress(Exception):  # a class refuses an operator in any way it likes
        values = tensor.get_original_weight() if hasattr(tensor, "get_original_weight") else tensor.dequantize()
        if not is_wrapper(values):
            return values.to(tensor.dtype)
    raise UsageError(f"a {type(tensor).__name__} gives no plain values, so load it sharded as it was saved")


def joined(rows: list[tuple[Any, slice]]) -> Tensor:
    """Rows of several tensors as one. It keeps their class if that gives the same values, and is plain otherwise."""
    values = torch.cat([plain_values(tensor)[chosen] for tensor, chosen in rows])
    with suppress(Exception):
        parts = [taken_apart(tensor[chosen]) for tensor, chosen in rows]
        inner = {name: [part["tensors"][name] for part in parts] for name in parts[0]["tensors"]}
        for name, (first, *others) in inner.items():
            is_common = all(torch.equal(first, other) for other in others)  # as a table of codes is
            parts[0]["tensors"][name] = first.clone() if is_common else torch.cat([first, *others])
        whole = put_together(parts[0] | {"shape": values.shape, "stride": values.stride()})
        if torch.equal(plain_values(whole), values):
            return whole
    return values
