"""history.jsonl: one JSON object on each line."""

import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
FILE = "history.jsonl"


def read_rows(path: Path, start: int = 0, parse: Callable[[bytes], Any] = json.loads) -> Iterator[Row]:
    """The whole rows from a byte offset on. A line that a kill cut short is left out."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        lines.seek(start)
        for line in lines:
            try:
                row = parse(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(row, dict) and "step" in row:
                yield row


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class History:
    """The writer's end. Without a file, the rows stay in a list."""

    def __init__(self, path: Path | None) -> None:
        self.rows: list[Row] = []
        self.path = path
        self._file = path.open("ab+") if path else None

    @property
    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END) if self._file else len(self.rows)

    def append(self, row: Row) -> None:
        if self._file:
            self._file.write(json.dumps(row).encode() + b"\n")
            self._file.flush()
        else:
            self.rows.append(row)

    def since(self, size: int) -> list[Row]:
        return list(read_rows(self.path, size)) if self.path else self.rows[size:]

    def last(self, step: int) -> tuple[int, Row]:
        """Where the row of the latest step begins, and that row, which is empty if it has none."""
        row = next(iter(deque(read_rows(self.path) if self.path else self.rows, 1)), {})
        if row.get("step") != step:
            return self.size, {}
        return self.size - (len(json.dumps(row)) + 1 if self.path else 1), row

    def cut(self, size: int) -> bool:
        """Go back to an earlier size. False if the file had lost some of that."""
        del self.rows[size:]
        if not self._file:
            return True
        kept = min(size, self.size)
        self._file.truncate(kept)
        self._file.seek(max(0, kept - 1))
        if self._file.read(1) not in (b"", b"\n"):
            self._file.write(b"\n")
        return kept == size

    def close(self) -> None:
        if self._file:
            self._file.close()
