"""Taking checkpoints. The loop waits only for a copy in memory; a thread writes it."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from treadle.engine.best import Best
from treadle.engine.checkpoint.sharded import gather_for_thread
from treadle.engine.checkpoint.snapshot import Snapshot
from treadle.engine.context import Context, Progress
from treadle.runs import checkpoints, holds
from treadle.runs.checkpoints import SHARD, START, STATE
from treadle.runs.files import sync
from treadle.runs.folder import Folder
from treadle.runs.run import FORMAT

FAILED = "could not save"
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
        self._rank, together = context.ranks.rank, snapshot.is_sharded and folder.run.path and context.ranks.size > 1
        self._gather = gather_for_thread(context.ranks) if together else None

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
        files |= self._snapshot.copies.shard_files
        self._snapshot.copies.begin()
        if self._rank:  # rank 0 writes what all share
            files = {name: content for name, content in files.items() if SHARD.fullmatch(name)}
            linked = {name: source for name, source in linked.items() if SHARD.fullmatch(name)}
        if (run := folder.run.path if self._gather else folder.path) is not None:
            if not self._gather:  # else the writers check it together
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

            def synced() -> None:
                self._folder.check()
                if not self._rank:
                    sync(self._folder.history.path or run)  # the checkpoint counts on these rows

            on_each = functools.partial(self._on_each, target) if self._gather else None
            on_each(synced) if on_each else synced()
            checkpoints.write(target, files, linked, facts, self._folder.check, on_each, self._rank)
            self._newest = target
            while self._folder.partial:
                if (place := self._folder.partial.pop()) != target:
                    checkpoints.remove(place)
            if not self._rank and target.name != START and "partial" not in facts:
                self._prune(run, {best["step"] for best in facts["best"].values()})
        except Exception as error:
            self._error = _failure(target, error)

    def _on_each(self, target: Path, work: Callable[[], Any]) -> list[Any]:
        """Each rank's result. If one fails, all do."""
        assert self._gather
        try:
            outcome = work()
        except Exception as error:
            outcome = _failure(target, error, f" on rank {self._rank}")
        outcomes = self._gather(outcome)
        for each in (outcome, *outcomes):
            if isinstance(each, OSError):
                raise each
        return outcomes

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
        self._snapshot.copies.buffers.clear()

    def spare_memory(self) -> list[Tensor]:
        """The buffers of the last checkpoint, once it is written. They are free until the next save."""
        if self._thread:
            with self._timer.span("saving"):
                self._thread.join()
        return list(self._snapshot.copies.buffers.values())

    def wait(self, block: bool = True) -> None:
        """Raise the writer's error, if it had one."""
        if self._thread and (block or not self._thread.is_alive()):
            with self._timer.span("saving"):
                self._thread.join()
            error, self._thread, self._error = self._error, None, None
            if error:
                raise error


def _failure(target: Path, error: Exception, where: str = "") -> OSError:
    if isinstance(error, OSError) and str(error.strerror).startswith(FAILED):
        return error
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    failure = OSError(getattr(cause, "errno", None), f"{FAILED} {target}{where}: {cause}")
    failure.__cause__ = error
    return failure
