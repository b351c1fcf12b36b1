"""Config values that only repeat one of the run's keywords, as those in `config=vars(args)` do."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.nested import flattened

LIMITS = ("epochs", "steps")
SPELLINGS = {
    "epochs": "epoch epochs passes limit",
    "steps": "step steps iter iters iterations updates timesteps limit",
    "workers": "worker workers jobs j procs cpus",
    "restart": "restart fresh overwrite",
    "dry_run": "dry",
    "seed": "seed",
    "fork": "fork parent",
    "run": "run name id tag out output outputs outdir save log logs logdir work workdir exp experiment checkpoint ckpt",
}
"""A value's name must say what it is, since `depth` may go from 2 to 4 just as `epochs` does."""
TRIGGERS = {
    "log": "log logging print",
    "validate": "validate validation valid val eval",
    "save": "save checkpoint ckpt",
}
"""Each with a word for how often, as in `log_interval`."""
HOW_OFTEN = {"interval", "every", "freq", "frequency", "period", "step", "steps", "epoch", "epochs"}
SAME_NAME = ("allow", "quiet", "profile", "keep", "device", "compile", "plain")
"""More keywords that may change when a run continues."""
FILLERS = set("max num n nb no number of total train training data loader dataloader run from dir folder path".split())  # noqa: SIM905
FILLERS |= {"random", "manual", "rng", "check"}
PLACE_TO_WRITE = re.compile("dir|folder|^(log|out|save)", re.IGNORECASE)


def repeats(config: Mapping[str, Any], keywords: Mapping[str, Any], folder: Path | None) -> dict[str, str]:
    """The keyword that each such value repeats, by the value's dotted name."""
    found = {}
    for name, value in flattened(config).items():
        last = name.rpartition(".")[2]
        for keyword, given in keywords.items():
            is_named = last == keyword if keyword in SAME_NAME else _spells(last, keyword)
            if is_named and (
                value == given or (not value and not given) or (isinstance(given, list) and value in given)
            ):
                found[name] = keyword
        if folder and value and isinstance(value, str) and _names_folder(name, value, folder):
            found[name] = "run"
    return found


def _spells(name: str, keyword: str) -> bool:
    words, own = set(re.split(r"[_.-]", name.lower())), set((SPELLINGS | TRIGGERS)[keyword].split())
    needed = [own, HOW_OFTEN] if keyword in TRIGGERS else [own]
    return all(words & each for each in needed) and words <= FILLERS.union(*needed)


def _names_folder(name: str, value: str, folder: Path) -> bool:
    """The folder's path. Under a name that says so, also its last part, the folder above it, or a place inside it."""
    if "\0" in value:
        return False
    given, own = Path(os.path.expanduser(value)), Path(os.path.abspath(folder))
    is_end = bool(given.parts) and folder.parts[-len(given.parts) :] == given.parts
    place, last = Path(os.path.abspath(given)), name.rpartition(".")[2]
    if (len(given.parts) > 1 and is_end) or (own in place.parents and PLACE_TO_WRITE.search(last)):
        return True
    is_named = _spells(name if last in ("name", "id", "tag") else last, "run")  # model.name is a setting
    return is_named and (is_end or place in (own, own.parent))
