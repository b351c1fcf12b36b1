"""Nested tuples, lists, mappings and dataclasses, as batches and carried state are."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def walk(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """A tree of the same shape holding `function` of each leaf, and of the leaves at its place in the other trees."""
    if isinstance(tree, torch.Tensor) or (is_leaf and is_leaf(tree)):
        return function(tree, *others)
    if type(tree) in (tuple, list) and not others:  # the usual batch
        return type(tree)([walk(function, item, is_leaf=is_leaf) for item in tree])
    if isinstance(tree, tuple | list):
        items = [walk(function, *branches, is_leaf=is_leaf) for branches in zip(tree, *others, strict=True)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        # A copy keeps what a subclass holds beside its items.
        result: Any = copy.copy(tree) if isinstance(tree, MutableMapping) and type(tree) is not dict else {}
        for key, value in tree.items():
            result[key] = walk(function, value, *(other[key] for other in others), is_leaf=is_leaf)
        return result
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        result = copy.copy(tree)
        for field in dataclasses.fields(tree):
            branches = (getattr(each, field.name) for each in (tree, *others))
            object.__setattr__(result, field.name, walk(function, *branches, is_leaf=is_leaf))
        return result
    return function(tree, *others)


def on_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return function(tree)
    return walk(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    if not isinstance(tree, tuple | list):
        tree = tree.values() if isinstance(tree, Mapping) else _fields(tree)
    return [tensor for branch in tree for tensor in tensors_in(branch)]


def gathered(tensor: Any) -> torch.Tensor:
    """The whole of a tensor that may be sharded. An offloaded shard first returns to its mesh's device."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if hasattr(tensor, "device_mesh") else tensor


def _fields(value: Any) -> list[Any]:
    return [getattr(value, name) for name in getattr(value, "__dataclass_fields__", ())]
