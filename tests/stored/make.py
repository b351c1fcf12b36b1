"""Store a run for each program that has none, with the ending that the same code gives it.

    PYTHONPATH=RELEASE/src:tests python -m stored.make

RELEASE is a checkout of the release whose runs later ones must continue. Those stored so far are from commit 6ac12c3,
apart from the first half of format_1, which is older, adapter (format 2) and every_kind_of_state (format 3).
Nothing that exists is written again.
"""

import json
import os
import shutil
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import constants
from stored.folders import HERE, RUNS, ending, relocate, unpack
from stored.programs import PROGRAMS


@contextmanager
def scratch_folder():
    with TemporaryDirectory() as folder, chdir(folder):
        os.environ["TREADLE_DATA"] = f"{folder}/cache"
        constants.HF_HUB_CACHE = f"{folder}/hub"
        yield


def store_run(name):
    torch.manual_seed(0)
    with suppress(SystemExit):
        PROGRAMS[name](first=True)
    for path in Path("run").rglob("run.json"):
        record = json.loads(path.read_text())
        record["provenance"] |= {"command": ["train.py"], "host": "host", "pid": 1, "git": None}
        path.write_text(json.dumps(record, indent=1))
    relocate(str(Path.cwd()), HERE)
    shutil.copytree("run", RUNS / name, ignore=shutil.ignore_patterns("log.txt", ".lock", "*.html"))


def store_ending(name):
    unpack(name)
    torch.save(ending(PROGRAMS[name](first=False)), RUNS / f"{name}.pt")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in PROGRAMS:
        for target, store in ((RUNS / name, store_run), (RUNS / f"{name}.pt", store_ending)):
            if not target.exists():
                with scratch_folder():
                    store(name)
                print("stored", target.name)
