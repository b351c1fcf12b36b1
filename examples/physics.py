"""A physics-informed net solves a damped spring from its equation alone: no data, float64 and L-BFGS."""

import torch
from torch import nn

import treadle

DAMPING, FREQUENCY = 1.0, 10.0


def position(model, t):
    """Whatever the net says, this starts at 1 and at rest."""
    return 1 + t**2 * model(t)


def rate(x, t):
    return torch.autograd.grad(x.sum(), t, create_graph=True)[0]


def loss(model, _):
    """How far x'' + 2dx' + w²x is from zero, over the first second."""
    t = torch.linspace(0, 1, 64, dtype=torch.float64, requires_grad=True)[:, None]
    x = position(model, t)
    speed = rate(x, t)
    return (rate(speed, t) + 2 * DAMPING * speed + FREQUENCY**2 * x).square().mean()


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)).double()
optimizer = torch.optim.LBFGS(model.parameters(), history_size=50, line_search_fn="strong_wolfe")
config = {"damping": DAMPING, "frequency": FREQUENCY}  # so that the run cannot continue with another spring
treadle.fit(model, loss, optimizer=optimizer, steps=50, save=10, config=config, device="cpu", run="runs/physics")

times = torch.linspace(0, 1, 6, dtype=torch.float64)[:, None]
for t, x in zip(times, treadle.predict(model, position, times), strict=True):
    print(f"x({t.item():.1f}) = {x.item():+.5f}")
