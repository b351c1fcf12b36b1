"""Colour jitter for short runs, in which COiLTRAiNE's presets hardly begin. It is one matrix for each frame."""

import torch
from torch import Tensor

from treadle.recipes.driving.augment import LUMA
from treadle.vision.constants import constant


def jittered(frames: Tensor, strength: float) -> Tensor:
    """Frames in NHWC, from 0 to 255, as floats. Up to a strength of 0.5, a red light stays red."""

    def spread(width: int) -> Tensor:
        return strength * (2 * torch.rand(len(frames), 1, width, device=frames.device) - 1)

    gain, saturation, contrast = (spread(1) + 0.3 * spread(3)).exp(), 1 + spread(1), 1 + spread(1)
    grey = constant(LUMA, frames.device).view(3, 1)
    mix = grey + saturation * (torch.eye(3, device=frames.device) - grey)
    pixels = frames.flatten(1, 2).float() @ (mix * contrast * gain)
    # Along whole rows, as torch is slow to broadcast over three channels.
    lift = (128 * (1 - contrast) * gain).to(pixels.dtype).repeat(1, 1, frames.shape[2])
    return pixels.view(*frames.shape[:2], -1).add_(lift).clamp_(0, 255).view(frames.shape)
