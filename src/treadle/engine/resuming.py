"""Where a run begins: at a checkpoint, at another run's weights, or at the user's own."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parameter import is_lazy

from treadle.engine.checkpoint.changes import differences, touches
from treadle.engine.checkpoint.record import name_of_init
from treadle.errors import Changed, Diverged, UsageError
from treadle.runs import checkpoints
from treadle.runs.checkpoints import START, STATE
from treadle.runs.plain import decode
from treadle.runs.run import Run
from treadle.runs.run import open as open_run
from treadle.runs.weights import is_sharded, load_weights

if TYPE_CHECKING:
    from treadle.engine.session import Session

SAME_MACHINE = ("device", "hardware", "torch", "ranks", "compile", "precision")


class Saved:
    """A checkpoint that has been read."""

    def __init__(self, found: dict[str, Any], device: torch.device) -> None:
        self.place: Path = found["place"]
        self.passed_over: bool = found["passed over"]
        self.contents = found["contents"]
        self.shared = decode(self.contents[STATE]["shared"], device)
        self.ranks = decode(self.contents[STATE]["ranks"], device)
        self.is_start = self.place.name == START

    def place_feed(self, session: "Session") -> None:
        """Go to the saved position. This touches none of the user's models, so the run may still be refused."""
        session.number, session.epoch = self.shared["step"], self.shared["epoch"]
        same = session.record.same_batches(self.shared["identity"])
        session.feed.load_state_dict(self.own(session)["feed"], same)
        unchanged = (
            same
            and self.shared["limit"] == session.limit
            and self.shared["identity"]["accumulate"] == session.options.accumulate
        )
        session.total = session.record.total = self.shared["total"] if unchanged else session.count_steps()

    def restore(self, session: "Session") -> None:
        shared, own, state = self.shared, self.own(session), session.state
        changes = differences(shared["identity"], session.record.identity())
        if shared["state"]["carried"] and len(self.ranks) != session.ranks.size:
            raise Changed(
                f"this run carries state on {len(self.ranks)} ranks, so it cannot continue on {session.ranks.size}"
            )
        stored = [name for name in state.modules if checkpoints.file_name(name, checkpoints.WEIGHTS) in self.contents]
        for name in stored:
            self._load_module(session, name)
        replaced = {
            name
            for name in state.optimizers
            if any(key.startswith(f"{name}.") and key.endswith((".type", ".parameters")) for key in changes)
        }
        state.load(shared["state"], own["state"], fresh=replaced)
        state.finite_at = session.number
        for name in stored:
            averaged = self.contents.get(checkpoints.file_name(name, checkpoints.RAW), ())
            weights = checkpoints.weights(self.contents, name, raw=False)
            session.average.load(name, {key: weights[key] for key in averaged})
        session.rates.load_state_dict(shared["rates"], changes)
        # Each half-filled window must count once, so with other ranks the first takes them all.
        windows = [own] if len(self.ranks) == session.ranks.size else self.ranks * (session.ranks.rank == 0)
        session.recorder.load_state_dict(
            own["recorder"], [each["recorder"] for each in windows], not touches(changes, "valid")
        )
        session.hooks.load_state_dict(own["hooks"], [each["hooks"] for each in windows])
        session.status.seconds_before, session.follows_progress = shared["seconds"], shared["follows_progress"]
        session.seeds.body_draws = own["body_draws"]
        moved = [name for name in SAME_MACHINE if shared["plan"][name] != session.plan[name]]
        if moved:
            told = ", ".join(f"{name} was {shared['plan'][name]}" for name in moved)
            session.console.say(f"The update is planned again, and its last bits may differ: {told}.")
        else:
            session.plan["threads"] = shared["plan"]["threads"]
        session.updates.load_state_dict(own["updates"], not moved, longer=shared["total"] != session.total)
        session.saver.continue_from(self.place, None if self.is_start else session.number)

    def _load_module(self, session: "Session", name: str) -> None:
        module, saved = session.state.modules[name], checkpoints.weights(self.contents, name, raw=True)
        given = module.state_dict()
        if self.is_start and session.options.init is None and _differ(given, saved):
            session.console.say(
                f"The weights of {name!r} are replaced by those that this run began with. "
                "To start from the ones given, use another folder."
            )
        lazy = {key: value for key, value in given.items() if is_lazy(value)}
        reshaped = {key for key in saved if f"{name}.{key}" in self.shared["state"]["reshaped"]}
        load_weights(module, lazy | saved, str(self.place), flexible=None if self.is_start else reshaped)

    def own(self, session: "Session") -> dict[str, Any]:
        return dict(self.ranks[session.ranks.rank if len(self.ranks) == session.ranks.size else 0])


