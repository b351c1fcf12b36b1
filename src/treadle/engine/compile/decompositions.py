"""Products as plain sums, which the compiler makes into loops. For small ones, a call to a library costs more.

Each function stands in for the ATen operator of its name, or gives `NotImplemented` to leave that as it is.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle._torch.inductor_cpu import force_stride_order

aten = torch.ops.aten
LANES = 16
FEWEST_IN_BLOCKS, MOST_PRODUCTS = 1 << 15, 1 << 18
MOST_IN_CONVOLUTION = 1 << 20  # its library takes some 50 µs to get ready for each call


def _stored(tensor: Tensor) -> Tensor:
    """In memory and in the usual order, so that it is computed once, and vectors run along its last axis."""
    return force_stride_order(tensor, torch.empty(tensor.shape, device="meta").stride())


def mm(a: Tensor, b: Tensor, blocks: int = 1) -> Any:
    """`blocks` of rows share one loop, where their sums need not wait for each other. Each lengthens compiling."""
    if a.dtype != torch.float32 or not 0 < a.numel() * b.shape[-1] <= MOST_PRODUCTS:
        return NotImplemented
    a = _stored(a.mT).mT if a.stride(-1) != 1 else _stored(a)
    width = b.shape[-1]
    b = _stored(F.pad(b, (0, -width % LANES if width > 2 else 0)))  # a part of a vector is slower than a whole one
    blocks = blocks if a.shape[-2] % blocks == 0 and a.numel() * width >= FEWEST_IN_BLOCKS else 1
    rows = [(part.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2) for part in (a.chunk(blocks, -2) if blocks > 1 else [a])]
    return (torch.cat(rows, -2) if blocks > 1 else rows[0])[..., :width].contiguous()  # as a later `view` expects


def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """Even beside a library's product, the bias is cheaper in the loop that comes next."""
    return a @ b + bias if a.dtype == torch.float32 and beta == alpha == 1 else NotImplemented


def _is_small(x: Tensor, weight: Tensor, settings: Any) -> bool:
    stride, padding, dilation, transposed, _, groups = settings
    plain = x.ndim == 4 and x.dtype == torch.float32 and {*stride, *dilation, groups} == {1} and not transposed
    plain = plain and len(padding) == 2 and padding[0] < weight.shape[2] and padding[1] < weight.shape[3]
    return plain and 0 < x.numel() * weight[:, 0].numel() <= MOST_IN_CONVOLUTION


def _windows(x: Tensor, kernel: Any, padding: Any) -> Tensor:
    """By sample, output channel (just one), input channel, the kernel's row and column, and the output's."""
    padded = _stored(F.pad(x, (padding[1], padding[1], padding[0], padding[0])))
    return padded.unfold(2, kernel[0], 1).unfold(3, kernel[1], 1).permute(0, 1, 4, 5, 2, 3).unsqueeze(1)


def _convolved(x: Tensor, weight: Tensor, padding: Any) -> Tensor:
    return (_windows(x, weight.shape[2:], padding) * _stored(weight)[..., None, None]).sum((2, 3, 4))


def convolution(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Any:
    if not _is_small(x, weight, settings):
        return NotImplemented
    return _convolved(x, weight, padding=settings[1]) + (0 if bias is None else bias[:, None, None])


def convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> Any:
    padding, wanted = settings[1], settings[-1]
    if not _is_small(x, weight, settings[:-1]):
        return NotImplemented
    gradient, kernel = _stored(gradient), weight.shape[2:]
    rest = [size - 1 - own for size, own in zip(kernel, padding, strict=True)]
    found = (
        _convolved(gradient, weight.flip(2, 3).transpose(0, 1), rest),
        (_windows(x, kernel, padding) * gradient[:, :, None, None, None]).sum((0, 5, 6)),
        gradient.sum((0, 2, 3)),
    )
    return tuple(each if needed else None for each, needed in zip(found, wanted, strict=True))


LOOPS = {
    aten.mm.default: mm,
    aten.bmm.default: mm,
    aten.addmm.default: addmm,
    aten.convolution.default: convolution,
    aten.convolution_backward.default: convolution_backward,
}
IN_BLOCKS = {aten.mm.default: partial(mm, blocks=4)}
