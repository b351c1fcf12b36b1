"""The settings in the optimizers' groups: scheduled while the run lasts, and put back afterwards."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from treadle._torch import eager
from treadle.engine.context import Resume
from treadle.engine.options import per_optimizer
from treadle.engine.schedules import PerStep, Schedule, as_schedule, described
from treadle.engine.state_io import is_setting
from treadle.errors import UsageError

Settings = list[dict[str, Any]]
SCHEDULED = ("lr", "betas", "momentum", "weight_decay")
"""Only these are put back. Any other that changes may be the optimizer's running state, such as a count of steps."""


def settings_of(optimizer: Optimizer) -> Settings:
    """Each group's numbers and flags."""
    return [
        {
            key: value.item() if isinstance(value, Tensor) else copy.deepcopy(value)
            for key, value in group.items()
            if key not in ("params", "param_names") and is_setting(value)
        }
        for group in optimizer.param_groups
    ]


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), Tensor):
        group[key].fill_(value)
    else:
        group[key] = value


def _position(scheduler: dict[str, Any]) -> int:
    """A chain of schedulers keeps no count of its own."""
    return (
        int(scheduler["last_epoch"]) if "last_epoch" in scheduler else _position(eager.chained_schedulers(scheduler)[0])
    )


def _mark(lr: Any) -> Any:
    """It changes when the learning rate is edited. One that is a tensor is not read, since it may be on a device."""
    return (id(lr), eager.version(lr)) if isinstance(lr, Tensor) else lr


