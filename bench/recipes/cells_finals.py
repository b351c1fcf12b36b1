"""The cell that `cells search` chooses, against the derived cell, random cells of its size, and random search.

python -m bench.recipes.cells_finals FOLDER

Each seed has a search, and each cell that is compared is retrained by `cells train`. The same command continues.
"""

from dataclasses import replace
from functools import cache
from itertools import count, islice
from statistics import fmean, variance

import treadle
from bench.recipes import experiment
from bench.timing import show
from treadle.recipes.cells import Retraining, Search, choosing, search, train
from treadle.recipes.cells.derivation import random_genotype
from treadle.recipes.cells.genotype import POOLS, Cell, Edge, Genotype
from treadle.recipes.cells.network import Network
from treadle.recipes.cells.task import Task
from treadle.recipes.finals import FINALISTS, round_lengths

DEFAULTS = {"channels": 8, "layers": 5, "train_size": 12_800, "batch_size": 64, "epochs": 2, "retraining_epochs": 4}
# A search's step costs this many of a finalist's. The table's seconds show how well that held.
DEFAULTS["step_cost"] = 10.0
RATES = {"rate": 0.1}  # so short a training needs more than the paper's
RANDOM_CELLS, SIZE_TOLERANCE, RANDOM_FINALISTS = 5, 0.02, 16


def settings(options):
    return (
        experiment.common_settings(options)
        | RATES
        | {
            "channels": options.channels,
            "layers": options.layers,
            "flip": "horizontal",
        }
    )


def searched(options, run, seed):
    search(Search(**settings(options), epochs=options.epochs, alpha_rate=3e-3, seed=seed, run=run))
    return {"finalists": experiment.finalists_of(run)}


def steps_of_finals(finalists, steps):
    lengths = round_lengths(finalists, steps)
    return finalists * lengths[0] + sum(2**left * length for left, length in enumerate(reversed(lengths[1:]), 1))


def searched_at_random(options, run, seed):
    """No supernet: its cost goes to more finalists and longer trainings."""
    chosen = Search(**settings(options), finalists=RANDOM_FINALISTS, seed=seed)
    task = Task.load(chosen)
    search_steps = options.epochs * chosen.steps_per_epoch(len(task.images.train[1]) // 2)
    cost = options.step_cost * search_steps + steps_of_finals(FINALISTS, 2 * search_steps)
    chosen.final_steps = next(steps for steps in count(1) if steps_of_finals(RANDOM_FINALISTS, steps) >= cost)
    offered = ((f"random {n}", random_genotype(treadle.derive(seed, "random search", n))) for n in count())
    with experiment.without_search(options, run) as loop:
        choosing.chosen(loop, task, offered)
    return {"finalists": experiment.finalists_of(run)}


def of_equal_size(options, _, seed, parameters):
    pools = Cell(((Edge(POOLS[0], 0),) * 2,) * 4, (2, 3, 4, 5))

    @cache
    def with_one(kind, edge):
        """The size of cells that have no other weights than this edge's. Building every network takes too long."""
        cell = replace(pools, nodes=(*pools.nodes[:3], (edge, pools.edges[0])))
        genotype = replace(Genotype(pools, pools), **{kind: cell})
        return Network(genotype, options.channels, options.layers, 3, 10).parameter_counts()[0]

    def size(genotype):
        base = with_one("normal", pools.edges[0])
        return base + sum(with_one(kind, edge) - base for kind, cell in genotype.cells.items() for edge in cell.edges)

    drawn = (random_genotype(treadle.derive(seed, "equal size", n)) for n in count())
    equal = (str(genotype) for genotype in drawn if abs(size(genotype) / parameters - 1) <= SIZE_TOLERANCE)
    return {"genotypes": list(islice(equal, RANDOM_CELLS))}


def retrained(options, run, genotype, seed):
    epochs = options.retraining_epochs
    done = train(Retraining(**settings(options), genotype=genotype, epochs=epochs, seed=seed, run=run))
    return experiment.accuracies(done) | {"parameters": done.metrics["parameters"]}


def one_seed(pool, options, seed):
    """By the kind of cell, its retrainings and the seconds that finding it took."""

    def thrice(finalist):
        return [pool.start(retrained, finalist["genotype"], each) for each in experiment.RETRAINING_SEEDS]

    at_random, own = pool.start(searched_at_random, seed), pool.start(searched, seed).result()
    winner, derived = own["finalists"][0], next(each for each in own["finalists"] if each["origin"] == "derived")
    equal = pool.start(of_equal_size, seed, winner["parameters"])
    cells = {"chosen": (thrice(winner), own["seconds"]), "derived": (thrice(derived), "")}
    seeds = experiment.RETRAINING_SEEDS * RANDOM_CELLS
    pairs = zip(equal.result()["genotypes"], seeds, strict=False)
    cells["five random, of the chosen one's size"] = [pool.start(retrained, *pair) for pair in pairs], ""
    cells["random search"] = thrice(at_random.result()["finalists"][0]), at_random.result()["seconds"]
    return {name: ([future.result() for future in futures], seconds) for name, (futures, seconds) in cells.items()}


def main(options):
    with experiment.Pool(options) as pool:
        results = pool.for_each_seed(one_seed)
    rows = []
    for name in results[0]:
        for seed, (runs, seconds) in enumerate(result[name] for result in results):
            means = (fmean(run[key] for run in runs) for key in ("valid", "test"))
            each = ", ".join(f"{run['test']:.2f}" for run in runs)
            rows.append((name, seed, round(fmean(run["parameters"] for run in runs)), *means, each, seconds))
        own = rows[-len(results) :]
        rows.append(
            (name, "mean", round(fmean(row[2] for row in own)), *(fmean(row[n] for row in own) for n in (3, 4)), "", "")
        )
    header = ["cell", "search's seed", "parameters", "held-out accuracy", "test accuracy", "each", "processor seconds"]
    show("Retrained", header, rows, options.device)
    spread = fmean(variance(run["test"] for run in result["chosen"][0]) for result in results) ** 0.5
    print(f"\nThe standard deviation between one chosen cell's retrainings is {spread:.2f} points.")


if __name__ == "__main__":
    main(experiment.arguments(__doc__, **DEFAULTS))
