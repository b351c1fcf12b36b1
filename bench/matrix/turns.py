"""Contenders that each run in a process of their own, and take short turns on the machine."""

import gc
import importlib
import logging
import math
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import torch

from bench.matrix import peers
from bench.matrix.job import Cell, Interrupted, Job

TURN_SECONDS = 0.1
SAVES = 3  # in a turn at least, since the system may finish the last while the process is stopped


def with_jax(job: Job, inline: bool = False, scans: bool = False) -> None:
    importlib.import_module("bench.matrix.jax_peer").train(job, inline, scans)


# What each imports ahead of its cells, and what it runs.
CONTENDERS: dict[str, tuple[str, Callable[[Job], None]]] = {
    "eager": ("treadle.engine.fit", peers.with_treadle),
    "compiled": ("treadle.engine.fit", partial(peers.with_treadle, compile=True)),
    "baseline": ("treadle.engine.fit", peers.with_treadle),
    "baseline compiled": ("treadle.engine.fit", partial(peers.with_treadle, compile=True)),
    "hand": ("torch", peers.by_hand),
    "Ignite": ("ignite.handlers", peers.with_ignite),
    "Ignite compiled": ("ignite.handlers", partial(peers.with_ignite, compile=True)),
    "Accelerate": ("accelerate", peers.with_accelerate),
    "Lightning": ("lightning", peers.with_lightning),
    "JAX": ("bench.matrix.jax_peer", with_jax),
    "JAX inline": ("bench.matrix.jax_peer", partial(with_jax, inline=True)),
    "JAX scan": ("bench.matrix.jax_peer", partial(with_jax, inline=True, scans=True)),
}


@dataclass
class Outcome:
    first_loss: float = 0.0
    loss: float = 0.0
    """After the warm-up, which is of the same steps for all."""
    turns: list[float] = field(default_factory=list)
    """Seconds a step, in each."""
    memory: int = 0
    copied: int = 0
    """The bytes of a checkpoint's copy."""
    remark: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    def agrees_with(self, other: "Outcome") -> bool:
        """To a fiftieth of the way that the loss has come. A pass that scores has come from 0."""
        return abs(self.loss - other.loss) <= (2e-2 if other.first_loss else 1e-5) * abs(other.loss - other.first_loss)


class Runner:
    """Runs one contender on one cell. `go_on` returns when its next turn begins, with False if there is none."""

    def __init__(self, cell: Cell, folder: Path, device: str, go_on: Callable[[], bool], clock: Any) -> None:
        self.outcome, self._cell, self._go_on, self._clock = Outcome(), cell, go_on, clock
        self.job = job = Job(cell, folder, device, self._started, self._tick)
        # A turn holds whole rounds of saving, of logging or of the batches' lengths. So does the warm-up.
        own = job.count if job.workload.collate else 50 if cell.workload.endswith("small") else 1
        saves = 1 if cell.call == "resume" else SAVES
        self._period = 1 if cell.scores else saves * cell.save if cell.save else cell.epoch or own
        self._next = 1 if cell.scores else max(3, self._period + 1)
        if job.ticks_by_rows:
            self._period = math.lcm(self._period, cell.log)
            self._next = 2 * self._period
        self._ticks = self._counted = 0
        self._began, self._more = 0.0, True

    def run(self, contender: Callable[[Job], None]) -> Outcome:
        while True:
            with suppress(Interrupted):
                contender(self.job)
            if not self._more:
                return self.outcome
            gc.collect()  # or each resume would count the memory of the one before

    def _started(self) -> None:
        if not self._ticks:
            self.outcome.first_loss = self.job.loss_now()
        self._began = self._clock()

    def _tick(self, steps: int = 1) -> None:
        """A turn of a resume is from the model's making to the end of its first step."""
        self._ticks += steps
        if self._ticks < self._next:
            return
        self.job.wait()
        seconds, resumes = self._clock() - self._began, self._cell.call == "resume"
        self._next += 1 if resumes else self._period
        if resumes or not self._counted or seconds > TURN_SECONDS:
            self._end_turn(seconds, resumes)

    def _end_turn(self, seconds: float, resumes: bool) -> None:
        if self._counted:
            steps = (self._ticks - self._counted) * (self.job.count if self._cell.scores else 1)
            self.outcome.turns.append(seconds / steps)
        if resumes or not self._counted:
            self.outcome.loss = self.job.loss_now()
        self._counted, self._more = self._ticks, self._go_on()
        self._take_stock()
        if resumes or not self._more:
            raise Interrupted
        self._began = self._clock()

    def _take_stock(self) -> None:
        job, cell, outcome = self.job, self._cell, self.outcome
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        outcome.memory = torch.cuda.max_memory_allocated() if job.device == "cuda" else on_host
        if job.device == "cpu" and not cell.scores:  # the checkpoint at a run's start holds no moments yet
            outcome.copied = sum(parameter.nbytes for parameter in job.model.parameters()) * (3 if cell.save else 1)


