"""The gradient of a step's loss, over all its batches and all ranks."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from treadle._torch import eager
from treadle.data.batches import clone_batch
from treadle.engine.backend.device import HALF_TYPES, autocast
from treadle.engine.context import Context
from treadle.engine.counts import Counts, Watcher, denominators_in_graph
from treadle.engine.gathering import Share
from treadle.engine.update.all_reduce import AllReduce
from treadle.engine.update.checks import Checks, LossScaler
from treadle.engine.update.gradients import gradients_of, scale_
from treadle.engine.update.plan import Plan
from treadle.errors import UsageError
from treadle.metrics.values import Carry, Values, as_values, frozen, join_values, loss_parts, need_samples

Loss = Callable[[Any], Any]
Piece = tuple[Any, int | None]
"""A batch or a part of one, and its samples. One that counts for 0 is filler, which keeps a rank in step."""


class Pass(NamedTuple):
    """What a batch's forward pass gives."""

    values: Values
    denominators: dict[str, Any]
    """Of the values that are means over something else than the samples."""
    objective: Tensor
    """The loss: a mean, or where batches are joined perhaps a total."""
    is_total: bool = False
    count: Any = None
    """What the loss is over. None for the samples."""
    doubt: Any = False
    """Whether that may be wrong."""


Graph = Callable[[Loss, Any, bool, tuple[float, float]], tuple[Pass, list[Any]] | None]
"""Compiled: from the loss, a batch, whether it is joined and `seed_of`'s weights, to its pass and gradients."""


def key_of(loss: Any) -> Any:
    """What tells a loss from others, though a body may make it anew at each step."""
    while type(loss) is partial:
        loss = loss.func
    return getattr(loss, "__code__", type(loss))


def forward(loss: Loss, batch: Any, device_type: str, half: torch.dtype | None, joined: bool, counts: Any) -> Pass:
    """The same code runs eagerly and in a graph. `counts` is a fresh `Counts`, or None where none is needed."""
    if half is None and counts is None:
        values = as_values(loss(batch))
    else:
        with autocast(device_type, half), nullcontext() if counts is None else counts:
            values = as_values(loss(batch))
    objective, count = loss_parts(values)
    denominators = (
        counts.denominators(values) if counts is not None else {} if joined else denominators_in_graph(values)
    )
    if count is not None:
        if joined:
            return Pass(values, denominators, objective, True, count)
        return Pass(values, denominators, objective / nonzero(count))
    if not joined or counts is None:
        return Pass(values, denominators, objective, False, denominators.get("loss"))
    return Pass(values, denominators, objective, False, *counts.of_loss(values["loss"], batch))


def seed_of(found: Pass, joined: bool, weights: Any) -> Any:
    """The gradient that a backward pass starts from. The weights are those of one count, and of all the samples."""
    if found.is_total or not joined:
        return weights[0]
    return weights[1] if found.count is None else weights[0] * _widened(found.count, found.objective)


def _widened(count: Any, loss: Tensor) -> Any:
    """An integer tensor would divide in float32, whatever the loss. Half precision cannot hold a count."""
    return count.to(torch.promote_types(loss.dtype, torch.float32)) if isinstance(count, Tensor) else count


def mean_of(found: Pass) -> Tensor:
    """A batch that is all masked has a mean of NaN, which is no fault: it counts for nothing."""
    if isinstance(found.count, Tensor):
        return torch.where(found.count.bool(), found.objective, found.count)
    return torch.zeros_like(found.objective) if found.count == 0 else found.objective


def nonzero(count: Any) -> Any:
    return count + (count == 0)