def _differ(given: dict[str, Any], saved: dict[str, Any]) -> bool:
    dense = [key for key, value in saved.items() if getattr(value, "layout", None) == torch.strided and key in given]
    return any(
        not (is_lazy(given[key]) or is_sharded(given[key]) or torch.equal(given[key].cpu(), saved[key]))
        for key in dense
    )


def find_checkpoint(session: "Session", last_status: dict[str, Any]) -> Saved | None:
    """The checkpoint to continue from, with the data at its position. A change that is not allowed is refused."""
    found = session.ranks.lead(lambda: session.folder.newest(last_status))
    if found is None:
        return None
    saved = Saved(found, session.device)
    session.rates.recall(saved.shared["rates"])
    if not saved.is_start:
        saved.place_feed(session)
        session.record.refuse_changes(saved.shared, has_best=bool(saved.ranks[0]["recorder"]["best"]["found"]))
    elif str(last_status.get("error")).startswith(Diverged.__name__):  # the first weights may be what was mended
        session.console.say("The run diverged before its first checkpoint, so it starts afresh.")
        return None
    elif changes := differences(saved.shared["identity"], session.record.identity()):
        name = next(iter(changes))
        session.console.say(f"{name} has changed, and there was no checkpoint yet, so the run starts afresh.")
        return None
    else:
        session.feed.load_state_dict(saved.own(session)["feed"])
    return saved


def initialize(session: "Session") -> None:
    """Begin a new run: from `init` if it is given, and with the first rank's weights on every rank."""
    state, init = session.state, session.options.init
    if init is not None:
        found = session.ranks.lead(lambda: _initial_weights(init, list(state.modules)))
        for name, weights in found.items():
            load_weights(state.modules[name], weights, name_of_init(init))
        for optimizer in state.optimizers.values():
            optimizer.state.clear()
    session.ranks.copy_first([*(p for p in state.parameters().values() if not is_lazy(p)), *state.buffers()])


def _initial_weights(init: Any, names: list[str]) -> dict[str, dict[str, Any]]:
    if isinstance(init, Mapping):
        weights = dict(init)
    elif not isinstance(init, Run | str | PathLike):
        raise UsageError(f"init must be a run, a file or a state dict, not a {type(init).__name__}")
    elif isinstance(init, Run) or Path(init).expanduser().is_dir():
        run = init if isinstance(init, Run) else open_run(init)
        if not run.checkpoints:
            raise UsageError(f"init needs weights, but {run.path or 'a run with run=False'} has no checkpoint")
        stored = checkpoints.manifest(checkpoints.place(run.path or Path(), run.checkpoints[-1]))["modules"]
        if common := [name for name in names if name in stored]:
            return {name: run.weights(name=name) for name in common}
        weights = run.weights()
    else:
        try:
            weights = checkpoints.load(Path(init).expanduser())
        except Exception as error:
            reason = (
                "there is no such file" if isinstance(error, FileNotFoundError) else "it is no file of plain weights"
            )
            raise UsageError(f"init cannot read {init}: {reason}") from error
        if not isinstance(weights, dict):
            raise UsageError(f"init needs a state dict, but {init} holds a {type(weights).__name__}")
    if len(names) != 1 and "model" not in names:
        raise UsageError(f'init holds one module\'s weights, but the state has {names}: name that module "model"')
    return {names[0] if len(names) == 1 else "model": weights}
