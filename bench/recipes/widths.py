"""Width search on Fashion-MNIST: the found paths retrained, and how well each way of scoring ranks paths.

python -m bench.recipes.widths FOLDER [--seconds N]

It runs on one thread. Results are kept in FOLDER, so the same command continues.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch

import treadle
from bench.timing import show
from treadle.recipes.widths import Search, Train, search, train
from treadle.recipes.widths.paths import path_of
from treadle.recipes.widths.scorers import Recalibrated, Replica, answers
from treadle.recipes.widths.space import Space, text
from treadle.recipes.widths.task import Task

COMMON = {"data": "fashion-mnist", "blocks": 1, "train_size": 12_800, "compile": False, "quiet": True}
EPOCHS, SEEDS, RANKED_PATHS = 4, 3, 12
SPACE = Space((1, 28, 28), 10, COMMON["blocks"])
BUDGET = SPACE.budget(0.25)
DISTRIBUTIONS = ("binomial", "block-binomial")
SCORED_IMAGES = (128, 512, 2000)
SHARED = {
    "supernet": {"method": "supernet"},
    "undistilled": {"method": "supernet", "distil": False},
    "pretrained": {"method": "sampled"},  # as a search by replicas makes it
}
STEPS = (1, 2, 4, 8, 16, 32, 64)
REPLICAS = {("pretrained", "adamw"): STEPS, ("pretrained", "sgd"): STEPS, ("supernet", "sgd"): STEPS[:4]}
"""For the weights that a replica starts from and its optimizer, the lengths of training at which it is scored."""


def random_paths(name):
    """From half to twice the budget."""
    costs = np.geomspace(BUDGET / 2, 2 * BUDGET, RANKED_PATHS)
    return [SPACE.fit(SPACE.draw(treadle.derive(0, name, n), 0.25), int(cost)) for n, cost in enumerate(costs)]


def shared(folder, name):
    return train(Train(**COMMON, **SHARED[name], epochs=EPOCHS, run=folder / name)).metrics


def searched(folder, distribution):
    run = search(
        Search(
            **COMMON,
            distribution=distribution,
            init=folder / "supernet",
            jobs=0,
            finalists=1,
            run=folder / distribution,
        )
    )
    return path_of(run)


def retrained(folder, widths, seed):
    run = train(Train(**COMMON, path=[widths], epochs=EPOCHS, seed=seed, run=folder / "retrained" / f"{widths}-{seed}"))
    return run.metrics


def by_supernet(folder, name):
    """For each number of images, the paths' losses."""
    task = Task(Search(**COMMON))
    scorer = Recalibrated(task, task.pretrained(folder / name), treadle.open(folder / name).plan["precision"])
    losses = scorer(random_paths("ranked"), range(max(SCORED_IMAGES)))[:, :, 0]
    return {images: losses[:, :images].mean(1).tolist() for images in SCORED_IMAGES}


def by_replica(folder, name, optimizer, number):
    """For each length, one path's loss. The rate is constant, so one training passes through all the shorter ones."""
    task, source = Task(Search(**COMMON, optimizer=optimizer)), treadle.open(folder / name)
    path, precision, losses = random_paths("ranked")[number], source.plan["precision"], {}
    replica, lengths = Replica(task, source.weights("best"), path), REPLICAS[name, optimizer]

    def score(step):
        if step.number in lengths:
            losses[step.number] = answers(replica.network, [path], task.images.valid, precision)[0, :, 0].mean().item()

    replica.train(max(lengths), precision=precision, hooks=[score])
    return losses


