"""`profile=True`: where the steps' time goes."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from treadle._torch import eager
from treadle.display import shares
from treadle.engine.context import Function, Timer
from treadle.runs.folder import Folder

ENGINE, OWN = "engine", "your code"
DIVIDED = (ENGINE, OWN, "optimizer", "logging", "compiled update", "compiled gradients")
"""Any other part keeps all its time, even that of a backward pass or a whole run inside it."""
UNTRACED_STEPS, TRACED_STEPS, TRACED_SECONDS, LONGEST_TRACED_STEP = 3, 10, 1.0, 10.0
FIRST_SUMMARY_SECONDS = 30.0


class Profile(Timer):
    enabled = True

    def __init__(self, device: torch.device, say: Callable[[str], None]) -> None:
        self._device, self._say, self._thread = device, say, get_ident()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._part, self._since = ENGINE, perf_counter()
        self._stretch = 0.0  # the seconds of the user's code that are a forward pass, if a backward pass comes next
        self._steps, self._first_seconds = 0, 0.0
        self._told, self._next_summary = 0, FIRST_SUMMARY_SECONDS
        self._tracer: torch.profiler.profile | None = None
        self._traced: list[int] = []
        self._trace_ends = 0.0
        self._body = ExitStack()

    @contextmanager
    def writing(self, folder: Folder, clock: Callable[[], float]) -> Iterator[None]:
        self._folder, self._clock = folder, clock
        try:
            yield
        finally:
            self._body.close()
            self._close()

    def timed(self, part: str, function: Function) -> Function:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            with self.span(part):
                return function(*arguments, **keywords)

        return timed  # type: ignore[return-value]

    @contextmanager
    def span(self, part: str) -> Iterator[None]:
        outer = self._part
        if outer not in DIVIDED or get_ident() != self._thread:
            yield
            return
        self._enter(part)
        stretch = self._stretch
        if part == "backward" and outer == OWN:
            self._seconds[OWN] -= stretch
            self._seconds["forward"] += stretch
        elif part == "validation":
            self._end_trace()
        try:
            with self._labelled(part):
                yield
        finally:
            self._enter(outer)
            self._stretch = stretch if part in ("logging", "data") else 0.0

    def around(self, steps: Iterator[Any]) -> Iterator[Any]:
        """The first step plans the update and fills the caches, so it is counted apart."""
        last = self._since = perf_counter()
        took, by_hand = 0.0, False
        for step in steps:
            self._enter(OWN)
            if self._steps >= UNTRACED_STEPS and not self._traced and took < LONGEST_TRACED_STEP:
                self._begin_trace()
            if self._tracer:
                self._traced.append(step.number)
            self._stretch, self._since = 0.0, perf_counter()
            self._body.enter_context(self._labelled(f"step {step.number}"))
            if by_hand:
                self._body.enter_context(_BackwardTimer(self))
            yield step
            self._body.close()
            self._enter(ENGINE)
            self._steps, took = self._steps + 1, self._since - last
            if self._steps == 1:
                by_hand = not {"forward", "compiled update", "compiled gradients"} & self._seconds.keys()
                self._first_seconds, self._seconds = took, defaultdict(float)
            if len(self._traced) == TRACED_STEPS or self._since > self._trace_ends:
                self._end_trace()
            if self._clock() > self._next_summary:
                self._next_summary *= 10
                self._tell()
            last = self._since = perf_counter()
        self._enter(ENGINE)
        self._told = 0  # the last validation and save have come since
        self._close()

    def _enter(self, part: str) -> None:
        if self._device.type != "cpu":  # else the time would go to whichever part next reads a result
            torch.accelerator.synchronize(self._device)
        now = perf_counter()
        self._seconds[self._part] += now - self._since
        self._stretch += now - self._since
        self._part, self._since = part, now

    def _labelled(self, name: str) -> Any:
        return torch.profiler.record_function(name) if self._tracer else nullcontext()

    def _begin_trace(self) -> None:
        """The trace holds every operator, so it is kept to a few steps."""
        if self._folder.path and not eager.profiler_enabled():
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would print each start and stop, even in a quiet run
            kinds = [
                kind
                for kind in torch.profiler.supported_activities()
                if kind.name in ("CPU", self._device.type.upper())
            ]
            self._tracer = torch.profiler.profile(activities=kinds, acc_events=True)
            self._tracer.start()
            self._trace_ends = perf_counter() + TRACED_SECONDS

    def _end_trace(self) -> None:
        if self._tracer and (folder := self._folder.path):
            tracer, self._tracer = self._tracer, None
            tracer.stop()
            self._folder.check()
            tracer.export_chrome_trace(str(folder / shares.TRACE))
            self._since = perf_counter()

    def _close(self) -> None:
        self._end_trace()
        if self._steps != self._told:
            self._tell()

    def _tell(self) -> None:
        seconds, self._told = dict(self._seconds), self._steps
        if self._steps < 2:
            return self._say("The first step is not profiled, so a profile needs two.")
        summary = {
            "steps": self._steps - 1,
            "first_step": self._first_seconds,
            "compiling": seconds.pop("compiling", 0.0),
            "seconds": seconds,
            "traced": [] if self._tracer else self._traced,
        }
        self._folder.write(shares.FILE, summary, durable=False)
        self._say(shares.as_text(summary, self._folder.path))


class _BackwardTimer(TorchFunctionMode):
    """Finds the backward passes of a hand-written step."""

    def __init__(self, timer: Timer) -> None:
        super().__init__()
        self._timer = timer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.backward or function is torch.autograd.backward or function is torch.autograd.grad:
            function = self._timer.timed("backward", function)
        return function(*args, **(kwargs or {}))