class Backward:
    def __init__(self, context: Context, plan: Plan, checks: Checks, scaler: LossScaler | None, copies: bool) -> None:
        """`copies` is whether a pass may be repeated, and so gets a copy of its batch: a loss may edit that."""
        self._copies = copies
        self._context, self.plan, self._checks, self.scaler = context, plan, checks, scaler
        self._device, self._half = context.device.type, HALF_TYPES.get(context.precision)
        self._forward = context.timer.timed("forward", forward)
        self._backward = context.timer.timed("backward", self._run_backward)
        self._has_others: bool | None = None  # whether the loss reaches parameters that must get no gradient
        self._targets_per_sample: float | None = None
        self.eager_only = ""
        """Why the passes so far rule out compiling."""

    def expect_new_loss(self, alone: bool, sharded: bool) -> None:
        """`alone` is whether the run has no other optimizer. FSDP needs a backward pass that has no list of inputs."""
        self._has_others = False if sharded else None if alone and not self._has_others else True

    def __call__(
        self, graph: Graph | None, loss: Loss, pieces: list[Piece], parameters: list[Tensor], overlaps: bool
    ) -> tuple[list[Pass], AllReduce | None]:
        """Leave this rank's gradients in `.grad`, still to be given to `finish`."""
        ranks = self._context.ranks
        if len(pieces) == 1 and ranks.size == 1:
            batch = clone_batch(pieces[0][0]) if self._copies else pieces[0][0]
            return [self._add(graph, loss, batch, parameters, False, (1, 1), None, None)], None
        all_reduce, nominal, passes = AllReduce(parameters, ranks) if ranks.size > 1 else None, self.plan.nominal, []
        watcher, overlaps = Watcher(), bool(overlaps and all_reduce and all_reduce.can_overlap)
        if ranks.size == 1:  # on several, only the steps before can show that ranks may differ
            self._targets_per_sample = None
        for index, (batch, samples) in enumerate(pieces, 1):
            batch = clone_batch(batch) if self._copies else batch
            real, last = samples != 0, all_reduce if overlaps and index == len(pieces) else None
            weights = (real / nominal, (samples or 0) / nominal)
            counts = Counts(samples) if graph else watcher.counts_for(batch, samples)  # it sees nothing in a graph
            with Share(samples, ranks.gather) as share:
                found = self._add(graph if real else None, loss, batch, parameters, True, weights, counts, last)
            if share.gathered:
                self.eager_only = "all_gather is not compiled"
            passes.append(found)
            if real:
                self._checks.count_is_known(found.doubt)
        return passes, all_reduce

    def finish(
        self, passes: list[Pass], pieces: list[Piece], parameters: list[Tensor], all_reduce: AllReduce | None
    ) -> Pass:
        """Make the gradients those of the mean loss, and return the pass that one joined batch would have given."""
        scale, device = self.scaler.scale if self.scaler else 1, self._context.device
        if len(passes) == 1 and not all_reduce:
            if self.scaler:
                scale_(gradients_of(parameters), 1 / scale)
            return passes[0]
        total: Any = 0
        count: Any = 0
        for found, (_, samples) in zip(passes, pieces, strict=True):
            if samples != 0:
                own = need_samples(samples, "loss") if found.count is None else found.count
                own, mean = self._local(own), self._local(mean_of(found))
                total, count = total + (mean if found.is_total else mean * own), count + own
        if all_reduce:
            total, count = map(self._local, all_reduce.finish(total, count, device))
        count = _widened(count, passes[0].objective)
        factor = self.plan.nominal / (nonzero(count) * scale)  # the passes have divided by the usual count
        if isinstance(factor, Tensor) or factor != 1:
            scale_(gradients_of(parameters), factor)
        mean = total / nonzero(count)
        mean = mean if isinstance(mean, Tensor) else torch.tensor(mean, dtype=torch.float64, device="cpu")
        return Pass(*_joined_values(passes, pieces), mean)

    def _local(self, number: Any) -> Any:
        """Python's own if that is free, and else on the run's device."""
        if not isinstance(number, Tensor):
            return number
        return number.item() if number.is_cpu else number.to(self._context.device)

    def _add(
        self,
        graph: Graph | None,
        loss: Loss,
        batch: Any,
        parameters: list[Tensor],
        joined: bool,
        weights: tuple[float, float],
        counts: Counts | None,
        overlap: AllReduce | None,
    ) -> Pass:
        """Add one batch's gradient to `.grad`."""
        if graph and (outcome := graph(loss, batch, joined, weights)):
            _accumulate(parameters, outcome[1])
            return outcome[0]
        found = self._forward(loss, batch, self._device, self._half, joined, counts)
        torch.clear_autocast_cache()  # inside the user's own autocast, stale copies of the weights would stay
        values, objective = {name: frozen(value) for name, value in found.values.items()}, found.objective
        if counts and counts.eager_only:
            self.eager_only = "a graph could not tell what this sum of losses is a mean over"
        if counts and (share := counts.targets_per_sample(found.values["loss"])) is not None:
            self._checks.count_is_known(doubt=self._targets_per_sample not in (None, share))
            self._targets_per_sample = share
        if objective.requires_grad and parameters:
            seed = seed_of(found, joined, weights)
            if self.scaler:  # the count is on the loss's device, which may not be the run's
                seed = (seed.to(self._context.device) if isinstance(seed, Tensor) else seed) * self.scaler.scale
            if self._has_others is False and not overlap:  # with no list of inputs and no hooks, it suits any graph
                self._backward(objective, seed, [])
            else:
                self._limited_backward(objective, seed, parameters, overlap)
        detached = values["loss"] if objective is found.values["loss"] else objective.detach()
        return Pass._make((values, found.denominators, detached, *found[3:]))

    def _limited_backward(self, objective: Tensor, seed: Any, own: list[Tensor], overlap: AllReduce | None) -> None:
        nodes = _nodes(objective)
        if self._has_others is None:
            self._has_others = not {node.variable for node in nodes if hasattr(node, "variable")} <= {*own}
        if any(issubclass(kind, BackwardCFunction) and "Checkpoint" in kind.__name__ for kind in {*map(type, nodes)}):
            # It runs a backward pass of its own, which a list of inputs would forbid, and may call a hook twice.
            self.eager_only = "reentrant checkpointing is not compiled"
            return self._backward(objective, seed, [])
        with overlap.overlapped() if overlap else nullcontext():
            self._backward(objective, seed, own if self._has_others else [])

    def _run_backward(self, objective: Tensor, seed: Any, inputs: list[Tensor]) -> None:
        if self._context.plain or type(objective) is not Tensor or isinstance(seed, Tensor):
            seed = seed.to(objective.device) if isinstance(seed, Tensor) else seed
            (objective * seed).backward(inputs=inputs or None)
        else:
            eager.run_backward(objective, torch.full_like(objective, seed), inputs)


