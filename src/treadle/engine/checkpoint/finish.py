"""The end of a run: finishing it, adding to its last row, taking that back to extend it, and the last status."""

import traceback
from contextlib import nullcontext, suppress
from typing import Any

from treadle.display.console import Console
from treadle.engine import signals
from treadle.engine.best import Best
from treadle.engine.checkpoint.save import Saver
from treadle.engine.context import Context, Progress, StepRecord
from treadle.engine.ema import EMA
from treadle.engine.logger import Logger
from treadle.engine.status import Status
from treadle.errors import Changed, Diverged
from treadle.runs.folder import CUT, OUTPUTS, Folder
from treadle.runs.history import Row
from treadle.runs.redaction import redacted
from treadle.runs.run import RECORD, STATUS

LIMIT = "the limit"


class Finish:
    def __init__(
        self,
        context: Context,
        patience: int | None,
        progress: Progress,
        folder: Folder,
        console: Console,
        status: Status,
        logger: Logger,
        saver: Saver,
        ema: EMA,
        best: Best,
        stop: signals.Signals,
    ) -> None:
        self._ranks, self._say, self._patience, self._progress = context.ranks, context.say, patience, progress
        self._folder, self._console, self._status, self._logger = folder, console, status, logger
        self._saver, self._ema, self._best, self._signals = saver, ema, best, stop
        self.signal = 0
        """The stop signal that all ranks have agreed on."""
        self.untouched = False
        """Whether the run had finished, so that its folder stays as it is."""
        self._withdrawn: tuple[int | None, list[Row], set[str]] | None = None

    def recall(self, shared: dict[str, Any] | None, passed_over: bool, epochs: int) -> None:
        """From the checkpoint that the run continues at, after so many whole epochs, tell whether it had finished."""
        progress, last_status = self._progress, self._folder.last_status
        self._earlier: Any = shared and shared["ending"]
        self._outputs: list[str] = shared["outputs"] if shared else []
        # Where the last row begins.
        self._tail = self._earlier["tail"] if self._earlier else shared["history"] if shared else 0
        self._had_finished = bool(shared) and last_status.get("status") == "finished" and not passed_over
        if shared and self._earlier:
            same_rules = (shared["limit"], self._earlier["patience"]) == (progress.limit, self._patience)
            given_up = self._patience is not None and self._best.waited >= self._patience  # under any limit
            stays_stopped = self._earlier["reason"] != LIMIT and (same_rules or given_up)
            progress.finished = progress.at_limit(epochs) or stays_stopped
            self.untouched = progress.finished and self._had_finished

    def leave_as_finished(self) -> None:
        """Take on the record and status of the run that had finished."""
        self._folder.remember(RECORD, self._folder.previous)
        self._folder.remember(STATUS, self._folder.last_status)
        self._status.metrics, self._status.word = self._folder.last_status["metrics"], "finished"

    def rewind(self, resumed: bool) -> None:
        """Cut the history and the outputs back to the checkpoint."""
        folder = self._folder
        rows = folder.history.since(self._tail)
        if not folder.history.cut(self._tail) and folder.path:
            self._say("history.jsonl has lost some of its rows.")
        files = set(folder.outputs()).difference(self._outputs) if folder.previous and not self._had_finished else set()
        if files:
            folder.move_outputs(files, OUTPUTS, CUT)
            self._say(f"Files that are newer than the checkpoint are moved to {CUT}/: {len(files)}.")
        self._withdrawn = (self._saver.step, rows, files) if resumed else None
        self._tail = folder.history.size
        if self._earlier and (row := self._earlier["final" if self._progress.finished else "regular"]):
            folder.history.append(row)
            self._logger.remember(row)
        self._status.write("loading")

    def save_fork(self, owed: Any) -> None:
        """The parent's state, as the fork's first checkpoint. Until that is whole, the fork has not been made."""
        self._saver.save(ending=self._earlier | {"tail": self._tail} if self._progress.finished else None, owed=owed)
        self._ranks.on_rank0(self._saver.wait)

    def _undo_rewind(self) -> bool:
        """A Loop's loss is compared only when it is used, and a refusal must still leave the folder as it was."""
        if not self._withdrawn or self._withdrawn[0] != self._saver.step:
            return False
        (_, rows, files), folder = self._withdrawn, self._folder
        folder.history.cut(self._tail)
        for row in rows:
            folder.history.append(row)
        folder.move_outputs(files, CUT, OUTPUTS)
        folder.write(RECORD, folder.previous)
        folder.write(STATUS, self._folder.last_status)
        return True

    def finish(self, step: StepRecord, records: Row, scores: Row) -> None:
        """The checkpoint holds the last row both with and without what the end adds, so the run can be extended."""
        logger, history, reason = self._logger, self._folder.history, self._progress.stop_reason or LIMIT
        final, regular = logger.stamped(step, records | logger.remaining(step, scores)), logger.stamped(step, records)
        # A run that ends where it was stopped may have a row for this step already.
        self._tail, written = history.last(step.number) if "resume" in step.events else (history.size, {})
        rows = {"regular": written | regular, "final": written | final, "tail": self._tail}
        self._saver.save(ending={"reason": reason, "patience": self._patience, **rows})
        if "resume" in step.events:
            self._ranks.on_rank0(self._saver.wait)
            history.cut(self._tail)
        if row := written | final:
            self._saver.wait_for_start()
            logger.write(row, shown=True)
            logger.send(row)
        self._ranks.on_rank0(self._saver.wait)
        self._ema.apply()
        self._progress.finished = True
        self._console.close()
        self._say(f"Finished at step {step.number}" + (f": {reason}." if reason != LIMIT else "."))
        for rule, best in self._best.found.items():
            if best["step"] != step.number:  # so the model holds other weights than the best
                self._say(f"The best {self._best.rules[rule]} was {best['value']:.4g}, at step {best['step']}.")

    def save_after_break(self, step: StepRecord, stepped: bool) -> None:
        """Half a step cannot be continued from, but its weights are the run's last."""
        progress, whole = self._progress, self._saver.step or 0
        if stepped:
            progress.step, progress.epoch = step.number, step.epoch
        if progress.step > whole:
            try:
                self._saver.save(partial=True)
            except Diverged as error:
                return self._say(f"The loop was left at step {step.number}, and nothing is saved: {error}.")
        self._ema.apply()
        if self._folder.run.path:
            self._say(
                f"The loop was left at step {step.number}. Its weights are saved; it would continue from step {whole}."
            )

    def amend(self, values: Row) -> None:
        """Add to this step's row, or after the end to the last one."""
        logger, progress, history = self._logger, self._progress, self._folder.history
        values = {name: logger.stored(name, value, progress.step) for name, value in values.items()}
        if not progress.finished:
            logger.pending |= values
            return
        row = logger.stamped(StepRecord(progress.step, progress.epoch, 0), values)
        if self.untouched:
            self.untouched = False
            self._status.write("training")
        self._folder.check()
        last = history.since(self._tail)[-1:]
        history.cut(self._tail)
        history.append((last[0] if last else {}) | row)
        logger.show(row, always=True)
        logger.send(row)

    def close(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        failure = error if isinstance(error, Exception) else None
        try:
            self._saver.wait()
        except OSError as lost:
            failure = failure or lost
            if error is None:
                raise
        finally:
            self._saver.release()
            other = self._report(failure) if failure else None
            if not self.untouched and not (isinstance(failure, Changed) and self._undo_rewind()):
                # A signal may have cut short the work that follows the last step, such as another run.
                whole = self._progress.finished and not (error and self._signals.number)
                with suppress(OSError) if failure else nullcontext():
                    self._status.write("failed" if failure else "finished" if whole else "stopped")
        if other:
            raise RuntimeError(other) from error
        if error is None or (self.signal and not failure):
            number = self._ranks.end_together(self._signals.number)  # this also waits until the status is written
            if number and error is None:
                raise signals.ending(number)

    def _report(self, failure: Exception) -> str | None:
        """Returns the error of another rank, if that is why this one ends."""
        own = redacted(f"{type(failure).__name__}: {failure}")
        other = self._ranks.post_failure(own)
        self._status.error = other or own
        if not self._folder.is_lost:
            self._console.note("".join(traceback.format_exception(failure)))
        return other
