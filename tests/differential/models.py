"""A residual network on [rows, 4, 8] features, of layers that each stress one thing."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

LENGTH, WIDTH, CLASSES, VOCABULARY = 4, 8, 5, 12


def linear():
    return nn.Linear(WIDTH, WIDTH)


def conv(bias=True):
    return nn.Conv2d(LENGTH, LENGTH, 3, padding=1, bias=bias)


def pictures(hidden):
    return hidden.unflatten(2, (2, -1))


class OnPictures(nn.Sequential):
    def forward(self, hidden):
        return super().forward(pictures(hidden)).flatten(2)


class Viewed(nn.Sequential):
    def forward(self, hidden):
        return super().forward(pictures(hidden)).view(len(hidden), -1).view(hidden.shape)


class WrittenThroughView(nn.Sequential):
    """In channels_last the flattened tensor would be a copy, and the write would be lost."""

    writes = True

    def forward(self, hidden):
        out = super().forward(pictures(hidden))
        if self.writes:
            out.flatten(1)[:, ::3] *= -2
        return out.flatten(2)


class Lookup(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH, sparse=sparse)

    def forward(self, tokens):
        return self.table(tokens)


class Attention(nn.MultiheadAttention):
    def __init__(self):
        super().__init__(WIDTH, 2, bias=False, batch_first=True)  # a key's bias has only noise for a gradient

    def forward(self, hidden):
        return super().forward(hidden, hidden, hidden, need_weights=False)[0]


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(WIDTH, WIDTH, batch_first=True)

    def forward(self, hidden):
        return self.cell(hidden)[0]


class Checkpointed(nn.Sequential):
    def __init__(self, reentrant, on=True):
        super().__init__(linear(), nn.Tanh())
        self.reentrant, self.on = reentrant, on

    def forward(self, hidden):
        if self.on and hidden.requires_grad:
            return checkpoint(super().forward, hidden, use_reentrant=self.reentrant)
        return super().forward(hidden)


class Unused(nn.Sequential):
    def forward(self, hidden):
        return hidden


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64) / 2)

    def forward(self, hidden):
        hidden = hidden.to(self.weight.real.dtype)
        return (torch.complex(hidden, hidden.flip(2)) * self.weight).real


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, hidden):
        return self.gain * hidden


class OwnType(nn.Sequential):
    def forward(self, hidden):
        return super().forward(hidden.to(self[0].weight.dtype))


class Dropout(nn.Module):
    """Its mask is drawn on the CPU, whose generator the plain loop is given."""

    def forward(self, hidden):
        return hidden * (torch.rand(hidden.shape) > 0.3).to(hidden) if self.training else hidden


class Counter(nn.Module):
    """It fades in by a plain number that it keeps."""

    def __init__(self):
        super().__init__()
        self.passes = 0

    def forward(self, hidden):
        if self.training:
            self.passes += 1
        return hidden * (self.passes / 10)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def transposed():
    layer = linear()
    layer.weight = nn.Parameter(layer.weight.detach().T)
    return layer


LAYERS = {
    "linear": linear,
    "conv": lambda: OnPictures(conv(), nn.Tanh(), conv()),
    "conv_norm": lambda: OnPictures(conv(bias=False), nn.BatchNorm2d(LENGTH)),
    "channels_last_weight": lambda: OnPictures(conv()).to(memory_format=torch.channels_last),
    "view": lambda: Viewed(conv()),
    "write_through_view": lambda: WrittenThroughView(conv()),
    "batch_norm": lambda: nn.BatchNorm1d(LENGTH),
    "cumulative_norm": lambda: nn.BatchNorm1d(LENGTH, momentum=None),
    "layer_norm": lambda: nn.LayerNorm(WIDTH),
    "embedding": Lookup,
    "sparse_embedding": lambda: Lookup(sparse=True),
    "tied": tied,
    "attention": Attention,
    "gru": lambda: Recurrent(nn.GRU),
    "lstm": lambda: Recurrent(nn.LSTM),
    "checkpoint": lambda: Checkpointed(reentrant=False),
    "reentrant": lambda: Checkpointed(reentrant=True),
    "unused": lambda: Unused(linear()),
    "complex": Complex,
    "scalar": Scalar,
    "transposed": transposed,
    "float64_layer": lambda: OwnType(linear()).double(),
    "bfloat16_layer": lambda: OwnType(linear()).bfloat16(),
    "dropout": Dropout,
    "counter": Counter,
}


def not_yet_written():
    layer = WrittenThroughView(conv())
    layer.writes = False
    return layer


CHANGED_LAYERS = {
    "checkpoint_on": lambda: Checkpointed(reentrant=False, on=False),
    "reentrant_on": lambda: Checkpointed(reentrant=True, on=False),
    "write_on": not_yet_written,
    "new_group": linear,
    "skip_layer": linear,
}
"""The layers that changes in mid-run work on."""


class Net(nn.Module):
    def __init__(self, program):
        super().__init__()
        dtype, makers = getattr(torch, program.dtype), LAYERS | CHANGED_LAYERS
        names = [*program.layers, *(name for name, _ in program.changes if name in CHANGED_LAYERS)]
        self.stem, self.head = linear().to(dtype), nn.Linear(WIDTH, CLASSES).to(dtype)
        self.layers = nn.ModuleDict({name: makers[name]() for name in names})
        for layer in self.layers.values():
            if isinstance(layer, Complex) and dtype is torch.float64:
                layer.weight.data = layer.weight.data.cdouble()
            elif not isinstance(layer, Complex) and (dtype is torch.float64 or not isinstance(layer, OwnType)):
                layer.to(dtype)
        self.register_buffer("filled", None)
        self.skips = False

    def forward(self, features, tokens):
        hidden = self.stem(features.to(self.stem.weight.dtype))
        for name, layer in self.layers.items():
            if not (self.skips and name == "skip_layer"):
                hidden = hidden + layer(tokens if isinstance(layer, Lookup) else hidden).tanh().to(hidden.dtype)
        for shift in (self.filled, getattr(self, "added", None)):
            hidden = hidden if shift is None else hidden + shift
        return self.head(hidden)
