"""Taking checkpoints. The loop waits only for a copy in memory; a thread writes it."""

import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.engine.best import Best
from treadle.engine.checkpoint.snapshot import Snapshot
from treadle.engine.context import Context, Progress
from treadle.runs import checkpoints, holds
from treadle.runs.checkpoints import START, STATE
from treadle.runs.files import sync
from treadle.runs.folder import Folder
from treadle.runs.run import FORMAT

WRITER_NICENESS = 5  # a quarter of a busy core; at half, every parallel kernel would take twice as long


class Saver:
    def __init__(
        self,
        context: Context,
        progress: Progress,
        folder: Folder,
        snapshot: Snapshot,
        best: Best,
        keep: Any,
        sync_device: Callable[[], None],
        paused: Callable[[], Any],
    ) -> None:
        self._timer, self._progress, self._folder, self._snapshot = context.timer, progress, folder, snapshot
        self._best, self._keep, self._sync_device, self._paused = best, keep, sync_device, paused
        self.step: int | None = None
        """That of the newest checkpoint."""
        self.owes = False
        """Whether that one was taken before its step's validation, and is to be replaced."""
        self._newest: Path | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def save(self, *, start: bool = False, partial: bool = False, ending: Any = None, owed: Any = None) -> None:
        """A `partial` checkpoint holds weights alone."""
        folder, step = self._folder, self._progress.step
        with self._timer.span("saving"), self._paused():
            self._sync_device()
            self._snapshot.check_finite()
            if not folder.run.path:
                return
            self.wait()
            files, linked, modules = self._snapshot.weights(self._newest)
            if not partial:
                notes = {"ending": ending, "owed": owed, "history": folder.history.size, "outputs": folder.outputs()}
                files[STATE] = self._snapshot.state(notes)
                self.step, self.owes = None if start else step, bool(owed)
        if (run := folder.path) is not None:
            folder.check()
            target = run / checkpoints.FOLDER / START if start else checkpoints.place(run, step)
            facts = {"format": FORMAT, "step": step, "modules": modules, "best": self._best.found}
            arguments = run, target, files, linked, facts | ({"partial": True} if partial else {})
            self._thread = threading.Thread(target=folder.saving()(self._write), args=arguments, name="treadle-save")
            self._thread.start()

    def continue_from(self, checkpoint: Path, is_start: bool, owes: bool) -> None:
        """The state has just been loaded from here."""
        self.step, self._newest, self.owes = None if is_start else self._progress.step, checkpoint, owes
        self._snapshot.continue_from(checkpoint if self._folder.path else None)

    def _write(
        self, run: Path, target: Path, files: dict[str, Any], linked: dict[str, Path], facts: dict[str, Any]
    ) -> None:
        try:
            if sys.platform == "linux" and hasattr(os, "nice"):  # elsewhere it would apply to the whole process
                os.nice(WRITER_NICENESS)
            sync(self._folder.history.path or run)  # the checkpoint counts on these rows
            checkpoints.write(target, files, linked, facts, self._folder.check)
            self._newest = target
            while self._folder.partial:
                if (place := self._folder.partial.pop()) != target:
                    checkpoints.remove(place)
            if target.name != START and "partial" not in facts:
                self._prune(run, {best["step"] for best in facts["best"].values()})
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            self._error = OSError(getattr(cause, "errno", None), f"could not save {target}: {cause}")
            self._error.__cause__ = error

    def _prune(self, run: Path, best: set[int]) -> None:
        steps, keep = checkpoints.steps(run), self._keep
        old = [] if keep == "all" else [step for step in steps[:-keep] if step not in best]
        held = holds.held_steps(run, steps) if old else set()
        gone = [checkpoints.place(run, step) for step in old if step not in held]
        for place in [run / checkpoints.FOLDER / START, *gone]:
            if place.exists():
                checkpoints.remove(place)

    def wait_for_start(self) -> None:
        """No row comes before it, so a history without any checkpoint shows that they were deleted."""
        if self._newest is None:
            self.wait()

    def release(self) -> None:
        self._snapshot.release()

    def wait(self, block: bool = True) -> None:
        """Raise the writer's error, if it had one."""
        if self._thread and (block or not self._thread.is_alive()):
            with self._timer.span("saving"):
                self._thread.join()
            error, self._thread, self._error = self._error, None, None
            if error:
                raise error
