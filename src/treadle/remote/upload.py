"""One upload: the folder as a kill could have left it, then its manifest. After that, what it outdates is deleted."""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from treadle.remote import manifest
from treadle.remote.manifest import FILES, MANIFESTS, WRITERS, Files, Piece, checkpoint_of, matching, measure, size_of
from treadle.remote.store import Outage, Store
from treadle.runs import checkpoints, history
from treadle.runs.files import files_below
from treadle.runs.folder import OUTPUTS
from treadle.runs.run import RECORD, STATUS

GRACE_SECONDS = 60.0
"""For which an outdated object stays, as a reader may be fetching it."""
SETTLED_SECONDS = 2.0
"""A file that is younger may change again without a new modification time."""
_LOCAL = re.compile(rf"\.lock|{manifest.REPORT}$|(.*/)?({checkpoints.FOLDER}/\.(?!start/)|\..*\.draft$|\.lock\b)")
_SAVED = re.compile(rf"(?!{OUTPUTS})(.*/)?{checkpoints.FOLDER}/(step-\d+|\.start)/")
"""In a checkpoint of this run, an earlier one or one inside it. Such a file never changes."""


def local_files(folder: Path) -> Iterator[str]:
    """The names of those that are uploaded."""
    names = (name.replace(os.sep, "/") for name in files_below(folder))
    return (name for name in names if not _LOCAL.match(name) and (folder / name).is_file())


