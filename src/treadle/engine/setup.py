"""Building a run's parts in order, and opening the run. Each gets what it needs, and only the loop holds them all."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from treadle.data.adapters import Nothing, Zip, as_source
from treadle.data.base import Reading, Source
from treadle.data.feed import Feed
from treadle.data.rng import StepSeeds, fork_rng
from treadle.display.console import Console
from treadle.engine import signals
from treadle.engine.attributes import Attributes
from treadle.engine.backend import device as devices
from treadle.engine.backend.distributed import Ranks
from treadle.engine.backend.settings import configured, warm_heap
from treadle.engine.best import Best
from treadle.engine.channels_last import channels_last
from treadle.engine.checkpoint.finish import Finish
from treadle.engine.checkpoint.record import Experiment, Record
from treadle.engine.checkpoint.resume import find_checkpoint, initialize, total_steps
from treadle.engine.checkpoint.save import PER_RANK, SHARED, Saver
from treadle.engine.context import Context, Progress, Resume, Timer
from treadle.engine.data_wait import DataWait
from treadle.engine.ema import EMA
from treadle.engine.evaluate import Scorer, sources_of
from treadle.engine.hooks import Hooks
from treadle.engine.learning_rates import LearningRates
from treadle.engine.logger import Logger
from treadle.engine.options import Options
from treadle.engine.profile import Profile
from treadle.engine.schedules import Stall
from treadle.engine.state import RankState, State
from treadle.engine.status import Status
from treadle.engine.step import Actions
from treadle.engine.updates import Updates
from treadle.engine.validation import Validation
from treadle.errors import UsageError
from treadle.runs.folder import Folder

LONGEST_WAIT = 2.0  # seconds for which a validation goes on after a stop signal


@dataclass(frozen=True)
class Parts:
    context: Context
    progress: Progress
    signals: signals.Signals
    folder: Folder
    state: State
    feed: Feed
    data_wait: DataWait
    next_batch: Callable[[], Any]
    seeds: StepSeeds
    learning_rates: LearningRates
    hooks: Hooks
    ema: EMA
    updates: Updates
    status: Status
    logger: Logger
    validation: Validation
    saver: Saver
    finish: Finish
    actions: Actions
    resumed: bool
    owed: dict[str, Any] | None
    """The validation that the checkpoint's step has yet to make."""


class BodyDraws:
    """The one thing that `StepSeeds` learns, as a part of a checkpoint."""

    def __init__(self, seeds: StepSeeds) -> None:
        self._seeds = seeds

    def state_dict(self) -> bool:
        return self._seeds.body_draws

    def load_state_dict(self, state: bool, resume: Resume) -> None:
        self._seeds.body_draws = state


