"""Reading a run, wherever it is."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from treadle.errors import UsageError
from treadle.remote import manifest
from treadle.remote.download import download
from treadle.remote.manifest import MANIFESTS, WRITERS, Files
from treadle.remote.store import Store
from treadle.runs import checkpoints
from treadle.runs import run as local
from treadle.runs.files import is_url
from treadle.runs.history import Row
from treadle.runs.holds import FOLDER as VALIDATION
from treadle.runs.lock import Lock
from treadle.runs.restart import EARLIER
from treadle.runs.run import RECORD, STATUS, Run, read_record

T = TypeVar("T")
FRESH_SECONDS = 2.0
SILENT_SECONDS = 60.0
"""After which a writer that has given no sign of life is taken to have died."""
DEEPEST = 4


def open(path: str | os.PathLike[str]) -> Run:
    """The run in a folder, or at a URL."""
    return RemoteRun(path) if is_url(path) else local.open(path)


def glance(path: str | os.PathLike[str]) -> Run:
    """As `open`, but of a run at a URL only the record and the status are fetched."""
    return RemoteRun(path, brief=True) if is_url(path) else local.open(path)


def runs_at(url: str | os.PathLike[str], parts: tuple[str, ...] = ()) -> dict[str, str]:
    """The run at a URL, or else those below it: the URL of each, with its credentials, by its name."""
    store = Store(url)
    names = store.list()
    if RECORD in names or {WRITERS, MANIFESTS} <= names.keys():
        return {"/".join(parts) or store.name: os.fspath(url)}
    if not (names or parts):
        raise UsageError(f"there is nothing at {store.url}")
    folders = [name for name in sorted(names) if names[name] is None and name[:1] != "." and len(parts) < DEEPEST]
    return dict(found for name in folders for found in runs_at(store.below(name), (*parts, name)).items())


class RemoteRun(Run):
    """Its `path` is a copy in the cache, to which weights come only when they are asked for."""

    path: Path

    def __init__(self, url: str | os.PathLike[str], brief: bool = False) -> None:
        self._store, self._brief = Store(url), brief
        super().__init__(self._store.cache("copies") / self._store.name)
        self.url = self._store.url
        self._fetched: Files = {}
        self._refresh()

    @property
    def checkpoints(self) -> list[int]:
        self._keep_fresh()
        return super().checkpoints

    def rows(self) -> Iterator[Row]:
        self._keep_fresh()
        return super().rows()

    def checkpoint(self, which: str | int = "last") -> Path:
        self._read(which, lambda place: self._fetch_checkpoint(place, whole=True))
        return super().checkpoint(which)

    def fetch_checkpoints(self, step: int | None = None) -> Path:
        """Those that a fork takes: that of `step`, or else the last that holds more than weights, and its best ones."""
        if step is None:
            places = {each: checkpoints.place(self.path, each) for each in self.checkpoints}
            whole = [each for each, place in places.items() if not checkpoints.manifest(place).get("partial")]
            return self.fetch_checkpoints(whole[-1]) if whole else self.path
        place = self.checkpoint(step)
        for each in {best["step"] for best in checkpoints.manifest(place)["best"].values()} & {*self.checkpoints}:
            self.checkpoint(each)
        return place

    def _read(self, which: str | int, read: Callable[[Path], T]) -> T:
        if isinstance(which, str) and which != "last":  # it comes back here with the step
            return super()._read(which, read)
        while True:
            steps = self.checkpoints
            try:
                return super()._read(which, lambda place: read(self._fetch_checkpoint(place)))
            except checkpoints.Damaged:
                self._refresh()
                if self.checkpoints == steps:  # otherwise it was pruned while it was fetched
                    raise

    def _document(self, name: str) -> dict[str, Any]:
        self._keep_fresh()
        return super()._document(name)

    def _has_writer(self) -> bool:
        return manifest.silence(self._store, manifest.last_writer(self._store)) < SILENT_SECONDS

    def _keep_fresh(self) -> None:
        if time.monotonic() - self._refreshed > FRESH_SECONDS:
            self._refresh()

    def _refresh(self) -> None:
        self._manifest = manifest.newest(self._store)
        if not self._manifest.files:
            raise UsageError(f"{self.url} is not a run: none has been uploaded there")
        self._fetch(self._is_shown)
        read_record(self.path)

    def _is_shown(self, name: str) -> bool:
        if self._brief:
            return name in (RECORD, STATUS) or name.startswith(f"{VALIDATION}/")
        if name.startswith(f"{checkpoints.FOLDER}/"):
            return name.endswith(f"/{checkpoints.MANIFEST}")
        return not name.startswith(f"{EARLIER}/")

    def _fetch_checkpoint(self, place: Path, whole: bool = False) -> Path:
        """Unless it is wanted `whole`, without the optimizers' state, which is most of it."""
        inside = f"{checkpoints.FOLDER}/{place.name}/"
        left_out = () if whole or "state" in checkpoints.manifest(place)["modules"] else f"{inside}state."
        self._fetch(lambda name: name.startswith(inside) and not name.startswith(left_out))
        return place

    def _fetch(self, wanted: Callable[[str], object]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with Lock(self.path.parent / ".lock"):  # other readers share the copy
            self._manifest, damaged = download(self._store, self.path, self._manifest, wanted, self._fetched)
        self._fetched |= {name: each for name, each in self._manifest.files.items() if wanted(name)}
        self._fetched = {name: each for name, each in self._fetched.items() if name not in damaged}
        self._refreshed = time.monotonic()
