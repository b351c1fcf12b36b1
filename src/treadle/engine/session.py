"""One process's stretch of a run: its parts are put together here, and taken down again."""

import math
from contextlib import ExitStack, closing
from typing import Any

import torch

from treadle.data.adapters import Nothing, as_source
from treadle.data.base import Reading
from treadle.data.feed import Feed
from treadle.data.rng import StepSeeds, fork_rng
from treadle.display.console import Console
from treadle.engine import exhaustion, hardware, signals
from treadle.engine.average import Average
from treadle.engine.checkpoint.record import Experiment, Record
from treadle.engine.ending import Ending
from treadle.engine.hooks import Hooks
from treadle.engine.options import Options
from treadle.engine.plan import Plan
from treadle.engine.ranks import Ranks
from treadle.engine.rates import Rates
from treadle.engine.recorder import Recorder
from treadle.engine.resuming import Saved, find_checkpoint, initialize
from treadle.engine.saver import Saver
from treadle.engine.schedules import Stall
from treadle.engine.state import State
from treadle.engine.status import Status
from treadle.engine.step import Step
from treadle.engine.updates import Updates
from treadle.engine.waiting import Waiting
from treadle.errors import UsageError
from treadle.metrics.triggers import Alarm
from treadle.runs import holds
from treadle.runs.folder import Folder


