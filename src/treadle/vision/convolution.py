"""A convolution that steers clear of a fault in oneDNN."""

import torch.nn.functional as F
from torch import Tensor

AVX2_LANES = 8


def conv2d(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """With no bias, and padded by half the kernel.

    On CPUs with AVX2, training a strided 1x1 convolution of few channels in channels_last corrupts the heap.
    """
    size = weight.shape[-1]
    if size == 1 and stride > 1 and x.is_cpu and weight.shape[1] < AVX2_LANES:
        x, stride = x[:, :, ::stride, ::stride], 1
    return F.conv2d(x, weight, None, stride, size // 2)
