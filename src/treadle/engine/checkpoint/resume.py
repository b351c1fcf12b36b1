"""Where a run begins: at a checkpoint, at another run's weights, or at the user's own."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from treadle.data.batches import CPU
from treadle.data.feed import Feed
from treadle.engine.backend import device as devices
from treadle.engine.checkpoint.changes import differences
from treadle.engine.checkpoint.init import initial_weights, name_of_init
from treadle.engine.checkpoint.record import Record
from treadle.engine.checkpoint.sharded import need_shared_folder, newest
from treadle.engine.checkpoint.snapshot import SHARED
from treadle.engine.context import Context, Progress, Resume, Stateful
from treadle.engine.ema import EMA
from treadle.engine.options import Options
from treadle.engine.state import State
from treadle.errors import Changed, Diverged
from treadle.runs import base, checkpoints
from treadle.runs.checkpoints import BASE, EXTRA, RAW_EXTRA, SHARD, START, STATE, file_name
from treadle.runs.folder import Folder, Found
from treadle.runs.plain import decode
from treadle.runs.subclasses import is_wrapper
from treadle.runs.weights import is_sharded, load_weights, named_weights

SAME_MACHINE = ["device", "hardware", "torch", "ranks", "compile", "precision"]
SAME_MACHINE += ["plain", "channels_last", "micro_batch_size"]
HALVINGS = ["micro_batches", "valid_micro_batches"]


def plan_of(context: Context, options: Options, previous: dict[str, Any]) -> dict[str, Any]:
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
        # A run that was stored before pretrained models were looked for inside wrappers keeps its modes.
        "switches_inside": not previous or earlier.get("switches_inside", False),
        "micro_batch_size": options.micro_batch_size,
        **{key: earlier.get(key, []) if options.micro_batch_size == "auto" else [] for key in HALVINGS},
        "fallbacks": [],
    }


class Saved:
    """A checkpoint that has been read. What is large stays on the host until it is put in its place."""

    def __init__(self, found: Found, context: Context, state: State) -> None:
        self.place, self.passed_over, self.is_start = found.place, found.passed_over, found.place.name == START
        self._context, self._state, ranks = context, state, context.ranks
        self._contents, self._has_shards = found.contents or {}, any(map(SHARD.fullmatch, found.manifest["files"]))
        self._bases = {name: self._contents.get(file_name(name, BASE), {}) for name in found.manifest["modules"]}
        """For each stored module, the record of the weights that were not copied."""
        stored, parameters = self._contents.pop(STATE), state.parameters()
        shared = self._with_shards(stored["shared"], parameters)
        self.shared = decode(shared, CPU if state.is_spread(context.device) else context.device)
        self.ranks = len(stored["ranks"])
        own = stored["ranks"][ranks.rank if self.ranks == ranks.size else 0]
        self.own = decode(self._with_shards(own, parameters), context.device)
        # Each half-filled window must count once, so with another number of ranks, rank 0 takes them all.
        others = stored["ranks"] if self.ranks != ranks.size and ranks.rank == 0 else []
        others = decode(self._with_shards(others, None), CPU)
        self._inherited = [self.own] if self.ranks == ranks.size else others

    def _with_shards(self, encoded: Any, held: Mapping[str, Any] | None) -> Any:
        return checkpoints.with_shards(self.place, encoded, held, checked=True) if self._has_shards else encoded

    def restore(self, ema: EMA, parts: Mapping[tuple[str, str], Stateful], record: Record) -> None:
        context, shared, contents, experiment = self._context, self.shared, self._contents, record.experiment
        plan, same_length = experiment.plan, shared["total"] == experiment.progress.total
        if shared["state"]["carried"] and self.ranks != context.ranks.size:
            raise Changed(
                f"this run carries state on {self.ranks} ranks, so it cannot continue on {context.ranks.size}"
            )
        earlier = {"plain": False, "micro_batch_size": None} | shared["plan"]
        if moved := [f"{key} was {earlier[key]}" for key in SAME_MACHINE if earlier.get(key, plan[key]) != plan[key]]:
            context.say(f"The update is planned again, and its last bits may differ: {', '.join(moved)}.")
        else:
            plan["threads"] = earlier["threads"]
        stored = {name: module for name, module in self._state.modules.items() if name in self._bases}
        bases = {name: self._base(name, module) for name, module in stored.items()}
        for name, module in stored.items():
            self._load_module(name, module, bases[name], experiment.options.init)
        changes = differences(shared["identity"], record.identity())
        for (scope, name), part in parts.items():
            if name in (saved := shared if scope == SHARED else self.own):  # else it is newer than the checkpoint
                inherited = [each[name] for each in self._inherited if scope != SHARED]
                part.load_state_dict(saved[name], Resume(changes, not moved, same_length, inherited))
        for name in stored:
            ema.load_module(name, checkpoints.averaged(contents, name) if shared["identity"].get("average") else {})
        # Its files are mapped into memory, and its tensors may be on the device.
        self.shared = {name: value for name, value in shared.items() if (SHARED, name) not in parts}
        self._contents, self.own, self._inherited = {}, {}, []

    def of_base(self) -> list[str]:
        """The names of the weights that were recorded and not stored."""
        return [f"{name}.{key}" for name, record in self._bases.items() for key in record.get("tensors", ())]

    def _base(self, name: str, module: torch.nn.Module) -> dict[str, Any]:
        """The weights that were recorded and not stored, which the module must have already."""
        if not (record := self._bases[name]):
            return {}
        given = named_weights(module)
        if wrong := base.differing(record, given):
            raise Changed(
                f"this run trains an adapter on {base.describe(record)}, but {name!r} has another base: "
                f"{wrong[0]} differs. Load that revision, as {record['tensors'][wrong[0]]['dtype']} and unchanged, "
                "or use another folder"
            )
        return base.base_weights(record, given, wrong)

    def _load_module(self, name: str, module: torch.nn.Module, of_base: dict[str, Any], init: Any) -> None:
        given, contents = named_weights(module), self._contents
        for file in contents.keys() & {file_name(name, suffix) for suffix in (EXTRA, RAW_EXTRA)}:
            contents[file] = self._with_shards(contents[file], given)
        saved = checkpoints.weights(contents, name, raw=True)
        if self.is_start and init is None and _differ(given, saved):
            self._context.say(
                f"The weights of {name!r} are replaced by those that this run began with. "
                "To start from the ones given, use another folder."
            )
        lazy = {key: value for key, value in given.items() if is_lazy(value)}
        reshaped = {key.removeprefix(f"{name}.") for key in self.shared["state"]["reshaped"]}
        load_weights(module, lazy | of_base | saved, str(self.place), flexible=None if self.is_start else reshaped)


def _differ(given: dict[str, Any], saved: dict[str, Any]) -> bool:
    dense = [key for key, value in saved.items() if getattr(value, "layout", None) == torch.strided and key in given]
    plain = [key for key in dense if not (is_lazy(given[key]) or is_wrapper(given[key]) or is_wrapper(saved[key]))]
    return not all(torch.equal(given[key].cpu(), saved[key]) for key in plain)


def find_checkpoint(context: Context, folder: Folder, record: Record, feed: Feed) -> Saved | None:
    """The checkpoint to continue from, with the data at its position. A change that is not allowed is refused.

    This touches none of the user's models.
    """
    state, progress = record.experiment.state, record.experiment.progress
    if state.is_sharded and folder.run.path:
        need_shared_folder(context.ranks, folder.run.path)
    if not folder.previous or (found := newest(context.ranks, folder, state, record.origin.checkpoint)) is None:
        return None
    saved = Saved(found, context, state)
    shared = saved.shared
    record.experiment.rates.recall(shared["rates"])
    if not saved.is_start:
        progress.step, progress.epoch = shared["step"], shared["epoch"]
        progress.follows_progress, same = shared["follows_progress"], record.same_batches(shared["identity"])
        feed.load_state_dict(saved.own["feed"], same)
        same = same and shared["limit"] == progress.limit and shared["identity"]["accumulate"] == feed.accumulate
        progress.total = shared["total"] if same else total_steps(feed, progress)
        record.refuse_changes(shared, bool(saved.own["recorder"]["best"]["found"]), saved.of_base())
    elif str(folder.last_status.get("error")).startswith(Diverged.__name__):  # the first weights may be what was mended
        context.say("The run diverged before its first checkpoint, so it starts afresh.")
        return None
    elif changes := differences(shared["identity"], record.identity()):
        context.say(f"{next(iter(changes))} has changed, and there was no checkpoint yet, so the run starts afresh.")
        return None
    else:
        feed.load_state_dict(saved.own["feed"])
    return saved


def total_steps(feed: Feed, progress: Progress) -> int | None:
    epochs, steps = progress.limit
    left = None if epochs == math.inf else feed.steps_left(epochs)
    total = steps if left is None else min(steps, progress.step + left)
    return None if total == math.inf else int(total)


def initialize(context: Context, state: State, init: Any) -> None:
    """Begin a new run: from `init` if it is given, and with the weights of rank 0 on every rank."""
    if init is not None:
        # A rank of a sharded model reads its own part. Of a whole state dict, that of rank 0 counts.
        apart = state.is_sharded and (not isinstance(init, Mapping) or any(map(is_sharded, init.values())))
        read = partial(initial_weights, init, {name: named_weights(module) for name, module in state.modules.items()})
        found = read() if apart else context.ranks.on_rank0(read)
        for name, weights in found.items():
            load_weights(state.modules[name], weights, name_of_init(init))
        for optimizer in state.optimizers.values():
            optimizer.state.clear()
    parameters = [parameter for parameter in state.parameters().values() if not is_lazy(parameter)]
    context.ranks.broadcast([*parameters, *state.named_buffers().values()])
