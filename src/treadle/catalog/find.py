"""Find runs by walking folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from treadle.errors import UsageError
from treadle.runs.run import RECORD


def find_runs(folder: Path) -> list[Path]:
    """The folder if it is a run, else the runs below it. Hidden folders are skipped, and links lead only to runs."""
    if not folder.is_dir():
        raise UsageError(f"there is no folder {folder}")
    return sorted(map(Path, _walk(os.fspath(folder))))


def _walk(top: str) -> Iterator[str]:
    if _is_run(top):
        yield top
        return
    for parent, names, _ in os.walk(top):
        paths = {name: os.path.join(parent, name) for name in names if not name.startswith(".")}
        names[:] = [name for name, path in paths.items() if not _is_run(path)]
        yield from (paths[name] for name in paths.keys() - names)


def _is_run(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, RECORD))
