"""A network with its preprocessing, so that a checkpoint takes raw images."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle import vision
from treadle.recipes.classify.fast import FastNet
from treadle.recipes.classify.settings import Classify

WHITENING_PIXELS = 500_000


def new_net(settings: Classify, shape: tuple[int, int, int], classes: int) -> nn.Module:
    if settings.model == "resnet20":
        return vision.ResNet20(shape[0], classes)
    assert settings.width
    return FastNet(shape, classes, settings.width, photo=settings.model == "photo")


class Classifier(nn.Module):
    """Logits from uint8 images in NCHW."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: Classify, shape: tuple[int, int, int], net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.flip, self.crop, self.cutout = settings.flip, settings.crop or 0, settings.cutout
        self.register_buffer("mean", torch.zeros(shape[0]))
        self.register_buffer("std", torch.ones(shape[0]))

    def measure(self, images: vision.Images) -> None:
        """Set what is computed from the training images and never trained."""
        self.mean, self.std = torch.tensor(images.mean), torch.tensor(images.std)
        if isinstance(self.net, FastNet):
            x = images.train[0]
            sample = x[:: max(1, x[:, 0].numel() // WHITENING_PIXELS)]
            self.net.stem.fit(vision.normalise(sample, self.mean, self.std))

    def forward(self, images: Tensor, scale: float = 1.0) -> Tensor:
        """In training, the images are augmented, and then resized by `scale`."""
        if self.training:
            x = vision.cutout(vision.normalise(vision.crop(images, self.crop), self.mean, self.std), self.cutout)
            return self.net(
                x if scale == 1 else F.interpolate(x, [round(scale * s) for s in x.shape[2:]], mode="bilinear")
            )
        return self.through(self.net, images)

    def through(self, function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """A function of the normalised images, averaged over both sides if the model flips."""
        x = vision.normalise(images, self.mean, self.std)
        return (function(x).float() + function(x.flip(3)).float()) / 2 if self.flip else function(x).float()
