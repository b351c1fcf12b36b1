"""Whether the mimic loss helps: `python -m bench.recipes.driving FOLDER`.

For each seed, the networks of `treadle driving all --seed N` drive 300 dense routes in the final looks.
FOLDER/seed-N is trained unless it holds a finished run. Scores are kept there, so the command continues.
"""

import argparse
import csv
from pathlib import Path

import treadle
from bench.timing import show
from treadle.recipes.driving import Pipeline, run_all
from treadle.recipes.driving.sim import Drive, drive

MODELS = ["mimic", "untaught", "baseline"]
ROUTES = 300


def arrivals(run: Path, seed: int) -> list[float]:
    if not (run / "run.json").exists() or treadle.open(run).status != "finished":
        run_all(Pipeline(run=run, seed=seed, models=MODELS, looks=["seen"], densities=["empty"], routes=3, quiet=True))
    shares = []
    for model in MODELS:
        out, driver = run / "outputs" / f"final-{model}.csv", str(run / "stages" / model)
        if not out.exists():
            routes = {"routes": ROUTES, "looks": ["final"], "densities": ["dense"], "seed": seed}
            drive(Drive(driver=driver, checkpoint="last", out=out, **routes))
        (row,) = csv.DictReader(out.read_text().splitlines())
        shares.append(float(row["nocrash"]))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    rows = {str(seed): arrivals(options.folder / f"seed-{seed}", seed) for seed in options.seeds}
    rows["mean"] = [sum(column) / len(rows) for column in zip(*rows.values(), strict=True)]
    table = [[name, *(f"{share:.1%}" for share in shares)] for name, shares in rows.items()]
    show(f"NoCrash on {ROUTES} dense routes in the final looks", ["Seed", *MODELS], table)


if __name__ == "__main__":
    main()