def set_up(data: Any, state: State, loss: Any, options: Options, exits: ExitStack) -> Parts:
    """Whatever must be undone goes on `exits`."""
    stop = exits.enter_context(signals.watching(saves=options.run is not False))
    context, folder, console, previous, last_status = _claim(state, options, exits)
    device, ranks, timer = context.device, context.ranks, context.timer
    progress = Progress((options.epochs or math.inf, options.steps or math.inf))
    feed = _feed(data, options, context, exits)
    progress.total = total_steps(feed, progress)
    valid = {} if options.valid is None else sources_of(options.valid, options.collate)
    for source in valid.values():
        exits.callback(source.close)

    state.move(device, named=options.device is not None or ranks.size > 1)
    # A run that was stored before pretrained models were looked for inside wrappers keeps its modes.
    inside = not previous or previous.get("plan", {}).get("switches_inside", False)
    switched = exits.enter_context(state.training(not options.keep_modes, inside))
    attributes = Attributes(state.submodules)
    learning_rates = LearningRates(options.schedule, state.optimizers, state.schedulers)
    exits.callback(learning_rates.restore)
    schedules, best = learning_rates.distinct, Best(options.best, options.patience, context.say)
    steered = options.patience is not None or any(schedule.needs_validation for schedule in schedules)
    needs_total = any(schedule.needs_total for schedule in schedules)
    if needs_total and progress.total is None:
        raise UsageError("this schedule needs the run's length: give a finite steps=, or data that has a length")
    if (steered or best.needs_validation) and not valid:
        raise UsageError("best, patience and schedules that follow validation scores need valid=")

    plan: dict[str, Any] = ranks.on_rank0(lambda: _plan(context, options, previous)) | {"switches_inside": inside}
    experiment = Experiment(
        options=options,
        state=state,
        seed=context.seed,
        precision=context.precision,
        data=feed.source,
        valid=valid,
        loss=loss,
        steered=steered,
        best_rules=list(best.rules),
        optimizer_settings=learning_rates.on_entry,
        schedules=learning_rates.describe(),
        schedule_settings={name: each.describe() for name, each in learning_rates.schedules.items()},
        needs_total=needs_total,
        plan=plan,
    )
    record = Record(experiment, previous, folder, ranks.on_rank0, context.say)
    record.total = progress.total
    saved = None
    if previous:
        saved = find_checkpoint(context, folder, last_status, record, progress, feed, learning_rates, state.is_sharded)
    record.identity()  # before weights or hooks are put in the modules

    seeds, hooks = StepSeeds(context.seed, ranks.rank), Hooks(options.hooks, options.log, context)
    ema, status = EMA(options.average, state), Status(progress, best, folder, console)
    updates = Updates(
        context,
        options,
        state,
        progress,
        record,
        wants_norm=any(monitor.needs_gradient_norm for monitor in hooks.monitors),
        may_end_early=options.patience is not None
        or any(isinstance(s, Stall) and s.cuts is not None for s in schedules),
        halvings=plan["micro_batches"],
        paused=status.paused,
    )
    exits.callback(updates.close)
    logger = Logger(
        context, options, folder, console, status, best, hooks.monitors, learning_rates.current, updates.sync
    )
    # A new piece of saved state is listed here, under a name that never changes. They are loaded in this order.
    stateful: dict[tuple[str, str], Any] = {
        (PER_RANK, "state"): RankState(state, updates.cleared_gradients),
        (SHARED, "state"): state,
        (PER_RANK, "attributes"): attributes,
        (SHARED, "ema"): ema,
        (SHARED, "rates"): learning_rates,
        (SHARED, "seconds"): status,
        (PER_RANK, "recorder"): logger,
        (PER_RANK, "hooks"): hooks,
        (PER_RANK, "body_draws"): BodyDraws(seeds),
        (PER_RANK, "updates"): updates,
    }
    saver = Saver(
        context, options, progress, folder, state, ema, best, record, feed, plan, stateful, updates.sync, status
    )
    if saved:
        saved.restore(context, state, ema, stateful, plan, record.identity(), progress.total, options.init)
        saver.continue_from(saved.place, saved.is_start, bool(saved.shared.get("owed")))
    else:
        initialize(context, state, options.init)
    exits.enter_context(configured(device, options.deterministic, plan["threads"], context.say))
    exits.enter_context(warm_heap(not context.plain))
    layout = channels_last(state.modules.values(), plan["channels_last"], device, context.precision)
    updates.channels_last = exits.enter_context(layout)

    def scorer() -> Scorer:
        def give_up_on_signal() -> None:
            if stop.waited() > LONGEST_WAIT and ranks.size == 1:
                raise signals.ending(stop.number)

        size = updates.micro_batches.size_at(progress.step)
        return Scorer(state.modules.values(), feed.reading, context.precision, False, size, give_up_on_signal)

    validation = Validation(options, valid, scorer, state, ema, best, schedules, logger.stored)
    finish = Finish(context, options, progress, folder, console, status, logger, saver, ema, best, stop)
    finish.recall(saved.shared if saved else None, bool(saved and saved.passed_over), last_status, feed.epoch)

    # Nothing in the folder has changed before this.
    if finish.untouched:
        finish.leave_as_finished(previous)
    else:
        updates.write_plans()
    exits.callback(record.close)
    exits.push(lambda kind, *_: attributes.revert_unsaved() if kind and folder.run.path else None)
    for sink in logger.sinks:  # closed after the last row and status are written
        exits.callback(getattr(sink, "close", lambda: None))
    exits.push(finish.close)
    exits.enter_context(_oom_explained(device, options))
    folder.begin(context.say)
    console.open(folder.path and folder.path / "log.txt")
    resumed = bool(saved and not saved.is_start)
    if not finish.untouched:
        finish.rewind(previous, resumed)
    if progress.finished:
        ema.apply()
        context.say(f"{folder.run.path} has finished already, at step {progress.step}: its final weights are loaded.")
    elif path := folder.run.path:
        context.say(f"Continuing {path} from step {progress.step}." if saved else f"Starting {path}.")
    for note in _notes(feed.source, options, record.hidden, [] if progress.finished else switched):
        context.say(f"Note: {note}.")
    for sink in logger.sinks:
        getattr(sink, "open", lambda *_: None)(folder.run, progress.step)
    if not saved:
        saver.save(start=True)
    if isinstance(timer, Profile):
        exits.enter_context(timer.writing(folder, status.clock))

    next_batch, ends_epoch = (timer.timed("data", read) for read in (feed.next, feed.ends_epoch))
    log, zipped = timer.timed("logging", logger.log), isinstance(feed.source, Zip)
    return Parts(
        context=context,
        progress=progress,
        signals=stop,
        folder=folder,
        state=state,
        feed=feed,
        data_wait=DataWait(feed),
        next_batch=next_batch,
        seeds=seeds,
        learning_rates=learning_rates,
        hooks=hooks,
        ema=ema,
        updates=updates,
        status=status,
        logger=logger,
        validation=validation,
        saver=saver,
        finish=finish,
        actions=Actions(updates.run, log, state.carry, ends_epoch, hooks.reseed_after_loading, zipped),
        resumed=resumed,
        owed=saved.shared.get("owed") if saved else None,
    )


