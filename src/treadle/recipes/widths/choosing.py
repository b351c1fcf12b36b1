"""The end of a search: the mode and other paths of its cost, each trained as a network of its own."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count

import torch

import treadle
from treadle.recipes.finals import Finalist, Trainee, Trainings, first_distinct
from treadle.recipes.widths.descent import score, summed_loss, weight_optimizer
from treadle.recipes.widths.distributions import Distribution, drawing_from
from treadle.recipes.widths.settings import Search
from treadle.recipes.widths.space import STAGES, Space, Widths, text
from treadle.recipes.widths.task import Task


def offers(distribution: Distribution, space: Space, budget: int, seed: int) -> Iterator[tuple[str, Widths]]:
    """The mode, scaled to the budget if there is one, and then paths of its cost.

    Samples stay near the mode, and so share the errors of the score that led there. Every other rival is unrelated.
    """
    mode = space.check(tuple(distribution.mode()))
    macs = budget or space.macs(mode)
    yield "mode", space.fit(mode, macs) if budget else mode
    yield "uniform", space.fit(space.full, macs)
    for n in count(1):
        with drawing_from(treadle.derive(seed, "finalists", n)):
            sampled = space.check(tuple(distribution.sample()[0]))
        yield f"by stage {n}", space.fit(_by_stage(space.full, treadle.derive(seed, "stages", n)), macs)
        yield f"sampled {n}", space.fit(sampled, macs)


def _by_stage(full: Sequence[int], seed: int) -> Widths:
    """A random share for each stage. Its blocks keep their input's width, and so spend nothing on shortcuts."""
    chance = random.Random(seed)
    widths = {most: chance.randint(most // 4, most) for most in STAGES}
    return tuple(widths[most] for most in full)


def chosen(
    loop: "treadle.Loop", task: Task, settings: Search, offered: Iterator[tuple[str, Widths]]
) -> Finalist[Widths]:
    def build(path: Widths, seed: int) -> Trainee:
        torch.manual_seed(seed)
        model, paths = task.network([path]), {"path": path}
        optimizer, loss = weight_optimizer(model, settings), partial(summed_loss, model, paths=paths)
        return Trainee(
            model,
            optimizer,
            lambda step: step.update(optimizer, loss, task.augmented(step.batch)),
            partial(score, paths=paths),
        )

    space, images = task.space, task.images
    finalists = [
        Finalist(origin, path, {"MACs": space.macs(path), "parameters": space.parameters(path), "widths": text(path)})
        for origin, path in first_distinct(offered, settings.finalists or 1)
    ]
    steps = (settings.shared_epochs or task.default_epochs) * task.steps_per_epoch
    return Trainings(loop, settings, images.train, images.valid, build).choose(finalists, steps)
