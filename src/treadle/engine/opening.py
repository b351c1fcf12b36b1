"""Opening a run whose parts are built: from here on its folder changes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from treadle.data.base import Source
from treadle.engine.backend import device as devices
from treadle.engine.checkpoint.origin import copy_past
from treadle.engine.options import Options
from treadle.engine.profile import Profile
from treadle.engine.setup import Parts
from treadle.errors import UsageError
from treadle.runs.restart import set_aside

SMALLEST = "Smaller micro-batches cannot help: try bf16, activation checkpointing, or freezing or sharding."


def open_run(parts: Parts, options: Options, exits: ExitStack) -> None:
    context, progress, folder, finish, saved = parts.context, parts.progress, parts.folder, parts.finish, parts.saved
    origin, on_rank0 = parts.record.origin, context.ranks.on_rank0
    if origin.checkpoint:
        _refuse_idle_fork(parts)
    kept = origin.sets_aside and on_rank0(lambda: folder.path and set_aside(folder.path))
    if finish.untouched:
        finish.leave_as_finished()
    else:
        parts.updates.write_plans()
    exits.callback(parts.record.close)
    exits.push(lambda kind, *_: parts.attributes.revert_unsaved() if kind and folder.run.path else None)
    for sink in parts.logger.sinks:  # closed after the last row and status are written
        exits.callback(getattr(sink, "close", lambda: None))
    exits.push(finish.close)
    exits.enter_context(_explained(context.device, options))
    folder.begin(context.say)
    parts.console.open(folder.path and folder.path / "log.txt")
    if kept:
        context.say(f"The run that was here is kept as {kept}. To continue the new one later, leave out restart.")
    if origin.checkpoint and saved:
        _fork(parts, origin.checkpoint, saved.shared)
    elif not finish.untouched:
        finish.rewind(resumed=bool(saved and not saved.is_start))
    name = folder.run.url or folder.run.path
    if progress.finished:
        parts.ema.apply()
        context.say(f"{name} has finished already, at step {progress.step}: its final weights are loaded.")
    elif name and not options.dry_run:
        context.say(f"Continuing {name} from step {progress.step}." if saved else f"Starting {name}.")
    for note in _notes(parts.feed.source, options, parts.record.hidden, [] if progress.finished else parts.switched):
        context.say(f"Note: {note}.")
    for sink in parts.logger.sinks:
        getattr(sink, "open", lambda *_: None)(folder.run, progress.step)
    if not saved:
        parts.saver.save(start=True)
    if isinstance(context.timer, Profile):
        exits.enter_context(context.timer.writing(folder, parts.status.clock))


def _refuse_idle_fork(parts: Parts) -> None:
    """It would show the parent's results under other settings."""
    progress, parent = parts.progress, parts.record.origin.facts["parent"]
    at_limit = progress.at_limit(parts.feed.epoch)
    if (at_limit or progress.finished) and parent["changes"]:
        raise UsageError(
            f"the fork would take no step with its changes ({', '.join(parent['changes'])}), since it is finished at "
            f"step {progress.step}. Raise {'its limit' if at_limit else 'its limit or patience'}, "
            "or fork an earlier checkpoint"
        )


def _fork(parts: Parts, checkpoint: Path, shared: dict[str, Any]) -> None:
    context, best, step = parts.context, parts.best, parts.progress.step
    context.say(f"Forking {parts.record.origin.facts['parent']['path']} at step {step}.")
    earlier = sorted({each["step"] for each in best.found.values()} - {step})
    copied = context.ranks.on_rank0(lambda: copy_past(checkpoint, parts.folder.path, shared["outputs"], earlier))
    best.found = {rule: each for rule, each in best.found.items() if each["step"] in (step, *copied)}
    parts.finish.rewind(resumed=False)
    parts.finish.save_fork(shared.get("owed"))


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
def _explained(device: torch.device, options: Options) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not devices.is_oom(error):
            raise
        remedy = 'Give micro_batch_size="auto": it splits batches until they fit, and keeps their gradient.'
        if options.micro_batch_size == "auto":
            remedy = SMALLEST
        elif size := options.micro_batch_size:
            remedy = f"Lower micro_batch_size, which is {size}." if size != 1 else SMALLEST
        if not any(note.startswith("Treadle") for note in getattr(error, "__notes__", ())):  # a run inside this one
            error.add_note(f"Treadle: out of memory.{devices.memory_in_use(device)} {remedy}")
        raise
    except ValueError as error:
        if "more than 1 value per channel" in str(error):
            error.add_note("Treadle: BatchNorm needs two samples. For an epoch's last batch, give drop_last=True.")
        raise