def _claim(
    state: State, options: Options, exits: ExitStack
) -> tuple[Context, Folder, Console, dict[str, Any], dict[str, Any]]:
    """Take the device and the folder. What the run left open the first time stays as it was settled then."""
    device = devices.pick_device(options.device or devices.accelerator_of(state.parameters().values(), by_rank=True))
    ranks, where = Ranks(device), options.run
    ranks.forget_failure()
    console = exits.enter_context(closing(Console(options.quiet or ranks.rank > 0)))
    folder = exits.enter_context(closing(Folder()))
    previous: dict[str, Any] = {}
    last_status: dict[str, Any] = {}
    if where is not False:
        folder.run.path, previous, last_status = ranks.on_rank0(lambda: folder.claim(where))

    def say(text: str) -> None:
        if not folder.is_lost:
            console.say(text)

    settled, drawn = previous.get("identity", {}), int(torch.randint(2**62, (), device="cpu"))
    seed = ranks.on_rank0(lambda: settled.get("seed", drawn) if options.seed is None else options.seed)
    wanted = settled.get("precision", "auto") if options.precision == "auto" else options.precision
    precision = ranks.on_rank0(lambda: devices.pick_precision(wanted, device))
    exits.enter_context(devices.selected(device, precision))
    exits.enter_context(fork_rng())
    timer = Profile(device, say) if options.profile else Timer()
    return Context(device, ranks, seed, precision, options.plain, say, timer), folder, console, previous, last_status


def _feed(data: Any, options: Options, context: Context, exits: ExitStack) -> Feed:
    source = exits.enter_context(closing(as_source(data, collate=options.collate, drop_last=options.drop_last)))
    if isinstance(source, Nothing) and options.steps is None and options.epochs != math.inf:
        raise UsageError("without data there are no epochs: give steps=")
    reading = Reading(
        seed=context.seed,
        batch_size=options.batch_size,
        shuffle=options.shuffle,
        training=True,
        workers=options.workers,
        device=context.device,
        rank=context.ranks.rank,
        ranks=context.ranks.size,
        gather=context.ranks.gather,
        say=context.say,
    )
    return Feed(source, reading, options.accumulate)


def _plan(context: Context, options: Options, previous: dict[str, Any]) -> dict[str, Any]:
    """What decides a run's last bits, beside its settings."""
    earlier, layout = previous.get("plan", {}), options.channels_last
    # A run that has had the layout for all its convolutions keeps it, since random draws may follow the layout.
    had_all = earlier.get("channels_last", any(each["channels_last"] for each in earlier.get("updates", {}).values()))
    return {
        "device": context.device.type,
        "hardware": devices.name_of(context.device),
        "torch": str(torch.__version__),
        "ranks": context.ranks.size,
        "compile": options.compile,
        "precision": context.precision,
        "threads": torch.get_num_threads(),
        "plain": context.plain,
        "channels_last": True if layout == "auto" and had_all is True else layout,
        "micro_batch_size": options.micro_batch_size,
        "micro_batches": earlier.get("micro_batches", []) if options.micro_batch_size == "auto" else [],
    }


def _notes(source: Source, options: Options, hidden: list[str], switched: list[str]) -> Iterator[str]:
    if switched:
        names = ", ".join(switched)
        yield f"{names} was wholly in eval mode, and trains in train mode. To leave it so, give keep_modes=True"
    if hidden:
        yield f"what looks secret in the config is neither stored nor compared: {', '.join(hidden)}"
    if source.caveat:
        yield source.caveat
    if options.batch_size and source.batch_size not in (None, options.batch_size):
        yield f"the data makes its own batches of {source.batch_size}, so batch_size is not used to train"


@contextmanager
def _oom_explained(device: torch.device, options: Options) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        remedy = 'Give micro_batch_size="auto": it splits batches until they fit, and keeps their gradient.'
        if options.micro_batch_size == "auto":
            remedy = "Smaller micro-batches cannot help: try bf16, activation checkpointing, or freezing or sharding."
        if not any(note.startswith("Treadle") for note in getattr(error, "__notes__", ())):  # a run inside this one
            error.add_note(f"Treadle: out of memory.{devices.memory_in_use(device)} {remedy}")
        raise
