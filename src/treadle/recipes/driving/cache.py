"""Arrays on disk that are made once, are whole or absent, and are removed when they have long been unused."""

import math
import os
import shutil
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from treadle import UsageError, whole_file
from treadle.recipes.driving.rows import Rows
from treadle.vision.download import cache_folder

FORMAT = 1
DAY = 86_400
KEPT_DAYS = 30
LARGE = 10_000_000  # bytes. Smaller files are many, and do not pay for a look through the cache
NOTICE_SECONDS = 20


def digest(*parts: Any) -> str:
    """A name for arrays' contents and plain values."""
    total = xxhash.xxh3_128()
    for part in parts:
        own = xxhash.xxh3_128()
        for block in part.blocks() if isinstance(part, Rows) else [part]:
            own.update(block.tobytes() if isinstance(block, np.ndarray) else ascii(block).encode())
        total.update(own.digest())
    return total.hexdigest()


def place(kind: str, *key: Any) -> Path:
    return cache_folder() / "driving" / kind / f"{digest(FORMAT, *key)}.npy"


class Notices:
    """Says now and then how far long work has come. Short work stays silent."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, text: str) -> None:
        if time.monotonic() - self._last >= NOTICE_SECONDS:
            print(text, file=sys.stderr)
            self._last = time.monotonic()


class Mapped(Rows):
    """The array at `path`. If that is absent or cut short, it is first written from the blocks of rows of `make()`."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: Any, make: Callable[[], Iterable[Any]]) -> None:
        if (array := _opened(path)) is None:
            with _turn_to_write(path):
                if (array := _opened(path)) is None:
                    _write(path, shape, np.dtype(dtype), make)
                    array = np.load(path, mmap_mode="r")
        super().__init__(array, array.base)
        self.path, self._descriptor, self._offset = path, os.open(path, os.O_RDONLY), array.offset
        weakref.finalize(self, os.close, self._descriptor)

    def gather(self, rows: np.ndarray) -> np.ndarray:
        """`self[rows]` for rows of many pages. Mapping and unmapping those would take as long as copying them."""
        if not hasattr(os, "preadv"):
            return self[rows]
        batch = np.empty((len(rows), *self._array.shape[1:]), self.dtype)
        for row, target in zip(rows.tolist(), batch, strict=True):
            if os.preadv(self._descriptor, [target], self._offset + row * target.nbytes) < target.nbytes:
                raise UsageError(f"{self.path} was cut short while it was in use")
        return batch


def _opened(path: Path) -> Any:
    with suppress(OSError):  # a cache may be read-only
        os.utime(path)  # the time of its last use
    with suppress(FileNotFoundError, EOFError, ValueError):
        return np.load(path, mmap_mode="r")


def _lock_of(path: Path) -> Path:
    """The lock for a file and its drafts. Removing a lock is a race, so each folder has at most 256 that stay."""
    return path.with_name(f".{path.name.lstrip('.')[:2]}.lock")


@contextmanager
def _turn_to_write(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(_lock_of(path))
    try:
        held = lock.acquire(timeout=NOTICE_SECONDS)
    except Timeout:
        print(f"Waiting for another process that is writing in {path.parent}", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield


def _write(path: Path, shape: tuple[int, ...], dtype: np.dtype, make: Callable[[], Iterable[Any]]) -> None:
    size, notice = math.prod(shape) * dtype.itemsize, Notices()
    if size >= LARGE:
        _remove_orphans(path)
        _make_room(path, size)
    with whole_file(path) as file:
        header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for block in make():
            file.write(np.asarray(block, dtype).tobytes())
            notice(f"Caching in {path.parent}: {file.tell() / size:.0%} of {size / 1e9:.2f} GB")


def _remove_orphans(path: Path) -> None:
    """The drafts of writers that were killed. The lock of `path` is held."""
    for draft in path.parents[1].glob("*/.*.npy.*.draft"):
        lock = _lock_of(draft)
        with suppress(Timeout, PermissionError), nullcontext() if lock == _lock_of(path) else FileLock(lock, timeout=0):
            draft.unlink(missing_ok=True)


def _make_room(path: Path, size: int) -> None:
    """A process that has a removed file mapped keeps reading it."""
    idle = []
    for file in path.parents[1].glob("*/*.npy"):
        with suppress(FileNotFoundError):
            stat = file.stat()
            if (days := (time.time() - stat.st_mtime) / DAY) > 1:
                idle.append((days, stat.st_size, file))
    if size <= shutil.disk_usage(path.parent).free + sum(length for _, length, _ in idle):
        for days, _, file in sorted(idle, reverse=True):
            if days > KEPT_DAYS or shutil.disk_usage(path.parent).free < size:
                with suppress(FileNotFoundError, PermissionError):
                    file.unlink()
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise UsageError(
            f"the cache in {path.parents[1]} needs {size / 1e9:.2f} GB more, and {free / 1e9:.2f} GB are free. "
            "Make room, set TREADLE_DATA to a folder on a larger disk, or take fewer --hours or --angles"
        )
