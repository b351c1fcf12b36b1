"""Making room for a new run in a folder. What it held becomes the run earlier/1, earlier/2 and so on."""

import os
from pathlib import Path
from typing import Any

from treadle.errors import UsageError
from treadle.runs import holds
from treadle.runs.files import move_folder, move_into, names_in, sync
from treadle.runs.lock import is_held
from treadle.runs.run import LOCK, RECORD

EARLIER, MOVING = "earlier", ".moving"
LAUNCHERS = {"SLURM_JOB_ID": "SLURM_RESTART_COUNT", "TORCHELASTIC_RUN_ID": "TORCHELASTIC_RESTART_COUNT"}
"""The variable that names a launch, and the one that counts how often it was started again."""


def launch() -> dict[str, str]:
    return {name: os.environ[name] for name in LAUNCHERS if name in os.environ}


def is_retry(record: dict[str, Any]) -> bool:
    """Whether the launch that restarted this run was requeued. It has the same keywords, and must continue."""
    return any(
        record.get("restarted", {}).get(name) == value and os.environ.get(LAUNCHERS[name], "0") != "0"
        for name, value in launch().items()
    )


def refuse_if_in_use(path: Path) -> None:
    """By a validator, or by a run inside this one."""
    locks = [each.lock for each in holds.validator_folders(path).values()] + list(path.glob(f"*/**/{LOCK}"))
    for lock in filter(is_held, locks):
        raise UsageError(f"{path} cannot be restarted while another process uses {lock.parent}")


def set_aside(path: Path) -> Path:
    """The caller holds the lock. Returns where the run now is."""
    moving = path / EARLIER / MOVING
    moving.mkdir(parents=True, exist_ok=True)
    names = [name for name in names_in(path) if name not in (EARLIER, "lost+found") and not name.startswith(LOCK)]
    move_into(moving, path, names, last=RECORD)  # it stays a run until all else is gone
    numbers = [int(name) for name in os.listdir(moving.parent) if name.isdecimal()]
    kept = move_folder(moving, moving.with_name(str(max(numbers, default=0) + 1)))
    for folder in (kept, kept.parent, path):
        sync(folder)
    return kept


def finish_moving(path: Path) -> Path | None:
    """After a kill in the middle of `set_aside`."""
    return set_aside(path) if (path / EARLIER / MOVING).is_dir() else None
