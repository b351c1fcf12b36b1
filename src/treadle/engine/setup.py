"""Building a run's parts in order. Each gets what it needs, and only the loop holds them all."""

import math
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from treadle.data.adapters import Nothing, Zip, as_source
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
from treadle.engine.checkpoint.origin import Origin, find_origin
from treadle.engine.checkpoint.record import Experiment, Record
from treadle.engine.checkpoint.resume import Saved, find_checkpoint, initialize, plan_of, total_steps
from treadle.engine.checkpoint.save import Saver
from treadle.engine.checkpoint.snapshot import PER_RANK, SHARED, Snapshot
from treadle.engine.context import Context, Progress, Stateful, Timer
from treadle.engine.dry_run import leaving_no_trace, then_resuming
from treadle.engine.ema import EMA
from treadle.engine.evaluate import reading_of, sources_of
from treadle.engine.hooks import Hooks
from treadle.engine.learning_rates import LearningRates
from treadle.engine.logger import Logger
from treadle.engine.options import Options
from treadle.engine.profile import Profile
from treadle.engine.state import RankState, State
from treadle.engine.status import Status
from treadle.engine.step import Actions
from treadle.engine.updates import Updates
from treadle.engine.validation import Validation
from treadle.errors import UsageError
from treadle.remote.folder import RemoteFolder
from treadle.runs.files import is_url
from treadle.runs.folder import Folder


@dataclass(frozen=True)
class Parts:
    context: Context
    progress: Progress
    signals: signals.Signals
    folder: Folder
    console: Console
    record: Record
    saved: Saved | None
    """The checkpoint that this process continues from."""
    switched: list[str]
    """The modules that were put in train mode."""
    state: State
    attributes: Attributes
    feed: Feed
    seeds: StepSeeds
    learning_rates: LearningRates
    hooks: Hooks
    ema: EMA
    updates: Updates
    status: Status
    best: Best
    logger: Logger
    validation: Validation
    saver: Saver
    finish: Finish
    actions: Actions


def set_up(data: Any, state: State, loss: Any, options: Options, exits: ExitStack) -> Parts:
    """Nothing in the folder changes here. Whatever must be undone goes on `exits`."""
    stop = exits.enter_context(signals.watching(saves=options.run is not False))
    context, folder, console, origin = _claim(state, options, exits)
    device, ranks, timer = context.device, context.ranks, context.timer
    progress = Progress((options.epochs or math.inf, options.steps or math.inf))
    feed = _feed(data, options, context, exits)
    if options.dry_run:
        exits.enter_context(leaving_no_trace(context, options, folder, state, feed.source, loss))
    progress.total = total_steps(feed, progress)
    valid = {} if options.valid is None else sources_of(options.valid, options.collate)
    for source in valid.values():
        exits.callback(source.close)

    plan = ranks.on_rank0(lambda: plan_of(context, options, folder.previous))
    state.move(device, named=options.named_device is not None or ranks.size > 1)
    switched = exits.enter_context(state.training(not options.keep_modes, plan["switches_inside"]))
    of_loss = dict(loss.named_modules(prefix="(loss)")) if isinstance(loss, torch.nn.Module) else {}
    attributes = Attributes(lambda: state.submodules() | of_loss)
    learning_rates = LearningRates(options.schedule, state.optimizers, state.schedulers)
    exits.callback(learning_rates.restore)
    best = Best(options.best, options.patience, context.say)
    experiment = Experiment(options, state, loss, feed.source, valid, learning_rates, best, progress, plan)
    record = Record(context, experiment, origin, folder)
    exits.enter_context(warm_heap(not context.plain, state.is_sharded and device.type == "cpu"))
    saved = find_checkpoint(context, folder, record, feed)
    record.identity()  # before weights or hooks are put in the modules

    seeds, hooks = StepSeeds(context.seed, ranks.rank), Hooks(options.hooks, options.log, context, options.dry_run)
    ema, status = EMA(options.average, state), Status(progress, best, folder, console)
    updates = Updates(context, record, hooks.monitors, partial(status.paused, "compiling"), ema.adopt_unfrozen, exits)
    logger = Logger(
        context, options, folder, console, status, best, hooks.monitors, learning_rates.current, updates.sync
    )
    # A new piece of saved state is listed here, under a name that never changes. They are loaded in this order.
    stateful: dict[tuple[str, str], Stateful] = {
        (PER_RANK, "state"): RankState(state, updates.cleared_gradients),
        (SHARED, "state"): state,
        (PER_RANK, "attributes"): attributes,
        (SHARED, "ema"): ema,
        (SHARED, "rates"): learning_rates,
        (SHARED, "seconds"): status,
        (PER_RANK, "recorder"): logger,
        (PER_RANK, "hooks"): hooks,
        (PER_RANK, "body_draws"): seeds,
        (PER_RANK, "updates"): updates,
    }
    snapshot = Snapshot(context, ema, stateful, feed, record)
    saver = Saver(
        context, progress, folder, snapshot, best, record.keep, updates.sync, partial(status.paused, "saving")
    )
    ema.spare_memory = saver.spare_memory

    def restore(checkpoint: Saved) -> None:
        checkpoint.restore(ema, stateful, record)

    if saved:
        restore(saved)
        saver.continue_from(saved.place, saved.is_start, bool(saved.shared.get("owed")))
    else:
        initialize(context, state, options.init)
    exits.enter_context(configured(device, options.deterministic, plan["threads"], context.say))
    layout = channels_last(state.modules.values(), plan["channels_last"], device, context.precision)
    updates.channels_last = exits.enter_context(layout)
    if options.dry_run and folder.run.path:
        exits.enter_context(then_resuming(context, folder, state, feed, restore))

    validation = Validation(context, experiment, feed.reading, updates.micro_batches, ema, logger, hooks, stop)
    finish = Finish(context, options.patience, progress, folder, console, status, logger, saver, ema, best, stop)
    finish.recall(saved.shared if saved else None, bool(saved and saved.passed_over), feed.epoch)
    log, ends_epoch = timer.timed("logging", logger.log), timer.timed("data", feed.ends_epoch)
    zipped = isinstance(feed.source, Zip)
    actions = Actions(progress, updates.run, log, state.carry, ends_epoch, hooks.reseed_after_loading, zipped)
    return Parts(
        context, progress, stop, folder, console, record, saved, switched, state, attributes, feed, seeds,
        learning_rates, hooks, ema, updates, status, best, logger, validation, saver, finish, actions,
    )  # fmt: skip


