"""The training loop. The caller's body is the step."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Self

from treadle.data.rng import reseed
from treadle.engine import signals
from treadle.engine.options import Options
from treadle.engine.profile import Profile
from treadle.engine.session import Session
from treadle.engine.state import State
from treadle.engine.step import Step
from treadle.errors import UsageError


class Loop:
    """`with Loop(data, state=...) as loop: for step in loop: ...` begins where the run stopped."""

    def __init__(self, data: Any = None, *, state: dict[str, Any], **keywords: Any) -> None:
        self.state, self._data, self._options = state, data, Options.of(keywords)
        self._given: dict[str, Any] = {}
        self._loss: Any = None
        self._ready = False

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            run = self._session = Session(self._data, State(self.state, self._given), self._options, exits, self._loss)
            self._exits, self._ready = exits.pop_all(), True
        self.run, self.device, self.precision, self.seed = run.folder.run, run.device, run.precision, run.seed
        self.rank, self.ranks, self.total, self.say = run.ranks.rank, run.ranks.size, run.total, run.console.say
        self.outputs = run.folder.path and run.folder.path / "outputs"
        return self

    def __exit__(self, *error: Any) -> None:
        self._ready = False
        self._exits.__exit__(*error)

    def record(self, values: Mapping[str, Any]) -> None:
        """Write values under the names given: in this step's row, or after the last step in its row."""
        self._session.ending.amend(dict(values))

    def __iter__(self) -> Iterator[Step]:
        if not self._ready:
            raise UsageError("a Loop is iterated once, inside its `with`")
        self._ready = False
        return Profile(self._session, self._exits).around(self._steps()) if self._options.profile else self._steps()

    def _steps(self) -> Iterator[Step]:
        run = self._session
        if not run.finished:
            run.status.begin()
            run.status.write("training")
            self._between(run.event("resume" if run.resumed else "start"))
        while not run.finished:
            step = run.next_step()
            run.rates.before_step(step, run.total)
            run.hooks.before_step(step, run.seed, self.rank)
            run.seeds.before(step.number)
            run.updates.step = step
            yield step
            run.updates.step = None
            run.seeds.after(step.number)
            run.updates.guard.end_step()
            if run.buffers:
                run.ranks.copy_first(run.buffers)
            run.number, run.epoch = step.number, step.epoch
            step.events = {"step", "epoch"} if step.ends_epoch else {"step"}
            if run.average.decay and run.updates.skipped != step.number:
                run.average.update()
            for hook in run.hooks.after:
                hook(step)
            for schedule in run.rates.distinct:
                schedule.after_step(step, run.ranks.gather)
            if not run.is_quiet(step):
                self._between(step)
        reseed("end", run.seed, self.rank)  # for what follows the `for`, whether or not this process took a step

    def _between(self, step: Step) -> None:
        """Validate, log, and then finish, save or stop."""
        run = self._session
        run.agree(step)
        records = run.recorder.due(step)
        if run.stopping or run.at_limit():
            return run.ending.finish(step, records)
        if records:
            run.recorder.write(run.recorder.stamped(step, records), shown="validation" in step.events)
        if (run.save_due(step) or run.signal or "best" in step.events) and run.saver.step != step.number:
            run.saver.save()
            run.agree(step)
        if run.signal:
            run.wait_for_save()
            run.console.say(f"Stopped by a signal at step {step.number}.")
            raise signals.ending(run.signal)
        run.look_ahead()