class Uploader:
    def __init__(self, store: Store, writer: str, folder: Path, files: Files, saving: AbstractContextManager[Any]):
        """`files` are those of the newest manifest. While `saving` is held, the checkpoints stay as they are."""
        self._store, self._writer, self._folder, self._saving = store, writer, folder, saving
        self._files = {name: pieces for name, pieces in files.items() if all(piece.xxh128 for piece in pieces)}
        self._stored = {piece.xxh128: piece for pieces in self._files.values() for piece in pieces}
        self._unchanged: dict[tuple[Any, ...], list[Piece]] = {}
        self._staging, self._numbers = folder.parent / ".staging" / writer, count(1)
        shutil.rmtree(self._staging.parent, ignore_errors=True)
        self._manifest, self._objects = "", set[str]()
        self._outdated: dict[str, float] = {}
        self.moved = time.monotonic()
        """When some bytes were last sent."""

    def upload(self, check: Callable[[], None]) -> None:
        """`check` raises if the folder or the run is no longer this process's."""
        check()
        self._staging.mkdir(parents=True, exist_ok=True)
        try:
            files, unchanged = self._send_files()
        finally:
            shutil.rmtree(self._staging, ignore_errors=True)
        check()
        if files != self._files or not self._manifest:
            name = f"{self._writer}-{next(self._numbers):012d}.json"
            self._objects.add(f"{MANIFESTS}/{name}")
            manifest.publish(self._store, name, files)
            # A writer that takes over after this check finds this manifest, so it needs nothing that is outdated here.
            check()
            self._retire(name, files)
        self._unchanged = unchanged

    def prune(self, at_once: bool) -> None:
        """Manifests go first, so each that remains is whole."""
        due = [key for key, since in self._outdated.items() if at_once or time.monotonic() - since > GRACE_SECONDS]
        for key in sorted(due, key=lambda key: (not key.startswith(MANIFESTS), key)):
            self._store.delete(key)
            del self._outdated[key]
            self._note_progress()

    def _send_files(self) -> tuple[Files, dict[tuple[Any, ...], list[Piece]]]:
        files, unchanged = {}, {}

        def send(name: str, stamp: tuple[Any, ...] | None, kept: list[Piece], rest: Path | None) -> None:
            files[name] = kept + ([self._send(name, rest)] if rest else [])
            if stamp:
                unchanged[stamp] = files[name]

        with self._saving:
            names = set(local_files(self._folder))
            saved = [name for name in names if checkpoint_of(name)]
            self._refuse_partial(names)
            # Rows come after the first checkpoint, and a history without one is taken for a run that lost them.
            together = [name for name in [STATUS, *saved, *[history.FILE] * bool(saved)] if name in names]
            staged = [self._stage(name) for name in together]
        inner = set(filter(_SAVED.match, names)) - {*together}
        for name in sorted(inner):  # their run may prune them before their turn would come
            with suppress(FileNotFoundError):
                staged.append(self._stage(name))
        for each in staged:
            send(*each)
        for name in sorted(names - inner - {*together, history.FILE}):
            with suppress(FileNotFoundError):  # an output that has just been moved or deleted
                send(*self._stage(name))
        return files, unchanged

    def _refuse_partial(self, names: set[str]) -> None:
        """If the local folder is being deleted, the run must not follow it."""
        last = manifest.last_checkpoint(names)
        is_new = not manifest.last_checkpoint(self._files) or not (self._folder / history.FILE).stat().st_size
        whole = checkpoints.is_complete(self._folder / last) if last else is_new
        if RECORD not in names or not whole:
            raise Outage(f"{self._folder} has lost some of its files")

    def _stage(self, name: str) -> tuple[str, tuple[Any, ...] | None, list[Piece], Path | None]:
        """Its name, its stamp, the pieces that are stored already, and a private copy of the rest."""
        path, staged, now = self._folder / name, self._staging / str(next(self._numbers)), time.time()
        status, is_saved = path.stat(), _SAVED.match(name)
        # Frozen weights are one file with a name in each checkpoint.
        place = (path.name, status.st_ino) if is_saved and status.st_nlink > 1 else (name, status.st_ino)
        stamp = (*place, status.st_size, status.st_mtime_ns) if now - status.st_mtime > SETTLED_SECONDS else None
        if stamp in self._unchanged:
            return name, stamp, self._unchanged[stamp], None
        if is_saved:
            with suppress(OSError):
                os.link(path, staged)
                return name, stamp, [], staged
        kept = matching(path, self._files.get(name, []))
        if size_of(kept) == status.st_size:
            return name, stamp, kept, None
        # Each piece is at least twice the next. So they stay few, and a byte is sent again only a few times.
        while kept and kept[-1].size < 2 * (status.st_size - size_of(kept)):
            kept.pop()
        with path.open("rb") as file, staged.open("wb") as copy:
            file.seek(size_of(kept))
            measure(file, max(0, status.st_size - size_of(kept)), copy)
        return name, stamp, kept, staged

    def _send(self, name: str, staged: Path) -> Piece:
        with staged.open("rb") as file:
            size, checksum = measure(file, staged.stat().st_size)
        if checksum not in self._stored:
            readable = re.sub(r"[^\w.-]", "-", name, flags=re.ASCII)[-100:]
            self._objects.add(key := f"{FILES}/{self._writer}-{next(self._numbers)}-{readable}")
            self._store.put(staged, key, self._note_progress)
            self._stored[checksum] = Piece(key, size, checksum)
        staged.unlink()
        self._note_progress()
        return self._stored[checksum]

    def _retire(self, name: str, files: Files) -> None:
        """Note what the new manifest outdates. The first time, that includes whatever earlier writers left."""
        if not self._manifest:
            for folder in (MANIFESTS, FILES, WRITERS):
                bound = name if folder == MANIFESTS else self._writer
                earlier = (each for each in manifest.listed(self._store, folder) if each < bound)
                self._objects.update(f"{folder}/{each}" for each in earlier)
        self._manifest, self._files = name, files
        self._stored = {piece.xxh128: piece for pieces in files.values() for piece in pieces}
        needed = {f"{MANIFESTS}/{name}", *(piece.key for pieces in files.values() for piece in pieces)}
        self._outdated |= dict.fromkeys(self._objects - needed, time.monotonic())
        self._objects = needed

    def _note_progress(self) -> None:
        self.moved = time.monotonic()
