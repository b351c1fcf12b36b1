"""How well `widths search` ranks paths of equal cost, against the mean test accuracy of three retrainings.

python -m bench.recipes.widths_finals FOLDER

For each seed, it ranks the finalists of a search, and as many random paths. The same command continues.
"""

from itertools import combinations, count
from statistics import fmean, stdev

import numpy as np
from scipy.stats import spearmanr

import treadle
from bench.recipes import experiment
from bench.timing import show
from treadle.recipes.widths import Search, Train, choosing, search, train
from treadle.recipes.widths.paths import read_path
from treadle.recipes.widths.scorers import Recalibrated
from treadle.recipes.widths.task import Task

SEARCHED = "a search's"
DEFAULTS = {"blocks": 1, "train_size": 12_800, "batch_size": 64, "epochs": 4, "search_epochs": 10}


def settings(options):
    return experiment.common_settings(options) | {"blocks": options.blocks, "flip": True}


def search_settings(options, seed, run=None):
    own = {"shared_epochs": options.epochs, "epochs": options.search_epochs, "jobs": 0}
    return Search(**settings(options), **own, seed=seed, run=run).settled()


def searched(options, run, seed):
    search(search_settings(options, seed, run))
    return {"finalists": experiment.finalists_of(run), "run": str(run)}


def among_random(options, run, seed):
    task = Task(chosen := search_settings(options, seed))
    space, budget = task.space, task.space.budget(chosen.share)
    offered = ((f"random {n}", space.fit(space.draw(treadle.derive(seed, "ranked", n), 0.25), budget)) for n in count())
    with experiment.without_search(options, run) as loop:
        choosing.chosen(loop, task, chosen, offered)
    return {"finalists": experiment.finalists_of(run)}


def by_supernet(options, _, search_run, *widths):
    run = treadle.open(search_run)
    task = Task(Search.of(run))
    scorer = Recalibrated(task, task.pretrained(run.path).to(options.device), run.plan["precision"])
    answers = scorer([read_path(each, task.space) for each in widths], range(len(task.images.valid[1])))
    return {"losses": answers[:, :, 0].mean(1).tolist()}


def retrained(options, run, widths, seed):
    return experiment.accuracies(
        train(Train(**settings(options), path=[widths], epochs=options.epochs, seed=seed, run=run))
    )


def one_seed(pool, options, seed):
    """For each set: its finalists from best to worst, the supernet's losses, and accuracies by path and seed."""
    sets, started = {SEARCHED: pool.start(searched, seed), "random": pool.start(among_random, seed)}, {}
    for name, future in reversed(sets.items()):
        widths = [each["widths"] for each in future.result()["finalists"]]
        started[name] = widths, [[pool.start(retrained, w, s) for s in experiment.RETRAINING_SEEDS] for w in widths]
    return {
        name: (
            sets[name].result()["finalists"],
            pool.start(by_supernet, sets[SEARCHED].result()["run"], *widths).result()["losses"],
            np.array([[future.result()["test"] for future in row] for row in futures]),
        )
        for name, (widths, futures) in started.items()
    }


def ceiling(accuracies):
    """What a score that knew each path's true mean could expect, by the Spearman-Brown formula."""
    seeds = accuracies.shape[1]
    agreement = max(0, fmean(spearmanr(a, b).statistic for a, b in combinations(accuracies.T, 2)))
    return (seeds * agreement / (1 + (seeds - 1) * agreement)) ** 0.5


def main(options):
    with experiment.Pool(options) as pool:
        results = pool.for_each_seed(one_seed)
    rows = []
    for name in results[0]:
        own = []
        for finalists, losses, accuracies in (result[name] for result in results):
            truth = accuracies.mean(1)
            scores = -np.arange(len(finalists)), -np.array(losses), [each["MACs"] for each in finalists]
            own.append([*(spearmanr(score, truth).statistic for score in scores), ceiling(accuracies)])
        rows += [(name, seed, *row) for seed, row in enumerate(own)]
        rows.append((name, "mean", *np.mean(own, 0)))
    header = ["paths", "seed", "short trainings", "supernet", "MACs", "ceiling"]
    show("Rank correlation with the mean of three retrainings", header, rows, options.device)

    def accuracy(name, origin=None):
        """For each seed, of the winner or of the finalist of this origin. A mode that is uniform stands for both."""
        for finalists, _, accuracies in (result[name] for result in results):
            places = {each["origin"]: place for place, each in enumerate(finalists)}
            yield accuracies[places.get(origin, places["mode"]) if origin else 0].mean()

    paths = {"found": accuracy(SEARCHED), "the mode": accuracy(SEARCHED, "mode")}
    paths |= {"uniform": accuracy(SEARCHED, "uniform"), "the winner among random paths": accuracy("random")}
    paths = {name: list(values) for name, values in paths.items()}
    paths["the mean of random paths"] = [result["random"][2].mean() for result in results]
    show(
        "Test accuracy, %",
        ["path", *range(options.seeds), "mean"],
        [(n, *a, fmean(a)) for n, a in paths.items()],
        options.device,
    )
    spread = fmean(stdev(row) ** 2 for result in results for each in result.values() for row in each[2]) ** 0.5
    print(f"\nThe standard deviation between one path's retrainings is {spread:.2f} points.")


if __name__ == "__main__":
    main(experiment.arguments(__doc__, **DEFAULTS))
