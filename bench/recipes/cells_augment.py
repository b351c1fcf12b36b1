"""Crop, flip, normalise and cutout on a batch, against Pillow on each image, and as a share of a training step.

python -m bench.recipes.cells_augment
"""

import random
from contextlib import ExitStack

import numpy as np
import torch
from PIL import Image, ImageOps

from bench.recipes.cells import cifar_like, recipe_step, timed
from bench.timing import interleaved, show
from treadle.recipes.cells.retraining import Retrainer
from treadle.recipes.cells.settings import Retraining
from treadle.recipes.cells.task import Task

REPEATS = 50


def per_image(pixels, mean, std):
    """The work of the authors' transforms: pad and crop, flip, to a tensor, normalise, multiply by a mask."""
    top, left, row, column = (random.randrange(limit) for limit in (9, 9, 32, 32))
    image = ImageOps.expand(Image.fromarray(pixels), 4).crop((left, top, left + 32, top + 32))
    if random.random() < 0.5:
        image = ImageOps.mirror(image)
    x = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div_(255).sub_(mean).div_(std)
    mask = np.ones((32, 32), np.float32)
    mask[max(row - 8, 0) : row + 8, max(column - 8, 0) : column + 8] = 0
    return x.mul_(torch.from_numpy(mask))


def repeated(function):
    def repeat():
        for _ in range(REPEATS):
            function()

    measure = timed(repeat)
    return lambda: measure() / REPEATS


def main():
    # The default network: the paper's takes far longer a step, so the share would be smaller still.
    settings = Retraining(batch_size=96, cutout=16, run=False, quiet=True, device="cpu")
    task = Task(settings, cifar_like(10 * settings.batch_size))
    batch = tuple(column[: settings.batch_size] for column in task.images.train)
    pictures = batch[0].permute(0, 2, 3, 1).contiguous().numpy()
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (task.images.mean, task.images.std))
    with ExitStack() as stack:
        contenders = {
            "Pillow, an image at a time": repeated(lambda: torch.stack([per_image(p, mean, std) for p in pictures])),
            "Treadle, the whole batch": repeated(lambda: task.augmented(batch)),
            "a step of the default network": timed(recipe_step(Retrainer(task), stack)),
        }
        seconds = interleaved(contenders)
    pillow, _, step = seconds.values()
    rows = [(name, 1e3 * value, pillow / value, 100 * value / step) for name, value in seconds.items()]
    show("Augmenting 96 images of 3x32x32", ["", "ms", "against Pillow", "% of the step"], rows)


if __name__ == "__main__":
    main()
