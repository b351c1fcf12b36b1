"""`profile=True`: where the steps' time goes. The parts are wrapped only while it is on, so off it costs nothing."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from treadle.display import shares
from treadle.engine import private
from treadle.engine.capture import Capture
from treadle.engine.step import Step
from treadle.engine.update import Update

if TYPE_CHECKING:
    from treadle.engine.session import Session

ENGINE, OWN, UPDATE = "engine", "your code", "update"
DIVIDED = (ENGINE, OWN, UPDATE, "optimizer", "logging")
"""Any other part keeps all its time, even that of a backward pass or a whole run inside it."""
UNTRACED_STEPS, TRACED_STEPS, TRACED_SECONDS, LONGEST_TRACED_STEP = 3, 10, 1.0, 10.0
FIRST_SUMMARY_SECONDS = 30.0
NO_SPAN = nullcontext()


class Profile:
    def __init__(self, session: "Session", exits: ExitStack) -> None:
        self._session, self._exits, self._thread = session, exits, get_ident()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._part, self._since = ENGINE, perf_counter()
        self._stretch = 0.0  # the seconds of this part that would be a forward pass, if a backward pass came next
        self._steps, self._first_seconds = 0, 0.0
        self._told, self._next_summary = 0, FIRST_SUMMARY_SECONDS
        self._tracer: torch.profiler.profile | None = None
        self._traced: list[int] = []
        self._trace_ends = 0.0
        exits.callback(self._close)

    def around(self, steps: Iterator[Step]) -> Iterator[Step]:
        """The first step plans the update and fills the caches, so it is counted apart."""
        self._wrap()
        last = self._since = perf_counter()
        took = 0.0
        for step in steps:
            self._enter(OWN)
            if self._steps >= UNTRACED_STEPS and not self._traced and took < LONGEST_TRACED_STEP:
                self._begin_trace()
            if self._tracer:
                self._traced.append(step.number)
            self._stretch, self._since = 0.0, perf_counter()
            with self._span(f"step {step.number}"):
                yield step
            self._enter(ENGINE)
            self._steps, took = self._steps + 1, self._since - last
            if self._steps == 1:
                self._first_seconds, self._seconds = took, defaultdict(float)
            if len(self._traced) == TRACED_STEPS or self._since > self._trace_ends:
                self._end_trace()
            if self._session.status.clock() > self._next_summary:
                self._next_summary *= 10
                self._tell()
            last = self._since = perf_counter()
        self._enter(ENGINE)
        self._told = 0  # the last validation and save have come since
        self._close()

    def _wrap(self) -> None:
        session = self._session
        for part, owner, names in (
            ("data", session.feed, "next ends_epoch"),
            (UPDATE, Step, "update gradients"),
            ("compiled update", Update, "_as_one_graph"),
            ("compiled gradients", Capture, "__call__"),
            ("optimizer", session.average, "update"),
            ("logging", Step, "log"),
            ("logging", session.recorder, "due remaining stamped write"),
            ("logging", session.status, "tick"),
            ("validation", session.recorder, "validate"),
            ("saving", session.saver, "save wait"),
            *[("hooks", session.hooks, "before_step")] * bool(session.options.hooks),
        ):
            for name in names.split():
                self._replace(owner, name, self._timed(part, getattr(owner, name)))
        self._replace(session.status, "paused", partial(self._paused, session.status.paused))
        session.hooks.after[:] = [self._timed("hooks", hook) for hook in session.hooks.after]
        for optimizer in session.state.optimizers.values():
            step = self._timed("optimizer", optimizer.step)
            if "step" not in vars(optimizer):  # else the update would give up the fused kernel, and round otherwise
                setattr(step, private.HARMLESS_WRAPPER, True)
            self._replace(optimizer, "step", step)
        engine = getattr(*private.AUTOGRAD_ENGINE)
        timed = {"run_backward": staticmethod(self._timed("backward", engine.run_backward))}
        self._replace(*private.AUTOGRAD_ENGINE, type("TimedEngine", (type(engine),), timed)())

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self._exits.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._exits.callback(delattr, owner, name)
        setattr(owner, name, value)

    def _timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or self._part not in DIVIDED or get_ident() != self._thread:
                return function(*arguments, **keywords)
            outer = self._part
            self._enter(part)
            stretch, self._stretch = self._stretch, 0.0
            if part == "backward":
                self._seconds[outer] -= stretch
                self._seconds["forward"] += stretch
            elif part == "validation" and outer == "logging":
                self._end_trace()
            try:
                with self._span(part):
                    return function(*arguments, **keywords)
            finally:
                self._enter(outer)
                self._stretch = stretch if part in ("logging", "data") else 0.0

        return timed

    @contextmanager
    def _paused(self, paused: Callable[[], Any]) -> Iterator[None]:
        """A compiled part stops the run's speedometer only to compile and check a graph."""
        outer = self._part
        self._enter("compiling" if outer.startswith("compiled") else outer)
        try:
            with paused():
                yield
        finally:
            self._enter(outer)

    def _enter(self, part: str) -> None:
        if self._session.device.type == "cuda":  # else the time would go to whichever part next reads a result
            torch.cuda.current_stream().synchronize()
        now = perf_counter()
        self._seconds[self._part] += now - self._since
        self._stretch += now - self._since
        self._part, self._since = part, now

    def _span(self, name: str) -> Any:
        return torch.profiler.record_function(name) if self._tracer else NO_SPAN

    def _begin_trace(self) -> None:
        """The trace holds every operator, so it is kept to a few steps."""
        if self._session.folder.path and not private.profiler_is_on():
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would print each start and stop, even in a quiet run
            kinds, on_gpu = torch.profiler.ProfilerActivity, self._session.device.type == "cuda"
            self._tracer = torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA][: 1 + on_gpu], acc_events=True)
            self._tracer.start()
            self._trace_ends = perf_counter() + TRACED_SECONDS

    def _end_trace(self) -> None:
        if self._tracer and (folder := self._session.folder.path):
            tracer, self._tracer = self._tracer, None
            tracer.stop()
            tracer.export_chrome_trace(str(folder / shares.TRACE))
            self._since = perf_counter()

    def _close(self) -> None:
        self._end_trace()
        if self._steps != self._told:
            self._tell()

    def _tell(self) -> None:
        session, seconds, self._told = self._session, dict(self._seconds), self._steps
        if self._steps < 2:
            return session.console.say("The first step is not profiled, so a profile needs two.")
        seconds["optimizer"] = seconds.get("optimizer", 0) + seconds.pop(UPDATE, 0)
        summary = {
            "steps": self._steps - 1,
            "first_step": self._first_seconds,
            "compiling": seconds.pop("compiling", 0.0),
            "seconds": seconds,
            "traced": [] if self._tracer else self._traced,
        }
        session.folder.write(shares.FILE, summary, durable=False)
        session.console.say(shares.as_text(summary, session.folder.path))
