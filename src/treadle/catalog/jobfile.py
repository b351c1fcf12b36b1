"""A job: FOLDER/NAME.json, whose run is FOLDER/NAME. The file holds data only."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

from treadle.errors import UsageError

MAX_BYTES = 1_000_000
MAX_DEPTH = 16
SETTING = re.compile(r"[A-Za-z_][\w.-]*")


@dataclass(frozen=True)
class Job:
    path: Path
    settings: dict[str, Any]
    recipe: str | None = None
    script: str | None = None
    """The file name of the script that the job was written for. It is compared, never run."""

    def __post_init__(self) -> None:
        if [type(target) for target in (self.recipe, self.script) if target is not None] != [str]:
            raise UsageError(f'{self.path} must name either a "recipe" or a "script"')
        if not isinstance(self.settings, dict):
            raise UsageError(f'{self.path}: "settings" must be an object, such as {{"epochs": 2}}')
        if _deeper(self.settings, MAX_DEPTH):
            raise UsageError(f"{self.path}: settings nest more than {MAX_DEPTH} deep")
        if self.name == "run":
            raise UsageError(f"{self.path}: give this job another name, as a folder with a run.json is taken for a run")
        if "run" in self.settings:
            raise UsageError(f'{self.path}: leave out "run"; the run of this job is {self.run}')
        if self.recipe and (once := [name for name in ("restart", "dry_run", "dry-run") if self.settings.get(name)]):
            raise UsageError(f'{self.path}: leave out "{once[0]}"; a job is started until its run has finished')
        if odd := [name for name in self.settings if not SETTING.fullmatch(name)]:
            raise UsageError(f"{self.path}: {odd[0]!r} is not the name of a setting")

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def run(self) -> Path:
        return self.path.with_suffix("")

    @property
    def content(self) -> dict[str, Any]:
        return {**({"script": self.script} if self.script else {"recipe": self.recipe}), "settings": self.settings}

    @cached_property
    def digest(self) -> str:
        """Equal for jobs that ask for the same, whatever their names."""
        return blake2b(json.dumps(self.content, sort_keys=True).encode(), digest_size=12).hexdigest()


def job_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".json" and path.is_file())


def read_job(path: Path) -> Job:
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is too large for a job, which may have {MAX_BYTES:,} bytes")
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f'{path} must hold an object, such as {{"recipe": "classify", "settings": {{"epochs": 2}}}}')
    if unknown := content.keys() - {"recipe", "script", "settings"}:
        raise UsageError(f'{path} has the key {min(unknown)!r}; a job has "recipe" or "script", and "settings"')
    return Job(path, **{"settings": {}, **content})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def _deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    return levels == 0 or any(_deeper(v, levels - 1) for v in (value.values() if isinstance(value, dict) else value))
