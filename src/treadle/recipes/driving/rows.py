"""Arrays that are read through a memory map, so that their length costs no memory."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

BLOCK = 4096


class Rows:
    """Indexing by position gives a copy of those rows. Indexing by a field's name gives `Rows` again."""

    def __init__(self, array: np.ndarray, pages: Any) -> None:
        self._array, self._pages, self.dtype = np.asarray(array), pages, array.dtype

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, key: str | slice | np.ndarray) -> Any:
        found = self._array[key]
        if isinstance(key, str):
            return Rows(found, self._pages)
        found = found.copy() if isinstance(key, slice) else found
        # The pages stay in the system's cache. Unmapped, they do not count against this process.
        if hasattr(mmap, "MADV_DONTNEED"):
            self._pages.madvise(mmap.MADV_DONTNEED)
        return found

    def __iter__(self) -> Iterator[Any]:
        for block in self.blocks():
            yield from block

    def blocks(self) -> Iterator[np.ndarray]:
        for first in range(0, len(self), BLOCK):
            yield self[first : first + BLOCK]


def spilled(blocks: Iterable[np.ndarray], dtype: Any) -> Rows:
    """The blocks end to end, in a file that has no name and goes with the process. There must be at least one row."""
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            file.write(np.asarray(block, dtype).tobytes())
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Rows(np.frombuffer(pages, dtype), pages)
