"""The two networks that `bench.recipes.shrink` narrows, written as a user would."""

from torch import nn


def layer(inputs, outputs, kernel, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def head(inputs):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10)]


class Basic(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(*layer(inputs, outputs, 3, stride), nn.ReLU(), *layer(outputs, outputs, 3))
        self.shortcut = nn.Sequential(*layer(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


class Inverted(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide = 4 * inputs
        expand, depthwise = layer(inputs, wide, 1), layer(wide, wide, 3, stride, groups=wide)
        self.body = nn.Sequential(*expand, nn.ReLU6(), *depthwise, nn.ReLU6(), *layer(wide, outputs, 1))
        self.residual = stride == 1

    def forward(self, x):
        return x + self.body(x) if self.residual else self.body(x)


def blocks(kind, width):
    """Three stages of two blocks."""
    return [kind(a * width, b * width, b // a) for a, b in ((1, 1), (1, 1), (1, 2), (2, 2), (2, 4), (4, 4))]


def resnet(width):
    return nn.Sequential(*layer(3, width, 3), nn.ReLU(), *blocks(Basic, width), *head(4 * width))


def mobilenet(width):
    last = layer(4 * width, 16 * width, 1)
    return nn.Sequential(*layer(3, width, 3), *blocks(Inverted, width), *last, nn.ReLU6(), *head(16 * width))


NETWORKS = {"resnet": resnet, "mobilenet": mobilenet}
