"""The recipe's part of the report."""

from collections.abc import Callable

import torch
from torch import Tensor

import treadle

MISTAKES = 24
MOST_CLASSES = 200
"""Beyond this, a confusion matrix is too large to read or to store."""


def mistakes(
    part: str, read: Callable[[list[int]], Tensor], labels: Tensor, logits: Tensor, classes: list[str]
) -> treadle.Section:
    """The confusion matrix, and the wrong answers that left the true class least likely.

    `read` gives the images in some rows.
    """
    chances = logits.float().softmax(1)
    sure, answers = chances.max(1)
    wrong = (answers != labels).nonzero()[:, 0]
    section = treadle.Section("Mistakes").text(f"Wrong answers: {len(wrong):,} of {len(labels):,} {part}.")
    if (count := len(classes)) <= MOST_CLASSES:
        matrix = torch.bincount(labels * count + answers, minlength=count**2).view(count, count)
        section.heatmap(matrix, rows=classes, columns=classes, x="answer", y="truth", title="Confusion matrix")
    if worst := wrong[chances[wrong, labels[wrong]].argsort(stable=True)[:MISTAKES]].tolist():
        captions = [f"{classes[labels[i]]}, taken for {classes[answers[i]]} ({sure[i]:.0%})" for i in worst]
        section.images(read(worst), captions, title="Worst mistakes")
    return section
