"""A linear layer and the mean cross-entropy of its output, with only a chunk of the logits held at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

Finish = Callable[[Tensor], Tensor]
CHUNK = {"cpu": 2**25, "cuda": 2**27}
"""Bytes of logits. Each chunk passes over the whole weight, so fewer are quicker."""
FEWEST_ROWS = 128
BLOCK = {"cpu": 2**20, "cuda": 2**27}
"""Elements in a temporary tensor. On the CPU they should stay in its cache."""


def linear_cross_entropy(hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, finish: Finish) -> Tensor:
    """`finish` works on the logits, element by element. The products are made in the type of `hidden`."""
    with torch.autocast(hidden.device.type, enabled=False):
        return LinearCrossEntropy.apply(hidden, weight, bias, targets, finish, torch.is_grad_enabled())


class LinearCrossEntropy(torch.autograd.Function):
    """The forward pass finds the gradients too, while it has the logits. In fp16 they must wait for the loss scale."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, finish: Finish, grad: bool
    ) -> Any:
        ctx.save_for_backward(hidden, weight, bias, targets)
        early = grad and hidden.dtype is not torch.float16
        wanted = ctx.needs_input_grad[:3] if early else (False,) * 3
        mean, gradients = _in_chunks(hidden, weight, bias, targets, finish, wanted, 1)
        ctx.finish, ctx.gradients = finish, gradients if early else None
        return mean

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> Any:
        hidden, weight, bias, targets = ctx.saved_tensors
        gradients, ctx.gradients = ctx.gradients, None  # autograd may then take them without a copy
        if gradients is not None:
            return *(each if each is None else each.mul_(scale) for each in gradients), None, None, None
        with torch.autocast(hidden.device.type, enabled=False):
            gradients = _in_chunks(hidden, weight, bias, targets, ctx.finish, ctx.needs_input_grad[:3], scale)[1]
        return *gradients, None, None, None


def _in_chunks(
    hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, finish: Finish, wanted: Sequence[bool], scale: Any
) -> tuple[Tensor, list[Any]]:
    """The mean loss, and `scale` times its gradients for those of the first three arguments that are `wanted`."""
    wide, device = torch.promote_types(hidden.dtype, torch.float32), hidden.device.type
    count, (classes, width) = max(1, len(hidden)), weight.shape
    of_hidden, of_weight, of_bias = gradients = [
        torch.zeros_like(each, dtype=wide) if wants else None
        for each, wants in zip((hidden, weight, bias), wanted, strict=True)
    ]
    weight, total = weight.to(hidden.dtype), hidden.new_zeros((), dtype=wide)
    bias = bias if bias is None else bias.to(hidden.dtype)
    for rows in _slices(len(hidden), max(FEWEST_ROWS, CHUNK[device] // (classes * hidden.itemsize))):
        logits = F.linear(hidden[rows], weight, bias)
        for block in _slices(len(logits), BLOCK[device] // classes):
            with torch.set_grad_enabled(any(wanted)):
                some = logits[block].detach().requires_grad_(any(wanted))
                loss = F.cross_entropy(finish(some).to(wide), targets[rows][block], reduction="sum")
            total += loss.detach()
            if any(wanted):  # from here on `logits` holds their gradient
                logits[block] = torch.autograd.grad(loss, some, torch.ones_like(loss) * scale / count)[0]
        if of_hidden is not None:
            of_hidden[rows] = logits @ weight
        if of_weight is not None:
            for block in _slices(classes, BLOCK[device] // width):
                of_weight[block] += logits[:, block].T @ hidden[rows]
        if of_bias is not None:
            of_bias += logits.sum(0)
    return total / count, gradients


def _slices(length: int, most: int) -> list[slice]:
    """The fewest of about equal size."""
    parts = -(-length // max(1, most))
    return [slice(length * index // parts, length * (index + 1) // parts) for index in range(parts)]
