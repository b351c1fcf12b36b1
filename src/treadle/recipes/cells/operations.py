"""The operations of a cell.

Those with weights begin with a ReLU in the paper. Here they take an input that is already rectified, so that all the
readers of a state share one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.recipes.cells.depthwise import Depthwise
from treadle.recipes.cells.norm import Norm
from treadle.vision.convolution import conv2d


class Operation(nn.Module):
    """Layers that end in a normalisation."""

    def __init__(self, layers: list[nn.Module], channels: int, affine: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)
        self.norm = Norm(channels, affine=affine)

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        return self.norm(self.body(x), scale)


class Halve(nn.Module):
    """Half the channels from the even pixels and half from the odd ones."""

    def __init__(self, inputs: int, outputs: int, copies: int) -> None:
        super().__init__()
        self.copies = copies
        self.even = nn.Conv2d(inputs, copies * outputs // 2, 1, 2, bias=False)
        self.odd = nn.Conv2d(inputs, copies * outputs // 2, 1, 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        shifted = F.pad(x, (-1, 0, -1, 0))  # a slice's gradient would lose the layout
        even, odd = conv2d(x, self.even.weight, 2), conv2d(shifted, self.odd.weight, 2)
        pairs = zip(even.chunk(self.copies, 1), odd.chunk(self.copies, 1), strict=True)
        return torch.cat([half for pair in pairs for half in pair], 1)


def reduction(inputs: int, outputs: int, affine: bool, copies: int = 1) -> Operation:
    """The skip connection of stride 2. Its `copies` read the same input, and lie side by side in the output."""
    return Operation([Halve(inputs, outputs, copies)], copies * outputs, affine)


def projection(inputs: int, outputs: int, affine: bool) -> Operation:
    return Operation([nn.Conv2d(inputs, outputs, 1, bias=False)], outputs, affine)


def convolution(name: str, channels: int, stride: int, affine: bool, copies: int = 1) -> Operation:
    """A convolution by its name. Its `copies` lie side by side in both the input and the output."""
    width = copies * channels

    def unit(stride: int, dilation: int) -> list[nn.Module]:
        return [
            Depthwise(width, int(name[-1]), stride, dilation),
            nn.Conv2d(width, width, 1, groups=copies, bias=False),
        ]

    layers: list[nn.Module]
    if name.startswith("dil_conv"):
        layers = unit(stride, 2)
    elif name.startswith("sep_conv"):
        layers = [*unit(stride, 1), Norm(width, affine=affine), nn.ReLU(inplace=True), *unit(1, 1)]
    else:
        layers = [
            nn.Conv2d(width, width, (1, 7), (1, stride), (0, 3), groups=copies, bias=False),
            nn.Conv2d(width, width, (7, 1), (stride, 1), (3, 0), groups=copies, bias=False),
        ]
    return Operation(layers, width, affine)


def pool(name: str, x: Tensor, stride: int) -> Tensor:
    if name == "max_pool_3x3":
        return F.max_pool2d(x, 3, stride, 1)
    return F.avg_pool2d(x, 3, stride, 1, count_include_pad=False)
