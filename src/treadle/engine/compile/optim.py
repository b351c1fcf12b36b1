"""SGD, Adam and AdamW as arithmetic that can be traced."""

from typing import Any

import torch
from torch import Tensor

from treadle.engine.update.fused import Group


def traced_step(group: Group, gradients: list[Any], numbers: Tensor, good: Tensor) -> None:
    """The step of torch's fused kernel. It changes nothing unless `good`."""
    rule, parameters, columns, steps = group
    lr, decay, first, second, eps = numbers.unbind()
    if steps:
        # Written with exp, a power is computed once and not for each element.
        corrections = 1 / (1 - ((torch.stack(steps).double() + 1) * numbers[2:4, None].log()).exp())
    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        if gradient is None:
            continue
        state = [column[index] for column in columns]
        gradient = -gradient if rule.maximize else gradient
        start = parameter * (1 - lr * decay) if rule.decoupled else parameter
        gradient = gradient if rule.decoupled else gradient + decay * parameter
        if rule.adam:
            new = [
                state[0] + (1 - first) * (gradient - state[0]),
                second * state[1] + (1 - second) * gradient * gradient,
            ]
            new += [torch.maximum(largest, new[1]) for largest in state[2:]]
            change = new[0] * (lr * corrections[0, index]) / ((new[-1] * corrections[1, index]).sqrt() + eps)
        else:
            new = [first * velocity + (1 - second) * gradient for velocity in state]
            change = lr * (gradient if not new else gradient + first * new[0] if rule.nesterov else new[0])
        for tensor, value in zip((parameter, *state), (start - change, *new), strict=True):
            tensor.copy_(torch.where(good, value, tensor))
        if steps:
            steps[index].add_(good)
