"""A ResNet that runs at any path, on the leading slices of its weights."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle import UsageError, vision
from treadle.recipes.widths.space import Convolution, Space, Widths
from treadle.vision.convolution import conv2d

Moments = dict[str, tuple[Tensor, Tensor]]
"""The mean and variance of each layer's output."""
Norm = Callable[["Layer", Tensor], Tensor]


class Layer(nn.Module):
    """A convolution, a BatchNorm for each listed path, and a scale and shift whose slices all other paths share."""

    def __init__(self, full: Convolution, fan_in: int) -> None:
        super().__init__()
        self.name, self.stride = full.name, full.stride
        self.weight = nn.Parameter(
            torch.randn(full.outputs, full.inputs, full.kernel, full.kernel) * (2 / fan_in) ** 0.5
        )
        self.scale, self.shift = nn.Parameter(torch.ones(full.outputs)), nn.Parameter(torch.zeros(full.outputs))
        self.norms = nn.ModuleDict()

    def forward(self, x: Tensor, width: int, norm: Norm) -> Tensor:
        return norm(self, conv2d(x, self.weight[:width, : x.shape[1]], self.stride))


class Slimmable(nn.Module):
    """Logits from uint8 images and a path.

    A path that is not listed has no statistics of its own. In eval mode they are first measured on `calibration`.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, space: Space, listed: Iterable[Widths] = ()) -> None:
        super().__init__()
        self.space, self.listed = space, {path: "-".join(map(str, path)) for path in listed}
        # A narrow network starts as it would if it stood alone.
        widest = tuple(map(max, zip(*self.listed, strict=True))) or space.full
        pairs = zip(space.convolutions(space.full, idle=True), space.convolutions(widest, idle=True), strict=True)
        layers = {full.name: Layer(full, used.weights // used.outputs) for full, used in pairs}
        self.layers: Any = nn.ModuleDict(layers)
        self.head = nn.Linear(space.full[-1], space.classes)
        for path, key in self.listed.items():
            for each in space.convolutions(path):
                layers[each.name].norms[key] = nn.BatchNorm2d(each.outputs)
        self.register_buffer("mean", torch.zeros(space.shape[0]))
        self.register_buffer("std", torch.ones(space.shape[0]))
        self.calibration: list[Tensor] = []
        """Batches of training images, all of one size."""
        self._measured: dict[Widths, Moments] = {}
        self.register_load_state_dict_post_hook(_forget)

    def train(self, mode: bool = True) -> Self:
        _forget(self)
        return super().train(mode)

    def forward(self, images: Tensor, path: Widths) -> Tensor:
        if path in self.listed:
            return self._run(images, path, partial(_own, self.listed[path]))
        return self._run(images, path, partial(_shared, None if self.training else self.moments(path), 0.0))

    def moments(self, path: Widths) -> Moments:
        """Averaged over the calibration batches, and kept until the mode or the weights are next set."""
        if path not in self._measured:
            if not self.calibration:
                raise UsageError("this path has no BatchNorm of its own, and the network has no images to calibrate on")
            zeros, convolutions = self.mean.new_zeros, self.space.convolutions(path)
            moments = {each.name: (zeros(each.outputs), zeros(each.outputs)) for each in convolutions}
            self.calibration = [images.to(self.mean.device) for images in self.calibration]
            with torch.no_grad():
                for count, images in enumerate(self.calibration, 1):
                    self._run(images, path, partial(_shared, moments, 1 / count))
            self._measured[path] = moments
        return self._measured[path]

    def _run(self, images: Tensor, path: Widths, norm: Norm) -> Tensor:
        x = vision.normalise(images, self.mean, self.std).to(memory_format=torch.channels_last)
        x = self.layers["stem"](x, path[0], norm)
        for block, (middle, outputs) in enumerate(zip(path[1::2], path[2::2], strict=True), 1):
            y = self.layers[f"second{block}"](self.layers[f"first{block}"](x, middle, norm).relu_(), outputs, norm)
            shortcut = self.layers[f"shortcut{block}"]
            if shortcut.stride > 1 or x.shape[1] != outputs:
                x = shortcut(x, outputs, norm)
            x = y.add_(x).relu_()
        return F.linear(x.mean((2, 3)), self.head.weight[:, : path[-1]], self.head.bias).float()

    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        """Copy another network's weights. A listed path that it did not have keeps its fresh BatchNorms."""
        self.load_state_dict({key: weights.get(key, own) for key, own in self.state_dict().items()})


def listed_in(weights: Mapping[str, Tensor]) -> list[Widths]:
    """The paths that have BatchNorms of their own in a state dict."""
    keys = {key.split(".")[3] for key in weights if key.startswith("layers.stem.norms.")}
    return sorted(tuple(map(int, key.split("-"))) for key in keys)


def _forget(network: Slimmable, *_: object) -> None:
    network._measured.clear()


def _own(key: str, layer: Layer, x: Tensor) -> Tensor:
    return layer.norms[key](x)


def _shared(moments: Moments | None, momentum: float, layer: Layer, x: Tensor) -> Tensor:
    """By the batch's own statistics, unless there are moments that are not being measured."""
    mean, variance = moments[layer.name] if moments else (None, None)
    scale, shift = layer.scale[: x.shape[1]], layer.shift[: x.shape[1]]
    return F.batch_norm(x, mean, variance, scale, shift, moments is None or momentum > 0, momentum)
