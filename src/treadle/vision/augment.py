"""Augmentation of whole NCHW batches on their own device. Each image gets its own draw from torch's generator."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.vision.constants import constant


def crop(images: Tensor, padding: int) -> Tensor:
    """Pad with zeros, and cut a random window of the first size."""
    if not padding:
        return images
    count = len(images)
    top, left = torch.randint(2 * padding + 1, (2, count), device=images.device)
    padded = F.pad(images, (padding,) * 4).contiguous()
    sample, channel, row, _ = padded.stride()
    # A window at every offset in memory, so that index_select copies whole rows. Indexing copies single elements.
    offsets = (count - 1) * sample + 2 * padding * (row + 1) + 1
    windows = padded.as_strided((offsets, *images.shape[1:]), (1, channel, row, 1))
    return windows.index_select(0, torch.arange(count, device=images.device) * sample + top * row + left)


def flip(images: Tensor, which: Tensor | None = None) -> Tensor:
    """Mirror, left to right, the images that `which` marks; by default a random half."""
    if which is None:
        which = torch.randint(2, (len(images),), device=images.device)
    rows = torch.arange(len(images), device=images.device) + len(images) * which
    return torch.cat((images, images.flip(3))).index_select(0, rows)


def cutout(images: Tensor, size: int, centres: Tensor | None = None) -> Tensor:
    """Zero a square around a random pixel, or around each (row, column) of `centres`. The border clips it."""
    if not size:
        return images
    outside = []
    for axis, extent in enumerate(images.shape[2:]):
        centre = torch.randint(extent, (len(images),), device=images.device) if centres is None else centres[:, axis]
        offset = torch.arange(extent, device=images.device) - centre[:, None] + size // 2
        outside.append(((offset < 0) | (offset >= size)).to(images.dtype))
    return images * torch.maximum(outside[0][:, None, :, None], outside[1][:, None, None, :])


def normalise(images: Tensor, mean: Sequence[float] | Tensor, std: Sequence[float] | Tensor) -> Tensor:
    """Float32 from uint8. `mean` and `std` are per channel, on a scale from 0 to 1."""
    centre, spread = (_per_channel(x, images.device) for x in (mean, std))
    return images.to(torch.float32, copy=True).sub_(255 * centre).mul_(1 / (255 * spread))


def _per_channel(values: Sequence[float] | Tensor, device: torch.device) -> Tensor:
    if isinstance(values, list | tuple):
        return constant(values, device).view(-1, 1, 1)
    return torch.as_tensor(values, dtype=torch.float32).to(device).view(-1, 1, 1)
