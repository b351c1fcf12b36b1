"""A language model's head that gives logits only if the model wants more of them than their cross-entropy."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.hf.cross_entropy import linear_cross_entropy
from treadle.hf.lazy import Lazy

Step = Callable[[Tensor], Tensor]
Layer = tuple[Tensor, Any, torch.dtype]
"""The weight, the bias, and the type that their product is made in."""
FEW = 2**23  # so few logits are quicker in one piece, unless many have no label
ELEMENTWISE = {Tensor.mul, Tensor.div, Tensor.add, Tensor.tanh, torch.tanh, Tensor.float, Tensor.contiguous}
RESHAPING = {Tensor.view, Tensor.reshape}
PLAIN = {"size_average": None, "reduce": None, "reduction": "mean", "label_smoothing": 0.0}


def hooks(model: Any, labels: Tensor) -> list[Any]:
    """Functions that each register one."""
    are_few = labels.is_cpu and labels.numel() * model.config.get_text_config().vocab_size < FEW
    if are_few and (labels != -100).sum() > 0.8 * labels.numel():
        return []
    head = model.get_output_embeddings()
    layers = head.modules() if isinstance(head, nn.Module) else ()  # PEFT may have wrapped it
    return [partial(layer.register_forward_pre_hook, _defer) for layer in layers if type(layer) is nn.Linear]


def _defer(layer: nn.Linear, args: Any) -> Any:
    if len(args) != 1 or type(args[0]) is not Tensor or args[0].ndim < 2 or type(layer.weight) is not nn.Parameter:
        return None
    hidden = Hidden.shaped(args[0].shape, args[0].dtype, args[0].device)
    hidden.states = args[0]
    return hidden


class Hidden(Lazy):
    """The head's input, from which the head makes `Logits`."""

    states: Tensor

    def make(self) -> Tensor:
        return self.states

    def shortcut(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is not F.linear or len(args) != 3:
            return NotImplemented
        _, weight, bias = args
        with torch.no_grad():
            dtype = F.linear(self.states.flatten(0, -2)[:0], weight[:0]).dtype  # as autocast has it
        return Logits.of(self.states, (weight, bias, dtype), (), weight.new_empty(0, len(weight), dtype=dtype))


class Logits(Lazy):
    hidden: Tensor
    layer: Layer
    steps: tuple[Step, ...]
    """What the model has done to each logit since, such as scaling and capping."""
    empty: Tensor
    """No rows of them, which tells their type."""

    @classmethod
    def of(cls, hidden: Tensor, layer: Layer, steps: tuple[Step, ...], empty: Tensor) -> "Logits":
        self = cls.shaped((*hidden.shape[:-1], empty.shape[-1]), empty.dtype, empty.device)
        self.hidden, self.layer, self.steps, self.empty = hidden, layer, steps, empty
        return self

    def make(self) -> Tensor:
        weight, bias, dtype = self.layer
        bias = bias if bias is None else bias.to(dtype)
        return _after(self.steps, F.linear(self.hidden.to(dtype), weight.to(dtype), bias))

    def shortcut(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not args or args[0] is not self:
            return NotImplemented
        rest = args[1:]
        if function in ELEMENTWISE and not kwargs and all(map(_is_same_for_all_rows, rest)):
            steps = (*self.steps, lambda logits: function(logits, *rest))
            return self.of(self.hidden, self.layer, steps, steps[-1](self.empty))
        if function in RESHAPING and not kwargs and rest == (-1, self.shape[-1]):
            return self.of(self.hidden.flatten(0, -2), self.layer, self.steps, self.empty)
        is_plain_mean = function is F.cross_entropy and kwargs.get("weight") is None and kwargs | PLAIN == kwargs
        if is_plain_mean and self.ndim == 2 and rest[0].shape == self.shape[:1]:
            return self._cross_entropy(rest[0], kwargs["ignore_index"])
        return NotImplemented

    def _cross_entropy(self, targets: Tensor, ignored: int) -> Tensor:
        kept = targets != ignored
        rows = kept.nonzero()[:, 0]
        weight, bias, dtype = self.layer
        hidden = self.hidden.index_select(0, rows).to(dtype)
        mean = linear_cross_entropy(hidden, weight, bias, targets[rows], partial(_after, self.steps))
        # The same value, from the operator whose count the engine reads. With no label it is NaN, as the model's is.
        return F.nll_loss(-mean.expand(len(targets), 1), torch.where(kept, 0, -100))


def _after(steps: tuple[Step, ...], logits: Tensor) -> Tensor:
    for step in steps:
        logits = step(logits)
    return logits


def _is_same_for_all_rows(value: Any) -> bool:
    if type(value) is Tensor:
        return not value.requires_grad and value.shape[:-1] in ((), (1,))
    return type(value) in (int, float)
