"""The one writer of a run's folder."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import UsageError
from treadle.runs import checkpoints, history
from treadle.runs.files import files_below, local_path, move_folder, names_in, read_dict, write_json
from treadle.runs.history import History
from treadle.runs.lock import Lock
from treadle.runs.restart import EARLIER
from treadle.runs.run import LOCK, RECORD, STATUS, Run, read_record

OUTPUTS, CUT = "outputs", "outputs-cut"
NOT_CONTENT = ("validation", EARLIER, ".DS_Store", "lost+found")  # a validator may start before the trainer


class Found(NamedTuple):
    """A checkpoint to continue from. A rank that cannot see the folder needs no more than this."""

    place: Path
    manifest: dict[str, Any]
    contents: dict[str, Any] | None
    """By file. None if each rank is to check and read its own part."""
    passed_over: bool
    """Whether a newer one was damaged."""


class Folder:
    """Without a path, as for `run=False` and for every rank but rank 0, it writes nothing."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.run = Run(None)
        self.history = History(None)
        self.run._rows = self.history.rows
        self.previous: dict[str, Any] = {}
        self.last_status: dict[str, Any] = {}
        """Its run.json and status.json as they were found, which every rank is told. Empty for a new run."""
        self._lock: Lock | None = None
        self._made = False
        self._damaged: dict[Path, str] = {}
        self.partial: list[Path] = []
        """Checkpoints that hold weights alone, as a `break` leaves. The next save removes them."""

    def claim(self, where: str | os.PathLike[str] | None) -> tuple[Path, dict[str, Any], dict[str, Any]]:
        """Lock the folder. Returns its path, and its run.json and status.json, which are empty for a new run."""
        path = _new_folder() if where is None else local_path(where).absolute()
        if path.exists() and not path.is_dir():
            raise UsageError(f"{path} is a file, and a run needs a folder")
        self._made = where is None or not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        existing_record(path)
        lock = Lock(path / LOCK)
        if not lock.acquire():
            writer = existing_record(path).get("provenance", {})
            who = f"process {writer['pid']} on {writer['host']}" if "pid" in writer else "another process"
            raise UsageError(f"{path} is in use by {who}: a run has one writer")
        self.path, self._lock = path, lock
        return path, existing_record(path), read_dict(path / STATUS)

    def newest(self, forked: Path | None, sharded: bool, faults: dict[Path, str]) -> Found | None:
        """The files of the newest whole checkpoint, or else of the one that is being `forked`.

        If it or the state is `sharded`, its contents are left for the ranks to check. `faults` are what they found.
        """
        if forked and faults:
            raise checkpoints.Damaged(faults[forked])
        if forked:
            return _found(forked, sharded, False)
        assert self.path
        status = self.last_status
        checkpoints.tidy(self.path / checkpoints.FOLDER)
        places = [checkpoints.place(self.path, step) for step in reversed(checkpoints.steps(self.path))]
        start = self.path / checkpoints.FOLDER / checkpoints.START
        damaged, self.partial = dict(faults), []
        for place in [each for each in places + [start] * start.exists() if each not in damaged]:
            try:
                if checkpoints.manifest(place).get("partial"):
                    self.partial.append(place)
                    continue
                found = _found(place, sharded, bool(damaged))
            except checkpoints.Damaged as error:
                damaged[place] = str(error)
                continue
            self._damaged = damaged
            if status.get("status") == "finished" and type(last := status.get("step")) is int:
                final = checkpoints.place(self.path, last)
                if last > found.manifest["step"] and not any(final.parent.glob(f"*{final.name}*")):
                    raise UsageError(
                        f"{self.path} finished at step {last}, but that checkpoint is gone. "
                        f"To train on from {place.name}, give it as fork= to another run"
                    )
            return found
        if places:
            reasons = "; ".join([*damaged.values(), *(f"{place} holds weights alone" for place in self.partial)])
            raise UsageError(f"no checkpoint is whole: {reasons}. To start again, give restart=True")
        if not damaged and next(history.read_rows(self.path / history.FILE), None):
            raise UsageError(
                f"{self.path} has a history, but its checkpoints are gone: to start again, give restart=True"
            )
        return None

    def begin(self, say: Callable[[str], None]) -> None:
        """From here on the folder is a run. Checkpoints that were passed over keep their files, under another name."""
        for bad, reason in self._damaged.items():
            names = (bad.with_name(f"damaged-{bad.name}" + f"-{n}" * (n > 1)) for n in count(1))
            kept = move_folder(bad, next(name for name in names if not name.exists()))
            say(f"{reason}. It is passed over, and kept as {kept.name}.")
        if self.path:
            (self.path / OUTPUTS).mkdir(exist_ok=True)
            self.history = History(self.path / history.FILE)
            for draft in self.path.glob(".*.json.*.draft"):
                with suppress(OSError):
                    draft.unlink()

    @property
    def is_lost(self) -> bool:
        """Whether the folder was deleted or replaced, so that its path may now name another process's run."""
        return self._lock is not None and not self._lock.is_intact()

    def check(self) -> None:
        """Call this before writing anything by the folder's path."""
        if self.is_lost:
            raise OSError(f"{self.path} was deleted, moved or replaced while this process trained, so it stops writing")

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Around each change to the checkpoints, for a folder that is being copied elsewhere."""
        yield

    def remember(self, name: str, document: dict[str, Any]) -> None:
        """What this process's `Run` shows for a file, which may be newer than that."""
        self.run._documents[name] = document

    def write(self, name: str, document: dict[str, Any], durable: bool = True) -> None:
        self.remember(name, document)
        if self.path:
            self.check()
            write_json(self.path / name, document, durable=durable)

    def outputs(self) -> list[str]:
        return list(files_below(self.path / OUTPUTS)) if self.path else []

    def move_outputs(self, names: Iterable[str], source: str, target: str) -> None:
        for name in names:
            assert self.path
            (self.path / target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path / source / name, self.path / target / name)

    def close(self) -> None:
        try:
            self.history.close()
        finally:
            if self.run.path and (self.run.path / RECORD).exists() and not self.is_lost:
                self.run._documents = {}
            if self.path and self._lock:
                refused = not (self.is_lost or (self.path / RECORD).exists())  # before it began, so leave no trace
                self._lock.release(remove=refused)
                if refused and self._made:
                    with suppress(OSError):
                        self.path.rmdir()


def _found(place: Path, sharded: bool, passed_over: bool) -> Found:
    contents = None if sharded or checkpoints.has_shards(place) else checkpoints.read(place)
    return Found(place, checkpoints.manifest(place), contents, passed_over)


def existing_record(path: Path) -> dict[str, Any]:
    names = [name for name in names_in(path) if not (name in NOT_CONTENT or name.startswith((LOCK, f".{RECORD}.")))]
    if names and not (path / RECORD).exists():
        raise UsageError(f"{path} is not a run, and is not empty (it holds {min(names)}): choose another folder")
    return read_record(path) if names else {}


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for number in count(1):
        path = Path("runs", stamp + f"-{number}" * (number > 1)).absolute()
        path.parent.mkdir(exist_ok=True)
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
