"""The commands that look at runs: status, report and validate."""

import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import treadle
from treadle.catalog.find import find_runs
from treadle.display.status import as_table, survey
from treadle.display.streams import SafeStream
from treadle.display.words import printable
from treadle.errors import UsageError
from treadle.jobs.rules import Rules
from treadle.jobs.validator import Validator
from treadle.recipes.training import package_of
from treadle.remote.reading import runs_at
from treadle.runs.files import is_url
from treadle.runs.redaction import redacted

REFRESH = 2  # seconds
CLEAR = "\x1b[H\x1b[2J"


@dataclass(kw_only=True)
class Listing:
    folder: Path = field(default=Path("runs"), metadata={"positional": True})
    """A run, or a folder or URL with runs below it."""
    watch: bool = False
    """Show the list again every two seconds, until Ctrl-C."""
    json: bool = False
    """Print a JSON list, on one line."""


@dataclass(kw_only=True)
class Reporting:
    runs: list[Path] = field(metadata={"positional": True})
    """Runs, or folders of runs. Each may be a URL."""
    out: Path | None = None
    """The file to write. By default RUN/report.html, or comparison.html for several runs."""


@dataclass(kw_only=True)
class Validating(Rules):
    run: Path = field(metadata={"positional": True})
    """A run of one of the recipes. It need not have started yet."""
    data: str | None = None
    """What to score on. By default the run's own validation data."""
    device: str = "auto"
    """Such as cpu or cuda:1. With auto, the best present."""
    batch_size: int | None = None
    """Samples in a batch. By default the recipe's choice."""


def status(settings: Listing) -> None:
    out = SafeStream.of(sys.stdout)
    terminal = out.isatty() and not settings.json
    while True:
        entries = survey(settings.folder)
        if settings.json:
            text = json.dumps(entries)
        elif entries:
            text = as_table(entries, color=terminal and not os.environ.get("NO_COLOR"))
        else:
            text = printable(redacted(f"There are no runs under {settings.folder}."))
        print(CLEAR * (terminal and settings.watch) + text, file=out, flush=True)
        if not settings.watch or out.error:
            return
        time.sleep(REFRESH)


def report(settings: Reporting) -> None:
    runs: dict[Path | str, Path | str] = {}
    for folder in settings.runs:
        found: Sequence[Path | str] = list(runs_at(folder).values()) if is_url(folder) else find_runs(folder)
        if not found:
            raise UsageError(redacted(f"{folder} is not a run, and has none below it"))
        runs |= {path if isinstance(path, str) else path.resolve(): path for path in found}
    print(printable(str(treadle.report(*runs.values(), out=settings.out))))


def validate(settings: Validating) -> None:
    with Validator(settings.run, settings) as validator:
        run = validator.wait_for_run()
        recipe = package_of(run)
        keywords = recipe.scoring(run, settings.data)
        if settings.batch_size is not None:
            keywords["batch_size"] = settings.batch_size
        if hasattr(recipe, "after_score"):
            keywords["after_score"] = partial(recipe.after_score, validator.output.path, keywords["loss"])
        validator.follow(**keywords | {"device": settings.device})
        if hasattr(recipe, "write_predictions") and (best := validator.output.summary()["best"]):
            recipe.write_predictions(validator.output.path, run, best["step"], keywords["data"], settings.device)
