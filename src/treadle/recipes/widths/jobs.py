"""The trainings that a search writes for `treadle jobs`."""

from collections.abc import Mapping, Sequence
from typing import Any

import treadle
from treadle.recipes.training import OF_ONE_CALL, SINKS
from treadle.recipes.widths.paths import JOBS, SHARED, TRAIN, folder_of
from treadle.recipes.widths.settings import Search
from treadle.recipes.widths.space import Widths, text

LEFT_OUT = (
    *(*OF_ONE_CALL, "fork", "quiet", "device", "ranks", "keep", "page_every", *SINKS),
    *("plain", "channels_last", "micro_batch_size"),
)
"""These may change when a search continues, and a job that is written again must be the same."""


class Jobs:
    """Each method writes jobs, and returns their entries in the search's summary."""

    def __init__(self, settings: Search, run: "treadle.Run", started: str) -> None:
        self._settings, self._run, self._started = settings, run, started

    def of_epoch(self, epoch: int, paths: Sequence[Widths]) -> list[dict[str, Any]]:
        return [
            self._submit(f"{epoch:02}-{number:02}", "sampled" if number > 1 else "mode", epoch, path)
            for number, path in enumerate(paths, 1)
        ]

    def of_result(self, paths: Mapping[str, Widths]) -> list[dict[str, Any]]:
        run = self._run
        return [self._submit(f"step{run.step}-{kind}", kind, run.info["epoch"], path) for kind, path in paths.items()]

    def _submit(self, suffix: str, kind: str, epoch: int, path: Widths) -> dict[str, Any]:
        settings, folder, name = self._settings, folder_of(self._run), f"{self._started}-{suffix}"
        init = (settings.init or folder / SHARED) if settings.warm_jobs else None
        values = settings.training(path=[text(path)], epochs=settings.job_epochs, init=init).values()
        if not settings.drop_last:  # as in the jobs of a search that was stored without this setting
            del values["drop_last"]
        treadle.submit(folder / JOBS, name, TRAIN, {key: value for key, value in values.items() if key not in LEFT_OUT})
        return {"name": name, "kind": kind, "epoch": epoch, "path": text(path)}
