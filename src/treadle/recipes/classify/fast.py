"""A small network that trains in a few epochs, on the ideas of Keller Jordan's arXiv 2404.00498."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PATCH = 2
LEAST_POOLED = 6
"""A smaller map is not halved again."""
LEAST_STRIDED = 24
"""From this side up, the first layer halves by a stride: pooling its large map costs a fifth of the whole step."""
WHITENING_FLOOR = 5e-4
LOGIT_SCALE = 3.0


class Whitening(nn.Module):
    """A frozen convolution that decorrelates patches. Each filter comes with its negative, so a ReLU loses nothing."""

    filters: Tensor

    def __init__(self, channels: int, padding: int = 1) -> None:
        super().__init__()
        self.padding = padding
        self.register_buffer("filters", torch.zeros(2 * channels * PATCH**2, channels, PATCH, PATCH))

    def fit(self, images: Tensor) -> None:
        patches = F.unfold(images.double(), PATCH, padding=self.padding).transpose(1, 2).flatten(0, 1)
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions / (variances + WHITENING_FLOOR).sqrt()).T
        self.filters.copy_(torch.cat([filters, -filters]).view(self.filters.shape))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.filters, padding=self.padding).relu_().contiguous(memory_format=torch.channels_last)


def _layer(inputs: int, outputs: int, pool: bool = False, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=int(stride == 1), bias=False)
    nn.init.dirac_(convolution.weight.data[:inputs])
    norm = nn.BatchNorm2d(outputs)
    norm.weight.requires_grad_(False)
    return nn.Sequential(convolution, nn.MaxPool2d(2) if pool else nn.Identity(), norm, nn.GELU())


class FastNet(nn.Module):
    def __init__(self, shape: tuple[int, int, int], classes: int, width: int, photo: bool = False) -> None:
        """`photo` suits larger images. Unpadded, 32 pixels end on maps of 3 and not 4, which saves a fifth."""
        super().__init__()
        self.stem = Whitening(shape[0], padding=int(not photo))
        self.layers = nn.Sequential()
        channels, side = len(self.stem.filters), min(shape[1:]) + (-1 if photo else 1)
        while photo and side >= 2 * LEAST_STRIDED:
            self.layers.append(_layer(channels, outputs := math.ceil(width / 2), stride=2))
            channels, side = outputs, (side - 1) // 2
        for stage, outputs in enumerate((width, 2 * width, 4 * width)):
            if not stage and side >= LEAST_STRIDED:
                self.layers.append(_layer(channels, outputs, stride=2))
                side = (side - 1) // 2
            else:
                pool = side >= LEAST_POOLED
                self.layers.append(_layer(channels, outputs, pool))
                side = side // 2 if pool else side
            if stage:
                self.layers.append(_layer(outputs, outputs))
            channels = outputs
        self.head = nn.Linear(channels, classes, bias=False)
        nn.init.normal_(self.head.weight)
        self._scale = LOGIT_SCALE / channels  # not read from the features, which `widths shrink` may narrow

    def forward(self, x: Tensor) -> Tensor:
        x = self.layers(self.stem(x))
        x = F.max_pool2d(x, x.shape[2:]).flatten(1)
        return self.head(x) * self._scale