class Results:
    """Calls a function once, and keeps its result in a file."""

    def __init__(self, folder, seconds):
        self.folder, self.deadline, self.seconds = folder, time.monotonic() + seconds, {}
        (folder / "results").mkdir(parents=True, exist_ok=True)

    def __call__(self, function, *arguments):
        file = self.folder / "results" / f"{'-'.join(map(str, (function.__name__, *arguments)))}.json"
        if not file.exists():
            if time.monotonic() > self.deadline:
                raise SystemExit("The time is up. The same command continues.")
            start = time.process_time()
            result = function(self.folder, *arguments)
            file.write_text(json.dumps([result, time.process_time() - start]))
        result, self.seconds[file] = json.loads(file.read_text())
        return result


def spearman(a, b):
    return float(np.corrcoef(np.argsort(np.argsort(a)), np.argsort(np.argsort(b)))[0, 1])


def agreement(scores, truth):
    """The rank correlation, and its 90% interval when the paths are drawn again with replacement."""
    draws = np.random.default_rng(0).integers(len(truth), size=(2000, len(truth)))
    low, high = np.quantile([spearman(np.take(scores, rows), np.take(truth, rows)) for rows in draws], [0.05, 0.95])
    return f"{spearman(scores, truth):.2f} ({low:.2f} to {high:.2f})"


def beyond_cost(losses, paths):
    """What is left of the losses after a straight line in the logarithm of the MACs."""
    costs = np.log([SPACE.macs(path) for path in paths])
    return losses - np.polyval(np.polyfit(costs, losses, 1), costs)


def show_retrained(result):
    result(shared, "supernet")
    finalists = {f"found, {name}": tuple(result(searched, name)) for name in DISTRIBUTIONS}
    finalists |= {"uniform": SPACE.fit(SPACE.full, BUDGET), "random": SPACE.fit(SPACE.draw(0, 0.25), BUDGET)}
    rows = []
    for name, path in finalists.items():
        scores = [100 * result(retrained, text(path), seed)["test/accuracy"] for seed in range(SEEDS)]
        spread, each = f"{fmean(scores):.2f} ± {stdev(scores):.2f}", ", ".join(f"{score:.2f}" for score in scores)
        rows.append((name, text(path), f"{SPACE.macs(path):,}", f"{SPACE.parameters(path):,}", spread, each))
    show(f"Within {BUDGET:,} MACs", ["path", "widths", "MACs", "parameters", "test accuracy, %", "each seed"], rows)
    print(f"\n{sum(result.seconds.values()):.0f} processor seconds so far")


def show_shared(result):
    rows = [(name, f"{100 * result(shared, name)['test/accuracy/0.5']:.1f}") for name in SHARED]
    show("Shared weights", ["weights", "test accuracy at half width, %"], rows)


def show_ranking(result):
    paths, scores = random_paths("ranked"), {}
    for name in ("supernet", "undistilled"):
        scores |= {f"{name}, {images} images": losses for images, losses in result(by_supernet, name).items()}
    for (name, optimizer), lengths in REPLICAS.items():
        losses = [result(by_replica, name, optimizer, number) for number in range(len(paths))]
        scores |= {f"replica of {name}, {optimizer}, {n} steps": [each[str(n)] for each in losses] for n in lengths}
    seeds = np.array([[result(retrained, text(path), seed)["test/loss"] for path in paths] for seed in range(2)])
    pairs = {name: (losses, seeds.mean(0)) for name, losses in scores.items()} | {"one seed against the other": seeds}
    rows = [
        (name, agreement(*pair), agreement(*map(partial(beyond_cost, paths=paths), pair)))
        for name, pair in pairs.items()
    ]
    rows.append(("MACs alone", agreement([-SPACE.macs(path) for path in paths], seeds.mean(0)), ""))
    show(f"Ranking {len(paths)} paths", ["score", "rank correlation with retraining", "with cost taken out"], rows)


def main(folder, seconds):
    torch.set_num_threads(1)
    result = Results(folder, seconds)
    show_retrained(result)
    show_shared(result)
    show_ranking(result)
    print(f"\n{sum(result.seconds.values()):.0f} processor seconds in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start nothing new after this long")
    main(**vars(parser.parse_args()))
