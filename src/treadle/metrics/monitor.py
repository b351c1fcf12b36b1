"""Independent windows on any value of a step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.linalg import vector_norm

from treadle.errors import UsageError, whole_number
from treadle.metrics.aggregates import Aggregate, Last
from treadle.metrics.functions import Functions
from treadle.metrics.host_queue import HostQueue
from treadle.metrics.triggers import Alarm
from treadle.metrics.values import join_values
from treadle.metrics.window import Gather, Window, plain
from treadle.nested import flattened
from treadle.trees import gathered, on_tensors

GRADIENT_NORM = "gradient_norm"
_ABSENT = object()


@dataclass(frozen=True)
class Watch:
    """A named value for a monitor.

    `of` is the name of one of the step's values (by default, `name`), or a function of the step, which is called
    before the update and whose latest result is written. `scheme` turns the value into an aggregate, as `Max` does.
    A parameter's `.grad`, read by the function, is that of the same step, before clipping.
    """

    name: str
    of: str | Callable[[Any], Any] | None = None
    scheme: Callable[[Any], Aggregate] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.of, type) or not (isinstance(self.of, str | None) or callable(self.of)):
            raise UsageError(
                f"Watch({self.name!r}) takes a name or a function of the step, then scheme=, not {self.of!r}"
            )
        if not (self.scheme is None or callable(self.scheme)):
            raise UsageError(f"a scheme is an aggregate such as treadle.Max, not {self.scheme!r}")
        if self.of is None:
            object.__setattr__(self, "of", self.name)

    @property
    def by_key(self) -> bool:
        """Whether each item of a dict is a value of its own. A scheme that is a function takes the dict whole."""
        return self.scheme is None or isinstance(self.scheme, type)


def GradientNorm(optimizer: str | None = None, name: str = GRADIENT_NORM, scheme: Any = None) -> Watch:
    """The gradient's norm before clipping. Among several optimizers, give one's name in the state."""
    return Watch(name, GRADIENT_NORM if optimizer is None else f"{GRADIENT_NORM}/{optimizer}", scheme)


def ParameterNorm(module: torch.nn.Module, name: str = "parameter_norm", scheme: Any = None) -> Watch:
    """The norm of a module's parameters before the update."""
    parameters = list(module.parameters()) if isinstance(module, torch.nn.Module) else []
    if not parameters:
        raise UsageError(f"ParameterNorm needs a module that has parameters, not this {type(module).__name__}")
    return Watch(name, _Norm(parameters), scheme)


class _Norm:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._plain = all(type(parameter) is torch.nn.Parameter for parameter in parameters)

    def __call__(self, step: Any) -> torch.Tensor:
        # Sorting tensors by device would take longer than their norms.
        if self._plain and all(parameter.is_cpu for parameter in self._parameters):
            return vector_norm(torch.stack([vector_norm(parameter) for parameter in self._parameters]))
        return gathered(torch.nn.utils.get_total_norm(self._parameters))


