"""Whether images keep their class in a mirror, by the evidence of a quick classifier that has seen no mirror image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle import vision
from treadle.recipes.classify.linear import held_out_fits

MOST_IMAGES = 4000
SIDE, PATCH, FILTERS, GRID = 24, 5, 48, 3
PENALTY = 1e-3
MOST_LOST = 0.25
"""The share of the classifier's lead over guessing that mirror images may lose."""


def keep_class(images: vision.Images) -> bool:
    """Only if held-out images are surely recognised nearly as well in a mirror, and no single class is surely not."""
    x, labels = images.shuffled(MOST_IMAGES)
    plain, mirrored = (_features(vision.normalise(each, images.mean, images.std)) for each in (x, x.flip(3)))
    folds = list(held_out_fits(plain, labels, len(images.classes), PENALTY))
    truth = torch.cat([labels[rows] for rows, _ in folds])
    right, right_mirrored = (
        (torch.cat([head(each[rows]) for rows, head in folds]).argmax(1) == truth).float() for each in (plain, mirrored)
    )
    # For each class: how many more are right without the mirror, and the variance of that number if it is chance.
    lost, variance = (truth.bincount(each) for each in (right - right_mirrored, (right - right_mirrored).abs()))
    lead = right.sum() - truth.bincount().max()
    as_well = lost.sum() + 2 * variance.sum().sqrt() < MOST_LOST * lead
    harmed = (lost > 3 * variance.sqrt()) & (lost > MOST_LOST * truth.bincount(right))
    return bool(as_well and not harmed.any())


def _features(x: Tensor) -> Tensor:
    """Random filters, rectified and pooled over a coarse grid: they see both shapes and where those lie."""
    filters = torch.randn(FILTERS, x.shape[1], PATCH, PATCH, generator=torch.Generator().manual_seed(0))
    filters = F.avg_pool2d(filters, 3, 1, 1)  # smooth ones answer to edges, and not to noise
    filters -= filters.mean((2, 3), keepdim=True) * (torch.arange(FILTERS) % 8 > 0).view(-1, 1, 1, 1)
    pooled = []
    for part in x.split(256):
        maps = F.conv2d(F.adaptive_avg_pool2d(part, SIDE), filters, padding=PATCH // 2)
        pooled.append(F.avg_pool2d(torch.cat([maps, -maps], 1).relu_(), SIDE // GRID).sqrt().flatten(1))
    return torch.cat(pooled)
