"""A GAN learns a ring of eight clusters: two networks and two optimizers in one `Loop`."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import treadle

NOISE, SPREAD = 8, 0.1


def network(inputs, outputs, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


def make(count, device):
    return maker(torch.randn(count, NOISE, device=device))


def critic_loss(real):
    return (F.softplus(-critic(real)) + F.softplus(critic(make(len(real), real.device)))).mean()


def maker_loss(real):
    return F.softplus(-critic(make(len(real), real.device))).mean()


torch.manual_seed(0)
angles = torch.arange(8) * math.tau / 8
centres = 2 * torch.stack([angles.cos(), angles.sin()], 1)
points = centres.repeat(1000, 1) + SPREAD * torch.randn(8000, 2)

maker, critic = network(NOISE, 2), network(2, 1)
maker_optimizer = torch.optim.Adam(maker.parameters(), lr=4e-3, betas=(0.5, 0.99))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=4e-3, betas=(0.5, 0.99))
state = {"maker": maker, "critic": critic, "maker_optimizer": maker_optimizer, "critic_optimizer": critic_optimizer}

with treadle.Loop(
    points, state=state, batch_size=128, steps=3000, schedule=treadle.Cosine(), save=500, run="runs/gan"
) as loop:
    for step in loop:
        # Each update finds gradients for its own optimizer alone, so nothing needs detaching or zeroing.
        judged = step.update(critic_optimizer, critic_loss)
        made = step.update(maker_optimizer, maker_loss)
        step.log({"critic": judged["loss"], "maker": made["loss"]})

    distance, nearest = torch.cdist(make(4000, loop.device).cpu(), centres).min(1)
    shares = nearest[distance < 3 * SPREAD].bincount(minlength=8) / 4000
    loop.record({"test/in_a_cluster": shares.sum(), "test/rarest_cluster": shares.min()})
