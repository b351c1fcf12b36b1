"""SGD, Adam and AdamW, stepped by torch's fused kernels on the user's own optimizer state."""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from treadle._torch import eager
from treadle.engine.update.gradients import is_sparse

ADAM_STATE, SGD_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"), ("momentum_buffer",)
_KNOWN = {"params", "param_names", "name", "lr", "weight_decay", "maximize", "foreach", "fused", "differentiable"}
_KNOWN |= {"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}  # the schedulers' notes
ADAM_OPTIONS = _KNOWN | {"betas", "eps", "amsgrad", "decoupled_weight_decay", "capturable"}
SGD_OPTIONS = _KNOWN | {"momentum", "dampening", "nesterov"}
"""A group with any other option takes the optimizer's own step."""
_ADAM_FLAGS = itemgetter("amsgrad", "decoupled_weight_decay", "maximize", "differentiable")
_SGD_FLAGS = itemgetter("nesterov", "maximize", "differentiable")
_REQUIRES_GRAD = attrgetter("requires_grad")


class Rule(NamedTuple):
    """What decides the form of a group's arithmetic."""

    adam: bool
    decoupled: bool
    nesterov: bool
    maximize: bool


class Group(NamedTuple):
    rule: Rule
    parameters: list[Tensor]
    columns: list[list[Tensor]]
    """For each kind of state, every parameter's."""
    steps: list[Tensor]
    """Adam's count for each parameter."""


class Fused:
    """Lists of an optimizer's tensors, kept for as long as `refresh` finds nothing replaced."""

    def __init__(self, optimizer: Optimizer, device: torch.device, enabled: bool) -> None:
        self.optimizer, self._device = optimizer, device
        self.known = enabled and type(optimizer) in (SGD, Adam, AdamW)
        self._adam = type(optimizer) is not SGD
        self._seen: list[Any] = [None]
        self._strides: list[Any] = []
        self._moments: list[Tensor] = []
        self._layouts: list[Any] = []
        self._repeats = self._counts_moved = self._wanted = False
        self.every: list[Tensor] = []
        self.trainable: list[Tensor] = []
        self.groups: list[Group] | None = None
        """What a step of all trainable parameters changes. None if the optimizer must take that step itself."""
        self.all_float32 = False
        self.on_change: Callable[[], Any] = bool
        """Called before a step whose parameters may be others than the last one's."""

    def refresh(self, stepping: bool = False) -> None:
        """Unless the engine is `stepping`, an accelerator's step will be the optimizer's own."""
        self._wanted = stepping or self._device.type == "cpu"  # else Adam's counts would move there and back each time
        seen = self._look()
        # `parameter.data = ...` keeps the tensor, and may bring another layout.
        moved = self.groups and self._strides != [*map(Tensor.stride, self.trainable)]
        if moved or len(seen) != len(self._seen) or not all(map(is_, seen, self._seen)):
            self._gather()

    def _gather(self) -> None:
        self.on_change()
        listed = [parameter for settings in self.optimizer.param_groups for parameter in settings["params"]]
        self.every = list(dict.fromkeys(listed))  # tied weights may be listed twice, and torch then steps them twice
        self._repeats = len(self.every) < len(listed)
        self.trainable = list(filter(_REQUIRES_GRAD, self.every))
        self.all_float32 = all(
            self._is_plain(p) and p.dtype is torch.float32 for p in self.every if p.requires_grad or p.grad is not None
        )
        self.groups = self._groups_of(_REQUIRES_GRAD)
        self._seen = self._look()
        if self.groups:
            self._moments = [tensor for group in self.groups for column in group.columns for tensor in column]
            self._strides, self._layouts = [*map(Tensor.stride, self.trainable)], self._measure()

    def _measure(self) -> list[Any]:
        return [*map(Tensor.stride, self._moments), *map(Tensor.numel, self.trainable)]

    def _look(self) -> list[Any]:
        optimizer = self.optimizer
        seen: list[Any] = []
        for settings in optimizer.param_groups:
            seen += (parameters := settings["params"])
            seen += map(_REQUIRES_GRAD, parameters)
            seen += map(type, parameters)  # a lazy parameter changes its class
            seen.append(parameters and parameters[0].dtype)
            if self.known:
                seen += _ADAM_FLAGS(settings) if self._adam else (*_SGD_FLAGS(settings), not settings["momentum"])
                seen += len(settings), type(settings["lr"])
        if self.known:
            seen += chain.from_iterable(map(dict.values, optimizer.state.values()))
            seen += self._is_hooked(), self._wanted
        return seen

    def _is_hooked(self) -> bool:
        """Autograd lays a gradient out like its parameter, but a hook that runs after that need not."""
        return eager.step_is_watched(self.optimizer) or eager.has_post_accumulate_hooks(self.trainable)

    def _is_plain(self, parameter: Tensor) -> bool:
        if type(parameter) not in (Tensor, torch.nn.Parameter) or parameter.dtype not in (torch.float32, torch.float64):
            return False
        if (parameter.device, parameter.layout) != (self._device, torch.strided):
            return False
        return parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)

    def _is_known(self, settings: dict[str, Any]) -> bool:
        """A number that is on an accelerator would have to be waited for."""
        numbers = [*settings.values(), *settings.get("betas", ())]
        on_host = all(number.is_cpu for number in numbers if isinstance(number, Tensor))
        options = ADAM_OPTIONS if self._adam else SGD_OPTIONS
        return on_host and settings.keys() <= options and not settings["differentiable"]

    def _groups_of(self, chosen: Callable[[Tensor], bool]) -> list[Group] | None:
        """None until these parameters have their state, which the optimizer's own first step makes."""
        if not (self.known and self._wanted) or self._repeats or self._is_hooked():
            return None
        groups = []
        for settings in self.optimizer.param_groups:
            parameters = list(filter(chosen, settings["params"]))
            states = [self.optimizer.state.get(parameter, {}) for parameter in parameters]
            keys = ADAM_STATE[: 2 + settings["amsgrad"]] if self._adam else SGD_STATE[: bool(settings["momentum"])]
            columns = [[state.get(key) for state in states] for key in keys]
            alike = len({p.dtype for p in parameters}) <= 1 and all(map(self._is_plain, parameters))
            if not (alike and self._is_known(settings) and all(all(map(_fits, each, parameters)) for each in columns)):
                return None
            flags = [bool(settings.get(flag)) for flag in ("decoupled_weight_decay", "nesterov", "maximize")]
            groups.append(Group(Rule(self._adam, *flags), parameters, columns, []))
        for group in groups if self._adam else ():
            for state in (self.optimizer.state[parameter] for parameter in group.parameters):
                state["step"] = state["step"].to(self._device, torch.float32, non_blocking=True)
                group.steps.append(state["step"])
            self._counts_moved = self._device.type != "cpu"
        return groups

    def numbers(self) -> list[tuple[float, ...]]:
        """Each group's learning rate, weight decay, and betas and epsilon or momentum and dampening."""
        if self._adam:
            return [(g["lr"], g["weight_decay"], *g["betas"], g["eps"]) for g in self.optimizer.param_groups]
        return [(g["lr"], g["weight_decay"], g["momentum"], g["dampening"], 0) for g in self.optimizer.param_groups]

    def groups_for(self, gradients: list[Tensor]) -> list[Group] | None:
        """What a step on these, which are all that the optimizer has, would change. None if it must step itself."""
        if not self.known or any(map(is_sparse, gradients)):
            return None
        # The kernels check no size or layout, and `.data = ...` may change either. A graph has its guards.
        if self.groups and self._layouts != self._measure():
            self._gather()
        if len(gradients) == len(self.trainable) and (len(self.every) == len(gradients) or self._only_trainable()):
            return self.groups
        return self._groups_of(lambda parameter: parameter.grad is not None)

    def _only_trainable(self) -> bool:
        return all(parameter.grad is not None for parameter in self.trainable)

    def step(self, groups: list[Group], one: Tensor, skip: Tensor | None) -> None:
        """Where the flag `skip` is up, nothing changes."""
        for (rule, parameters, columns, steps), numbers in zip(groups, self.numbers(), strict=True):
            if not parameters:
                continue
            gradients, (lr, decay, first, second, eps) = [p.grad for p in parameters], map(float, numbers)
            eager.increment_version(parameters)  # autograd needs it to refuse a stale graph; the kernels leave it out
            if rule.adam:
                eager.foreach_add_(steps, [one if skip is None else one - skip] * len(steps))
                (eager.fused_adamw_ if rule.decoupled else eager.fused_adam_)(
                    parameters, gradients, columns[0], columns[1], columns[2] if len(columns) > 2 else [], steps,
                    lr=lr, beta1=first, beta2=second, weight_decay=decay, eps=eps, amsgrad=len(columns) > 2,
                    maximize=rule.maximize, found_inf=skip,
                )  # fmt: skip
            else:
                eager.fused_sgd_(
                    parameters, gradients, columns[0] if columns else [], lr=lr, weight_decay=decay, momentum=first,
                    dampening=second, nesterov=rule.nesterov, maximize=rule.maximize, is_first_step=False,
                    found_inf=skip,
                )  # fmt: skip

    def takes_found_inf(self) -> bool:
        """Whether the optimizer's own step skips on a flag. SGD's would then leave new momentum uninitialized."""
        fused = self.known and all(settings.get("fused") for settings in self.optimizer.param_groups)
        return fused and (self._adam or all(map(self.optimizer.state.get, self.trainable)))

    def restore_counts(self) -> None:
        """Stock Adam keeps them on the CPU, and would wait for each that is on an accelerator."""
        for settings in self.optimizer.param_groups if self._counts_moved else ():
            for parameter in () if settings.get("fused") or settings.get("capturable") else settings["params"]:
                if "step" in (state := self.optimizer.state.get(parameter, {})):
                    state["step"] = state["step"].cpu()
        self._counts_moved = False


def _fits(state: Tensor | None, parameter: Tensor) -> bool:
    """The kernels walk memory in order, so a tensor laid out unlike its parameter would be updated wrongly."""
    if state is None or (state.layout, state.dtype, state.shape) != (torch.strided, parameter.dtype, parameter.shape):
        return False
    return state.stride() == parameter.stride() or (state.is_contiguous() and parameter.is_contiguous())
