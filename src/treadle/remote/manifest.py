"""What a remote run holds at one moment, and who writes it."""

import json
import os
import re
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from xxhash import xxh128

from treadle.errors import UsageError
from treadle.remote.store import Store
from treadle.runs import checkpoints
from treadle.runs.run import RECORD

WRITERS, FILES, MANIFESTS = "writers", "files", "manifests"
REPORT = "report.html"
"""It is made from the rest, so it stays local."""
FORMAT = 1
CHUNK = 1 << 22
_WRITER = r"\d{9}-[0-9a-f]{12}"
_NAMES = {WRITERS: _WRITER, FILES: rf"{_WRITER}-\d+-[\w.-]*", MANIFESTS: rf"{_WRITER}-\d{{12}}\.json"}
_IN_CHECKPOINT = re.compile(rf"({checkpoints.FOLDER}/(?:step-\d+|{re.escape(checkpoints.START)}))/")


class Piece(NamedTuple):
    key: str
    size: int
    xxh128: str | None
    """None in a run's folder that other means have copied to the URL."""


Files = dict[str, list[Piece]]


@dataclass(frozen=True)
class Manifest:
    name: str = ""
    files: Files = field(default_factory=dict)


def newest(store: Store) -> Manifest:
    """It lists no files if there is no run."""
    names = listed(store, MANIFESTS)
    for name in reversed(names):
        content = store.read(f"{MANIFESTS}/{name}")
        if content is None and listed(store, MANIFESTS) != names:
            return newest(store)
        try:
            document = json.loads(content or b"")
        except (ValueError, RecursionError):
            continue  # where objects are not written in one step, a kill may have cut it short
        if RECORD in (files := _checked(document, f"{store.url}/{MANIFESTS}/{name}")):
            return Manifest(name, files)
        break
    else:
        if listed(store, FILES):  # the first manifest comes before them
            raise UsageError(f"{store.url} is damaged: none of its {MANIFESTS} can be read")
    return Manifest("", _copied(store) if RECORD in store.list() else {})


def publish(store: Store, name: str, files: Files) -> None:
    store.write(f"{MANIFESTS}/{name}", json.dumps({"format": FORMAT, "files": files}).encode())


def listed(store: Store, folder: str) -> list[str]:
    """In order. Objects that Treadle did not name are left alone."""
    return sorted(name for name in store.list(folder) if re.fullmatch(_NAMES[folder], name, re.ASCII))


def last_writer(store: Store) -> str:
    return max(listed(store, WRITERS), default="")


def writer_after(writer: str) -> str:
    return f"{int(writer[:9] or 0) + 1:09d}-{os.urandom(6).hex()}"


def sign(store: Store, writer: str) -> None:
    """Take the run, and later show that its writer is alive."""
    facts = {"host": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
    store.write(f"{WRITERS}/{writer}", json.dumps(facts).encode())


def signature(store: Store, writer: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        match json.loads(writer and (store.read(f"{WRITERS}/{writer}") or "")):
            case {"host": str(), "pid": int(), "time": float()} as facts:
                return facts
    return {}


def silence(store: Store, writer: str) -> float:
    """Seconds since its last sign of life."""
    return float(time.time() - signature(store, writer).get("time", 0))


def checkpoint_of(name: str) -> str | None:
    """The checkpoint that a file belongs to, such as "checkpoints/step-000000100"."""
    return found[1] if (found := _IN_CHECKPOINT.match(name)) else None


def last_checkpoint(names: Iterable[str]) -> str:
    return max(filter(None, map(checkpoint_of, names)), default="")


def matching(path: Path, pieces: list[Piece]) -> list[Piece]:
    """The first pieces, as far as the file begins with them."""
    found = []
    with suppress(FileNotFoundError), path.open("rb") as file:
        for piece in pieces:
            if measure(file, piece.size) != piece[1:]:
                break
            found.append(piece)
    return found


def is_same(path: Path, pieces: list[Piece]) -> bool:
    return path.is_file() and path.stat().st_size == size_of(pieces) and matching(path, pieces) == pieces


def size_of(pieces: list[Piece]) -> int:
    return sum(piece.size for piece in pieces)


def measure(file: IO[bytes], most: int, copy: IO[bytes] | None = None) -> tuple[int, str]:
    """The size and checksum of the file's next bytes."""
    size, total = 0, xxh128()
    while chunk := file.read(min(CHUNK, most - size)):
        size += len(chunk)
        total.update(chunk)
        if copy:
            copy.write(chunk)
    return size, total.hexdigest()


def _checked(document: Any, origin: str) -> Files:
    try:
        if document["format"] > FORMAT:
            raise UsageError(f"{origin} has format {document['format']}, and this Treadle reads {FORMAT}: upgrade it")
        files = {name: [Piece(*piece) for piece in pieces] for name, pieces in document["files"].items()}
        for name, pieces in files.items():
            if not _is_inside(name) or any(parent.as_posix() in files for parent in PurePath(name).parents):
                raise UsageError(f"{origin} is refused: {name!r} is not the name of a file inside a run")
            for key, size, checksum in pieces:
                is_key = re.fullmatch(f"{FILES}/{_NAMES[FILES]}", key)
                if not (is_key and type(size) is int and size >= 0 and isinstance(checksum, str)):
                    raise TypeError
    except (TypeError, KeyError, AttributeError):
        raise UsageError(f"{origin} was not written by Treadle") from None
    return files


def _is_inside(name: str) -> bool:
    path = PurePath(name)
    plain = path.parts and path.as_posix() == name and "\0" not in name
    return bool(plain and not path.anchor and ".." not in path.parts and not name.startswith(".lock"))


def _copied(store: Store, folder: str = "") -> Files:
    files: Files = {}
    for name, size in store.list(folder).items():
        if _is_inside(key := f"{folder}/{name}".lstrip("/")) and key not in _NAMES:
            files |= _copied(store, key) if size is None else {key: [Piece(key, size, None)]}
    return files
