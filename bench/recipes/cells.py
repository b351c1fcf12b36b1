"""A step of search and of retraining, through the engine, against the plain eager form of DARTS.

python -m bench.recipes.cells [search] [second] [retrain] [--batch-size N] [--rounds N] [--small]
"""

import argparse
import itertools
import time
from contextlib import ExitStack
from dataclasses import replace

import torch

from bench.recipes import cells_reference as reference
from bench.recipes.cells_weights import copy_weights
from bench.timing import interleaved, show
from treadle import vision
from treadle.recipes.cells.retraining import Retrainer
from treadle.recipes.cells.searching import Searcher
from treadle.recipes.cells.settings import Retraining, Search
from treadle.recipes.cells.task import Task

PRECISIONS = ("fp32", "bf16")
STEPS = {"search": "First-order search", "second": "Second-order search", "retrain": "Retraining DARTS_V2"}


def cifar_like(count):
    part = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8), torch.arange(count) % 10
    statistics = {"mean": [0.5] * 3, "std": [0.25] * 3}
    return vision.Images(train=part, valid=part, test=part, classes=list("0123456789"), mirrored=True, **statistics)


def timed(step):
    """A measurement of `step`, which has been run once to warm up."""

    def measure():
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    step()
    return measure


def recipe_step(trainer, stack):
    """The whole of a turn: reading, augmenting, updating and logging."""
    steps = iter(stack.enter_context(trainer.loop()))
    return lambda: trainer.advance(next(steps))


def plain_step(trainer, precision):
    """The updates alone, on batches that are ready, from the same first weights."""
    settings, (x, y) = trainer.settings, trainer.task.images.train
    batches = itertools.cycle(
        zip(*(t.split(settings.batch_size) for t in (trainer.task.normalised(x), y)), strict=True)
    )
    if isinstance(trainer, Searcher):
        network = reference.SearchNetwork(settings.channels, settings.layers)
        alphas = torch.nn.Parameter(trainer.model.alphas.detach().clone())
        adam = torch.optim.Adam([alphas], lr=3e-4, betas=(0.5, 0.999), weight_decay=1e-3)
    else:
        network = reference.Network(trainer.model.genotype, settings.channels, settings.layers)
    copy_weights(trainer.model, network)
    sgd = torch.optim.SGD(network.parameters(), lr=0.025, momentum=0.9, weight_decay=3e-4)

    @torch.autocast("cpu", enabled=precision == "bf16")
    def step():
        if isinstance(trainer, Searcher):
            reference.search_step(network, alphas, sgd, adam, next(batches), next(batches), settings.order == 2)
        else:
            reference.retraining_step(network, sgd, next(batches), 0.1)

    return step


def compare(kind, options):
    cls, trainer_of = (Retraining, Retrainer) if kind == "retrain" else (Search, Searcher)
    values = cls.PRESETS["paper"] | ({"order": 1} if kind == "search" else {})
    values |= {"channels": 4, "layers": 3} if options.small else {}
    values |= {"batch_size": options.batch_size} if options.batch_size else {}
    settings = cls(**values, run=False, quiet=True, device="cpu")
    images, contenders = cifar_like(2 * (options.rounds + 2) * settings.batch_size), {}
    with ExitStack() as stack:
        for precision in PRECISIONS[:1] if kind == "second" else PRECISIONS:
            trainer = trainer_of(Task(replace(settings, precision=precision), images))
            contenders[f"plain {precision}"] = timed(plain_step(trainer, precision))
            contenders[f"Treadle {precision}"] = timed(recipe_step(trainer, stack))
        seconds = interleaved(contenders, options.rounds)
    rows = [
        (name, value, seconds["plain fp32"] / value, seconds[f"plain {name.split()[1]}"] / value)
        for name, value in seconds.items()
    ]
    title = f"{STEPS[kind]}, C{settings.channels} L{settings.layers}, batch {settings.batch_size}"
    show(title, ["", "seconds a step", "against plain fp32", "at equal precision"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=list(STEPS), help=", ".join(STEPS))
    parser.add_argument("--batch-size", type=int, help="by default the paper's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="a tiny network, to try the script")
    options = parser.parse_args()
    for kind in options.steps:
        compare(kind, options)
