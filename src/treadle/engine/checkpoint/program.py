"""The user's program as a run's facts: its modules, its code and the values that the code reads."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import FrameType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from treadle.data.base import Source
from treadle.data.functions import loaded, nested
from treadle.engine.checkpoint import code
from treadle.engine.checkpoint.init import contents_of
from treadle.engine.checkpoint.loop_body import LoopBody
from treadle.engine.checkpoint.reach import Reach
from treadle.engine.checkpoint.source import bytecode_hash, code_of, is_library
from treadle.engine.checkpoint.text import short_hash
from treadle.engine.checkpoint.weights import FirstWeights
from treadle.engine.options import Options
from treadle.engine.state import State
from treadle.engine.state_io import is_buffer

LOOP, INIT = "loss.loop", "init.contents"
READS_FROM = ("dataset", "batches")

Move = tuple[str, str, str]
"""A key, its value at a run's first start, and the value that the run left."""
_moves: set[Move] = set()
_moves_in: WeakKeyDictionary[nn.Module, set[Move]] = WeakKeyDictionary()
"""The modules that this process has trained. A notebook brings them again, with what the run did to them."""


def _drawn_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """What may have been drawn at random: arrays, floats that nobody would type, and replay buffers."""
    untyped = isinstance(value, float) and len(set(repr(value))) > 6
    if untyped or isinstance(value, Tensor | np.ndarray) or is_buffer(value, depth):
        yield value
    elif depth < 4 and not isinstance(value, nn.Module | Optimizer):
        yield from (each for part in _parts(value) for each in _drawn_in(part, depth + 1))


def _parts(value: Any) -> list[Any]:
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", value)
    return list(parts.values() if isinstance(parts, dict) else parts if isinstance(parts, list | tuple) else ())


def _datasets(sources: Iterable[Any]) -> Iterator[Any]:
    """The user's datasets inside sources and subsets, and the functions that loaders and libraries' datasets apply."""
    for source in sources:
        parts = getattr(source, "__dict__", {})
        if isinstance(source, Source) and (collate := parts.get("collate")):
            yield collate
        inner = [*parts.get("sources", ()), *parts.get("datasets", ()), *(parts[k] for k in READS_FROM if k in parts)]
        if is_library(type(source).__module__):
            yield from _datasets(inner[:8])
            yield from (parts[name] for name in ("transform", "target_transform") if parts.get(name))
            if parts and not inner and not isinstance(source, Source | DataLoader):
                yield from _functions_in(source, set())
        elif hasattr(source, "__getitem__") or isinstance(source, IterableDataset):
            yield source


def _functions_in(value: Any, seen: set[int], depth: int = 0) -> Iterator[Any]:
    """Such as those given to `map` and `with_transform`."""
    if isinstance(value, FunctionType | MethodType | partial) or not is_library(type(value).__module__):
        yield from [value] if callable(value) and code.is_own(value) else []
    elif depth < 16 and id(value) not in seen and not callable(value):
        seen.add(id(value))
        if not isinstance(value, list | tuple | dict) or len(value) <= 64:
            yield from (each for part in _parts(value) for each in _functions_in(part, seen, depth + 1))


def _restored(dataset: Any) -> set[str]:
    """The attributes that a dataset is told before it is read."""
    methods = [getattr(type(dataset), name, None) for name in ("set_epoch", "load_state_dict")]
    return {name for each in methods if isinstance(each, FunctionType) for name in code_of(each.__code__).written}


