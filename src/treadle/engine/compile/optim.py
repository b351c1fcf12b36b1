"""SGD, Adam and AdamW as arithmetic that can be traced."""

from typing import Any

import torch
from torch import Tensor

from treadle.engine.update.fused import Group


def traced_step(group: Group, gradients: list[Any], numbers: Tensor, good: Tensor) -> None:
    """The step of torch's fused kernel. It changes nothing unless `good`."""
    rule, parameters, columns, steps = group
    if not parameters:
        return
    lr, decay, first, second, eps = numbers.unbind()
    # Each operator that is traced for every parameter lengthens compiling. So these are worked out once, and stored.
    lr, fresh, other = (each * good for each in (lr, 1 - first, 1 - second))
    shared = [good, lr, decay, 1 - lr * decay, 1 - fresh, fresh, 1 - other, other, eps]
    stored = torch.stack([each.to(parameters[0].dtype) for each in shared])
    taken, rate, decay, kept, beta1, fresh, beta2, other, eps = stored.unbind()
    good = taken > 0
    if steps:
        # Written with exp, a power is computed once and not for each element.
        corrections = 1 / (1 - ((torch.stack(steps).double() + 1) * numbers[2:4, None].log()).exp())
        rates, scales = torch.stack([lr * corrections[0], corrections[1]]).to(stored.dtype).unbind()
    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        if gradient is None:
            continue
        state = [column[index] for column in columns]
        gradient = torch.where(good, -gradient if rule.maximize else gradient, 0)
        gradient = gradient if rule.decoupled else gradient + decay * parameter
        if rule.adam:
            new = [state[0] + fresh * (gradient - state[0]), beta2 * state[1] + other * gradient * gradient]
            new += [torch.maximum(largest, new[1]) for largest in state[2:]]
            change = new[0] * rates[index] / ((new[-1] * scales[index]).sqrt() + eps)
            steps[index].add_(taken)
        else:
            new = [beta1 * velocity + other * gradient for velocity in state]
            change = rate * (gradient if not new else gradient + beta1 * new[0] if rule.nesterov else new[0])
        start = parameter * kept if rule.decoupled else parameter
        for tensor, value in zip((parameter, *state), (start - change, *new), strict=True):
            tensor.copy_(value)
