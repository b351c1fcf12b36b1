"""Paths as people give them, and as runs keep them."""

import os
import re
import reprlib
from pathlib import Path

import treadle
from treadle import UsageError
from treadle.recipes.training import saved
from treadle.recipes.widths.space import Space, Widths

MAX_TEXT = 4096
SEARCH, TRAIN = "widths search", "widths train"
FOUND = "search/found"
JOBS, SHARED = "jobs", "shared"
"""Folders in a search's run."""
_NUMBER = re.compile(r"\d{1,9}(\.\d*)?|\.\d+")


def numbers_in(given: str) -> list[str] | None:
    """None if this is no list of numbers."""
    words = given.strip().strip("[]()").replace(",", " ").split() if len(given) <= MAX_TEXT else []
    return words if words and all(map(_NUMBER.fullmatch, words)) else None


def read_path(given: str, space: Space) -> Widths:
    """From widths, a ratio for each layer, one ratio for all, or a run."""
    if (words := numbers_in(given)) is None:
        return space.check(path_of(run_at(given)))
    if len(words) > 1 and not any("." in word for word in words):
        return space.check(tuple(map(int, words)))
    ratios = list(map(float, words))
    if strange := [ratio for ratio in ratios if not 0 < ratio <= 1]:
        raise UsageError(
            f"a ratio must be above 0 and at most 1, not {strange[0]:g}; widths are a list of whole numbers"
        )
    if len(ratios) == 1:
        return space.uniform(ratios[0])
    space.check((1,) * len(ratios))
    return space.of_ratios(ratios)


def run_at(given: str) -> "treadle.Run":
    if not os.path.isdir(os.path.expanduser(given)):
        raise UsageError(f"{reprlib.repr(given)} is no run, no ratio such as 0.5, and no widths such as 16,12,...")
    return treadle.open(given)


def folder_of(run: "treadle.Run") -> Path:
    assert run.path, "a command's run always has a folder"
    return run.path


def recipe_of(run: "treadle.Run") -> str:
    if (recipe := saved(run)[0]) not in (SEARCH, TRAIN):
        raise UsageError(f"{run.path} was made by treadle {recipe}, and this needs a run of treadle widths")
    return recipe


def space_of(run: "treadle.Run") -> Space:
    recipe_of(run)
    return Space(tuple(run.config["shape"]), len(run.config["classes"]), run.config["blocks"])


def path_of(run: "treadle.Run") -> Widths:
    """What a search found, or the first path that a training was given."""
    if recipe_of(run) == TRAIN:
        if not run.config["path"]:
            raise UsageError(f"{run.path} trained several widths: choose one, as in treadle widths export --path 0.5")
        return read_path(run.config["path"][0], space_of(run))
    if run.status != "finished" or FOUND not in run.metrics:
        raise UsageError(f"the search {run.path} has not finished; continue it with treadle resume")
    return read_path(run.metrics[FOUND], space_of(run))
