"""Search on Fashion-MNIST, then retrain the found cell, DARTS_V2 and two random cells on one budget.

python -m bench.recipes.cells_fashion FOLDER [STAGE...]

The runs are kept in FOLDER, so the same command continues an experiment that was stopped.
"""

import argparse
from pathlib import Path

import treadle
from bench.timing import show
from treadle.recipes.cells import Retraining, Search, search, train
from treadle.recipes.cells.parsing import read_genotype

COMMON = {"data": "fashion-mnist", "channels": 8, "layers": 5, "valid_size": 500}
# A search of a few hundred steps needs a larger rate than the paper's to move its logits.
SEARCH = {"epochs": 5, "train_size": 5120, "alpha_rate": 3e-3, "crop": 2}
RETRAINING = {"epochs": 5, "train_size": 20_000, "rate": 0.1, "crop": 2}


def main(folder, stages):
    genotypes = {
        "found": str(folder / "search"),
        "DARTS_V2": "DARTS_V2",
        "random-1": "random:1",
        "random-2": "random:2",
    }
    for stage in stages or ["search", *genotypes]:
        if stage == "search":
            search(Search(**COMMON, **SEARCH, run=folder / stage))
        else:
            train(Retraining(**COMMON, **RETRAINING, genotype=genotypes[stage], run=folder / stage))
    rows = []
    for stage in ("search", *genotypes):
        if (folder / stage).exists():
            last = treadle.open(folder / stage).history[-1]
            shown = [last.get(name, "") for name in ("test/accuracy", "parameters", "time/seconds")]
            rows.append((stage, *shown, read_genotype(folder / stage).normal.skips))
    show("Fashion-MNIST", ["", "test accuracy", "parameters", "seconds", "skips in the normal cell"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("stages", nargs="*", help="search, found, DARTS_V2, random-1, random-2; by default all")
    main(**vars(parser.parse_args()))
