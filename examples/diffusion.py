"""A diffusion model that draws the digit it is asked for. `treadle report runs/diffusion` shows it learning."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import treadle
from treadle.vision import load_images


class Denoiser(nn.Module):
    """An image and its noise are mixed by an angle, from 0 to π/2. This predicts the mixture's velocity."""

    def __init__(self, width=256):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64 + 1 + 10, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 64)
        )

    def forward(self, mixed, angle, digit):
        return self.layers(torch.cat([mixed, angle, F.one_hot(digit, 10)], 1))


def loss(model, batch):
    pixels, digit = batch
    image = pixels.flatten(1) / 127.5 - 1
    noise, angle = torch.randn_like(image), torch.rand_like(image[:, :1]) * math.pi / 2
    mixed, velocity = angle.cos() * image + angle.sin() * noise, angle.cos() * noise - angle.sin() * image
    return F.mse_loss(model(mixed, angle, digit), velocity)


def draw(model, digit, turns=20):
    """Turn pure noise back to an image, a little at a time."""
    mixed, turn = torch.randn(len(digit), 64, device=digit.device), math.pi / 2 / turns
    for left in range(turns, 0, -1):
        angle = torch.full_like(mixed[:, :1], left * turn)
        mixed = math.cos(turn) * mixed - math.sin(turn) * model(mixed, angle, digit)
    return (mixed.view(-1, 1, 8, 8).clamp(-1, 1) + 1) / 2


def score(batch):
    """Validation sees the averaged weights, and draws the same noise every time."""
    ten_of_each = torch.arange(10, device=batch[1].device).repeat(10)
    return {"loss": loss(model, batch), "drawn": treadle.Image(draw(model, ten_of_each))}


torch.manual_seed(0)
digits, model = load_images("digits"), Denoiser()
run = treadle.fit(
    model,
    loss,
    digits.train,
    valid=digits.valid,
    score=score,
    optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3),
    average=0.99,
    batch_size=144,
    steps=2000,
    validate=250,
    run="runs/diffusion",
)
