"""`dry_run=True`: a few steps, a validation, a save and a resume, in a temporary folder. Then all is undone."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from treadle.data.base import Source
from treadle.data.feed import Feed
from treadle.data.rng import fork_rng
from treadle.engine.checkpoint.resume import Saved
from treadle.engine.checkpoint.sharded import newest
from treadle.engine.context import Context
from treadle.engine.no_trace import undone
from treadle.engine.options import Options
from treadle.engine.state import State
from treadle.metrics.monitor import Monitor
from treadle.metrics.triggers import On
from treadle.runs.files import is_url
from treadle.runs.folder import Folder

STEPS, VALID_BATCHES = 3, 4


class _Countdown:
    """The last step passes for an epoch's end, since much code runs only there."""

    def __init__(self) -> None:
        self._left = STEPS

    def before_step(self, step: Any) -> None:
        self._left -= 1
        if not self._left:
            step.ends_epoch = True
            step.stop("a dry run goes no further")


def shortened(options: Options, state: State, exits: ExitStack) -> Options:
    """The limit stays, so that schedules are the real run's."""
    exits.enter_context(fork_rng())
    run, within = options.run, None
    if state.is_sharded:  # every rank writes, so it needs the storage that they share
        wanted = Path(os.path.expanduser(run if run and not is_url(run) else "runs")).absolute()
        within = next(folder for folder in wanted.parents if folder.is_dir())
    if run is not False:
        run = Path(exits.enter_context(TemporaryDirectory(prefix=".treadle-", dir=within)), "dry-run")
    return replace(
        options,
        run=run,
        hooks=[_Countdown(), *options.hooks],
        sinks=[],
        compile=options.compile is True,
        validate=options.validate | On("epoch"),
    )


def valid_batches(options: Options) -> int | None:
    """The option itself stays, since a fork compares it."""
    return min(options.valid_batches or VALID_BATCHES, VALID_BATCHES) if options.dry_run else options.valid_batches


@contextmanager
def then_resuming(
    context: Context, folder: Folder, state: State, feed: Feed, restore: Callable[[Saved], None]
) -> Iterator[None]:
    """Afterwards the last checkpoint is read back into the run's own objects."""
    yield
    try:
        found = newest(context.ranks, folder, state, None)
        if found and not (saved := Saved(found, context, state)).is_start:
            feed.load_state_dict(saved.own["feed"])
            restore(saved)
    except Exception as error:
        error.add_note("Treadle: the dry run met this in resuming from its checkpoint.")
        raise


@contextmanager
def leaving_no_trace(
    context: Context, options: Options, folder: Folder, state: State, source: Source, loss: Any
) -> Iterator[None]:
    with ExitStack() as exits:
        for left in exits.enter_context(undone(state, source, loss)):
            context.say(f"Note: the dry run cannot be undone in full: {left}.")
        for hook in options.hooks:
            if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict") and not isinstance(hook, Monitor):
                with suppress(TypeError):  # what cannot be copied cannot be saved, and the save names it
                    exits.callback(hook.load_state_dict, deepcopy(hook.state_dict()))
        yield
    run = folder.run  # the caller's, which outlives the folder
    run._rows, run.path, run._was_dry = context.ranks.on_rank0(lambda: run.history), None, True
    steps = run.step - run.parent.get("step", 0)
    context.say(f"The dry run found no fault in {steps} step{'s' * (steps != 1)}, and has kept nothing.")
