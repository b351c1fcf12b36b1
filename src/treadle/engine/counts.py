"""What a loss's means are means over. `cross_entropy` and `nll_loss` divide by their targets, not by the samples."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle._torch import eager
from treadle.trees import tensors_in

IGNORE_INDEX = -100
UNFLATTEN = Tensor.unflatten
ARGUMENTS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")


def _functions(*names: str) -> set[Any]:
    """Each in all its spellings. A graph can be traced through a look-up of a function, but not of its name."""
    spellings = [form.format(name) for name in names for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")]
    found = [getattr(owner, spelling, None) for owner in (torch, Tensor) for spelling in spellings]
    return {function for function in found if callable(function)}


DIVIDING, ADDING, STACKING = _functions("div", "truediv"), _functions("add", "sub"), _functions("stack")
AVERAGING, SUMMING, SELECTING = _functions("mean"), _functions("sum"), _functions("getitem", "masked_select")
MULTIPLYING = _functions("mul")
SCALING = _functions("mul", "neg", "squeeze", "view", "reshape", "contiguous", "clone", "detach", "item", "to", "type")
SCALING |= _functions("float", "double", "half", "bfloat16", "cpu") | DIVIDING | AVERAGING | SUMMING
SCALING_NODES = {"MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1", "ToCopyBackward0", "CloneBackward0"}
UNKNOWN_COUNT = (
    "targets are ignored, weighted or of varying number, and this loss is no single mean over them, so "
    "its batches cannot be joined. Return treadle.Mean(loss * n, n), with n what the loss is a mean over, such as "
    "(labels != -100).sum(); for a causal language model count labels[:, 1:], and with class weights use "
    "weight[labels].sum()"
)


# What a value is to the targets: one element for each, their sum, their mean times a constant, that mean with other
# terms added, the same from a sum that could as well have run over the samples, means over other targets too, or other.
EACH, TOTAL, MEAN, MIXED, LISTED, SEVERAL, OTHER = range(7)


class Origin(NamedTuple):
    """What is known of a value that comes from `cross_entropy` or `nll_loss`."""

    kind: int
    target: Tensor
    uneven: Any
    """Whether targets were ignored or weighted."""
    count: Any = None
    """The mean's denominator."""


