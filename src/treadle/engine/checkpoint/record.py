"""run.json: the run's settings, and the check that a continued run is still the same one."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch

from treadle.engine import hardware
from treadle.engine.best import DEFAULT
from treadle.engine.checkpoint import changes as identity
from treadle.engine.checkpoint import code
from treadle.engine.checkpoint.changes import Identity, as_json, differences, flat, refuse_unless_allowed
from treadle.engine.options import listed
from treadle.errors import UsageError
from treadle.runs.provenance import provenance
from treadle.runs.redaction import masked
from treadle.runs.run import FORMAT, RECORD

if TYPE_CHECKING:
    from treadle.engine.session import Session

COMPARED = ("accumulate", "shuffle", "average", "patience")
NOT_SHOWN = ("run", "valid", "score", "hooks", "sinks", "config", "notes", "allow", "quiet", "profile")
SHOWN_PLAN = ("channels_last", "compile_from", "why")
BATCHING = ("batch_size", "data", "seed", "shuffle")
KEEP = 2


class Record:
    def __init__(self, session: "Session", previous: dict[str, Any], loss: Any) -> None:
        """`loss` is the one loss of `fit`. Those of a `Loop` are known only when they are first used."""
        self._session, self._previous, self._checks_calls = session, previous, loss is None
        options, recorder = session.options, session.recorder
        self.keep: Any = options.keep or previous.get("settings", {}).get("keep", KEEP)
        config = as_json({} if options.config is None else options.config)
        self.config = masked(config)
        if not isinstance(self.config, dict):
            raise UsageError(
                f"config must be a dict, a dataclass or a namespace, not a {type(options.config).__name__}"
            )
        kept = flat(self.config)
        self.hidden = [name for name, value in flat(config).items() if value != kept.get(name)]
        names = {optimizer: name for name, optimizer in session.state.optimizers.items()}
        self._clip: Any = options.clip
        if isinstance(options.clip, Mapping):
            self._clip = {names.get(key, key): clip for key, clip in options.clip.items() if clip is not None} or None
        facts = {name: getattr(options, name) for name in COMPARED} | {
            "clip": self._clip,
            "seed": session.seed,
            "precision": session.precision,
            "batch_size": options.batch_size if session.feed.source.batch_size is None else None,
            "init": None if options.init is None else name_of_init(options.init),
            "config": self.config,
            "data": session.feed.source.describe(),
            "valid": {prefix[:-1] or "data": source.describe() for prefix, source in recorder.sources.items()},
            "loss": loss and session.ranks.lead(lambda: code.digest(loss)),  # its arguments may hold the rank
        }
        if recorder.steered:
            facts["validate"] = repr(options.validate)
        self._facts = flat(facts)
        self.losses: dict[str, list[str]] = {}
        self.plan = {
            "device": session.device.type,
            "hardware": hardware.name_of(session.device),
            "torch": str(torch.__version__),
            "ranks": session.ranks.size,
            "compile": options.compile,
            "precision": session.precision,
            "threads": torch.get_num_threads(),
        }
        self.plan = session.ranks.lead(lambda: self.plan)
        self._provenance: dict[str, Any] = {}

    def identity(self) -> Identity:
        session = self._session
        if not hasattr(self, "_identity"):
            self._identity = self._facts | identity.of_state(session.state, session.rates, session.total)
        return self._identity

    def same_batches(self, earlier: Identity) -> bool:
        return not any(key.partition(".")[0] in BATCHING for key in differences(earlier, self._facts))

    def refuse_changes(self, saved: dict[str, Any], has_best: bool) -> None:
        """Against run.json, so that a change which was once accepted need not be allowed again."""
        session, options = self._session, self._session.options
        changes = differences(self._previous["identity"], self.identity())
        if saved["follows_progress"] and self._previous["total"] != session.total:
            changes["schedule.steps"] = (self._previous["total"], session.total)
        if saved["limit"] == session.limit and any(key.startswith((*BATCHING, "accumulate")) for key in changes):
            changes.pop("schedule.steps", None)  # it only follows from them
        rules = self._previous["settings"]["best"]
        old, new = sorted(listed(DEFAULT if rules is None else rules)), sorted(session.recorder.best.rules)
        if has_best and old != new:  # the old rule's checkpoint would go, and a new rule has not seen the past
            changes["best"] = (old, new)
        for name, done in (("steps", session.number), ("epochs", session.epoch)):
            limit, before = getattr(options, name), self._previous["settings"][name]
            if limit is not None and limit < done and as_json(limit) != before:
                changes[name] = (before, limit)
        refuse_unless_allowed(changes, options.allow)
        for key, (was, now) in list(changes.items())[: identity.MOST_NAMED]:
            session.console.say(f"Continuing with a change: {key} was {was} and is now {now}.")
        for rule in sorted(set(new) - set(old)):
            session.console.say(f"The best by {rule} counts from step {session.number + 1}.")
        self.losses = self._previous["losses"]

    def check_loss(self, name: str, loss: Any) -> None:
        """An optimizer's first loss in this process."""
        session, known, new = self._session, self.losses.get(name, []), code.digest(loss)
        if self._checks_calls and known and new not in known and code.comparable(known[-1], new):
            if code.contradicts(known, loss):
                refuse_unless_allowed({f"loss.{name}": (known[-1], new)}, session.options.allow)
            session.console.say(f"Note: the loss of {name!r} has other code or arguments than the run has used so far.")
        self.note_loss(name, loss)

    def note_loss(self, name: str, loss: Any) -> None:
        if self._checks_calls and (new := code.digest(loss)) not in self.losses.setdefault(name, []):
            self.losses[name].append(new)
            self.write()

    def write(self) -> None:
        session, options = self._session, self._session.options
        if not self._provenance and session.folder.path:
            self._provenance = provenance([self.plan["hardware"]] * session.ranks.size)  # type: ignore[list-item]
        settings = {
            field.name: getattr(options, field.name) for field in fields(options) if field.name not in NOT_SHOWN
        }
        settings |= {name: repr(settings[name]) for name in ("log", "validate", "save")}
        settings |= {"seed": session.seed, "keep": self.keep, "clip": self._clip, "init": self._facts.get("init")}
        settings |= {"schedule": {name: each.describe() for name, each in session.rates.schedules.items()}}
        settings["optimizers"] = {
            name: {"type": type(optimizer).__name__, **session.rates.on_entry[name][0]}
            for name, optimizer in session.state.optimizers.items()
            if name in session.rates.on_entry
        }
        updates = {name: {key: plan[key] for key in SHOWN_PLAN} for name, plan in session.updates.plans().items()}
        record = {
            "format": FORMAT,
            "settings": as_json(settings),
            "config": self.config,
            "notes": as_json(options.notes or {}),
            "total": session.total,
            "plan": self.plan | {"updates": updates},
            "identity": self.identity(),
            "losses": self.losses,
            "provenance": self._provenance,
        }
        session.folder.write(RECORD, record)


def name_of_init(init: Any) -> str:
    return "a state dict" if isinstance(init, Mapping) else str(getattr(init, "path", init))