class Session:
    def __init__(self, data: Any, state: State, options: Options, exits: ExitStack, loss: Any = None) -> None:
        self.state, self.options = state, options
        self.number, self.epoch = 0, 1
        self.stopping: str | None = None
        """Why the run will finish when this step ends."""
        self.finished = self.follows_progress = self.resumed = False
        self.signal = 0
        """The stop signal that all ranks have agreed on."""
        self.limit = (options.epochs or math.inf, options.steps or math.inf)
        self.quiet_until = 0.0
        self.save_due = Alarm(options.save)
        self.signals = exits.enter_context(signals.watching(saves=options.run is not False))
        self.device = hardware.pick_device(options.device)
        self.ranks = Ranks(self.device)
        exits.enter_context(hardware.current(self.device))
        self.ranks.forget_failure()
        self.console = exits.enter_context(closing(Console(options.quiet or self.ranks.rank > 0)))
        self.folder = exits.enter_context(closing(Folder()))
        previous, last_status = self._claim()
        self._choose(previous, exits)
        self._assemble(data, exits)
        self.record = self._record(previous, loss)
        saved = find_checkpoint(self, last_status) if previous else None
        if saved:
            saved.restore(self)
        else:
            self.record.identity()
            initialize(self)
        exits.enter_context(hardware.configured(self.device, options.deterministic, self.plan["threads"]))
        self.buffers = state.buffers() if self.ranks.size > 1 else []
        self._open(saved, previous, last_status, exits)

    def _claim(self) -> tuple[dict[str, Any], dict[str, Any]]:
        where = self.options.run
        if where is False:
            return {}, {}
        self.folder.run.path, previous, last_status = self.ranks.lead(lambda: self.folder.claim(where))
        return previous, last_status

    def _choose(self, previous: dict[str, Any], exits: ExitStack) -> None:
        """The seed and precision. What was left open the first time stays as it was settled then."""
        drawn = int(torch.randint(2**62, (), device="cpu"))
        if self.device.type == "cuda":
            torch.cuda.init()
        exits.enter_context(fork_rng())
        settled, wanted = previous.get("identity", {}), self.options.precision
        self.seed: int = self.ranks.lead(
            lambda: settled.get("seed", drawn) if self.options.seed is None else self.options.seed
        )
        wanted = settled.get("precision", wanted) if wanted == "auto" else wanted
        self.precision: str = self.ranks.lead(lambda: hardware.pick_precision(wanted, self.device))

    def _assemble(self, data: Any, exits: ExitStack) -> None:
        options, ranks = self.options, self.ranks
        source = exits.enter_context(closing(as_source(data)))
        if isinstance(source, Nothing) and options.steps is None and options.epochs != math.inf:
            raise UsageError("without data there are no epochs: give steps=")
        reading = Reading(
            seed=self.seed,
            batch_size=options.batch_size,
            shuffle=options.shuffle,
            training=True,
            workers=options.workers,
            device=self.device,
            rank=ranks.rank,
            ranks=ranks.size,
            gather=ranks.gather,
            say=self.console.say,
        )
        self.feed = Feed(source, reading, options.accumulate)
        self.total = self.count_steps()
        self.waiting = Waiting(self.feed)
        with exhaustion.explained(self):
            self.state.move(self.device)
        exits.enter_context(self.state.training())
        self.rates = Rates(options.schedule, self.state.optimizers, self.state.schedulers)
        exits.callback(self.rates.restore)
        if self.total is None and any(schedule.needs_total for schedule in self.rates.distinct):
            raise UsageError("this schedule needs the run's length: give a finite steps=, or data that has a length")
        self.may_end_early = options.patience is not None or any(
            isinstance(s, Stall) and s.cuts is not None for s in self.rates.distinct
        )
        self.seeds = StepSeeds(self.seed, ranks.rank)
        self.hooks = Hooks(options.hooks, options.log, ranks.gather_if_several)
        self.average = Average(options.average, self.state)
        self.status = Status(self)
        self.recorder = Recorder(self)
        for valid in self.recorder.sources.values():
            exits.callback(valid.close)
        self.updates = exits.enter_context(closing(Updates(self)))
        self.saver = Saver(self)

    def _record(self, previous: dict[str, Any], loss: Any) -> Record:
        plan = {
            "device": self.device.type,
            "hardware": hardware.name_of(self.device),
            "torch": str(torch.__version__),
            "ranks": self.ranks.size,
            "compile": self.options.compile,
            "precision": self.precision,
            "threads": torch.get_num_threads(),
        }
        self.plan: dict[str, Any] = self.ranks.lead(lambda: plan)
        experiment = Experiment(
            options=self.options,
            state=self.state,
            seed=self.seed,
            precision=self.precision,
            data=self.feed.source,
            valid=self.recorder.sources,
            loss=loss,
            steered=self.recorder.steered,
            best_rules=list(self.recorder.best.rules),
            optimizer_settings=self.rates.on_entry,
            schedules=self.rates.describe(),
            schedule_settings={name: each.describe() for name, each in self.rates.schedules.items()},
            needs_total=any(schedule.needs_total for schedule in self.rates.distinct),
            plan=self.plan,
        )
        record = Record(experiment, previous, self.folder, self.ranks.lead, self.console.say)
        record.total = self.total
        return record

    def _write_record(self) -> None:
        shown = ("channels_last", "compile_from", "why")
        self.record.write({name: {key: plan[key] for key in shown} for name, plan in self.updates.plans().items()})

    def count_steps(self) -> int | None:
        epochs, steps = self.limit
        left = None if epochs == math.inf else self.feed.steps_left(epochs)
        total = steps if left is None else min(steps, self.number + left)
        return None if total == math.inf else int(total)

    def _open(
        self, saved: Saved | None, previous: dict[str, Any], last_status: dict[str, Any], exits: ExitStack
    ) -> None:
        """Nothing in the folder has changed before this."""
        folder, say = self.folder, self.console.say
        self.resumed = bool(saved and not saved.is_start)
        self.ending = Ending(self, saved, last_status)
        if self.ending.untouched:
            self.ending.stand(previous)
        else:
            self._write_record()
        sinks = self.options.sinks if self.ranks.rank == 0 else ()
        for sink in sinks:  # closed after the last row and status are written
            exits.callback(getattr(sink, "close", lambda: None))
        exits.callback(self.record.close)
        exits.push(self.ending.close)
        exits.enter_context(exhaustion.explained(self))
        folder.begin(say)
        self.console.open(folder.path and folder.path / "log.txt")
        if not self.ending.untouched:
            self.ending.rewind(previous)
        if self.finished:
            self.average.apply()
            say(f"{folder.run.path} has finished already, at step {self.number}: its final weights are loaded.")
        elif folder.run.path:
            say(f"Continuing {folder.run.path} from step {self.number}." if saved else f"Starting {folder.run.path}.")
        self._say_caveats()
        for sink in sinks:
            if hasattr(sink, "open"):
                sink.open(folder.run, self.number)
        if not saved:
            self.saver.save(start=True)

    def _say_caveats(self) -> None:
        source, wanted = self.feed.source, self.options.batch_size
        if hidden := ", ".join(self.record.hidden):
            self.console.say(f"Note: what looks secret in the config is neither stored nor compared: {hidden}.")
        if source.caveat:
            self.console.say(f"Note: {source.caveat}.")
        if wanted and source.batch_size not in (None, wanted):
            self.console.say(
                f"Note: the data makes its own batches of {source.batch_size}, so batch_size is not used to train."
            )

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What all ranks share, and what this one has for itself."""
        shared = {
            "step": self.number,
            "epoch": self.epoch,
            "total": self.total,
            "limit": self.limit,
            "follows_progress": self.follows_progress,
            "identity": self.record.identity(),
            "record": self.record.state_dict(),
            "plan": self.plan,
            "state": self.state.shared_dict(),
            "rates": self.rates.state_dict(),
            "history": self.folder.history.size,
            "outputs": self.folder.outputs(),
            "seconds": self.status.seconds_before + self.status.clock(),
        }
        parts: dict[str, Any] = {
            "feed": self.feed,
            "hooks": self.hooks,
            "recorder": self.recorder,
            "updates": self.updates,
        }
        own = {name: part.state_dict() for name, part in parts.items()}
        return shared, own | {
            "body_draws": self.seeds.body_draws,
            "state": self.state.own_dict(self.updates.refreshed()),
        }

    def announce_plan(self, name: str, plan: Plan) -> None:
        where = (
            f"{self.device}, {torch.get_num_threads()} threads" if self.device.type == "cpu" else self.plan["hardware"]
        )
        ranks = f"{self.ranks.size} ranks, " * (self.ranks.size > 1)
        self.console.say(f"Plan{f' for {name}' * bool(name)}: {ranks}{where}, {self.precision}, {plan}.")
        self._write_record()

    def next_step(self) -> Step:
        epoch = self.feed.epoch + 1
        batch, counts = self.feed.next()
        return Step(self, self.number + 1, epoch, self.feed.ended, batch, counts)

    def event(self, name: str) -> Step:
        """A stand-in for a step, at a moment when none has just run."""
        step = Step(self, self.number, self.epoch, False, None, [0])
        step.events.add(name)
        return step

    def at_limit(self) -> bool:
        return self.number >= self.limit[1] or self.feed.epoch >= self.limit[0]

    def is_quiet(self, step: Step) -> bool:
        """Whether nothing can be due after this step."""
        pressing = step.ends_epoch or self.stopping or self.signals.number or self.recorder.pending
        return step.number < self.quiet_until and not pressing and self.status.clock() < self.status.next_tick

    def look_ahead(self) -> None:
        if self.ranks.size == 1 and self.number >= self.quiet_until:  # several ranks must meet at each step
            alarms = (self.save_due, *self.recorder.alarms())
            self.quiet_until = min([self.limit[1]] + [alarm.trigger.earliest(self.number) for alarm in alarms])

    def agree(self, step: Step) -> None:
        """Read the clock and the stop flags. All ranks come to the same."""
        step.clock, self.signal = self.status.clock(), self.signals.number
        if step.clock >= self.status.next_tick and self.status.tick():
            self.saver.wait(block=False)
            if "step" in step.events:
                self.waiting.review()
            if self.folder.path and not self.stopping:
                self.stopping = holds.finish_request(self.folder.path)
        if self.ranks.size > 1:
            step.clock, signal, stopping = self.ranks.highest(step.clock, self.signal, bool(self.stopping))
            self.signal = int(signal)
            self.stopping = self.stopping or ("another rank asked for it" if stopping else None)
        if self.signal:
            step.events.add("interrupt")

    def wait_for_save(self) -> None:
        self.ranks.lead(self.saver.wait)
