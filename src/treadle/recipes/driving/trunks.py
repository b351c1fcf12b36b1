"""The networks that read a picture: ResNets, which can start from ImageNet, and the small one."""

import math
import re
from itertools import pairwise
from pathlib import Path

import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from treadle import UsageError
from treadle.errors import needs_extra
from treadle.recipes.driving.pictures import SIZE
from treadle.recipes.driving.settings import Convolutions, Layers

BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.constant_(layer.bias, 0.1)
    return layer


def dense(inputs: int, layers: Layers, outputs: int | None = None) -> nn.Sequential:
    """Linear, dropout and ReLU for each layer, then a plain linear one if `outputs` is given."""
    parts = nn.Sequential()
    for (before, after), dropout in zip(pairwise([inputs, *layers.neurons]), layers.dropouts, strict=True):
        parts.extend([linear(before, after), nn.Dropout(dropout), nn.ReLU()])
    return parts if outputs is None else parts.append(linear(layers.neurons[-1], outputs))


def conv_shapes(rows: int, conv: Convolutions) -> list[tuple[int, int, int]]:
    """The channels, height and width that each convolution gives."""
    width, height, shapes = SIZE[0], rows, []
    for channels, kernel, stride in zip(conv.channels, conv.kernels, conv.strides, strict=True):
        width, height = (width - kernel) // stride + 1, (height - kernel) // stride + 1
        if height < 1:
            raise UsageError(f"the conv trunk's kernels and strides leave nothing of a picture of 200x{rows}")
        shapes.append((channels, height, width))
    return shapes


def small_trunk(inputs: int, rows: int, conv: Convolutions, layers: Layers, features: int) -> nn.Sequential:
    parts, flat = nn.Sequential(), math.prod(conv_shapes(rows, conv)[-1])
    for channels, kernel, stride, dropout in zip(conv.channels, conv.kernels, conv.strides, conv.dropouts, strict=True):
        parts.extend([nn.Conv2d(inputs, channels, kernel, stride), nn.BatchNorm2d(channels)])
        parts.extend([nn.Dropout2d(dropout), nn.ReLU(inplace=True)])
        inputs = channels
    ending = Layers([*layers.neurons[:-1], features], layers.dropouts)
    return parts.extend([nn.Flatten(), dense(flat, ending)])


def with_maps(trunk: nn.Module, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The output, and a small trunk's maps. The first is too near to the input for masks and frames to share it."""
    if not isinstance(trunk, nn.Sequential):
        return trunk(x), ()
    maps = []
    for part in trunk:
        x = part(x)
        if isinstance(part, nn.ReLU):
            maps.append(x)
    return x, tuple(maps[1:])


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, outputs // inputs), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.extend([_conv(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet(nn.Module):
    """Its parts have the names that published weights use."""

    def __init__(self, name: str, inputs: int, features: int) -> None:
        super().__init__()
        self.name = name
        self.conv1, self.bn1 = _conv(inputs, 64, 7, 2), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(max(64, width // 2), width), *(Block(width, width) for _ in range(count - 1)))
            for width, count in zip((64, 128, 256, 512), BLOCKS[name], strict=True)
        )
        self.embedding = linear(512 * 3, features)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.embedding(F.avg_pool2d(x, 2).flatten(1))

    def load_pretrained(self, source: str) -> None:
        source = f"timm/{self.name}.tv_in1k" if source == "imagenet" else source
        weights = {key: value for key, value in _read(source).items() if not key.startswith("fc.")}
        own = {key: value for key, value in self.state_dict().items() if not key.startswith("embedding.")}
        for key in sorted(own.keys() | weights.keys()):
            fits = key in own and key in weights and own[key].shape == weights[key].shape
            if not fits and not key.endswith("num_batches_tracked"):
                raise UsageError(f"the weights in {source} are not those of a {self.name}: {key} does not match")
        weights["conv1.weight"] = weights["conv1.weight"].flip(1)  # they were trained on RGB, and frames are BGR
        self.load_state_dict(weights, strict=False)


def _read(source: str) -> dict[str, Tensor]:
    path = source
    if not Path(source).is_file():
        if source.endswith(".safetensors") or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            raise UsageError(f"--pretrained {source} is neither a file nor a Hugging Face name")
        with needs_extra("hub"):
            from huggingface_hub import hf_hub_download
        try:
            path = hf_hub_download(source, "model.safetensors")
        except Exception as error:  # of the network, the hub or its cache
            reason = str(error).partition("\n")[0]
            raise UsageError(f"cannot download {source}: {reason} Give --pretrained a safetensors file") from error
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UsageError(f"{source} is not a safetensors file: {error}") from error
