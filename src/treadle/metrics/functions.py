"""A monitor's functions of the step. Each is called before the body, unless it reads a parameter's `.grad`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from treadle.errors import UsageError
from treadle.metrics.values import frozen
from treadle.trees import walk

Function = Callable[[Any], Any]
_GRAD: Any = Tensor.grad
_WRITERS = (Tensor.backward, torch.autograd.backward, _GRAD.__set__)


class _TooEarly(BaseException):
    """Not an `Exception`, which the user's function might catch."""


class _Reading(TorchFunctionMode):
    """Answers each read of a `.grad` with `gradient_of`."""

    def __init__(self, gradient_of: Callable[[Tensor], Tensor | None], in_update: bool) -> None:
        super().__init__()
        self._gradient_of, self._in_update = gradient_of, in_update

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _GRAD.__get__:
            return self._gradient_of(args[0])
        if self._in_update and func in _WRITERS:
            raise UsageError(
                "a Watch that reads a parameter's .grad runs inside the update, so it may not call backward or "
                "zero_grad: use torch.autograd.grad for a gradient of its own"
            )
        return func(*args, **(kwargs or {}))


class Functions:
    def __init__(self, functions: list[Function], harmless: list[Function]) -> None:
        """Those that are `harmless` are known to read no gradient."""
        self._functions, self._harmless = functions, harmless
        self.optimizers: Mapping[str, Optimizer] = {}
        self.late: list[int] = []
        """The places of those that have been seen to read a gradient."""
        self.waiting: list[Function] = []
        self.values: dict[Function, Any] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}

    def before_step(self, step: Any) -> None:
        self.values, self.waiting, self._gradients = dict.fromkeys(self._functions), [], {}
        for index, function in enumerate(self._functions):
            if function in self._harmless:
                with torch.no_grad():
                    self.values[function] = function(step)
            elif index in self.late:
                self.waiting.append(function)
            elif not self._call(function, step, _Reading(self._before_body, False)):
                self.late.append(index)
                self.waiting.append(function)

    def with_gradients(self, step: Any, parameters: Iterable[Tensor]) -> None:
        """These parameters' gradients are whole, and are about to be clipped and used."""
        new = {parameter: parameter.grad for parameter in parameters if parameter not in self._gradients}
        self._gradients |= new
        to_come = self._optimized() - self._gradients.keys()

        def gradient_of(tensor: Tensor) -> Tensor | None:
            if tensor in to_come:
                raise _TooEarly
            return frozen(self._gradients.get(tensor, tensor.grad))  # so that no function can change the update

        self.waiting = [each for each in self.waiting if not self._call(each, step, _Reading(gradient_of, True))]
        kept = {parameter: frozen(gradient) for parameter, gradient in new.items() if self.waiting}
        self._gradients = self._gradients | kept if self.waiting else {}

    def after_step(self, step: Any) -> None:
        """A function that waits for an optimizer that took no turn has no value in this step."""
        if self.waiting and not self._gradients:  # the body may train without any optimizer
            self.with_gradients(step, ())
        self.waiting, self._gradients = [], {}

    def _call(self, function: Function, step: Any, reading: _Reading) -> bool:
        with suppress(_TooEarly), torch.no_grad():
            with reading:
                value = function(step)
            self.values[function] = walk(frozen, value)
            return True
        return False

    def _before_body(self, tensor: Tensor) -> Tensor | None:
        if isinstance(tensor, torch.nn.Parameter) or tensor in self._optimized():
            raise _TooEarly
        return tensor.grad

    def _optimized(self) -> set[Tensor]:
        groups = [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]
        return {parameter for group in groups for parameter in group["params"] if parameter.requires_grad}
