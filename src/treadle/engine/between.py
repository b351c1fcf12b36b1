"""What happens between steps: validate, log, and then finish, save or stop."""

from contextlib import suppress
from typing import Any

import torch

from treadle.engine import signals
from treadle.engine.data_wait import DataWait
from treadle.engine.options import Options
from treadle.engine.setup import Parts
from treadle.engine.step import Step
from treadle.errors import Changed, Diverged
from treadle.metrics.triggers import Alarm
from treadle.runs import checkpoints, holds
from treadle.runs.history import Row


class BetweenSteps:
    def __init__(self, parts: Parts, options: Options) -> None:
        self._parts, self._progress, self._ranks = parts, parts.progress, parts.context.ranks
        self._save_due, self._has_sinks = Alarm(options.save), any(self._ranks.gather(bool(parts.logger.sinks)))
        self._validate = parts.context.timer.timed("validation", parts.validation)
        self._run = parts.context.timer.timed("logging", self._all_that_is_due)
        self._data_wait = DataWait(parts.feed)
        self.quiet_until = 0.0
        """Before the step of this number, no trigger can fire."""

    def close(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        parts, step = self._parts, self._parts.updates.current
        if error is None and step:  # a break
            parts.finish.save_after_break(step, parts.updates.has_stepped(step.number))
        elif isinstance(error, Exception) and not isinstance(error, Changed) and not self._progress.finished:
            with suppress(Exception):  # whatever broke may break this too
                if self._ranks.size == 1:
                    step = self._stand_in("error")
                    self._write(step, self._collect(step))

    def begin(self) -> None:
        """Before this process's first step. It makes up for a validation that an error or a signal cut short."""
        parts = self._parts
        parts.status.begin()
        parts.status.write("training")
        if owed := parts.saved and parts.saved.shared.get("owed"):
            step = self._stand_in(*owed["events"])
            step.ends_epoch, step.values = owed["ends_epoch"], owed["values"]
            parts.logger.pending, self._progress.stop_reason = owed["pending"], owed["stop_reason"]
            self._run(step, owed["regular"])
        if not self._progress.finished:
            self._run(self._stand_in("resume" if parts.saved and not parts.saved.is_start else "start"))

    def _stand_in(self, *events: str) -> Step:
        """For a step, at a moment when none has just run."""
        step = Step(self._parts.actions, self._progress.step, self._progress.epoch, False, None, [0])
        step.events.update(events)
        return step

    def __call__(self, step: Step) -> None:
        """After each step. It mostly finds that nothing can be due."""
        parts = self._parts
        pressing = step.ends_epoch or self._progress.stop_reason or parts.signals.number or parts.logger.pending
        if pressing or step.number >= self.quiet_until or parts.status.clock() >= parts.status.next_tick:
            self._run(step)

    def _all_that_is_due(self, step: Step, must_validate: bool = False) -> None:
        parts, progress = self._parts, self._progress
        self._agree(step)
        records = self._collect(step, must_validate)
        if progress.stop_reason or progress.at_limit(parts.feed.epoch):
            last = parts.validation.sources and "validation" not in step.events
            step.events.add("end")
            parts.finish.finish(step, records, self._validated(step, records) if last else {})
            return self._after_save(step)
        self._write(step, records)
        if self._save_due(step) or parts.finish.signal or "best" in step.events or parts.saver.owes:
            self._save(step)
        if parts.finish.signal:
            self._ranks.on_rank0(parts.saver.wait)
            parts.context.say(f"Stopped by a signal at step {step.number}.")
            raise signals.ending(parts.finish.signal)
        if self._ranks.size == 1 and progress.step >= self.quiet_until:  # several ranks must meet at each step
            alarms = (self._save_due, parts.validation.due, *parts.logger.alarms)
            self.quiet_until = min([progress.limit[1]] + [alarm.trigger.earliest(progress.step) for alarm in alarms])

    def _agree(self, step: Step) -> None:
        """Read the clock and the stop flags. All ranks come to the same."""
        parts, progress = self._parts, self._progress
        if parts.status.clock() >= parts.status.next_tick and parts.status.tick():
            parts.saver.wait(block=False)
            if "step" in step.events:
                self._data_wait.review()
            if parts.folder.path and not progress.stop_reason:
                progress.stop_reason = holds.finish_request(parts.folder.path)
        flags = parts.status.clock(), parts.signals.number, bool(progress.stop_reason)
        step.clock, signal, stopping = self._ranks.all_reduce_max(*flags)
        progress.stop_reason = progress.stop_reason or ("another rank asked for it" if stopping else None)
        if signal:
            parts.finish.signal = int(signal)
            step.events.add("interrupt")

    def _collect(self, step: Step, must_validate: bool = False) -> Row:
        parts = self._parts
        if parts.validation.sources and (parts.validation.due(step) or must_validate):
            parts.logger.pending |= self._validated(step, None)
            self._agree(step)  # a signal may have come meanwhile
        return parts.logger.due(step)

    def _validated(self, step: Step, records: Row | None) -> Row:
        """`records` are the step's regular ones, if this is the run's last. A failure saves what is then owed."""
        parts, regular, stop_reason = self._parts, records is None, self._progress.stop_reason
        events = sorted(step.events & {"start", "step", "epoch"}) if regular else ["resume"]
        parts.updates.sync()
        try:
            with parts.status.paused("validating"):
                return self._validate(step, regular)
        except BaseException as error:
            # Sharded ranks cannot tell whether the others have failed too, and a save needs them all.
            if "error" not in step.events and not isinstance(error, Diverged) and not parts.state.is_sharded:
                numbers = {name: v for name, v in step.values.items() if isinstance(v, int | float | torch.Tensor)}
                owed = {"events": events, "ends_epoch": step.ends_epoch, "values": numbers, "regular": regular}
                pending = parts.logger.pending if regular else records
                if step.number:
                    parts.saver.save(owed=owed | {"pending": pending, "stop_reason": stop_reason})
            raise

    def _write(self, step: Step, records: Row) -> None:
        """A sink may fail or hang, and neither costs the step."""
        parts, whole = self._parts, "error" not in step.events
        if row := parts.logger.stamped(step, records):
            parts.saver.wait_for_start()
            parts.logger.write(row, shown="validation" in step.events)
        if not self._has_sinks or not any(self._ranks.gather(bool(row))):
            return
        if whole and (parts.finish.signal or (self._ranks.size == 1 and parts.signals.number)):
            self._save(step)
        try:
            parts.signals.at_once = (lambda: self._save(step)) if whole and self._ranks.size == 1 else None
            self._ranks.on_rank0(lambda: parts.logger.send(row) if row else None)
        except Exception:
            parts.signals.at_once = None
            if whole:
                self._save(step)
            raise
        finally:
            parts.signals.at_once = None

    def _save(self, step: Step) -> None:
        if self._parts.saver.step != step.number or self._parts.saver.owes:
            self._parts.saver.save()
            self._after_save(step)
        self._agree(step)

    def _after_save(self, step: Step) -> None:
        """The loop waits for the files only if a hook wants them."""
        parts = self._parts
        if parts.hooks.wants_saves and (run := parts.folder.run.path):
            self._ranks.on_rank0(parts.saver.wait)
            with parts.status.paused("saving"):
                parts.hooks.after_save(step, checkpoints.place(run, step.number))
