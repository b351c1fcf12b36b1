"""SGD, Adam and AdamW, stepped on the user's own optimizer state without the overhead of `step()`.

Each has two forms: torch's fused kernel for eager steps, and plain arithmetic for a compiled graph.
"""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from treadle.engine import private

ADAM_STATE = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
SGD_STATE = ("momentum_buffer",)
_ADAM_FLAGS = itemgetter("amsgrad", "decoupled_weight_decay", "maximize")
_SGD_FLAGS = itemgetter("nesterov", "maximize")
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
    counts: list[Tensor]
    """The same memory in as few tensors as may be. For all trainable parameters, that is one."""


def is_plain(parameter: Tensor) -> bool:
    if type(parameter) not in (Tensor, torch.nn.Parameter) or parameter.dtype not in (torch.float32, torch.float64):
        return False
    return parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)


class Fused:
    """Lists of an optimizer's tensors, kept for as long as `refresh` finds nothing replaced."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.known = type(optimizer) in (SGD, Adam, AdamW) and not optimizer.defaults["differentiable"]
        self._adam = type(optimizer) is not SGD
        self._seen: list[Any] = [None]
        self._strides: list[Any] = []
        self._moments: list[Tensor] = []
        self._layouts: list[Any] = []
        self._repeats = False
        self.every: list[Tensor] = []
        self.trainable: list[Tensor] = []
        self.groups: list[Group] | None = None
        """What a step of all trainable parameters changes. None if the optimizer must take that step itself."""
        self.all_float32 = False

    def refresh(self) -> None:
        seen = self._look()
        # `parameter.data = ...` keeps the tensor, and may bring another layout.
        moved = self.groups and self._strides != [*map(Tensor.stride, self.trainable)]
        if moved or len(seen) != len(self._seen) or not all(map(is_, seen, self._seen)):
            self._gather()

    def refit(self) -> None:
        """The fused kernels check no size or layout, and `.data = ...` may change either. A graph has its guards."""
        if self.groups and self._layouts != self._measure():
            self._gather()

    def _gather(self) -> None:
        listed = [parameter for settings in self.optimizer.param_groups for parameter in settings["params"]]
        self.every = list(dict.fromkeys(listed))  # tied weights may be listed twice, and torch then steps them twice
        self._repeats = len(self.every) < len(listed)
        self.trainable = list(filter(_REQUIRES_GRAD, self.every))
        self.all_float32 = all(is_plain(p) and p.dtype is torch.float32 for p in self.trainable)
        groups = self.groups_of(_REQUIRES_GRAD)
        self.groups = groups and list(map(self._packed, groups))
        self._seen = self._look()
        if groups:
            self._moments = [tensor for group in groups for column in group.columns for tensor in column]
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
            if self.known:
                seen += _ADAM_FLAGS(settings) if self._adam else (*_SGD_FLAGS(settings), not settings["momentum"])
        if self.known:
            seen += chain.from_iterable(map(dict.values, optimizer.state.values()))
            seen.append(private.step_is_watched(optimizer))
        return seen

    def groups_of(self, chosen: Callable[[Tensor], bool]) -> list[Group] | None:
        """None until these parameters have their state, which the optimizer's own first step makes."""
        if not self.known or self._repeats or private.step_is_watched(self.optimizer):
            return None
        groups = []
        for settings in self.optimizer.param_groups:
            parameters = list(filter(chosen, settings["params"]))
            states = [self.optimizer.state.get(parameter, {}) for parameter in parameters]
            keys = ADAM_STATE[: 2 + settings["amsgrad"]] if self._adam else SGD_STATE[: bool(settings["momentum"])]
            columns = [[state.get(key) for state in states] for key in keys]
            alike = len({(p.dtype, p.device) for p in parameters}) <= 1 and all(map(is_plain, parameters))
            if not alike or not all(all(map(_serves, column, parameters)) for column in columns):
                return None
            for parameter, state in zip(parameters, states, strict=True):
                _fit(state, keys, parameter)
            steps = [state["step"] for state in states if self._adam]
            flags = [bool(settings.get(flag)) for flag in ("decoupled_weight_decay", "nesterov", "maximize")]
            groups.append(Group(Rule(self._adam, *flags), parameters, columns, steps, steps))
        return groups

    def _packed(self, group: Group) -> Group:
        """With its counts as views of one tensor, which one operation moves on."""
        if not group.steps:
            return group
        counts = torch.stack(group.steps)
        for parameter, view in zip(group.parameters, steps := list(counts.unbind()), strict=True):
            self.optimizer.state[parameter]["step"] = view
        return group._replace(steps=steps, counts=[counts])

    def numbers(self) -> list[tuple[float, ...]]:
        """Each group's rate, weight decay, and betas and epsilon or momentum and dampening."""
        if self._adam:
            return [(g["lr"], g["weight_decay"], *g["betas"], g["eps"]) for g in self.optimizer.param_groups]
        return [(g["lr"], g["weight_decay"], g["momentum"], g["dampening"], 0) for g in self.optimizer.param_groups]

    def restore(self) -> None:
        """Each count is a tensor of its own again. Stock Adam keeps it on the CPU."""
        for settings in self.optimizer.param_groups if self.known else ():
            stays = settings.get("fused") or settings.get("capturable")
            for parameter in settings["params"]:
                if isinstance(count := self.optimizer.state.get(parameter, {}).get("step"), Tensor):
                    self.optimizer.state[parameter]["step"] = count.to(count.device if stays else "cpu", copy=True)


