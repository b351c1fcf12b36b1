"""Reading a run. Torch is imported only to load weights."""

import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from treadle.errors import UsageError
from treadle.runs import checkpoints, history
from treadle.runs.checkpoints import Damaged
from treadle.runs.files import local_path, read_json
from treadle.runs.history import Row
from treadle.runs.lock import is_held

T = TypeVar("T")
FORMAT = 3
RECORD, STATUS, LOCK = "run.json", "status.json", ".lock"
ACTIVE = ("loading", "training")


class Run:
    """A run's folder, read afresh on each use. A run that has no folder keeps the same things in memory."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.url: str | None = None
        """Where the run is kept, without credentials, if `path` is a copy of it."""
        self._documents: dict[str, dict[str, Any]] = {}  # the writer's own copies, which are newer than the files
        self._rows: list[Row] = []
        self._was_dry = False

    @property
    def info(self) -> dict[str, Any]:
        """status.json, corrected if the writer has died."""
        info = self._document(STATUS) or {"status": "loading"}
        if info.get("status") in ACTIVE and self.path and not self._documents and not self._has_writer():
            info = self._document(STATUS) or info  # it may have ended cleanly since the first read
            if info.get("status") in ACTIVE:
                info |= {"status": "failed", "error": "its process died", "speed": None, "seconds_left": None}
        return info

    @property
    def status(self) -> str:
        return str(self.info.get("status"))

    @property
    def step(self) -> int:
        return int(self.info.get("step", 0))

    @property
    def metrics(self) -> dict[str, Any]:
        """The latest value of each name."""
        return dict(self.info.get("metrics", {}))

    @property
    def best(self) -> dict[str, dict[str, Any]]:
        """The step and value for each rule, such as "min:valid/loss"."""
        return dict(self.info.get("best", {}))

    @property
    def error(self) -> str | None:
        return self.info.get("error")

    @property
    def settings(self) -> dict[str, Any]:
        return self._section("settings")

    @property
    def config(self) -> dict[str, Any]:
        return self._section("config")

    @property
    def notes(self) -> dict[str, Any]:
        return self._section("notes")

    @property
    def plan(self) -> dict[str, Any]:
        return self._section("plan")

    @property
    def parent(self) -> dict[str, Any]:
        """Of a fork: the `path` and `step` that it began at, and its `changes`, each as [old, new]."""
        return self._section("parent")

    @property
    def provenance(self) -> dict[str, Any]:
        return self._section("provenance")

    @property
    def history(self) -> list[Row]:
        return list(self.rows())

    def rows(self) -> Iterator[Row]:
        return history.read_rows(self.path / history.FILE) if self.path else iter(self._rows)

    @property
    def checkpoints(self) -> list[int]:
        return checkpoints.steps(self.path) if self.path else []

    def checkpoint(self, which: str | int = "last") -> Path:
        """A checkpoint's folder, checked against its manifest. A Transformers or PEFT `from_pretrained` reads it."""

        def checked(checkpoint: Path) -> Path:
            checkpoints.read(checkpoint, only_check=True)
            return checkpoint

        return self._read(which, checked)

    def load(self, module: Any, which: str | int = "last", name: str | None = None, raw: bool = False) -> Any:
        """Put saved weights into a module, and return it."""
        from treadle.runs.weights import load_weights, named_weights

        if self._was_dry:  # so that the rest of the program is tried too
            warnings.warn("a dry run keeps no weights, so the module is left as it is", stacklevel=2)
            return module
        weights = self._read(which, lambda place: checkpoints.state_dict(place, name, raw, named_weights(module)))
        load_weights(module, weights, str(self.path))
        return module

    def weights(self, which: str | int = "last", name: str | None = None, raw: bool = False) -> dict[str, Any]:
        """A module's state dict from "last", "best", one of the rules of `best`, or a step.

        `name` is the module's name in the state. With `raw`, the weights that were trained and not their average.
        """
        return self._read(which, lambda place: checkpoints.state_dict(place, name, raw, {}))

    def optimizer_state(self, which: str | int = "last", name: str = "optimizer") -> dict[str, Any]:
        """An optimizer's state dict, on the CPU. `name` is its name in the state."""
        import torch

        from treadle.runs.plain import decode

        place = self.checkpoint(which)
        if not (stored := checkpoints.read(place, [checkpoints.STATE]).get(checkpoints.STATE)):
            raise UsageError(f"{place} holds only weights")
        shared = decode(checkpoints.with_shards(place, stored["shared"], None), torch.device("cpu"))
        if name not in (optimizers := shared["state"]["optimizers"]):
            raise UsageError(f"the run has no optimizer {name!r}; it has {list(optimizers)}")
        return dict(optimizers[name])

    def _read(self, which: str | int, read: Callable[[Path], T]) -> T:
        if self.path is None:
            raise UsageError("this run kept no checkpoints, because it had run=False or dry_run=True")
        steps = self.checkpoints
        if not isinstance(which, str):
            if which not in steps:
                raise Damaged(f"{self.path} has no checkpoint at step {which}; its checkpoints are {steps}")
            return read(checkpoints.place(self.path, which))
        for step in reversed(steps):
            checkpoint = checkpoints.place(self.path, step)
            try:
                if which == "last":
                    return read(checkpoint)
                best = checkpoints.manifest(checkpoint)["best"]
            except Damaged as error:
                if step == steps[0]:
                    raise
                warnings.warn(f"{error}; it is passed over", stacklevel=2)
                continue
            if (rule := next(iter(best), None) if which == "best" else which) not in best:
                raise UsageError(f"{self.path} has no {which!r} checkpoint; choose from {['last', *best, *steps]}")
            return self._read(best[rule]["step"], read)
        raise UsageError(f"{self.path} has no checkpoint yet")

    def _has_writer(self) -> bool:
        return self.path is not None and is_held(self.path / LOCK)

    def _document(self, name: str) -> dict[str, Any]:
        if self._documents or self.path is None:
            return self._documents.get(name, {})
        try:
            document = read_json(self.path / name)
        except FileNotFoundError:
            return {}
        except UsageError:
            if name == STATUS:  # it is not synced, so a power cut may empty it
                return {}
            raise
        return document if isinstance(document, dict) else {}

    def _section(self, name: str) -> dict[str, Any]:
        return self._document(RECORD).get(name) or {}

    def __repr__(self) -> str:
        return f"<Run {self.url or self.path or 'in memory'}: {self.status} at step {self.step}>"

    def _repr_html_(self) -> str:
        # By name, because the display stands above this package.
        return str(pkgutil.resolve_name("treadle.display.report:notebook_html")(self))


def open(path: str | os.PathLike[str]) -> Run:
    """The run in a folder."""
    folder = local_path(path).absolute()
    read_record(folder)
    return Run(folder)


def read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise UsageError(
            f"{folder} is not a run: " + (f"it has no {RECORD}" if folder.exists() else "it does not exist")
        )
    record = read_json(folder / RECORD)
    if not isinstance(record, dict) or type(record.get("format")) is not int:
        raise UsageError(f"{folder} is not a run: its {RECORD} was not written by Treadle")
    if record["format"] > FORMAT:
        raise UsageError(f"{folder} has format {record['format']}, and this Treadle reads format {FORMAT}: upgrade it")
    return record


def parse_rule(rule: Any) -> tuple[int, str]:
    """Of a rule such as "max:valid/accuracy", the sign with which lower is better, and the metric."""
    direction, _, name = str(rule).partition(":")
    if direction not in ("min", "max") or not name:
        raise UsageError(f"{rule!r} must say which way is better, as min:METRIC or max:METRIC")
    return (1 if direction == "min" else -1), name
