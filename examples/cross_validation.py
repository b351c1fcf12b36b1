"""Compare two widths by cross-validation, over three folds and two seeds. Finished runs are not trained again."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import nn

import treadle
from treadle.vision import load_images

WIDTHS, FOLDS, SEEDS = (8, 64), 3, 2


def loss(model, batch):
    pixels, digit = batch
    logits = model(pixels.flatten(1) / 255)
    return {"loss": F.cross_entropy(logits, digit), "accuracy": logits.argmax(1) == digit}


x, y = load_images("digits").train
runs = []
for width, fold, seed in product(WIDTHS, range(FOLDS), range(SEEDS)):
    held_out = torch.arange(len(x)) % FOLDS == fold
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    run = treadle.fit(
        model,
        loss,
        (x[~held_out], y[~held_out]),
        valid=(x[held_out], y[held_out]),
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
        batch_size=32,
        epochs=8,
        seed=seed,
        config={"width": width, "fold": fold},
        run=f"runs/cross-validation/width-{width}-fold-{fold}-seed-{seed}",
        quiet=True,
    )
    runs.append(run)

# Runs that differ only in fold or seed share a row.
table = treadle.table(runs, sort="max:valid/accuracy")
print(table)