def _joined_values(passes: list[Pass], pieces: list[Piece]) -> tuple[Values, dict[str, Any]]:
    if len(passes) == 1:
        return passes[0][:2]
    if any(type(value) is Carry for value in passes[0].values.values()):
        raise UsageError("carried state belongs to one batch's rows, so it rules out accumulate and micro_batch_size")
    real = [(found, samples) for found, (_, samples) in zip(passes, pieces, strict=True) if samples != 0]
    values, denominators = {}, {}
    for name in dict.fromkeys(name for found in passes for name in found.values):
        shares: list[Any] = [
            (found.values[name], found.denominators.get(name, samples))
            for found, samples in real or [(passes[0], 1)]
            if found.values.get(name) is not None
        ]
        values[name] = join_values(name, shares) if shares else None
        if any(name in found.denominators for found, _ in real):
            denominators[name] = sum(count for _, count in shares)
    return values, denominators


def _accumulate(parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
    pairs = [(p, g) for p, g in zip(parameters, gradients, strict=True) if g is not None]
    if later := [(p.grad, g) for p, g in pairs if p.grad is not None]:
        eager.foreach_add_(*map(list, zip(*later, strict=True)))
    taken = set()  # generated code gives equal gradients, or parts, one memory, and each is later scaled in place
    for parameter, gradient in pairs:
        if parameter.grad is None:
            memory = gradient.untyped_storage().data_ptr()
            parameter.grad = gradient.clone() if memory in taken else gradient
            taken.add(memory)


def _nodes(objective: Tensor) -> list[Any]:
    nodes: list[Any] = [objective.grad_fn] if objective.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes
