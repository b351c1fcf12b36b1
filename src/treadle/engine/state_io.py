"""Taking the values out of a state, and putting them back into the objects that a new process has made."""

import dataclasses
import inspect
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.data.batches import attributes_of
from treadle.data.rng import GENERATORS, generator_state, set_generator_state
from treadle.engine import buffers
from treadle.engine.containers import refill
from treadle.errors import UsageError
from treadle.runs.plain import FACTORIES, MAX_DEPTH, NAMESPACES, SCALARS, Unsavable
from treadle.runs.weights import sharded_like
from treadle.trees import on_tensors

SAMPLED = 4  # items


def is_buffer(value: Any, depth: int) -> bool:
    """Whether it is a long run of data, which is saved as one value. To read all of it at each look would be slow.

    A module that the samples miss is not lost, but refused when it is to be saved.
    """
    if not depth or not (type(value) in (list, tuple) or isinstance(value, dict)) or not buffers.is_long(value):
        return False
    items = [*value.values()] if isinstance(value, dict) else value
    samples = [*items[:: len(items) // SAMPLED], items[-1]]
    if isinstance(value, dict) and isinstance(next(iter(value)), str) and isinstance(samples[0], Tensor):
        return False  # a large model's weights
    return not any(_is_part(inner) for sample in samples for _, inner in everything(sample, "", depth + 1))


def _is_part(value: Any) -> bool:
    trained = isinstance(value, Tensor) and value.requires_grad
    makes = isinstance(value, defaultdict) and value.default_factory not in FACTORIES.values()
    return trained or makes or hasattr(value, "state_dict") or isinstance(value, GENERATORS) or _is_code(value)


def _branches(value: Any) -> dict[Any, Any]:
    """The items of a container that may hold more than numbers."""
    items = value if isinstance(value, dict) else dict(enumerate(value)) if type(value) in (list, tuple) else {}
    return {} if set(map(type, items.values())) <= SCALARS else items


def _below(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def everything(value: Any, path: str = "", depth: int = 0, in_buffers: bool = False) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise UsageError(f"the state is nested more than {MAX_DEPTH} deep, or holds itself")
    yield path, value
    for key, branch in _branches(value).items() if in_buffers or not is_buffer(value, depth) else ():
        yield from everything(branch, _below(path, key), depth + 1, in_buffers)


class Originals:
    """What stood in a state on entry."""

    def __init__(self, values: Any) -> None:
        self.at = dict(everything(values))
        self.inside = {path: found for path, each in self.at.items() if path and (found := buffers.distinct_in(each))}
        self.buffers = {path for path in self.inside if is_buffer(self.at[path], 1)}


def take(value: Any, originals: Originals, path: str = "") -> tuple[str, bool, Any]:
    """(kind, whether it is the object that stood here on entry, content)"""
    original = originals.at.get(path) is value
    if isinstance(value, nn.Module | Optimizer) or _is_code(value):
        return "elsewhere", original, type(value).__name__
    if hasattr(value, "state_dict"):
        return "stateful", original, value.state_dict()
    if isinstance(value, GENERATORS):
        return "generator", original, generator_state(value)
    if is_buffer(value, bool(path)) or (original and path in originals.buffers):
        if path in originals.inside:
            return "buffer", original, (value, buffers.links(value, originals.inside[path]))
    elif branches := _branches(value):
        kind = "dict" if isinstance(value, dict) else type(value).__name__
        content = copy(value) if type(value) in (OrderedDict, defaultdict) else {}
        content.update({key: take(item, originals, _below(path, key)) for key, item in branches.items()})
        return kind, original, content
    return "value", original, value


def _is_code(value: Any) -> bool:
    """Any other object that can be called may keep values of its own."""
    holds_nothing = callable(value) and not hasattr(value, "__dict__") and not hasattr(value, "__slots__")
    return holds_nothing or inspect.isroutine(value) or isinstance(value, type | partial | np.ufunc)


@contextmanager
def unsavable_named(state: Mapping[str, Any], hooks: Mapping[str, Any], data: Any) -> Iterator[None]:
    """What cannot be saved is named as the program would write it, and not by its place in a checkpoint.

    `hooks` holds their state dicts, each under its class and a number. `data` is what is saved of the data.
    """
    try:
        yield
    except Unsavable as error:
        places = _places("state", state)
        for hook, saved in hooks.items():
            places += _places(f"{hook.split()[0]}.state_dict()", saved)
        places += [("a value in the data's state_dict()", value) for _, value in _places("", data)]
        same = [name for name, value in places if value is error.value]
        # `state_dict` may give copies.
        alike = [name for name, value in places if ".state_dict()" in name and _kind(value) == _kind(error.value)]
        if same or alike:
            raise UsageError(f"{(same or alike)[0]} {error.why}") from None
        raise


def _kind(value: Any) -> Any:
    return type(value), isinstance(value, np.ndarray) and value.dtype


def _places(root: str, whole: Any) -> list[tuple[str, Any]]:
    """All that it holds, by name, the outermost first."""
    places, seen = [(root, whole)], {id(whole)}
    for name, value in places:
        inside: dict[str, Any] = {}
        if isinstance(value, Mapping):
            inside = {_item(name, key): item for key, item in value.items()}
        elif hasattr(value, "state_dict") and not isinstance(value, nn.Module | type):
            inside = {f"{name}.state_dict()": value.state_dict()}
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            inside = {f"{name}.{key}": item for key, item in zip(value._fields, value, strict=True)}
        elif isinstance(value, list | tuple | deque):
            inside = {_item(name, index): item for index, item in enumerate(value)}
        elif dataclasses.is_dataclass(value) or isinstance(value, NAMESPACES):
            inside = {f"{name}.{key}": item for key, item in attributes_of(value).items()}
        for place, item in inside.items():
            if type(item) not in SCALARS and id(item) not in seen:
                seen.add(id(item))
                places.append((place, item))
    return places


def _item(name: str, key: Any) -> str:
    return f'{name}["{key}"]' if isinstance(key, str) else f"{name}[{key!r}]"


def put(saved: tuple[str, bool, Any], live: Any, name: str = "") -> Any:
    """An object that the run changed in place is changed in place again, since the program may hold it too."""
    kind, original, content = saved
    if kind in ("elsewhere", "stateful", "generator"):
        if live is None:
            raise UsageError(f"the run's state had {name}, which must be there before the loop is entered")
        if kind == "stateful":
            live.load_state_dict(content)
        elif kind == "generator":
            set_generator_state(live, content)
        return live
    if kind == "buffer":
        content = buffers.relinked(content[0], content[1], live)
    elif kind != "value":
        makes = isinstance(live, defaultdict) and live.default_factory
        have, content = _branches(live), copy(content)
        for key, item in content.items():
            own = makes() if makes and key not in have else have.get(key)
            content[key] = put(item, own, _item(name or "state", key))
        content = content if kind == "dict" else (list if kind == "list" else tuple)(content.values())
    if not name:  # in the state itself, what the program has added since stays
        return live.update(content)
    if isinstance(live, defaultdict) and type(content) is dict and not original:
        return defaultdict(live.default_factory, content)  # a factory that is code could not be saved
    return refill(live, content) if original else content


def is_setting(value: Any) -> bool:
    """Whether an entry of an optimizer's group is a number, a flag or a sequence of them."""
    if isinstance(value, list | tuple):
        return all(map(is_setting, value))
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float | str | np.generic | None)


def load_optimizer(name: str, optimizer: Optimizer, saved: dict[str, Any], added: list[list[Tensor]]) -> None:
    """Its running state, and the groups that the run added. The other groups' settings come with the schedule."""
    stored = saved.get("param_groups", [])
    if added:
        optimizer.param_groups[len(stored) - len(added) :] = [{"params": parameters} for parameters in added]
    for group, old in zip(optimizer.param_groups, stored, strict=False):
        group.update({key: old[key] for key in old.keys() - {"params"} if key not in group or not is_setting(old[key])})
    sizes = [
        [len(group["params"]) for group in groups] for groups in (saved.get("param_groups", ()), optimizer.param_groups)
    ]
    if "param_groups" in saved and sizes[0] != sizes[1]:
        raise UsageError(f"{name!r} was saved with groups of {sizes[0]} parameters, and now has groups of {sizes[1]}")
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict or saved.keys() != {"state", "param_groups"}:
        settings = [dict(group) for group in optimizer.param_groups]
        optimizer.load_state_dict(saved)
        for group, own in zip(optimizer.param_groups, settings, strict=True):
            group.update(own)
        return
    # Torch's own method would cast every tensor to its parameter's type.
    parameters = dict(enumerate(p for group in optimizer.param_groups for p in group["params"]))
    scalars_too = bool(optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))
    for key, own in saved["state"].items():
        parameter = parameters.get(key, key)
        if isinstance(parameter, Tensor):
            own = to_device_of(parameter, own, scalars_too)
        optimizer.state[parameter] = own


def to_device_of(parameter: Tensor, own: Any, scalars_too: bool = False) -> Any:
    """A parameter's optimizer state, on its device. Counts stay where they are."""

    def moved(value: Any, every: bool) -> Any:
        def move(tensor: Tensor) -> Tensor:
            tensor = sharded_like(parameter, tensor)  # first, so that no device holds more than its shard
            return tensor.to(parameter.device) if tensor.ndim or every else tensor

        return on_tensors(move, value)

    if not isinstance(own, dict):
        return moved(own, scalars_too)
    return {key: moved(value, scalars_too or (not parameter.ndim and key != "step")) for key, value in own.items()}
