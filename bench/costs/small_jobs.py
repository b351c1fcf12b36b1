"""Small jobs as people run them, each in torch and in JAX: a table, a differential equation and text."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VISCOSITY = 0.01 / torch.pi
CONTEXT, WIDTH, HEADS = 16, 32, 2


@dataclass(frozen=True)
class Job:
    model: Callable[[], nn.Module]
    loss: Callable[[Any, Any], Any]
    data: Callable[[Path], tuple[Tensor, ...]]
    batch_size: int


def tabular_net() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.1)]

    return nn.Sequential(*stage(64, 64), *stage(64, 32), nn.Linear(32, 10))


def digits(_: Path) -> tuple[Tensor, Tensor]:
    """The UCI table of 1,797 handwritten digits, with 64 columns."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


def classify(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def physics_net() -> nn.Module:
    hidden = [layer for _ in range(2) for layer in (nn.Linear(32, 32), nn.Tanh())]
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), *hidden, nn.Linear(32, 1))


def collocation(_: Path) -> tuple[Tensor]:
    """Points (x, t) in [-1, 1] by [0, 1]."""
    points = torch.rand(16_384, 2, generator=torch.Generator().manual_seed(0))
    return (points * torch.tensor([2.0, 1.0]) - torch.tensor([1.0, 0.0]),)


def burgers(model: nn.Module, batch: Any) -> Tensor:
    """The residual of Burgers' equation. The form of `u` meets the initial and boundary values."""
    points = batch[0].requires_grad_()
    x, t = points.unbind(1)
    u = t * (1 - x * x) * model(points)[:, 0] - torch.sin(torch.pi * x)
    u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].unbind(1)
    u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
    return (u_t + u * u_x - VISCOSITY * u_xx).square().mean()


class Characters(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(128, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.layers, self.head = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(WIDTH, 128)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.layers(self.letters(text) + self.places, self.mask, is_causal=True))


def windows(text: Path) -> tuple[Tensor, Tensor]:
    rows = torch.tensor(list(text.read_bytes())).clamp(max=127).unfold(0, CONTEXT + 1, CONTEXT)
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def next_letter(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


JOBS = {
    "tabular": Job(tabular_net, classify, digits, 64),
    "physics": Job(physics_net, burgers, collocation, 128),
    "transformer": Job(Characters, next_letter, windows, 8),
}
