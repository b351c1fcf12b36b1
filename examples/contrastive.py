"""Contrastive learning with a large batch, in which every other picture is a negative, on whichever rank it is.

`torchrun --standalone --nproc-per-node 2 examples/contrastive.py` takes the same steps as one process.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import treadle
from treadle.vision import load_images

TEMPERATURE, CHUNK = 0.1, 128


def embed(tower, pixels):
    """Only one chunk's activations are held at a time. Micro-batches would hide negatives from each other."""
    chunks = [checkpoint(tower, chunk, use_reentrant=False) for chunk in (pixels.flatten(1) / 255).split(CHUNK)]
    return F.normalize(torch.cat(chunks))


def loss(model, batch):
    """The top half of each digit must pick out its own bottom half."""
    top, bottom = embed(model["top"], batch[0]), embed(model["bottom"], batch[1])
    similarity = top @ treadle.all_gather(bottom).T / TEMPERATURE
    return (similarity.logsumexp(1) - (top * bottom).sum(1) / TEMPERATURE).mean()


def recall(top, bottom):
    """Among all of the validation data, which no batch holds."""
    ahead = (top @ bottom.T > (top * bottom).sum(1, keepdim=True)).fill_diagonal_(False).sum(1)
    return {"at_1": (ahead < 1).double().mean(), "at_10": (ahead < 10).double().mean()}


def score(batch):
    return {"recall": treadle.Collect(embed(model["top"], batch[0]), embed(model["bottom"], batch[1]), then=recall)}


def tower():
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))


digits = load_images("digits")
train, valid = (pixels.flatten(1).chunk(2, 1) for pixels, _ in (digits.train, digits.test))
torch.manual_seed(0)
model = nn.ModuleDict({"top": tower(), "bottom": tower()})
run = treadle.fit(
    model,
    loss,
    train,
    valid=valid,
    score=score,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
    batch_size=512,
    epochs=20,
    validate=treadle.Every(epochs=5),
    best="max:valid/recall/at_10",
    seed=0,
    run="runs/contrastive",
)
