"""The end of a run: finishing it, adding to its last row, taking that back to extend it, and the last status."""

import traceback
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from treadle.engine import signals
from treadle.errors import Changed
from treadle.runs.folder import CUT, OUTPUTS
from treadle.runs.history import Row
from treadle.runs.redaction import redacted
from treadle.runs.run import RECORD, STATUS

if TYPE_CHECKING:
    from treadle.engine.resuming import Saved
    from treadle.engine.session import Session
    from treadle.engine.step import Step

LIMIT = "the limit"


class Ending:
    def __init__(self, session: "Session", saved: "Saved | None", last_status: dict[str, Any]) -> None:
        self._session, self._saved, self._last_status = session, saved, last_status
        self._earlier = saved.shared["ending"] if saved else None
        # Where the last row begins.
        self._tail = self._earlier["tail"] if self._earlier else saved.shared["history"] if saved else 0
        self._withdrawn: tuple[dict[str, Any], int | None, list[Row], set[str]] | None = None
        self.untouched = False
        """Whether the run had finished, so that its folder stays as it is."""
        if saved and self._earlier:
            patience = session.options.patience
            same_rules = (saved.shared["limit"], self._earlier["patience"]) == (session.limit, patience)
            given_up = patience is not None and session.recorder.best.waited >= patience  # under any limit
            session.finished = session.at_limit() or (self._earlier["reason"] != LIMIT and (same_rules or given_up))
            self.untouched = session.finished and last_status.get("status") == "finished" and not saved.passed_over

    def stand(self, previous: dict[str, Any]) -> None:
        """Take on the record and status of the run that had finished."""
        session = self._session
        session.folder.run._documents = {RECORD: previous, STATUS: self._last_status}
        session.recorder.metrics, session.status.word = self._last_status["metrics"], "finished"

    def rewind(self, previous: dict[str, Any]) -> None:
        """Cut the history and the outputs back to the checkpoint."""
        session, saved, folder = self._session, self._saved, self._session.folder
        rows, files = folder.history.since(self._tail), set()
        if not folder.history.cut(self._tail) and folder.path:
            session.console.say("history.jsonl has lost some of its rows.")
        if previous and (self._last_status.get("status") != "finished" or not saved or saved.passed_over):
            files = set(folder.outputs()).difference(saved.shared["outputs"] if saved else ())
        if files:
            folder.move_outputs(files, OUTPUTS, CUT)
            session.console.say(f"Files that are newer than the checkpoint are moved to {CUT}/: {len(files)}.")
        self._withdrawn = (previous, session.saver.step, rows, files) if session.resumed else None
        self._tail = folder.history.size
        if self._earlier and (row := self._earlier["final" if session.finished else "regular"]):
            folder.history.append(row)
            session.recorder.remember(row)
        session.status.write("loading")

    def _undo_rewind(self) -> bool:
        """A Loop's loss is compared only when it is used, and a refusal must still leave the folder as it was."""
        if not self._withdrawn or self._withdrawn[1] != self._session.saver.step:
            return False
        (previous, _, rows, files), folder = self._withdrawn, self._session.folder
        folder.history.cut(self._tail)
        for row in rows:
            folder.history.append(row)
        folder.move_outputs(files, CUT, OUTPUTS)
        folder.write(RECORD, previous)
        folder.write(STATUS, self._last_status)
        return True

    def finish(self, step: "Step", records: Row) -> None:
        """The checkpoint holds the last row both with and without what the end adds, so the run can be extended."""
        session, recorder = self._session, self._session.recorder
        step.events.add("end")
        reason = session.stopping or LIMIT
        final, regular = recorder.stamped(step, recorder.remaining(step, records)), recorder.stamped(step, records)
        history = session.folder.history
        # A run that ends where it was stopped may have a row for this step already.
        tail, written = history.last(step.number) if "resume" in step.events else (history.size, {})
        rows = {"regular": written | regular, "final": written | final, "tail": tail}
        session.saver.save({"reason": reason, "patience": session.options.patience, **rows})
        if "resume" in step.events:
            session.wait_for_save()
            history.cut(tail)
        self._tail = tail
        recorder.write(written | final, shown=True)
        session.wait_for_save()
        session.average.apply()
        session.finished = True
        session.console.close()
        session.console.say(f"Finished at step {session.number}" + (f": {reason}." if reason != LIMIT else "."))
        for rule, best in recorder.best.found.items():
            if best["step"] != session.number:  # so the model holds other weights than the best
                name = recorder.best.rules[rule]
                session.console.say(f"The best {name} was {best['value']:.4g}, at step {best['step']}.")

    def amend(self, values: Row) -> None:
        """Add to this step's row, or after the end to the last one."""
        session, recorder = self._session, self._session.recorder
        values = {name: recorder.stored(name, value, session.number) for name, value in values.items()}
        if not session.finished:
            recorder.pending |= values
            return
        history, row = session.folder.history, recorder.stamped(session.event("end"), values)
        if self.untouched:
            self.untouched = False
            session.status.write("training")
        last = history.since(self._tail)[-1:]
        history.cut(self._tail)
        history.append((last[0] if last else {}) | row)
        recorder.publish(row, shown=True)

    def close(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        session, failure = self._session, error if isinstance(error, Exception) else None
        try:
            session.saver.wait()
        except OSError as lost:
            failure = failure or lost
            if error is None:
                raise
        finally:
            session.saver.release()
            other = self._report(failure) if failure else None
            if not self.untouched and not (isinstance(failure, Changed) and self._undo_rewind()):
                with suppress(OSError) if failure else nullcontext():
                    session.status.write("failed" if failure else "finished" if session.finished else "stopped")
        if other:
            raise RuntimeError(other) from error
        if error is None or (session.signal and not failure):
            number = max(session.ranks.gather(session.signals.number))  # this also waits until the status is written
            if number and error is None:
                raise signals.ending(number)

    def _report(self, failure: Exception) -> str | None:
        """Returns the error of another rank, if that is why this one ends."""
        session, own = self._session, redacted(f"{type(failure).__name__}: {failure}")
        other = session.ranks.post_failure(own)
        session.status.error = other or own
        session.console.note("".join(traceback.format_exception(failure)))
        if session.ranks.size == 1 and not session.finished and not isinstance(failure, Changed):
            with suppress(Exception):  # whatever broke may break this too
                step = session.event("error")
                session.recorder.write(session.recorder.stamped(step, session.recorder.due(step)))
        return other