class Program:
    def __init__(
        self,
        state: State,
        options: Options,
        loss: Any,
        frame: FrameType | None,
        earlier: dict[str, Any],
        sources: dict[str, list[Any]],
    ) -> None:
        """`frame` is that of the caller. `earlier` holds the facts in run.json."""
        self._state, self._options, self._loss, self._frame, self._earlier = state, options, loss, frame, earlier
        self._sources = sources
        self._body = LoopBody(frame) if frame else None
        self._init = None if options.init is None else contents_of(options.init, earlier.get(INIT))
        weights = self._weights = FirstWeights(state)
        self._reach, self.facts = self._read(self._init, weights)
        self._written = set(filter(self._reach.is_written, self.facts)) if self._reach.written else set()
        self._on_entry = dict(self.facts)
        known = [_moves_in[module] for module in state.modules.values() if module in _moves_in]
        self.same_objects = bool(known)
        moves = _moves.union(*known)
        excused = weights.excused(earlier, self.same_objects)
        if weights.are_redrawn(earlier):  # such as a GAN's fixed noise
            excused |= {key for key in self._reach.noise if key.startswith("score.")}
        for key in self.facts.keys() & earlier.keys():
            was, now = earlier[key], self.facts[key]
            drifts = self.same_objects and key in self._written and key in self._reach.module_attributes
            if was != now and (drifts or key in excused or (key, repr(was), repr(now)) in moves):
                self.facts[key] = was

    def _read(self, init: str | None, weights: FirstWeights) -> tuple[Reach, dict[str, Any]]:
        state, options = self._state, self._options
        restored = [tensor for module in state.modules.values() for tensor in (*module.parameters(), *module.buffers())]
        reach = Reach([*restored, *_drawn_in(state.values)], weights.forms.values())
        if self._body:
            reach.replaced, reach.unset = self._body.helpers, self._body.assigned
        for name, module in state.modules.items():
            reach.add("model" if name == "model" else f"model.{name}", module)
        if self._loss is not None:
            reach.add("loss", self._loss)
        if self._body and self._body.code:
            reach.add_code(LOOP, self._body.code, self._variables())
        reach.add("collate", options.collate)
        reach.facts.setdefault("collate.code", "None")
        reach.facts["model.hooks"] = reach.hooks.copy()
        facts, known = weights.facts | reach.facts, set(reach.facts)

        def add(prefix: str, path: str, *values: Any) -> None:
            """All that is first reached from here is named after it."""
            for value in values:
                reach.add(path, value)
            new = [key for key in reach.facts if key not in known]
            known.update(new)
            facts.update({f"{prefix}.{key.removeprefix(f'{path}.')}": reach.facts[key] for key in new})

        for index, optimizer in enumerate(state.optimizers.values()):
            if not is_library(type(optimizer).__module__):
                add("optimizer.code", f"optimizer{index}", optimizer, type(optimizer).step)
        if options.valid is not None:
            add("score", "score", options.score)
        reach.reads_data = False
        told = {"epoch"}
        for name, sources in self._sources.items():
            for index, dataset in enumerate(_datasets(sources)):
                add(f"{name}.code" + f".{index}" * bool(index), f"{name}{index}", dataset)
                told |= _restored(dataset)
        for key in [key for key in facts if key.startswith(("data.", "valid.")) and key.endswith(tuple(told))]:
            del facts[key]
        return reach, facts | ({INIT: init} if init else {})

    def _variables(self) -> Mapping[str, Any]:
        assert self._frame
        return self._frame.f_globals | dict(self._frame.f_locals)

    def running(self) -> set[str]:
        """The counters and averages that the code keeps: it assigns to them, and they have changed."""
        now = self._read(None, self._weights)[1] if self._written else {}
        pairs = {key: (self._on_entry[key], now.get(key)) for key in self._written}
        countdowns = {key for key, (was, now) in pairs.items() if type(was) is type(now) is int and now < was}
        return {key for key, (was, now) in pairs.items() if was != now} - countdowns

    def may_drift(self, key: str) -> bool:
        """Whether any value is right for a running one. It is not for a number that starts from a setting."""
        was, now = self._earlier.get(key), self.facts.get(key)
        return self.same_objects or type(was) not in (int, float) or (type(was) is int and 0 in (was, now))

    def close(self) -> None:
        """Remember what the run did to the user's objects."""
        init = self._options.init  # a state dict may share its tensors with the model
        init = contents_of(init, None) if isinstance(init, Mapping) else self._init
        now = self._read(init, FirstWeights(self._state))[1]
        moves = {(key, repr(was), repr(now[key])) for key, was in self.facts.items() if now.get(key, was) != was}
        own = {move for move in moves if move[0] in self._reach.module_attributes or move[0] in self._weights.facts}
        for module in self._state.modules.values():
            _moves_in.setdefault(module, set()).update(own)
        _moves.update(moves - own)
        self._frame = None

    def contradicts(self, known: Iterable[str], summary: str) -> bool:
        """Whether a Loop's loss is an edit of one that the run has used, or has taken the place of them all.

        This serves where the loop's source is not known, now or in the record. A loop may move on to another loss.
        """
        if self._frame is None or (LOOP in self.facts and LOOP in self._earlier):
            return False
        reach = Reach()
        reach.add_code(LOOP, code_of(self._frame.f_code), self._variables())
        named = [each.__code__ for each in reach.functions]
        inner = [each for outer in named for each in nested(outer)]
        used = {"<lambda>", *loaded(self._frame.f_code, "LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")}
        hashes = {bytecode_hash(each) for each in inner + [c for c in nested(self._frame.f_code) if c.co_name in used]}
        earlier = [each.split()[2:] for each in known if code.PYTHON in each]
        own, whole, *methods = summary.split()[2:]
        if code.has_edited_method([word for words in earlier for word in words], methods):
            return True
        if wholes := {words[1] for words in earlier if words[0] == own}:  # the same function, with other helpers?
            return wholes.isdisjoint([whole, *(short_hash([own, helper]) for helper in hashes)])
        return bool(earlier) and hashes.isdisjoint(words[0] for words in earlier)
