"""Calls of the loss, and of torch's functions inside it as a `TorchFunctionMode` sees them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import treadle

Loss = Callable[[Any, Any], Any]
LAYERS = {"linear", *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3))}


@dataclass
class Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        """The same for `add`, `add_` and `__add__`."""
        name = getattr(self.function, "__name__", "")
        return getattr(self.function.__self__, "__name__", name) if name == "__get__" else name.strip("_")  # type: ignore[attr-defined]

    def get(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.arguments[position] if position < len(self.arguments) else self.keywords.get(keyword, default)

    @property
    def input(self) -> Any:
        return self.get(0, "input", self.keywords.get("tensors"))

    def run(self) -> Any:
        return self.function(*self.arguments, **self.keywords)

    def run_on(self, x: Tensor) -> Any:
        """With another first argument."""
        return self.function(x, *self.arguments[1:], **{k: v for k, v in self.keywords.items() if k != "input"})


class Intercepted(TorchFunctionMode):
    """Hands each call to a function, which must run it."""

    def __init__(self, handle: Callable[[Call], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(Call(func, args, kwargs or {}))


def mean_loss(values: Any) -> Tensor:
    """From what a loss returns."""
    value = values.get("loss") if isinstance(values, Mapping) else values
    if isinstance(value, treadle.Mean):
        total, count = value.parts
        value = total / torch.as_tensor(count).clamp(min=1e-12)
    if not isinstance(value, Tensor):
        wrong = type(value).__name__
        raise treadle.UsageError(f'the loss must return a tensor, or a dict with "loss" in it, not {wrong}')
    return value.mean()


def names_by_id(model: nn.Module) -> dict[int, str]:
    """A tensor that has several names goes by its first."""
    return {id(tensor): name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}


def channel_axis(call: Call) -> int:
    """In the input and the output of one of `LAYERS`."""
    return call.input.ndim - (call.get(1, "weight").ndim - 1)
