"""Score a run's checkpoints in a process of their own. This module loads torch only once there is a run to score."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from treadle.data.workers import stop_signals
from treadle.display.streams import safe_print
from treadle.display.words import printable, shown
from treadle.errors import UsageError
from treadle.jobs.rules import Rules, Scores
from treadle.jobs.signals import on_stop
from treadle.runs import holds
from treadle.runs.checkpoints import Damaged
from treadle.runs.files import local_path, write_json
from treadle.runs.folder import existing_record
from treadle.runs.lock import Lock
from treadle.runs.redaction import redacted
from treadle.runs.run import ACTIVE, RECORD, Run
from treadle.runs.run import open as open_run

POLL = 0.2


def follow(
    run: Run | str | os.PathLike[str], model: Any, loss: Callable[[Any, Any], Any], data: Any, **keywords: Any
) -> Scores:
    """Score each of a run's checkpoints once, in order, until training has ended. Returns the scores by step.

    The keywords are those of `Rules` and of `evaluate`, and `module`: the model's name in the run's state.
    """
    folder = run.path if isinstance(run, Run) else local_path(run)
    if folder is None:
        raise UsageError("a run made with run=False has no checkpoints to follow")
    rules = Rules(**{name: keywords.pop(name) for name in Rules.__annotations__ if name in keywords})
    with Validator(folder, rules) as validator:
        return validator.follow(model, loss, data, **keywords)


class Validator:
    """Holds a run's checkpoints from the moment it is entered."""

    def __init__(self, folder: Path, rules: Rules) -> None:
        self.folder, self.rules = local_path(folder).absolute(), rules
        self.output = holds.ValidatorFolder(self.folder / holds.FOLDER / rules.name)
        self._lock = Lock(self.output.lock)
        self._damaged: set[int] = set()
        self._handlers = ExitStack()

    def __enter__(self) -> Self:
        if self.folder.exists():
            existing_record(self.folder)  # refuses a folder that holds something else
        self.output.path.mkdir(parents=True, exist_ok=True)
        if not self._lock.acquire():
            raise UsageError(f"a validator named {self.rules.name!r} is already following {self.folder}")
        self.scores = {step: record.get("metrics", {}) for step, record in self.output.scores().items()}
        self._summary = self.output.summary()
        self._publish(status="running", error=None, hold=self.rules.hold)
        unhandled = [number for number in stop_signals() if signal.getsignal(number) == signal.SIG_DFL]
        self._handlers.enter_context(on_stop(unhandled, lambda number: sys.exit(128 + number)))
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        try:
            began = self.scores or "subject" in self._summary
            if isinstance(error, UsageError) and not began:
                self._lock.release()  # Windows cannot delete an open file
                shutil.rmtree(self.output.path)
                with suppress(OSError):  # other validators may be there
                    self.output.path.parent.rmdir()
            elif isinstance(error, Exception):
                self._publish(status="failed", error=redacted(f"{kind.__name__}: {error}"))
            else:
                self._publish(status="stopped" if error else "finished")
        finally:
            self._lock.release()
            self._handlers.close()

    def wait_for_run(self) -> Run:
        if not (self.folder / RECORD).exists():
            self._say(f"waiting for a run to start in {self.folder}")
        while not (self.folder / RECORD).exists():
            self._sleep()
        return open_run(self.folder)

    def follow(
        self, model: Any, loss: Any, data: Any, module: str | None = None, after_score: Any = None, **keywords: Any
    ) -> Scores:
        """`after_score(step)` is called before the score is saved, so no scored checkpoint can miss it."""
        from treadle.jobs.scorer import Scorer, summarize

        scorer = Scorer(model, loss, data, module, self.rules.raw, **keywords)
        self._begin(scorer.subject, summarize(self.scores, self.rules))
        run = self.wait_for_run()
        for step in self._unscored(run):
            try:
                self.scores = self.scores | {step: scorer.score(run, step, self.output.lock.touch)}
            except Damaged as error:
                # It stays unscored, as a resumed trainer may write it again.
                if step not in self._damaged and step in run.checkpoints:
                    self._say(f"passed over step {step:,}: {error}")
                self._damaged.add(step)
            else:
                if after_score:
                    after_score(step)
                self._save_score(step, summarize(self.scores, self.rules))
        best = self._summary["best"]
        ending = f"; best {best['metric']} {shown(best['value'])} at step {best['step']:,}" if best else ""
        self._say(f"the run has {run.status}; checkpoints scored: {len(self.scores):,}{ending}")
        return dict(sorted(self.scores.items()))

    def _begin(self, subject: dict[str, Any], summary: dict[str, Any]) -> None:
        before = self._summary.get("subject", subject) if self.scores else subject
        if key := next((key for key in subject if before.get(key) != subject[key]), None):
            raise UsageError(
                f"the scores in {self.output.path} are for {key} {before.get(key)}, and now it is {subject[key]}: "
                "give this validator another name, or delete that folder"
            )
        # Only a fresh score makes a request, and one made under other rules lapses.
        self._publish(**summary | {"request": self._summary.get("request") and summary["request"]}, subject=subject)

    def _unscored(self, run: Run) -> Iterator[int]:
        seen, last_alive = None, time.monotonic()
        while True:
            status, steps = run.status, run.checkpoints  # in this order, since the last checkpoint precedes the end
            if status in ACTIVE:
                last_alive = time.monotonic()
            if (status, steps) != seen:
                seen = status, steps
                yield from (step for step in steps if step not in self.scores)
            elif status == "finished" or time.monotonic() - last_alive > max(POLL, 60 * self.rules.linger):
                return
            else:
                self._sleep()

    def _save_score(self, step: int, summary: dict[str, Any]) -> None:
        metrics, asked = self.scores[step], self._summary["request"]
        # The summary goes first: once the score is written, only being named the best keeps a checkpoint.
        self._publish(**summary, limit=holds.limit(self.folder))
        write_json(self.output.score_file(step), {"step": step, "metrics": metrics})
        numbers = [f"{name} {shown(value)}" for name, value in metrics.items() if not isinstance(value, list)]
        self._say("  ".join([f"step {step:,}", *numbers]))
        if summary["request"] and not asked:
            self._say(f"asking the trainer to finish: {summary['request']}")

    def _publish(self, **changes: Any) -> None:
        self._summary |= changes
        self.output.lock.touch()
        write_json(self.output.summary_file, self._summary)

    def _sleep(self) -> None:
        self.output.lock.touch()
        time.sleep(POLL)

    def _say(self, text: str) -> None:
        if not self.rules.quiet:
            safe_print(printable(f"{self.rules.name}: {text}"))
