"""Reading a history's rows into columns, at 8 bytes a number."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from treadle.display.curves import MOST_LINES, Column, Curve, Logged

BLOCK = 500_000
"""The numbers that are gathered by row before they are sorted into their columns."""
Names = tuple[str, ...]
_LONE_SURROGATE = re.compile(rb"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..")


def parse(line: bytes) -> Any:
    """Half of a surrogate pair, as in a file name that is not UTF-8, is replaced, since orjson would refuse its row."""
    if b"\\" in line:
        line = _LONE_SURROGATE.sub(lambda found: found[1] or rb"\ufffd", line)
    return orjson.loads(line)


def read(rows: Iterable[dict[str, Any]]) -> Logged:
    numbers, others = _Numbers(), defaultdict[str, Column](Column)
    for row in rows:
        try:
            numbers.add(row)
        except TypeError:
            for name, value in row.items():
                if isinstance(value, str | dict | list):
                    _keep(others[name], row["step"], value)
            rest = {name: value for name, value in row.items() if not isinstance(value, str | dict | list)}
            numbers.add({name: math.nan if value is None else value for name, value in rest.items()})
    logged = Logged()
    for name, curve in numbers.curves().items():
        if name not in others or not np.isnan(curve.values).all():
            logged.numbers[name] = [curve]
    for name, column in others.items():
        if (texts := _only(column, str)).steps:
            logged.texts[name] = texts
        if (images := _only(column, dict)).steps:
            logged.images[name] = images
        if (arrays := _only(column, list)).steps:
            _add_arrays(logged, name, arrays)
    return logged


class _Numbers:
    """Rows with the same names fill one table, so no number is touched in Python. Columns share their steps."""

    def __init__(self) -> None:
        self._tables: dict[Names, array[float]] = {}
        self._size = self._rows = 0
        self._values: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._steps: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, row: dict[str, Any]) -> None:
        """Raises TypeError, and adds nothing, unless every value is a number."""
        if (table := self._tables.get(names := tuple(row))) is None:
            table = self._tables[names] = array("d")
        table.fromlist([*row.values(), self._rows])
        self._rows += 1
        self._size += len(names)
        if self._size > BLOCK:
            self._sort()

    def _sort(self) -> None:
        tables = [(names, own) for names, own in self._tables.items() if own and "step" in names]
        found: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        places = []
        for number, (names, own) in enumerate(tables):
            *columns, row_numbers = np.frombuffer(own).reshape(-1, len(names) + 1).T.copy()
            places.append(row_numbers)
            for name, column in zip(names, columns, strict=True):
                found[name][number] = column
        steps, merged = found.pop("step", {}), {}
        for name, pieces in found.items():
            if (sources := tuple(pieces)) not in merged:
                order = np.concatenate([places[each] for each in sources]).argsort(kind="stable")
                merged[sources] = order, np.concatenate([steps[each] for each in sources])[order].astype(np.int64)
            order, own_steps = merged[sources]
            self._values[name].frombytes(_finite(np.concatenate(list(pieces.values()))[order]).tobytes())
            self._steps[name].append(own_steps)
        self._tables, self._size = {}, 0

    def curves(self) -> dict[str, Curve]:
        self._sort()
        curves, joined = {}, {}
        for name, pieces in self._steps.items():
            if (sources := tuple(map(id, pieces))) not in joined:
                joined[sources] = np.concatenate(pieces)
            curves[name] = Curve(joined[sources], np.frombuffer(self._values[name]))
        return curves


def _keep(column: Column, step: int, value: Any) -> None:
    """Of arrays that are not drawn as lines, only the latest is shown."""
    if (
        column.values
        and isinstance(value, list)
        and isinstance(last := column.values[-1], list)
        and not _is_lines(last)
    ):
        column.steps.pop()
        column.values.pop()
    column.steps.append(step)
    column.values.append(value)


def _is_lines(value: list[Any]) -> bool:
    return 0 < len(value) <= MOST_LINES and not isinstance(value[0], list)


def _add_arrays(logged: Logged, name: str, column: Column) -> None:
    if len(column.steps) > 1 and _is_lines(column.values[-1]):
        with suppress(TypeError, ValueError):  # its length varies, or it holds more than numbers
            steps, table = np.array(column.steps), _finite(np.array(column.values, dtype=np.float64))
            logged.numbers.setdefault(name, []).extend(Curve(steps, line, f"[{i}]") for i, line in enumerate(table.T))
            return
    logged.arrays[name] = (column.steps[-1], column.values[-1])


def _only(column: Column, kind: type) -> Column:
    places = [place for place, value in enumerate(column.values) if isinstance(value, kind)]
    return Column([column.steps[place] for place in places], [column.values[place] for place in places])


def _finite(numbers: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(numbers), numbers, np.nan)
