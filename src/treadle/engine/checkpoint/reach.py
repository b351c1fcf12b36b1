"""All that some code can reach: the user's functions by source, libraries' by name, and the values that they read."""

import dataclasses
import inspect
import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from treadle._torch.eager import hooks_of, uncompiled
from treadle.data.functions import named, nested
from treadle.engine.checkpoint.plain_values import PLACEMENT, compared_form, is_plain, sampled_form
from treadle.engine.checkpoint.source import Code, code_of, is_library, returns_a_value
from treadle.engine.checkpoint.text import concealed_key, short_hash
from treadle.engine.containers import own_attributes

MOST_BRANCHES = 256
MOST_FUNCTIONS = 2000
IMPLICIT = ("forward", "__call__", "__getitem__", "__getitems__", "__iter__", "backward", "setup_context", "train")
"""These are called without being named."""
IN_SHAPES = {"in_features", "out_features", "in_channels", "out_channels", "num_features"}
"""A lazy module has yet to choose them."""
NO_SETTINGS = {
    *("training", "inplace", "gradient_checkpointing", "use_cache", "generation_config", "inference_mode"),
    *("transformers_version", "peft_version", "architectures", "auto_mapping", "dtype", "torch_dtype", "revision"),
    *("epochs", "steps", "log", "save", "validate", "keep", "compile", "allow"),
}
"""They are compared only where the user's code names them."""
COPY = "a copy of the first weights"
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Reach:
    """`facts` are JSON values by the path to them, such as "loss.args.weight".

    An attribute of an object is followed once any of the code that was reached reads an attribute of that name.
    """

    def __init__(self, skip: Iterable[Any] = (), weights: Iterable[str] = ()) -> None:
        """`skip` is what a checkpoint puts back, and `weights` are the sampled forms of the state's."""
        self.facts: dict[str, Any] = {}
        self.functions: dict[FunctionType, str] = {}
        self.written: set[str] = set()
        """The names that the code assigns to."""
        self.module_attributes: set[str] = set()
        self.hooks: list[str] = []
        """The places where a hook or another `forward` alters what a module computes."""
        self.noise: set[str] = set()
        """The tensors that may have been drawn at random."""
        self.replaced: Mapping[FunctionType, Code | None] = {}
        self.unset: set[str] = set()
        """Variables that are passed over."""
        self.reads_data = True
        """Whether arrays, dicts and lists of values count. A dataset's are compared by its source."""
        self._skip = {id(each) for each in skip}
        self._weights = set(weights)
        self._seen: dict[int, Any] = {}
        self._names = set(IMPLICIT)
        self._variables: set[str] = set()
        self._classes: Counter[str] = Counter()
        self._queue: deque[tuple[str, Any]] = deque()
        self._unnamed: defaultdict[Any, list[tuple[str, Any]]] = defaultdict(list)
        self._dicts: list[tuple[str, Mapping[Any, Any]]] = []
        self._holders: set[str] = set()

    def add(self, path: str, value: Any) -> None:
        self._queue.append((path, value))
        self._finish()

    def add_code(self, key: str, code: Code, variables: Mapping[str, Any]) -> None:
        self._code(key, key.partition(".")[0], code, variables)
        self._finish()

    def is_written(self, key: str) -> bool:
        return not self.written.isdisjoint(key.split(".")[-2:])

    def _finish(self) -> None:
        while self._queue or self._dicts:
            if self._queue:
                with suppress(Exception):  # an object that raises when it is looked at must not end the run
                    self._visit(*self._queue.popleft())
                continue
            path, items = self._dicts.pop()
            if self._names.isdisjoint(items):  # so its keys are computed
                if (name := path.rpartition(".")[2]) in self._names or name in self._variables:
                    self._set(f"{path}.keys", set(items))
                self._take(path, items)
            else:  # `get` may have given a default
                read = self._names.intersection(items)
                self._set(f"{path}.keys", {name for name in read if not PLACEMENT.search(name)})
        for key in filter(self.is_written, self._holders):  # caches and logs
            self.facts.pop(key, None)

    def _set(self, key: str, value: Any) -> None:
        if isinstance(value, list | set | None):
            self._holders.add(key)
        if (form := compared_form(value, key.rpartition(".")[2])) is not None:
            self.facts[key] = form
        if form and isinstance(value, Tensor):
            self._tensor(key, value, form)

    def _tensor(self, key: str, tensor: Tensor, form: str) -> None:
        first = tensor.detach().flatten()[:64].tolist() if tensor.is_floating_point() else []
        varies = bool(first) and min(first) < max(first)
        self.facts[key] = COPY if varies and sampled_form(tensor) in self._weights else form
        if varies and min(first) < 0:
            self.noise.add(key)

    def _offer(self, path: str, members: Mapping[Any, Any]) -> None:
        """Follow those members that are named, now or later."""
        for name, value in list(members.items()):
            (self._queue if name in self._names else self._unnamed[name]).append((_below(path, name), value))

    def _take(self, path: str, members: Mapping[Any, Any]) -> None:
        """Follow all members, since code that is not read may use any of them."""
        for name, value in list(members.items()):
            if is_plain(name) and name not in NO_SETTINGS and not str(name).startswith("_"):
                self._queue.append((_below(path, name), value))
            elif name != "training":
                self._offer(path, {name: value})

    def _visit(self, path: str, value: Any) -> None:
        key = path if "." in path else f"{path}.code"
        if id(value) in self._skip or (not callable(value) and PLACEMENT.search(path.rpartition(".")[2])):
            return
        if not self.reads_data and self._is_data(path, value):
            return
        if is_plain(value) or isinstance(value, Tensor | np.ndarray):
            self._set(key, value)
        elif isinstance(value, FunctionType | staticmethod | classmethod) or _is_wrapper(value):
            self._function(path, key, value)
        elif isinstance(value, MethodType):
            self._queue += [(path, value.__func__), (f"{path}.self", value.__self__)]
        elif isinstance(value, property | cached_property):
            self._queue.append((path, value.fget if isinstance(value, property) else value.func))
        elif isinstance(value, partial):
            self._queue += [(path, value.func), *((f"{path}.{name}", each) for name, each in value.keywords.items())]
            self._take(path, {f"argument{index + 1}": each for index, each in enumerate(value.args)})
        elif inspect.isroutine(value) or isinstance(value, np.ufunc):
            self.facts[key] = getattr(value, "__name__", type(value).__name__)
        elif isinstance(value, nn.Module):
            self._module(path, uncompiled(value))
        elif isinstance(value, type):
            self.facts[key] = value.__name__
            self._class(path, value, constructed=not dataclasses.is_dataclass(value))
        elif self._is_new(value):
            self._object(path, key, value)

    def _is_data(self, path: str, value: Any) -> bool:
        """Whether it is a dataset's folder, or rows that its source compares. That does not see global arrays."""
        if isinstance(value, Tensor | np.ndarray):
            return path.rpartition(".")[2] not in self._variables
        if isinstance(value, str):
            return os.path.isdir(value)
        return isinstance(value, dict | set) or (isinstance(value, list) and not (value and callable(value[0])))

    def _is_new(self, value: Any) -> bool:
        new = id(value) not in self._seen
        self._seen[id(value)] = value
        return new

    def _function(self, path: str, key: str, function: Any) -> None:
        while _is_wrapper(function):
            function = function.__wrapped__
        if not isinstance(function, FunctionType):
            self._queue.append((path, function))
        elif is_library(function.__globals__.get("__name__")):
            self.facts[key] = function.__name__
        elif function in self.functions:
            again = self.replaced.get(function) or code_of(function.__code__)
            self.facts[key] = f"the same as {self.functions[function]}" if path.startswith("score") else again.stored
        elif len(self.functions) < MOST_FUNCTIONS:
            self.functions[function] = path
            code = self.replaced.get(function) or code_of(function.__code__)
            self._code(key, path, code, named(function))
            parameters = reversed(function.__code__.co_varnames[: function.__code__.co_argcount])
            defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
            defaults |= function.__kwdefaults__ or {}
            self._queue += [(f"{path}.{name}", value) for name, value in defaults.items()]

    def _code(self, key: str, path: str, code: Code, variables: Mapping[str, Any]) -> None:
        self.facts[key] = code.stored
        self._variables.update(code.variables)
        self.written.update(() if key.endswith(".__init__") else code.written)
        for name in code.names:
            self._names.add(name)
            self._queue += self._unnamed.pop(name, ())
        read = [name for name in code.variables if name in variables and name not in self.unset]
        self._queue += [(f"{path}.{name}", variables[name]) for name in read]
        self._queue += [(f"{path}.{name}", sys.modules[name]) for name in code.imports if name in sys.modules]

    def _class(self, path: str, kind: type, constructed: bool) -> None:
        for base in kind.__mro__:
            if not is_library(base.__module__) and self._is_new(base):
                self._classes[base.__name__] += 1  # two files may each have a `Block`
                primes = "'" * (self._classes[base.__name__] - 1)
                place, members = f"{path.partition('.')[0]}.{base.__name__}{primes}", dict(vars(base))
                if (init := members.pop("__init__", None)) and constructed:
                    self._queue.append((f"{place}.__init__", init))
                defaults = getattr(base, "__dataclass_fields__", ())  # each instance has its own
                self._offer(place, {name: value for name, value in members.items() if name not in defaults})

    def _module(self, path: str, module: nn.Module) -> None:
        kind: Any = type(module)
        if any(base.__name__ == "FSDPModule" for base in kind.__bases__):
            kind = kind.__bases__[-1]
        kind = getattr(kind, "cls_to_become", None) or kind
        if "." in path and id(module) in self._seen and not path.startswith("model."):
            return
        self.facts[path if "." in path else f"{path}.class"] = kind.__name__
        if not self._is_new(module):
            return
        self._class(path, kind, constructed=True)
        attributes, children, own = (
            own_attributes(module),
            dict(module.named_children()),
            not is_library(kind.__module__),
        )
        if isinstance(module, nn.Sequential | nn.ModuleList) and len(module) > len(children):  # a layer is used twice
            children = {str(index): child for index, child in enumerate(module)}
        if isinstance(module, CONTAINERS):
            self.facts[f"{path}.children"] = ", ".join(children)
        self._queue += [(f"{path}.{name}", child) for name, child in children.items()]
        self.module_attributes.update(f"{path}.{name}" for name in attributes)
        # A library's tensors are caches, or follow from the weights.
        taken = attributes.keys() & _read_by_library(kind) if own else attributes.keys()
        taken = {name for name in taken - IN_SHAPES - {"forward"} if not isinstance(attributes[name], Tensor)}
        self._take(path, {name: each for name, each in attributes.items() if name in taken})
        offered = attributes.keys() - {*taken, *IN_SHAPES, "forward"} if own else ()
        self._offer(path, {name: each for name, each in attributes.items() if name in offered})
        # A metric keeps its sums there, and a place that the code assigns to may hold an earlier run's module.
        is_fixed = not hasattr(module, "reset") and self.written.isdisjoint(path.split(".")[1:])
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if is_fixed and id(tensor) not in self._skip and (form := sampled_form(tensor)):
                self._tensor(f"{path}.{name}", tensor, form)
        if kind.__name__.endswith("Loss") and not own:
            self.facts.setdefault(f"{path}.weight", "None")
            self.facts.setdefault(f"{path}.pos_weight", "None")
        self._hooks(path, module)

    def _hooks(self, path: str, module: nn.Module) -> None:
        forward = inspect.unwrap(vars(module).get("forward", type(module).forward))  # as `torch.compile` wraps it
        is_replaced = getattr(forward, "__func__", forward) is not inspect.unwrap(type(module).forward)
        found = {"forward": forward} if is_replaced else {}
        for hook in hooks_of(module):
            inner = getattr(hook, "func", hook)
            code = getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__code__", None)
            if code and not is_library(getattr(inner, "__module__", None)) and returns_a_value(code):
                found[f"hook{len(found) + 1}"] = hook
        self.hooks += [f"{path}.{name}" for name in found]
        self._queue += [(f"{path}.{name}", each) for name, each in found.items()]

    def _object(self, path: str, key: str, value: Any) -> None:
        kind = type(value)
        if isinstance(value, ModuleType):
            if not is_library(value.__name__):
                self._offer(path, vars(value))
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            self._mapping(path, dict(zip(value._fields, value, strict=True)))
        elif isinstance(value, list | tuple):
            self._set(f"{path}.length", [len(value)])
            self._take(path, dict(enumerate(value if len(value) <= MOST_BRANCHES else ())))
        elif isinstance(value, dict) or (isinstance(value, Mapping) and kind.__name__.endswith(("Config", "proxy"))):
            self._mapping(path, value)
        elif isinstance(value, Sequence) and kind.__name__.endswith("Config"):  # OmegaConf's
            self._queue.append((path, list(value)))
        elif not isinstance(value, Optimizer | LRScheduler) and not kind.__module__.startswith("treadle."):
            self._attributes(path, key, value)
        self._class(path, kind, constructed=False)

    def _attributes(self, path: str, key: str, value: Any) -> None:
        kind = type(value)
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:1] != "_"]
        attributes = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        attributes |= getattr(value, "__dict__", {})
        dicts = {name: each for name, each in attributes.items() if isinstance(each, dict)}
        if callable(value):
            self.facts[key] = kind.__name__
        if hasattr(kind, "__getattr__"):  # it may answer from a dict, as `wandb.config` and a PyG graph do
            for each in (each for each in attributes.values() if isinstance(each, Mapping)):
                self._offer(path, each if len(each) <= MOST_BRANCHES else {})
        if any(base.__name__.endswith("Config") and is_library(base.__module__) for base in kind.__mro__):
            self._take(path, attributes)
        elif callable(value) and is_library(kind.__module__):
            self._take(path, {name: each for name, each in attributes.items() if name not in dicts})
        else:
            self._offer(path, attributes)

    def _mapping(self, path: str, mapping: Mapping[Any, Any]) -> None:
        if len(mapping) <= MOST_BRANCHES:
            items = {name: mapping[name] for name in mapping if is_plain(name)}
            self._offer(path, items)
            self._dicts.append((path, items))
        elif is_plain(pairs := list(mapping.items())):
            self._set(path, [f"{len(pairs)} items", short_hash(sorted(map(repr, pairs)))])


def _below(path: str, name: Any) -> str:
    return f"{path}.{concealed_key(name)}"


@cache
def _read_by_library(kind: type) -> set[str]:
    """The attributes that a module's methods name, of those that it inherits from a library."""
    bases = [base for base in kind.__mro__ if is_library(base.__module__) and base is not nn.Module]
    methods = [inspect.unwrap(each) for base in bases for each in vars(base).values() if isinstance(each, FunctionType)]
    return {name for each in methods for code in nested(each.__code__) for name in code.co_names}


def _is_wrapper(value: Any) -> bool:
    """Such as a static method, or what `torch.no_grad()` and `torch.compile` make of a function."""
    if isinstance(value, staticmethod | classmethod):
        return True
    origin = value.__globals__.get("__name__") if isinstance(value, FunctionType) else type(value).__module__
    wraps = not isinstance(value, MethodType | type) and "__wrapped__" in getattr(value, "__dict__", ())
    return wraps and is_library(origin)
