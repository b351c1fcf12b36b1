"""run.json: the run's settings, and the check that a continued run is still the same one."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from types import FrameType
from typing import Any

from treadle.catalog.repeats import LIMITS, SAME_NAME, SPELLINGS, TRIGGERS, repeats
from treadle.data.base import Source
from treadle.engine.best import DEFAULT, Best
from treadle.engine.checkpoint import code
from treadle.engine.checkpoint.changes import (
    MOST_NAMED,
    PROGRAM,
    Identity,
    as_json,
    described,
    differences,
    flat,
    is_allowed,
    of_state,
    refuse_unless_allowed,
)
from treadle.engine.checkpoint.init import name_of_init
from treadle.engine.checkpoint.loop_body import callers_frame
from treadle.engine.checkpoint.origin import Origin
from treadle.engine.checkpoint.program import INIT, Program
from treadle.engine.checkpoint.weights import WEIGHTS
from treadle.engine.context import Context, Progress
from treadle.engine.learning_rates import LearningRates
from treadle.engine.options import Options, listed
from treadle.engine.state import State
from treadle.errors import UsageError
from treadle.metrics.triggers import Every, Joined
from treadle.runs.folder import Folder
from treadle.runs.provenance import provenance
from treadle.runs.redaction import masked
from treadle.runs.run import FORMAT, RECORD

IDENTITY_VERSION = 2
COMPARED = ("accumulate", "shuffle", "average", "patience", "valid_batches")
NOT_SHOWN = {"valid", "score", "collate", "hooks", "sinks", "config", "notes"}  # code, data, or sections of their own
NOT_SHOWN |= {"run", "restart", "fork", "dry_run", "allow", "quiet", "profile"}  # of one call, and not of the run
BATCHING = ("batch_size", "data", "seed", "shuffle")
KEEP = 2


@dataclass(frozen=True)
class Experiment:
    """All that the record knows of a run."""

    options: Options
    state: State
    loss: Any
    """`loss(model, batch)`, or None in a Loop that did not declare one."""
    data: Source
    valid: dict[str, Source]
    """By the prefix of their scores: "" or "NAME/"."""
    rates: LearningRates
    best: Best
    progress: Progress
    plan: dict[str, Any]

    def __post_init__(self) -> None:
        if self.needs_total and self.progress.total is None:
            raise UsageError("this schedule needs the run's length: give a finite steps=, or data that has a length")
        if (self.steered or self.best.needs_validation) and not self.valid:
            raise UsageError("best, patience and schedules that follow validation scores need valid=")

    @property
    def needs_total(self) -> bool:
        return any(schedule.needs_total for schedule in self.rates.distinct)

    @property
    def steered(self) -> bool:
        """Whether validation scores steer the training."""
        return self.options.patience is not None or any(schedule.needs_validation for schedule in self.rates.distinct)


class Record:
    def __init__(self, context: Context, experiment: Experiment, origin: Origin, folder: Folder) -> None:
        self.experiment, self.origin, self._context, self._folder = experiment, origin, context, folder
        options, previous, on_rank0 = experiment.options, origin.previous, context.ranks.on_rank0
        self._schedules = experiment.rates.describe()
        self._schedule_settings = {name: each.describe() for name, each in experiment.rates.schedules.items()}
        self.keep: Any = options.keep or previous.get("settings", {}).get("keep", KEEP)
        config = as_json({} if options.config is None else options.config)
        self._config = masked(config)
        if not isinstance(self._config, dict):
            raise UsageError(
                f"config must be a dict, a dataclass or a namespace, not a {type(options.config).__name__}"
            )
        self._name = folder.run.url or str(options.run)
        place = Path(folder.run.url) if folder.run.url else folder.run.path
        self._repeats = on_rank0(lambda: repeats(config, _free_keywords(options), place))
        kept = flat(self._config)
        self.hidden = [name for name, value in flat(config).items() if value != kept.get(name)]
        names = {optimizer: name for name, optimizer in experiment.state.optimizers.items()}
        self._clip: Any = options.clip
        if isinstance(options.clip, Mapping):
            self._clip = {names.get(key, key): clip for key, clip in options.clip.items() if clip is not None} or None
        facts = {name: getattr(options, name) for name in COMPARED} | {
            "clip": self._clip,
            "seed": context.seed,
            "precision": context.precision,
            "batch_size": options.batch_size if experiment.data.batch_size is None else None,
            "init": None if options.init is None else name_of_init(options.init),
            "config": self._config,
        }
        if experiment.steered:
            facts["validate"] = repr(options.validate)
        self._earlier: Identity = previous.get("identity", {}) | previous.get("program", {})
        self._program: Program | None = None
        self._running: set[str] = set()
        self._of_program: Identity = {}
        if options.run is not False:  # rank 0 speaks for all, since the values that code reads may follow from the rank
            frame = callers_frame()
            facts["data"] = on_rank0(experiment.data.describe)  # each rank may hold a shard of its own
            facts["valid"] = {name[:-1] or "data": on_rank0(each.describe) for name, each in experiment.valid.items()}
            self._of_program = on_rank0(lambda: self._read_program(frame))
        self._facts = flat(facts)
        self._identity: Identity | None = {} if options.run is False else None
        self._losses: dict[str, list[str]] = {}
        self._used: set[str] = set()
        self._updates: dict[str, Any] = {}
        self._provenance: dict[str, Any] = {}

    def _read_program(self, frame: FrameType | None) -> Identity:
        experiment, loss = self.experiment, self.experiment.loss
        sources = {"data": [experiment.data], "valid": list(experiment.valid.values())}
        self._program = Program(experiment.state, experiment.options, loss, frame, self._earlier, sources)
        return self._program.facts | ({} if loss is None else {"loss": code.summary(loss)})

    def identity(self) -> Identity:
        """It is settled at the first call, which must follow that of the run's length."""
        if self._identity is None:
            experiment = self.experiment
            steps = {"schedule.steps": experiment.progress.total if experiment.needs_total else None}
            self._identity = self._facts | of_state(experiment.state, experiment.rates.on_entry)
            self._identity |= flat(self._schedules | steps) | self._of_program
        return self._identity

    def same_batches(self, earlier: Identity) -> bool:
        return not any(key.partition(".")[0] in BATCHING for key in differences(earlier, self._facts))

    def refuse_changes(self, shared: dict[str, Any], has_best: bool, of_base: Iterable[str]) -> None:
        """Against run.json, so that a change which was once accepted need not be allowed again.

        `of_base` names the weights of an adapter's base, which are checked in full when they are restored.
        """
        options, total, previous = self.experiment.options, self.experiment.progress.total, self.origin.previous
        changes = differences(shared["identity"] if self.origin.checkpoint else self._earlier, self.identity())
        same_limit = tuple(shared["limit"]) == (options.epochs or math.inf, options.steps or math.inf)
        self._running = set(shared.get("record", {}).get("running", ()))
        for key in self._excused(changes) | {WEIGHTS + name for name in of_base}:
            changes.pop(key, None)
        handed_back = shared.get("ending") and (same_limit or shared["step"] >= (total or math.inf))
        accepted = [] if handed_back or self.experiment.steered else ["score"]
        if shared["follows_progress"] and previous["total"] != total:
            changes["schedule.steps"] = (previous["total"], total)
        if same_limit and any(key.startswith((*BATCHING, "accumulate")) for key in changes):
            changes.pop("schedule.steps", None)  # it only follows from them
        rules = previous["settings"]["best"]
        old, new = sorted(listed(DEFAULT if rules is None else rules)), sorted(self.experiment.best.rules)
        if has_best and old != new:  # the old rule's checkpoint would go, and a new rule has not seen the past
            changes["best"] = (old, new)
        for name, done in (("steps", shared["step"]), ("epochs", shared["epoch"])):
            limit, before = getattr(options, name), previous["settings"][name]
            if limit is not None and limit < done and as_json(limit) != before:
                changes[name] = (before, limit)
        if self.origin.checkpoint:
            self._note_fork(changes)
        else:
            refuse_unless_allowed(changes, [*options.allow, *accepted], self._name)
            self._losses = previous["losses"]
        for key, (was, now) in list(changes.items())[:MOST_NAMED]:
            self._context.say(f"Continuing with a change: {described(key, was, now)}.")
        for rule in sorted(set(new) - set(old)):
            self._context.say(f"The best by {rule} counts from step {shared['step'] + 1}.")

    def _note_fork(self, changes: dict[str, tuple[Any, Any]]) -> None:
        if self.experiment.options.init is not None and changes.keys() & {"init", INIT}:
            raise UsageError("a fork continues from its parent's weights, so it cannot have another init")
        for key in ("init", INIT):
            changes.pop(key, None)
        self.origin.facts["parent"]["changes"] = {key: code.first_lines(as_json(pair)) for key, pair in changes.items()}

    def _excused(self, changes: dict[str, tuple[Any, Any]]) -> set[str]:
        """The changes in the program that are none, or that only repeat one which is allowed by another name."""
        allowed = {key: pair for key, pair in changes.items() if is_allowed(key, self.experiment.options.allow)}
        pairs = [pair for pair in allowed.values() if not isinstance(pair[0], bool)]
        excused = {key for key in changes.keys() - allowed.keys() if key.startswith(PROGRAM) and changes[key] in pairs}
        program, running = self._program, self._running & changes.keys()
        if running:
            excused |= self._context.ranks.on_rank0(lambda: {k for k in running if program and program.may_drift(k)})
        if "init" in changes and self._of_program.get(INIT, "") == self._earlier.get(INIT):  # it has only moved
            excused.add("init")
        for name, keyword in self._repeats.items():
            was = changes.get(f"config.{name}", [None])[0]
            if keyword not in LIMITS or was in (None, self.origin.previous["settings"][keyword]):  # it did so then, too
                excused.add(f"config.{name}")
        return excused

    def use_loss(self, optimizer_name: str, loss: Any) -> None:
        """At each first use of a loss in a Loop. An optimizer's first in this process is checked."""
        options = self.experiment.options
        if self.experiment.loss is not None or options.run is False:
            return
        new, program, on_rank0 = code.summary(loss), self._program, self._context.ranks.on_rank0
        known, first = self._losses.setdefault(optimizer_name, []), optimizer_name not in self._used
        self._used.add(optimizer_name)
        if first and known and on_rank0(lambda: program and code.is_own(loss) and program.contradicts(known, new)):
            change = {f"loss.{optimizer_name}": (known[-1], code.digest(loss))}
            refuse_unless_allowed(change, options.allow, self._name, stored=True)
        if new not in known:
            known.append(new)
            self.write()

    def write(self, updates: dict[str, Any] | None = None) -> None:
        """`updates` is how each optimizer's update is planned. None keeps the last."""
        experiment, options, plan = self.experiment, self.experiment.options, self.experiment.plan
        self._updates = self._updates if updates is None else updates
        if not self._provenance and self._folder.path:
            self._provenance = provenance([plan["hardware"]] * plan["ranks"])
        settings = {each.name: getattr(options, each.name) for each in fields(options) if each.name not in NOT_SHOWN}
        settings |= {name: repr(settings[name]) for name in ("log", "validate", "save")}
        settings |= {"seed": self._context.seed, "keep": self.keep, "clip": self._clip}
        settings |= {"init": self._facts.get("init"), "schedule": self._schedule_settings}
        settings["optimizers"] = {
            name: {"type": type(optimizer).__name__, **experiment.rates.on_entry[name][0]}
            for name, optimizer in experiment.state.optimizers.items()
            if name in experiment.rates.on_entry
        }
        # `treadle.table` makes columns of "identity", so the program's many facts and all source stand apart.
        identity = self.identity()
        brief = {key: code.first_lines(value) for key, value in identity.items() if not key.startswith(PROGRAM)}
        record = {
            "format": FORMAT,
            "settings": as_json(settings),
            "config": self._config,
            "notes": as_json(options.notes or {}),
            "total": experiment.progress.total,
            "plan": plan | {"updates": self._updates},
            "identity_version": IDENTITY_VERSION,
            "identity": brief,
            "program": {key: value for key, value in identity.items() if brief.get(key) != value},
            "losses": self._losses,
            "provenance": self._provenance,
            "repeats": self._repeats,
            **self.origin.facts,
        }
        self._folder.write(RECORD, record)

    def state_dict(self) -> dict[str, Any]:
        """Called at each save."""
        self._running |= self._program.running() if self._program else set()
        return {"running": sorted(self._running)}

    def close(self) -> None:
        """Called at every exit of a run that began, while the folder is still held."""
        if self._program:
            self._program.close()


def _free_keywords(options: Options) -> dict[str, Any]:
    """Those that may change when a run continues, or that have a rule of their own."""
    given = {name: getattr(options, name) for name in (*SPELLINGS, *SAME_NAME) if name != "run"}
    given |= {name: _periods(getattr(options, name)) for name in TRIGGERS}
    return as_json(given | {"fork": getattr(options.fork, "path", options.fork), "device": str(options.device or "")})


def _periods(trigger: Any) -> list[Any]:
    if isinstance(trigger, Joined):
        return [period for each in trigger.triggers for period in _periods(each)]
    return [period for period in vars(trigger).values() if period] if isinstance(trigger, Every) else []