class Counts(TorchFunctionMode):
    """Inside it, follows the results of those two functions through whatever is done to them."""

    def __init__(self, samples: int | None = None) -> None:
        super().__init__()
        self._samples, self._active = samples, False
        self._origins: dict[Any, Origin] = {}
        self._traced: list[tuple[Any, Origin]] = []  # tensors as keys would make the user's own graphs compile again
        self.targets: list[Tensor | None] = []
        """Of each call. None where it has weights, or an `ignore_index` of its own."""
        self.eager_only = False
        """Whether a count rests on what a graph cannot see."""
        self.has_routers_loss = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is UNFLATTEN and torch.compiler.is_compiling():
            function = torch.unflatten  # under a mode, Dynamo cannot trace the method
        result = function(*args, **kwargs) if kwargs else function(*args)
        if function is F.cross_entropy or function is F.nll_loss:
            self._begin(result, {**dict(zip(ARGUMENTS, args, strict=False)), **(kwargs or {})})
        elif self._active and args and isinstance(result, (Tensor, float)):
            given = [
                each for each in (args[0] if isinstance(args[0], (list, tuple)) else args) if torch.is_tensor(each)
            ]
            if origins := [origin for origin in map(self._find, given) if origin is not None]:
                self._note(result, self._follow(function, args, given, origins, result))
        return result

    def _note(self, value: Any, origin: Origin) -> None:
        self._active = True
        if torch.compiler.is_compiling():
            self._traced.append((value, origin))
        else:
            self._origins[value] = origin

    def _find(self, value: Any) -> Origin | None:
        if not torch.compiler.is_compiling() and value in self._origins:
            return self._origins[value]
        for traced, origin in self._traced[::-1]:
            if traced is value:
                return origin
        return None

    def _begin(self, result: Tensor, call: dict[str, Any]) -> None:
        target, weight, ignored = call["target"], call.get("weight"), call.get("ignore_index", IGNORE_INDEX)
        self.targets.append(target if weight is None and ignored == IGNORE_INDEX else None)
        count: Any
        if target.is_floating_point():  # probabilities
            count, uneven = target.numel() // max(1, target.shape[min(1, target.ndim - 1)]), False
        else:
            kept = target != ignored
            count = _number(kept.sum())
            uneven = count != target.numel()
        is_mean = call.get("reduction", "mean") == "mean" and call.get("size_average") is not False and not result.ndim
        if is_mean and weight is not None and not target.is_floating_point():
            wide = torch.promote_types(weight.dtype, torch.float32)
            count, uneven = _number((weight[target.long() * kept] * kept).sum(dtype=wide)), True
        self._note(result, Origin(MEAN if is_mean else EACH if result.ndim else TOTAL, target, uneven, count))

    def _follow(self, function: Any, args: Any, given: list[Tensor], origins: list[Origin], result: Any) -> Origin:
        first, uneven, kinds = origins[0], False, [origin.kind for origin in origins]
        for origin in origins:
            uneven = uneven | origin.uneven
        kind, count, single = OTHER, first.count, getattr(result, "ndim", 0) == 0
        leads = torch.is_tensor(args[0]) and self._find(args[0]) is not None
        if max(kinds) == EACH and single:
            kind = MEAN if function in AVERAGING else TOTAL if function in SUMMING else OTHER
            count = count if kind == TOTAL and given[0].numel() else given[0].numel()
        elif max(kinds) == EACH:
            kind = EACH if function in SELECTING or any(each.numel() == result.numel() for each in given) else OTHER
            if function in MULTIPLYING and len(given) == 2 and len(origins) == 1:  # by a mask, which may leave nothing
                count = count * _number(given[self._find(given[0]) is not None].any())
        elif kinds == [TOTAL] and function in DIVIDING and leads and len(args) == 2 and _is_count(args[1]):
            divisor = _number(args[1]) if torch.is_tensor(args[1]) else args[1]
            kind, count = MEAN, divisor * ((divisor != 1) | (count != 0))  # with no target, a 1 only avoids 0 / 0
        elif len(kinds) == 1 and single and function in SCALING:
            kind = first.kind
        elif min(kinds) >= MEAN:
            if not all(self._is_same(origin, first) for origin in origins):
                kind = max(SEVERAL, *kinds)
            elif function in STACKING or (single and function in ADDING and not (leads and len(given) == 2)):
                kind = max(LISTED, *kinds)
            elif single and function in ADDING:
                is_constant = len(origins) == 2 or not given[1].requires_grad
                kind = max(MEAN if is_constant or self._is_routers_loss() else MIXED, *kinds)
        return Origin(kind, first.target, uneven, count)

    def _is_same(self, one: Origin, other: Origin) -> bool:
        """Whether two means are over the same targets, though perhaps through two views of them."""
        if one.target is other.target or torch.compiler.is_compiling():
            return one.target is other.target
        same = [(each.data_ptr(), each.numel()) for each in (one.target, other.target)]
        self.eager_only |= same[0] == same[1]
        return same[0] == same[1]

    def _is_routers_loss(self) -> bool:
        """What a Transformers model itself adds to its loss goes with that."""
        frame: Any = None if torch.compiler.is_compiling() else sys._getframe()
        while frame and frame.f_globals.get("__name__", "").startswith((__name__, "torch.")):
            frame = frame.f_back
        self.eager_only |= (inside := bool(frame and frame.f_globals.get("__name__", "").startswith("transformers.")))
        self.has_routers_loss |= inside
        return inside

    def denominators(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """For scores and logs: of the values that are such a mean, perhaps with other terms added."""
        found = {name: self._find(value) for name, value in values.items() if isinstance(value, (Tensor, float))}
        kinds = (MEAN, MIXED) if self._samples == 1 else (MEAN, MIXED, LISTED)
        return {name: origin.count for name, origin in found.items() if origin is not None and origin.kind in kinds}

    def of_loss(self, loss: Tensor, batch: Any) -> tuple[Any, Any]:
        """A 0-d loss's count, or None for the samples; and whether to doubt that, which may be on the device."""
        if (origin := self._find(loss)) is not None:
            return (origin.count, False) if origin.kind == MEAN else (None, origin.uneven)
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        return None, isinstance(labels, Tensor) and _number((labels == IGNORE_INDEX).any())

    def targets_per_sample(self, loss: Any) -> float | None:
        """For a loss that is weighed by its samples, though it has a mean over targets in it."""
        origin = self._find(loss) if isinstance(loss, Tensor) else None
        if origin is None or not self._samples or origin.kind not in (MIXED, LISTED, SEVERAL):
            return None
        each_sample = origin.kind != MIXED and len(self.targets) % self._samples == 0  # has a call of its own
        return None if each_sample else origin.target.numel() / self._samples


def _is_count(divisor: Any) -> bool:
    return type(divisor) is int or (torch.is_tensor(divisor) and not divisor.ndim and not divisor.requires_grad)


class Watcher:
    """Which of a row of batches need `Counts`, which costs a small classifier a third of its time.

    The first always does. Others do not while the batches hold labels alone, and those were the last one's targets.
    """

    def __init__(self) -> None:
        self._last: tuple[Counts, Any, int | None] | None = None
        self._by_sample = False

    def counts_for(self, batch: Any, samples: int | None) -> Counts | None:
        if self._last:
            counts, earlier, size = self._last
            labels = {id(tensor) for tensor in tensors_in(earlier) if tensor.shape == (size,)}
            self._by_sample, self._last = all(id(target) in labels for target in counts.targets), None
        if self._by_sample and _has_only_labels(batch, samples):
            return None
        self._last = Counts(samples), batch, samples
        return self._last[0]


def _has_only_labels(batch: Any, samples: int | None) -> bool:
    """Whether it holds nothing that could be a mask, and no label that is to be ignored. No device is asked."""
    for tensor in tensors_in(batch):
        if tensor.ndim == 1 or not tensor.is_floating_point():
            is_labels = samples and tensor.shape == (samples,) and tensor.is_cpu and tensor.dtype is torch.int64
            if not is_labels or min(tensor.tolist()) < 0:
                return False
    return True


def denominators_in_graph(values: Mapping[str, Any]) -> dict[str, Any]:
    """With those of the values that are a detached copy of another."""
    found = {}
    for name, value in values.items():
        if getattr(value, "grad_fn", None) is not None and (count := denominator_in_graph(value)) is not None:
            found[name] = count
    for name, value in values.items() if found else ():
        if name not in found and getattr(value, "ndim", 0) == 0:
            for original in [key for key in found if _is_copy(value, values[key])][:1]:
                found[name] = found[original]
    return found


def _is_copy(value: Any, mean: Tensor) -> bool:
    if type(value) is float:
        return mean.is_cpu and value == mean.item()
    return type(value) is Tensor and value.data_ptr() == mean.data_ptr()


def denominator_in_graph(value: Any) -> Any:
    """As `Counts.denominators`, from a value's autograd graph: at no cost to the forward pass, and only for logging."""
    node, count, others = getattr(value, "grad_fn", None), None, []
    while node is not None and (count := eager.nll_denominator(node)) is None:
        name, inputs = node.name(), [following for following, _ in node.next_functions]
        if name == "AddBackward0" and None not in inputs:
            others.append(inputs[1])
        elif name not in SCALING_NODES:
            return None
        node = inputs[0] or inputs[-1]
    return None if count is None or any(map(_is_nll, others)) else _number(count)


def _is_nll(node: Any) -> bool:
    while node is not None and node.name() in SCALING_NODES:
        node = next((following for following, _ in node.next_functions if following is not None), None)
    return node is not None and eager.nll_denominator(node) is not None


@contextmanager
def paused_in_encoders(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Under a function mode, torch's encoder leaves its fast path for eval, which gives other values at padding."""
    paused: list[Any] = []

    def pause(*_: Any) -> None:
        paused.append(mode if type(mode := eager.current_function_mode()) is Counts else None)
        if paused[-1]:
            mode.__exit__(None, None, None)

    def resume(*_: Any) -> None:
        if mode := paused.pop():
            mode.__enter__()

    with ExitStack() as exits:
        for part in {part for module in modules for part in module.modules() if type(part) is nn.TransformerEncoder}:
            exits.enter_context(part.register_forward_pre_hook(pause))
            exits.enter_context(part.register_forward_hook(resume, always_call=True))
        yield


def _number(value: Tensor) -> Any:
    """Python's own where reading it is free."""
    if torch.compiler.is_compiling() or not value.is_cpu:
        return value
    try:
        return value.item()
    except RuntimeError:  # inside vmap, whose results are not followed out of it
        return 0