def serve(name: str, line: Connection, device: str, cpu_time: bool) -> None:
    """Import what the contender needs, once, and run each cell in a fork, whose peak memory is its own."""
    if name.startswith("baseline"):
        sys.path.insert(0, os.environ["TREADLE_BASELINE"])
        for module in [module for module in sys.modules if module.partition(".")[0] == "treadle"]:
            del sys.modules[module]
    for module in ("torch._dynamo", CONTENDERS[name][0]):  # any optimizer imports the first
        importlib.import_module(module)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "compile=True, but")
    logging.disable()
    multiprocessing.set_start_method("fork", force=True)
    for cell in iter(line.recv, None):
        process = multiprocessing.Process(target=take_part, args=(name, cell, line, device, cpu_time))
        process.start()
        process.join()
        if process.exitcode:
            line.send(Outcome(remark="FAILED"))


def take_part(name: str, cell: Cell, line: Connection, device: str, cpu_time: bool) -> None:
    def go_on() -> bool:
        line.send(os.getpid())
        return line.recv()

    with tempfile.TemporaryDirectory() as folder:
        clock = time.process_time if cpu_time else time.perf_counter
        outcome = Runner(cell, Path(folder), device, go_on, clock).run(CONTENDERS[name][1])
        outcome.remark = not_compiled(Path(folder) / "run") if name == "compiled" else ""
    line.send(outcome)


def not_compiled(run: Path) -> str:
    import treadle

    plans = treadle.open(run).plan["updates"].values() if run.exists() else ()
    return "; ".join(f"ran eagerly: {plan['why']}" for plan in plans if not plan["compile_from"])


class Track:
    """Holds a process for each contender."""

    def __init__(self, names: list[str], device: str, cpu_time: bool) -> None:
        self.device, self._lines = device, {}
        context = multiprocessing.get_context("spawn")
        for name in names:
            self._lines[name], theirs = context.Pipe()
            context.Process(target=serve, args=(name, theirs, device, cpu_time)).start()
            theirs.close()
        self._waiting: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        for process in self._waiting.values():
            os.kill(process, signal.SIGKILL)
        for line in self._lines.values():
            line.send(None)

    def race(self, cell: Cell, names: list[str], rounds: int) -> dict[str, Outcome]:
        """All warm up together. Then one runs at a time, and the others are stopped, with any threads that save."""
        self._outcomes: dict[str, Outcome] = {}
        for name in names:
            self._lines[name].send(cell)
        for name in names:
            self._hear(name)
        for turn in range(rounds + 1):
            for name in list(self._waiting)[:: -1 if turn % 2 else 1]:
                os.kill(self._waiting[name], signal.SIGCONT)
                self._lines[name].send(turn < rounds)
                self._hear(name)
        return self._outcomes

    def _hear(self, name: str) -> None:
        said = self._lines[name].recv()
        if isinstance(said, Outcome):
            self._outcomes[name] = said
            self._waiting.pop(name, None)
        else:
            self._waiting[name] = said
            os.kill(said, signal.SIGSTOP)
