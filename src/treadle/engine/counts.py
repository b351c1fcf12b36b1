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


SCALING = _functions("mul", "div", "truediv", "neg", "mean", "sum", "squeeze", "view", "reshape", "contiguous", "item")
SCALING |= _functions("to", "type", "float", "double", "half", "bfloat16", "cpu", "clone", "detach")
ADDING, MEAN, SELECTING = _functions("add", "sub"), _functions("mean"), _functions("getitem", "masked_select")
SCALING_NODES = {"MulBackward0", "MulBackward1", "DivBackward0", "DivBackward1", "ToCopyBackward0", "CloneBackward0"}
UNKNOWN_COUNT = (
    "some targets are ignored or weighted, and this loss is not one mean that cross_entropy or nll_loss returned, so "
    "its batches cannot be joined. Return treadle.Mean(loss * n, n), with n what the loss is a mean over, such as "
    "(labels != -100).sum(); for a causal language model count labels[:, 1:], and with class weights use "
    "weight[labels].sum()"
)


class Origin(NamedTuple):
    """What is known of a value that comes from `cross_entropy` or `nll_loss`."""

    target: Any
    count: Any
    """The denominator of a mean. None for any other value."""
    uneven: Any
    """Whether targets were ignored or weighted."""
    exact: bool
    """Whether it is that mean times a constant or, without a count, still has an element for each target."""


class Counts(TorchFunctionMode):
    """Inside it, follows the results of those two functions through whatever is done to them."""

    def __init__(self) -> None:
        super().__init__()
        self._active = False
        self._origins: dict[Any, Origin] = {}
        self._traced: list[tuple[Any, Origin]] = []  # tensors as keys would make the user's own graphs compile again
        self.targets: list[Tensor | None] = []
        """Of each call. None where it has weights, or an `ignore_index` of its own."""
        self.trusted_library = False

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
                self._follow(function, given, origins, result)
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
            count, uneven = _number((weight[target * kept] * kept).sum(dtype=wide)), True
        self._note(result, Origin(target, count if is_mean else None, uneven, is_mean or result.ndim > 0))

    def _follow(self, function: Any, given: list[Tensor], origins: list[Origin], result: Any) -> None:
        first, count, exact, uneven = origins[0], None, False, False
        for origin in origins:
            uneven = uneven | origin.uneven
        leads, single = self._find(given[0]) is not None, getattr(result, "ndim", 0) == 0
        if first.count is None:
            exact = all(origin.exact and origin.count is None for origin in origins)
            if exact and single and function in MEAN:
                count = given[0].numel()
            else:
                selects = function in SELECTING
                exact = exact and not single and (selects or any(each.numel() == result.numel() for each in given))
        elif single and function in SCALING and len(origins) == 1:
            count, exact = first.count, first.exact
        elif single and function in ADDING and leads and len(given) == 2:
            # A sum that starts from 0, as one over the samples does, is none of these.
            same = all(origin.target is first.target and origin.count is not None for origin in origins)
            exact = (
                same and all(origin.exact for origin in origins) and (len(origins) == 2 or not given[1].requires_grad)
            )
            if not exact and _called_by_transformers():  # a router's or a second head's loss goes with the main one
                same = exact = self.trusted_library = True
            count = first.count if same else None
        self._note(result, Origin(first.target, count, uneven, exact))

    def denominators(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """For those of the values that are such a mean, perhaps with a penalty added."""
        found = {name: self._find(value) for name, value in values.items() if isinstance(value, (Tensor, float))}
        return {name: origin.count for name, origin in found.items() if origin is not None and origin.count is not None}

    def of_loss(self, loss: Tensor, batch: Any) -> tuple[Any, Any]:
        """A 0-d loss's count, or None for the samples; and whether to doubt that, which may be on the device."""
        if (origin := self._find(loss)) is not None:
            return (origin.count, False) if origin.exact and origin.count is not None else (None, origin.uneven)
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        return None, isinstance(labels, Tensor) and _number((labels == IGNORE_INDEX).any())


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
        self._last = Counts(), batch, samples
        return self._last[0]


def _has_only_labels(batch: Any, samples: int | None) -> bool:
    """Whether its whole numbers are all classes of samples, and none is to be ignored. No device is asked."""
    for tensor in tensors_in(batch):
        if not tensor.is_floating_point():
            is_labels = samples and tensor.shape == (samples,) and tensor.is_cpu and tensor.dtype is torch.int64
            if not is_labels or min(tensor.tolist()) < 0:
                return False
    return True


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
    return value.item() if value.is_cpu and not torch.compiler.is_compiling() else value


def _called_by_transformers() -> bool:
    if torch.compiler.is_compiling():
        return False
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith((__name__, "torch.")):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith("transformers."))