class LearningRates:
    def __init__(self, schedule: Any, optimizers: Mapping[str, Optimizer], in_state: Mapping[str, LRScheduler]) -> None:
        """`in_state` holds the torch schedulers of the state, which the user may step."""
        self._optimizers = optimizers
        self.on_entry = {name: settings_of(optimizer) for name, optimizer in optimizers.items()}
        given = {
            name: each for name, each in per_optimizer("schedule", schedule, optimizers).items() if each is not None
        }
        begun = {id(each): as_schedule(each) for each in given.values()}  # optimizers may share one
        self.schedules = {
            name: begun[id(each)]
            for name, each in given.items()
            if not isinstance(each, PerStep) or each.scheduler.optimizer is optimizers[name]
        }
        self.distinct: list[Schedule] = list({id(each): each for each in self.schedules.values()}.values())
        if len(self.distinct) < len(begun) or (schedule is not None and not optimizers):
            raise UsageError("the schedule is for an optimizer that is not in the state")
        self._unstarted = [copy.deepcopy(each.state_dict()) for each in self.distinct]
        self._in_state = {name: (each, copy.deepcopy(each.state_dict())) for name, each in in_state.items()}
        self._bases: dict[str, Any] = {
            name: [group.get("lr") for group in groups] for name, groups in self.on_entry.items()
        }
        self._written: dict[str, tuple[float, list[Any]]] = {}  # each schedule's last factor, and what that gave
        self._step = 0

    def describe(self) -> dict[str, Any]:
        several = len(self._optimizers) > 1
        facts = {
            f"schedule.{name}" if several else "schedule": each.describe() for name, each in self.schedules.items()
        }
        return facts | {f"schedule.{name}": described(each) for name, (each, _) in self._in_state.items()}

    def before_step(self, step: Any, total: int | None) -> None:
        """Once for each step, though a call of several may have begun one that is then taken singly."""
        if step.number == self._step:
            return
        self._step = step.number
        self._follow_edits()
        for name, schedule in self.schedules.items():
            if (factor := schedule.factor_at(step, total)) is not None:
                groups, bases = self._optimizers[name].param_groups, self._bases[name]
                if len(groups) > len(bases):
                    bases += [float(group["lr"]) for group in groups[len(bases) :]]
                for group, base in zip(groups, bases, strict=False):
                    _set(group, "lr", base * factor)
                self._note_written(name, factor)

    def _note_written(self, name: str, factor: float) -> None:
        self._written[name] = factor, [_mark(group["lr"]) for group in self._optimizers[name].param_groups]

    def _follow_edits(self) -> None:
        """A learning rate that the user has set goes on from there, in the schedule's proportions."""
        for name, (factor, marks) in self._written.items():
            for index, (group, mark) in enumerate(zip(self._optimizers[name].param_groups, marks, strict=False)):
                if (now := _mark(group["lr"])) != mark:
                    self._bases[name][index], marks[index] = float(group["lr"]) / (factor or 1), now

    def current(self) -> dict[str, float]:
        """Each optimizer's first learning rate, as it is logged."""
        rates = {name: optimizer.param_groups[0].get("lr") for name, optimizer in self._optimizers.items()}
        several = len(rates) > 1
        return {f"lr/{name}" if several else "lr": float(rate) for name, rate in rates.items() if rate is not None}

    def state_dict(self) -> dict[str, Any]:
        self._follow_edits()
        return {
            name: {
                "on_entry": self.on_entry[name],
                "now": settings_of(optimizer),
                "bases": self._bases[name],
                "schedule": self.schedules[name].state_dict() if name in self.schedules else None,
            }
            for name, optimizer in self._optimizers.items()
        }

    def recall(self, state: dict[str, Any]) -> None:
        """An optimizer that is used again still holds the groups and running state that the run gave it."""
        for name in self._optimizers.keys() & state.keys():
            mine, old, now = self.on_entry[name], state[name]["on_entry"], state[name]["now"]
            if len(mine) == len(now):
                del mine[len(old) :]
            for new, first, last in zip(mine, old, now, strict=False):
                new |= {key: first.get(key) for key in last if key not in SCHEDULED and last[key] != first.get(key)}

    def load_state_dict(self, state: dict[str, Any], resume: Resume) -> None:
        """A setting that the user has changed wins over the saved one."""
        edited = {key for key in resume.changes if key.split(".")[0] == "schedule"} - {"schedule.steps"}
        own = {name: {key for key in edited if key.startswith(f"schedule.{name}.")} for name in self._in_state}
        same_schedule = not edited.difference(*own.values())
        for name in self._optimizers.keys() & state.keys():
            optimizer, saved, schedule = self._optimizers[name], state[name], self.schedules.get(name)
            mine, old = self.on_entry[name], saved["on_entry"]
            schedulers = {key: each for key, (each, _) in self._in_state.items() if each.optimizer is optimizer}
            stepped = [key for key, each in schedulers.items() if not isinstance(each, ReduceLROnPlateau)]
            # A torch scheduler catches up from its start, on the new settings.
            anew = bool(stepped or isinstance(schedule, PerStep)) and any(
                new.get(key) != first.get(key) for new, first in zip(mine, old, strict=False) for key in SCHEDULED
            )
            anew = anew or not same_schedule or any(own[key] for key in stepped)
            if schedule and not anew:
                schedule.load_state_dict(saved["schedule"])
            bases = zip(self._bases[name], old, saved["bases"], strict=False)
            kept = [base if new == first.get("lr") else new for new, first, base in bases][: len(mine)]
            self._bases[name][: len(saved["bases"])] = kept + saved["bases"][len(kept) :]
            for group, new, first, now in zip(optimizer.param_groups, mine, old, saved["now"], strict=False):
                for key, value in now.items():
                    if new.get(key) == first.get(key) and not (anew and key in SCHEDULED):
                        _set(group, key, value)
            for key, scheduler in schedulers.items():
                unstarted = self._in_state[key][1]
                if key not in stepped:
                    names = {change.rpartition(".")[2] for change in own[key]} & unstarted.keys()
                    vars(scheduler).update({each: unstarted[each] for each in names})
                elif anew:
                    taken = _position(scheduler.state_dict()) - _position(unstarted)
                    scheduler.load_state_dict(copy.deepcopy(unstarted))
                    for _ in range(0 if scheduler is getattr(schedule, "scheduler", None) else taken):
                        scheduler.step()

    def restore(self) -> None:
        for schedule, unstarted in zip(self.distinct, self._unstarted, strict=True):
            schedule.load_state_dict(unstarted)
        for scheduler, unstarted in self._in_state.values():
            scheduler.load_state_dict(unstarted)
        for name, optimizer in self._optimizers.items():
            added = [{"lr": base} for base in self._bases[name][len(self.on_entry[name]) :]]
            for group, settings in zip(optimizer.param_groups, self.on_entry[name] + added, strict=False):
                for key in settings.keys() & SCHEDULED:
                    _set(group, key, settings[key])
