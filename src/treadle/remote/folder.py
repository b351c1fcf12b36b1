"""The local folder of a run at a URL."""

import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from treadle.errors import UsageError
from treadle.remote import manifest
from treadle.remote.download import download
from treadle.remote.manifest import FILES, MANIFESTS, WRITERS, Manifest, checkpoint_of, is_same, size_of
from treadle.remote.mirror import Mirror, patiently
from treadle.remote.reading import SILENT_SECONDS
from treadle.remote.store import RemoteError, Store
from treadle.remote.upload import Uploader, local_files
from treadle.runs import checkpoints, history
from treadle.runs.files import move_folder, write_bytes
from treadle.runs.folder import Folder
from treadle.runs.lock import Lock
from treadle.runs.restart import EARLIER
from treadle.runs.run import ACTIVE, RECORD, STATUS

KEPT = "kept-"


class RemoteFolder(Folder):
    """It takes the run over only when it first writes a status, so a call that is refused displaces nobody."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        super().__init__()
        self._connect = lambda: Store(url)
        self._store = self._connect()
        self.run.url, self._cache = self._store.url, self._store.cache("runs")
        self._cache_lock, self._saving = Lock(self._cache / ".lock"), threading.Lock()
        self._writer_file = self._cache / ".writer"  # names the writer whose work the local folder holds
        self._found, self._found_writer, self._damaged_files = Manifest(), "", set[str]()
        self._mirror: Mirror | None = None
        self._begun = self._given_up = False

    def claim(self, where: str | os.PathLike[str] | None) -> tuple[Path, dict[str, Any], dict[str, Any]]:
        patiently(self._refuse_other_content, self._warn)
        self._cache.mkdir(parents=True, exist_ok=True)
        if not self._cache_lock.acquire():
            raise UsageError(f"{self.run.url} is in use by another process with this cache: a run has one writer")
        path = self._cache / self._store.name
        patiently(lambda: self._fetch(path), self._warn)
        return super().claim(path)

    def _refuse_other_content(self) -> None:
        names = set(self._store.list()) - {FILES, MANIFESTS, WRITERS, ".DS_Store"}
        if RECORD in names and self._store.url.startswith(("file:", "local:")):
            raise UsageError(f"{self.run.url} is a run's own folder: give its path, and not a URL")
        if names and RECORD not in names:
            raise UsageError(f"{self.run.url} is not a run, and is not empty (it holds {min(names)}): choose another")

    def _fetch(self, path: Path) -> None:
        self._found_writer, self._found = manifest.last_writer(self._store), manifest.newest(self._store)
        if (own := self._cache / f"{KEPT}{self._found_writer}").is_dir() and self._local_writer() != self._found_writer:
            self._keep_if_further(path)
            shutil.rmtree(path, ignore_errors=True)
            write_bytes(self._writer_file, self._found_writer.encode())
            move_folder(own, path)
        if not self._is_ahead(path):
            self._keep_if_further(path)
            self._writer_file.unlink(missing_ok=True)
            self._found, self._damaged_files = download(self._store, path, self._found, lambda name: True)
            for name in sorted(self._damaged_files):
                self._warn(f"{name} is damaged or missing in {self.run.url}.")

    def _local_writer(self) -> str | None:
        with suppress(OSError):
            return self._writer_file.read_text()
        return None

    def _keep_if_further(self, path: Path) -> None:
        """It may be the only copy. It is taken up again if the URL turns out to be its writer's after all."""
        writer, progress = self._local_writer(), _progress(local_files(path))
        last = progress[1]
        if writer not in (None, self._found_writer) and "step-" in last and progress > _progress(self._found.files):
            shutil.rmtree(kept := self._cache / f"{KEPT}{writer}", ignore_errors=True)
            move_folder(path, kept)
            self._warn(f"{self.run.url} lacks {last} of this machine's earlier run, which is kept as {kept}.")

    def _is_ahead(self, path: Path) -> bool:
        """Whether the local folder holds all that was uploaded, and perhaps more, from the run's last writer."""
        if self._local_writer() != self._found_writer:
            return False
        with suppress(OSError):
            files, names = self._found.files, list(local_files(path))
            whole = all(checkpoints.is_complete(path / name) for name in {*map(checkpoint_of, names)} if name)
            has_rows = (path / history.FILE).stat().st_size >= size_of(files.get(history.FILE, []))
            has_others = all((path / name).exists() for name in files if not checkpoint_of(name))
            last, uploaded = _progress(names), _progress(files)
            return RECORD in names and whole and (last > uploaded or (last == uploaded and has_rows and has_others))
        return False

    def refuse_if_live(self) -> None:
        """A restart displaces no writer. One that used this cache has ended, since its lock was free."""
        silent = manifest.silence(self._store, self._found_writer)
        if self.last_status.get("status") in ACTIVE and silent < SILENT_SECONDS and not self._writer_file.exists():
            raise UsageError(
                f"{self.run.url} cannot be restarted while another process trains it. "
                f"If that has died, try again in {SILENT_SECONDS - silent:.0f} seconds"
            )

    def begin(self, say: Callable[[str], None]) -> None:
        super().begin(say)
        self._begun = self.path is not None

    def write(self, name: str, document: dict[str, Any], durable: bool = True) -> None:
        """The last status waits for its upload here, before the other ranks are let go."""
        super().write(name, document, durable)
        if name == STATUS and self._begun:
            self._upload(wait=document.get("status") not in ACTIVE)

    @contextmanager
    def saving(self) -> Iterator[None]:
        with self._saving:
            yield
        if self._mirror:
            self._mirror.wake()

    def check(self) -> None:
        super().check()
        if self._mirror and self._mirror.displaced:
            raise RemoteError(self._mirror.displaced)

    def close(self) -> None:
        try:
            if self._begun and not self.is_lost and (not self._mirror.displaced if self._mirror else self._differs()):
                self._upload(wait=True)  # with what the sinks wrote as they closed
        finally:
            if self._mirror:
                self._mirror.close()
            super().close()
            self._cache_lock.release()

    def _differs(self) -> bool:
        """For a run that had finished: whether its end is yet to be uploaded, or the program has added to it."""
        assert self.path
        names, files = set(local_files(self.path)) - {"log.txt"}, self._found.files
        added = not all(name in files and is_same(self.path / name, files[name]) for name in names)
        return added and bool(self._found.name or not files)

    def _upload(self, wait: bool) -> None:
        if self._given_up:
            return
        self._given_up = True  # unless this succeeds
        if not self._mirror:
            writer = manifest.writer_after(self._found_writer)
            self._mirror = patiently(lambda: self._take_over(writer), self._warn)
        try:
            if wait:
                self._mirror.flush()
        except RemoteError as error:
            kept = f"{error}. What this process trained is in {self.path}"
            self._warn(f"{kept}.")  # an error that is on its way already may hide this one
            raise RemoteError(kept) from None
        self._given_up = False

    def _take_over(self, writer: str) -> Mirror:
        assert self.path
        store = self._store
        if manifest.last_writer(store) not in (self._found_writer, writer):
            raise UsageError(f"another process took {store.url} over while this one was starting: a run has one writer")
        manifest.sign(store, writer)
        write_bytes(self._writer_file, writer.encode())
        found = manifest.newest(store)  # only now is nothing that it lists going to be deleted
        if not found.name:
            manifest.publish(store, f"{writer}-{0:012d}.json", {})
        stored = {f"{FILES}/{name}" for name in manifest.listed(store, FILES)}
        stored -= {piece.key for name in self._damaged_files for piece in self._found.files[name]}
        files = {name: pieces for name, pieces in found.files.items() if all(piece.key in stored for piece in pieces)}
        uploader = Uploader(store, writer, self.path, files, self._saving)
        return Mirror(self._connect, writer, uploader, super().check, self._warn)

    def _warn(self, text: str) -> None:
        """On stderr, where `quiet` does not hide it."""
        with suppress(OSError, ValueError):
            print(f"treadle: {text}", file=sys.stderr, flush=True)


def _progress(names: Iterable[str]) -> tuple[int, str]:
    """How often a run with these files was restarted, and its last checkpoint."""
    names = list(names)
    restarts = sum(bool(re.fullmatch(rf"{EARLIER}/\d+/{RECORD}", name)) for name in names)
    return restarts, manifest.last_checkpoint(names)
