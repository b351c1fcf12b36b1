"""The end of a search: the derived cell and its rivals, each trained as a network of its own."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.recipes.cells.derivation import derive_genotype
from treadle.recipes.cells.descent import weight_optimizer
from treadle.recipes.cells.genotype import Genotype
from treadle.recipes.cells.network import Network
from treadle.recipes.cells.settings import Search
from treadle.recipes.cells.task import Batch, Task, scores
from treadle.recipes.finals import Finalist, Trainee, Trainings, first_distinct


def offers(alphas: Tensor, settings: Search) -> Iterator[tuple[str, Genotype]]:
    """The derived cell, and then in turn two from its logits with noise added and one from noise alone."""
    derive = partial(derive_genotype, max_skips=settings.max_skips)
    alphas = alphas.detach().cpu().double()
    spread = alphas[..., 1:].std((1, 2), keepdim=True)  # `none` is never chosen, and its logits can dwarf the rest
    generator = torch.Generator().manual_seed(treadle.derive(settings.seed, "finalists"))
    yield "derived", derive(alphas)
    for n in count(1):
        noise = torch.randn(alphas.shape, generator=generator, dtype=alphas.dtype)
        yield (f"perturbed {n}", derive(alphas + spread * noise)) if n % 3 else (f"random {n}", derive(noise))


def chosen(loop: "treadle.Loop", task: Task[Search], offered: Iterator[tuple[str, Genotype]]) -> Finalist[Genotype]:
    settings, images = task.settings, task.images

    def network(genotype: Genotype) -> Network:
        return Network(genotype, settings.channels, settings.layers, images.shape[0], len(images.classes))

    def build(genotype: Genotype, seed: int) -> Trainee:
        """With no auxiliary head and no dropped paths, which pay only in a long training."""
        torch.manual_seed(seed)
        model = network(genotype)
        sgd = weight_optimizer(model.parameters(), settings)

        def loss(batch: Batch) -> dict[str, Tensor]:
            return scores(model(batch[0]), batch[1])

        return Trainee(model, sgd, lambda step: step.update(sgd, loss, task.augmented(step.batch)), task.score)

    finalists = [
        Finalist(origin, genotype, {"parameters": network(genotype).parameter_counts()[0], "genotype": str(genotype)})
        for origin, genotype in first_distinct(offered, settings.finalists or 1, _wiring)
    ]
    steps = 2 * (loop.total or 1)  # as many epochs as the search, whose weights see half the images
    return Trainings(loop, settings, images.train, images.valid, build).choose(finalists, steps)


def _wiring(genotype: Genotype) -> Any:
    """The order of a node's two edges makes no difference."""
    return tuple(frozenset(node) for cell in genotype.cells.values() for node in cell.nodes)
