"""Whether a loss may be split: on a few samples, the joined loss of two parts must be that of the whole."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from statistics import fmean, stdev
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from treadle.data.batches import clone_batch, slice_batch
from treadle.data.rng import global_state
from treadle.engine.backend.device import HALF_TYPES, autocast, is_oom
from treadle.engine.context import Context
from treadle.engine.counts import Counts
from treadle.engine.gathering import CannotGather
from treadle.engine.modes import modes_kept
from treadle.engine.state import State
from treadle.engine.update.backward import Loss
from treadle.errors import UsageError
from treadle.metrics.aggregates import Mean
from treadle.metrics.values import Carry, as_values, frozen, loss_parts

FP32, TF32, HALF, GROSS = 1e-4, 3e-3, 5e-2, 0.25  # relative differences that are let pass
TRIALS, REPEATS, STANDARD_ERRORS = 3, 12, 6
DRAWS = ("rand", "normal", "uniform", "bernoulli", "multinomial", "poisson", "exponential", "gumbel")
CUDNN = ("conv", "lstm", "gru", "rnn")  # these use TF32 by default
NOT_A_MEAN = (
    "micro_batch_size would change this loss: it is {whole:.6g} on {samples} samples, but {joined:.6g} if they run in "
    "two parts, so it is no mean over the batch's first axis. Return treadle.Mean(total, count): for a mask "
    "treadle.Mean((errors * mask).sum(), mask.sum()), and for a sum treadle.Mean(total, len(x)), which divides it by "
    "the batch's size. Time-first batches must be made batch-first. For a loss that compares samples, use accumulate"
)


class NothingToCheck(Exception):
    """The loss states its own count, or is known to depend on the batch."""


class Trial(TorchFunctionMode):
    """Runs a loss, and sees how coarsely it rounds and whether it draws random numbers."""

    def __init__(self, loss: Loss, context: Context, time_first: bool, exits: ExitStack) -> None:
        super().__init__()
        self._loss, self._context, self._time_first, self._exits = loss, context, time_first, exits
        self.tolerance, self.draws = TF32 if _products_use_tf32(context) else FP32, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if function is F.batch_norm and kwargs.get("training"):
            raise NothingToCheck
        if kwargs.get("generator") is not None:  # it may be no part of the state
            self._exits.callback(kwargs["generator"].set_state, kwargs["generator"].get_state())
        self.draws |= name.startswith(DRAWS) and name != "normalize"
        if isinstance(result := function(*args, **kwargs), Tensor) and result.dtype in HALF_TYPES.values():
            self.tolerance = max(self.tolerance, HALF)
        elif name.startswith(CUDNN) and self._context.device.type != "cpu":
            self.tolerance = max(self.tolerance, TF32)
        return result

    def mean_and_count(self, batch: Any, samples: int) -> tuple[float, float]:
        batch, counts, context = clone_batch(batch), Counts(samples), self._context
        with autocast(context.device.type, HALF_TYPES.get(context.precision)), self, counts:
            values = as_values(self._loss(batch))
        kinds = {type(frozen(value)) for value in values.values()}  # which also resets a torchmetrics metric
        loss = values.get("loss")
        if Carry in kinds or not isinstance(loss, Tensor | Mean):
            raise NothingToCheck
        total, count = loss_parts(values)
        if count is not None:
            if not self._time_first:
                raise NothingToCheck
            return float(total) / (float(count) or 1), float(count)
        if counts.has_routers_loss:
            self.tolerance = GROSS
        count, doubt = counts.of_loss(values["loss"], batch)
        if doubt:  # the real pass says what to do
            raise NothingToCheck
        return float(total), float(samples if count is None else count)


def _products_use_tf32(context: Context) -> bool:
    return context.precision == "tf32" or getattr(torch.backends.cuda.matmul, "fp32_precision", "") == "tf32"


def check_split(loss: Loss, batch: Any, rows: int, size: int, state: State, context: Context) -> bool:
    """Raises if the loss must not be split. False if it is too early to tell. The state and the RNG are kept."""
    if rows <= size or any(map(is_lazy, state.parameters().values())):
        return False
    modules, samples = list(state.modules.values()), max(2, size)
    time_first = any(getattr(part, "batch_first", True) is False for part in state.submodules().values())
    with ExitStack() as exits:
        exits.callback(torch.clear_autocast_cache)
        exits.callback(state.snapshot())
        for each in (modes_kept(modules), torch.no_grad(), torch.compiler.set_stance("force_eager")):
            exits.enter_context(each)
        for module in modules:
            module.eval()
        trial, too_large = Trial(loss, context, time_first, exits), False
        try:
            for first in range(0, rows - samples + 1, samples)[:TRIALS]:
                if fault := _difference(trial, partial(slice_batch, batch, rows), first, first + samples):
                    break
        except NothingToCheck:
            return True
        except CannotGather:
            raise
        except Exception as error:  # if the loss is at fault, the real pass raises it
            if not (too_large := samples > 2 and is_oom(error)):
                context.say(f"Note: micro_batch_size takes the loss for a mean. A trial in eval mode failed: {error!r}")
                return True
    if too_large:  # it must not make "auto" halve, since a resume tries the loss at another step
        return check_split(loss, batch, rows, samples // 2, state, context)
    if fault:
        raise UsageError(NOT_A_MEAN.format(whole=fault[0], joined=fault[1], samples=samples))
    return True


def _difference(trial: Trial, cut: Callable[[int, int], Any], first: int, end: int) -> tuple[float, float] | None:
    """The loss of those samples, whole and joined from two parts, if these differ by more than rounding or chance."""
    middle = first + (end - first + 1) // 3

    def whole() -> float:
        return trial.mean_and_count(cut(first, end), end - first)[0]

    def parts() -> list[tuple[float, float]]:
        found = [
            trial.mean_and_count(cut(*bounds), bounds[1] - bounds[0]) for bounds in ((first, middle), (middle, end))
        ]
        return [(mean, count) for mean, count in found if count]

    def joined(found: list[tuple[float, float]]) -> float:
        return sum(mean * count for mean, count in found) / (sum(count for _, count in found) or 1)

    rng, one, found = global_state(), whole(), parts()
    other, scale = joined(found), max([abs(one), *(abs(mean) for mean, _ in found)])
    if not math.isfinite(one) or abs(one - other) <= trial.tolerance * (scale + 0.01):
        return None
    if not (trial.draws or rng != global_state() or whole() != one):
        return one, other
    ones, others = [whole() for _ in range(REPEATS)], [joined(parts()) for _ in range(REPEATS)]
    if not all(map(math.isfinite, ones + others)):
        return None
    one, other, error = fmean(ones), fmean(others), math.hypot(stdev(ones), stdev(others)) / math.sqrt(REPEATS)
    is_gross = abs(one - other) > max(STANDARD_ERRORS * error, GROSS * max(abs(one), abs(other)))
    return (one, other) if error and is_gross else None  # noise with a fixed seed has no spread to judge by
