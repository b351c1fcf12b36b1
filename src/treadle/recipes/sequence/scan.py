"""The linear recurrence h' = a h + b over a whole segment, in O(log steps) rounds and O(steps) work.

It only multiplies and adds. With `a` in [0, 1] nothing can overflow or cancel, as sums of logarithms would.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def _from_zero(a: Tensor, b: Tensor) -> Tensor:
    """Pairs of steps make a recurrence of half the length, whose states give those in between."""
    h, steps = torch.empty_like(b), len(b)
    h[0] = b[0]
    if steps > 1:
        h[1::2] = _from_zero(a[1::2] * a[:-1:2], b[1::2].addcmul(a[1::2], b[:-1:2]))
        h[2::2] = b[2::2].addcmul(a[2::2], h[1:-1:2])
    return h


class Scan(torch.autograd.Function):
    """The states after each step, for `a` and `b` with steps first. The carried `start` gets no gradient."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, start: Tensor) -> Tensor:
        h = _from_zero(a, torch.cat([b[:1].addcmul(a[0], start), b[1:]]))
        ctx.save_for_backward(a, h, start)
        return h

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_h: Tensor) -> tuple[Tensor, Tensor, None]:
        a, h, start = ctx.saved_tensors
        of_b = _from_zero(a.flip(0).roll(1, 0), of_h.flip(0)).flip(0)  # the same recurrence, backwards in time
        return of_b * torch.cat([start[None], h[:-1]]), of_b, None
