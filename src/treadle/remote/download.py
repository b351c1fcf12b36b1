"""Making a local folder hold what a manifest lists."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from treadle.remote.manifest import REPORT, Files, Manifest, Piece, is_same, matching, measure, newest, size_of
from treadle.remote.store import Store
from treadle.runs.files import rename


def download(
    store: Store, folder: Path, manifest: Manifest, wanted: Callable[[str], object], present: Files | None = None
) -> tuple[Manifest, set[str]]:
    """Fetch the wanted files, and remove all that are not the run's. Those in `present` are known to be there.

    Returns the manifest, which is a later one if a writer has pruned this one meanwhile, and the damaged files.
    """
    while True:
        _remove_others(folder, manifest.files)
        damaged = set()
        for name, pieces in manifest.files.items():
            is_present = present and present.get(name) == pieces and (folder / name).exists()
            if wanted(name) and not is_present and not _fetch(store, folder / name, pieces, folder.parent / ".part"):
                damaged.add(name)
        if not damaged or (later := newest(store)) == manifest:
            return manifest, damaged
        manifest, present = later, None


def _fetch(store: Store, target: Path, pieces: list[Piece], part: Path) -> bool:
    """Whether it is whole. Only the pieces that the file lacks are fetched."""
    if is_same(target, pieces):
        return True
    kept, draft, whole = matching(target, pieces), part.with_suffix(".draft"), True
    draft.unlink(missing_ok=True)
    with draft.open("wb") as joined:
        if kept:
            with target.open("rb") as file:
                measure(file, size_of(kept), joined)
    for piece in pieces[len(kept) :]:
        if not store.get(piece.key, part):
            whole = False
            break
        with part.open("rb") as file, draft.open("ab") as joined:
            size, checksum = measure(file, piece.size + 1, joined if len(pieces) > 1 else None)
        whole &= size == piece.size and piece.xxh128 in (checksum, None)
        rename(part, draft) if len(pieces) == 1 else part.unlink()
    target.parent.mkdir(parents=True, exist_ok=True)
    rename(draft, target)
    return whole


def _remove_others(folder: Path, files: Files) -> None:
    """Links go too, since a file that is fetched must not land where one points."""
    folder.mkdir(parents=True, exist_ok=True)
    folders = {parent.as_posix() for name in files for parent in Path(name).parents}
    for parent, inner, names in os.walk(folder):
        for path in (Path(parent, name) for name in inner + names):
            name = path.relative_to(folder).as_posix()
            if path.is_symlink() or not (path.is_dir() or name in files or (files and name == REPORT)):
                with suppress(FileNotFoundError):
                    path.unlink()
            elif path.is_dir() and name not in folders:
                shutil.rmtree(path, ignore_errors=True)