def _serves(state: Tensor | None, parameter: Tensor) -> bool:
    return state is not None and state.shape == parameter.shape


def _fit(state: dict[str, Tensor], keys: tuple[str, ...], parameter: Tensor) -> None:
    """The kernels walk memory in order, so a tensor laid out unlike its parameter would be updated wrongly."""
    for key in keys:
        if state[key].stride() != parameter.stride():
            state[key].data = torch.empty_like(parameter).copy_(state[key])
    if "step" in state:
        state["step"] = state["step"].to(parameter.device, torch.float32)


def fused_step(
    group: Group, gradients: list[Any], numbers: tuple[float, ...], one: Tensor, skip: Tensor | None
) -> None:
    rule, parameters, columns, steps, counts = group
    lr, decay, first, second, eps = map(float, numbers)
    if not parameters:
        return
    private.note_changed(parameters)
    if rule.adam:
        private.add_each(counts, [one] * len(counts))
        (private.fused_adamw if rule.decoupled else private.fused_adam)(
            parameters, gradients, columns[0], columns[1], columns[2] if len(columns) > 2 else [], steps,
            lr=lr, beta1=first, beta2=second, weight_decay=decay, eps=eps, amsgrad=len(columns) > 2,
            maximize=rule.maximize, found_inf=skip,
        )  # fmt: skip
    else:
        private.fused_sgd(
            parameters, gradients, columns[0] if columns else [], lr=lr, weight_decay=decay, momentum=first,
            dampening=second, nesterov=rule.nesterov, maximize=rule.maximize, is_first_step=False, found_inf=skip,
        )  # fmt: skip


def traced_step(group: Group, gradients: list[Any], numbers: Tensor, good: Tensor) -> None:
    """The same step as arithmetic. It changes nothing unless `good`."""
    rule, parameters, columns, _, counts = group
    lr, decay, first, second, eps = numbers.unbind()
    for count in counts:
        # Written with exp, a power is computed once and not for each element.
        corrections = 1 / (1 - ((count.double() + 1) * numbers[2:4, None].log()).exp())
        unused = [gradient is None for gradient in gradients]
        count.add_(good & ~torch.tensor(unused, device=good.device) if any(unused) else good)
    for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        if gradient is None:
            continue
        state = [column[index] for column in columns]
        gradient = -gradient if rule.maximize else gradient
        start = parameter * (1 - lr * decay) if rule.decoupled else parameter
        gradient = gradient if rule.decoupled else gradient + decay * parameter
        if rule.adam:
            new = [
                state[0] + (1 - first) * (gradient - state[0]),
                second * state[1] + (1 - second) * gradient * gradient,
            ]
            new += [torch.maximum(largest, new[1]) for largest in state[2:]]
            change = new[0] * (lr * corrections[0, index]) / ((new[-1] * corrections[1, index]).sqrt() + eps)
        else:
            new = [first * velocity + (1 - second) * gradient for velocity in state]
            change = lr * (gradient if not new else gradient + first * new[0] if rule.nesterov else new[0])
        for tensor, value in zip((parameter, *state), (start - change, *new), strict=True):
            tensor.copy_(torch.where(good, value, tensor))