def _claim(state: State, options: Options, exits: ExitStack) -> tuple[Context, Folder, Console, Origin]:
    """Take the device and the folder. What the run left open the first time stays as it was settled then."""
    device = devices.pick_device(
        options.named_device or devices.accelerator_of(state.parameters().values(), by_rank=True)
    )
    ranks, where = Ranks(device), options.run
    ranks.forget_failure()
    console = exits.enter_context(closing(Console(options.quiet or ranks.rank > 0)))
    folder = exits.enter_context(closing(RemoteFolder(where) if where and is_url(where) else Folder()))
    if where is not False:
        folder.run.path, folder.previous, folder.last_status = ranks.on_rank0(lambda: folder.claim(where))
    origin = ranks.on_rank0(lambda: find_origin(folder, options))
    folder.previous, folder.last_status = origin.previous, origin.last_status

    exits.enter_context(console.kept_alive(lambda: not folder.is_lost))

    def say(text: str) -> None:
        if not folder.is_lost:
            console.say(text)

    settled, drawn = folder.previous.get("identity", {}), int(torch.randint(2**62, (), device="cpu"))
    seed = ranks.on_rank0(lambda: settled.get("seed", drawn) if options.seed is None else options.seed)
    wanted = settled.get("precision", "auto") if options.precision == "auto" else options.precision
    precision = ranks.on_rank0(lambda: devices.pick_precision(wanted, device))
    exits.enter_context(devices.selected(device, precision))
    exits.enter_context(fork_rng())
    timer = Profile(device, say) if options.profile else Timer()
    return Context(device, ranks, seed, precision, options.plain, say, timer), folder, console, origin


def _feed(data: Any, options: Options, context: Context, exits: ExitStack) -> Feed:
    source = exits.enter_context(closing(as_source(data, collate=options.collate, drop_last=options.drop_last)))
    if isinstance(source, Nothing) and options.steps is None and options.epochs != math.inf:
        raise UsageError("without data there are no epochs: give steps=")
    reading = reading_of(options, context.seed, context.device, context.ranks)
    reading = replace(reading, shuffle=options.shuffle, training=True, say=context.say)
    return Feed(source, reading, options.accumulate)