class Quantity:
    """A value with an aggregation of your own. Its attributes are saved with the run."""

    name: str = ""
    requires: Sequence[str | Watch] = ()

    def __init__(self, name: str | None = None, requires: Sequence[str | Watch] | None = None) -> None:
        self.name = self.name if name is None else name
        self.requires = self.requires if requires is None else requires

    def initialize(self) -> None:
        """Start a new window. Called before training and after each write."""

    def aggregate(self, *required: np.ndarray) -> None:
        """Take in one step's required values."""
        raise NotImplementedError

    def result(self) -> Any:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "requires" and not callable(value)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Monitor:
    """A hook that writes its values as `prefix/name_suffix` whenever `when` fires (by default, when the run logs).

    It looks only at the steps whose number is a multiple of `sample_every`.
    """

    def __init__(
        self,
        values: Iterable[str | Watch | Quantity],
        when: Any = ...,
        *,
        prefix: str = "",
        suffix: str = "",
        sample_every: int = 1,
    ) -> None:
        self.sample_every = whole_number("sample_every", sample_every, 1)
        listed = _listed(values)
        self.quantities = [item for item in listed if isinstance(item, Quantity)]
        self.watches = [_as_watch(item) for item in listed if not isinstance(item, Quantity)]
        if prefix in ("valid", "validator", "time"):
            raise UsageError(f"the prefix {prefix!r} belongs to the run's own records: choose another")
        self.prefix, self.suffix, self.when = prefix, suffix, when
        names = [item.name for item in self.watches] + [item.name for item in self.quantities]
        for name in names:
            if not name or not isinstance(name, str) or names.count(name) > 1:
                raise UsageError(f"each of a monitor's values needs a name of its own, but they are {names}")
        self.names = [self._full(name) for name in names]
        self._required = [[_as_watch(item) for item in _listed(quantity.requires)] for quantity in self.quantities]
        every = [*self.watches, *(watch for watches in self._required for watch in watches)]
        self._functions = list(dict.fromkeys(watch.of for watch in every if callable(watch.of)))
        self._norms = {watch.of for watch in every if isinstance(watch.of, str) and watch.of.startswith(GRADIENT_NORM)}
        self.needs_gradient_norm = bool(self._norms)
        self.may_draw = not all(isinstance(function, _Norm) for function in self._functions)
        """Whether `before_step` runs code that could draw random numbers."""
        self.begin(None)

    def begin(self, default: Any, gather: Gather | None = None, dry_run: bool = False) -> None:
        """Start afresh, as a run does. A dry run is too short to wait for a sampled step."""
        self.due = Alarm(default if self.when is ... else self.when)
        self._gather, self._period = gather, 1 if dry_run else self.sample_every
        self.functions = Functions(self._functions, [each for each in self._functions if isinstance(each, _Norm)])
        self._unseen = {watch.name for watch in self.watches}
        self._offered: list[str] = []
        self._window = Window()
        self.clear()

    def clear(self) -> None:
        self._steps = 0
        self._window.clear()
        self._queue = HostQueue()
        self._fed: set[str] = set()
        for quantity in self.quantities:
            quantity.initialize()

    def before_step(self, step: Any) -> None:
        if step.number % self._period == 0:
            self.functions.before_step(step)

    def after_step(self, step: Any) -> None:
        if step.number % self._period:
            return
        self.functions.after_step(step)
        self._steps += 1
        if self._steps == 1:
            self._check_names(step)
        aggregates = []  # only the host can tell whether one is empty, so a scheme gets its value there
        for index, watch in enumerate(self.watches):
            if (value := self._value(watch, step)) is _ABSENT:
                self._offered = list(step.values)
                continue
            self._unseen.discard(watch.name)
            count = 1 if step.samples is None and watch.of in self._norms else step.count_of(value)
            if watch.scheme is not None and isinstance(value, Aggregate):
                aggregates.append((index, value, count))
            else:
                self._observe(watch, watch.name, value, count)
        required = [[self._own_share(watch, step) for watch in watches] for watches in self._required]
        if aggregates or required:
            self._queue.put((aggregates, required))
            ready = self._queue.arrived()
            self._receive(min(self._gather(ready)) if self._gather and required else ready)

    def _observe(self, watch: Watch, name: str, value: Any, count: Any) -> None:
        if value is None:
            return
        if isinstance(value, dict) and watch.by_key:
            for full, part in flattened({name: value}, "/").items():
                self._observe(watch, full, part, count)
            return
        if watch.scheme is not None:
            value = watch.scheme(value)
        elif callable(watch.of) and not isinstance(value, Aggregate):
            value = Last(value)
        # A rank with no samples in this step must still replace its latest value, or the stale one could win.
        self._window.add(name, value, 1 if type(value) is Last else count, self._steps)

    def _receive(self, steps: int | None = None) -> None:
        """Take in what needed the host. From an accelerator it comes a few steps late, and in order."""
        for aggregates, required in self._queue.take(steps):
            for index, value, count in aggregates:
                watch = self.watches[index]
                self._observe(watch, watch.name, value.value, count)
            for quantity, watches, shares in zip(self.quantities, self._required, required, strict=True):
                values = [self._whole(watch, *share) for watch, share in zip(watches, shares, strict=True)]
                values = [value.value if isinstance(value, Aggregate) else value for value in values]
                if all(value is not None for value in values):
                    quantity.aggregate(*map(_as_array, values))
                    self._fed.add(quantity.name)

    def read(self, gather: Gather | None) -> dict[str, Any]:
        """The window's record. An empty window has none."""
        if not self._steps:
            return {}
        if self._unseen:
            raise _missing(min(self._unseen), self._offered)
        self._receive()
        row = self._window.read(gather)
        row |= flattened({each.name: plain(each.result()) for each in self.quantities if each.name in self._fed}, "/")
        return {self._full(name): value for name, value in row.items()}

    def state_dict(self) -> dict[str, Any]:
        self._receive()
        quantities = {quantity.name: quantity.state_dict() for quantity in self.quantities}
        seen = [watch.name for watch in self.watches if watch.name not in self._unseen]
        progress = {"steps": self._steps, "seen": seen, "fed": sorted(self._fed), "late": list(self.functions.late)}
        return progress | {"window": self._window.state_dict(self._gather), "quantities": quantities}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self._fed = state["steps"], set(state["fed"])
        self.functions.late = list(state.get("late", ()))
        self._window.absorb(state["window"])
        self._unseen -= set(state["seen"])
        for quantity in self.quantities:
            if quantity.name in state["quantities"]:
                quantity.load_state_dict(state["quantities"][quantity.name])

    def _check_names(self, step: Any) -> None:
        norms = [name for name in step.values if name.startswith(GRADIENT_NORM)]
        if GRADIENT_NORM in self._norms and len(owners := [n.partition("/")[2] for n in norms if "/" in n]) > 1:
            raise UsageError(f"GradientNorm needs the name of one of the optimizers {owners}")
        if self.prefix == "train":  # the two might not share a row until the run's very end
            logged = {f"train/{name}" for name in (*step.values, "lr") if name not in norms}
            if taken := logged.intersection(self.names):
                raise written_twice(min(taken))

    def _value(self, watch: Watch, step: Any) -> Any:
        """None is no observation, as a gradient's norm is after an fp16 overflow."""
        return self.functions.values[watch.of] if callable(watch.of) else step.values.get(watch.of, _ABSENT)

    def _own_share(self, watch: Watch, step: Any) -> tuple[Any, Any]:
        if (value := self._value(watch, step)) is _ABSENT:
            raise _missing(watch.name, list(step.values))
        return value, step.count_of(value)

    def _whole(self, watch: Watch, value: Any, count: Any) -> Any:
        """A requirement as one process would have it, with all ranks' samples."""
        if self._gather is None or callable(watch.of) or watch.of in self._norms:
            return value
        sent = value.of(on_tensors(torch.Tensor.cpu, value.parts)) if isinstance(value, Aggregate) else value
        shares = self._gather((sent, count))
        whole = join_values(watch.name, [share for share in shares if share[1] != 0] or [(sent, 1)])
        return whole.of(whole.parts, value.then) if isinstance(value, Aggregate) else whole

    def _full(self, name: str) -> str:
        return (f"{self.prefix}/" if self.prefix else "") + name + (f"_{self.suffix}" if self.suffix else "")


def check_apart(monitors: Sequence[Monitor]) -> None:
    names = [name for monitor in monitors for name in monitor.names]
    for name in names:
        if names.count(name) > 1 or name in ("step", "epoch"):
            raise written_twice(name)
    quantities = [id(quantity) for monitor in monitors for quantity in monitor.quantities]
    if len(set(quantities)) < len(quantities):
        raise UsageError("a Quantity belongs to one monitor: make one for each")


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | Watch | Quantity) else list(items)


def _as_watch(item: Any) -> Watch:
    if isinstance(item, str):
        return Watch(item)
    if not isinstance(item, Watch):
        raise UsageError(f"a monitor takes names, Watch and Quantity objects, not {item!r}")
    return item


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).cpu().numpy()
    return np.array(value)


def written_twice(name: str) -> UsageError:
    return UsageError(f"{name!r} would be written twice: give a monitor another prefix or suffix")


def _missing(name: str, offered: list[str]) -> UsageError:
    return UsageError(f"a monitor needs {name!r}, but the step's values are {offered}")
