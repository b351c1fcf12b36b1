"""The seconds that it takes to score a path, in the supernet and by a replica.

python -m bench.recipes.widths_scoring FOLDER

FOLDER is that of `bench.recipes.widths`. Each round scores a path that has not run before, as a search mostly does.
"""

import argparse
import time
from functools import partial
from itertools import count
from pathlib import Path

import torch

import treadle
from bench.recipes.widths import BUDGET, COMMON, SCORED_IMAGES, SPACE, STEPS
from bench.timing import interleaved, show
from treadle.recipes.widths import Search
from treadle.recipes.widths.scorers import Recalibrated, Replica, answers, held_out
from treadle.recipes.widths.task import Task

ROUNDS = 5


def main(folder):
    torch.set_num_threads(1)
    task, shared = Task(Search(**COMMON, optimizer="sgd")), treadle.open(folder / "supernet")
    weights, precision = shared.weights("best"), shared.plan["precision"]
    scorer, seeds = Recalibrated(task, task.pretrained(folder / "supernet"), precision), count()

    def by_supernet(images, path):
        scorer([path], range(images))

    def by_replica(steps, images, path):
        replica = Replica(task, weights, path)
        replica.train(steps, precision=precision)
        answers(replica.network, [path], held_out(task, range(images)), precision)

    def seconds(score, *arguments):
        path, start = SPACE.fit(SPACE.draw(next(seeds), 0.25), BUDGET), time.perf_counter()
        score(*arguments, path)
        return time.perf_counter() - start

    ways = {f"supernet, {images} images": (by_supernet, images) for images in SCORED_IMAGES}
    ways |= {f"replica, {steps} steps": (by_replica, steps, max(SCORED_IMAGES)) for steps in STEPS}
    times = interleaved({name: partial(seconds, *way) for name, way in ways.items()}, ROUNDS)
    rows = [(name, each, each / min(times.values())) for name, each in times.items()]
    show("Scoring a path", ["score", "seconds", "times the fastest"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(**vars(parser.parse_args()))
