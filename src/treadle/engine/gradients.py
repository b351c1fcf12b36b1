"""From a batch's values to what is differentiated, and what is done to the gradients afterwards."""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from treadle.engine import private
from treadle.errors import Diverged, UsageError
from treadle.metrics.values import Values, loss_parts
from treadle.runs.weights import is_sharded

IGNORED_LABEL = -100
LARGE = 8192  # from here on a sum, which only reads, is the quicker check
is_sparse = attrgetter("is_sparse")


def objective_of(values: Values, joined: bool) -> tuple[Tensor, Any]:
    """The loss as a total and its count where batches are joined. Else, or if it is one already, a mean and None."""
    total, count = loss_parts(values)
    return (total, count) if joined or count is None else (total / nonzero(count), None)


def nonzero(count: Any) -> Any:
    """A batch that is all masked has a total of 0, and so a mean of 0."""
    return count + (count == 0)


def refuse_token_mean(batch: Any, values: Values) -> None:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if isinstance(labels, Tensor) and loss_parts(values)[1] is None and (labels == IGNORED_LABEL).any():
        raise UsageError(
            "the labels hold -100, so this loss is a mean over tokens, and batches cannot be joined by their samples. "
            'Return treadle.Mean(loss * n, n), with n = (batch["labels"] != -100).sum(); '
            "for a causal language model count labels[:, 1:]"
        )


def are_ordinary(gradients: Sequence[Tensor]) -> bool:
    return all(type(g) is Tensor and g.dtype is torch.float32 and not g.is_sparse for g in gradients)


def norm_of(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    if not gradients:
        return torch.zeros((), device=device)
    if are_ordinary(gradients):
        return torch.linalg.vector_norm(torch.stack(private.norm_each(list(gradients))))
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    kinds = [[g for g in dense if is_sharded(g) == sharded] for sharded in (False, True)]
    norms: list[Any] = [torch.nn.utils.get_total_norm(kind) for kind in kinds if kind]
    return torch.linalg.vector_norm(torch.stack([n.full_tensor() if is_sharded(n) else n for n in norms]).double())


def clip_factor(norm: Tensor, most: float) -> Tensor:
    return (most / (norm + 1e-6)).clamp(max=1)


def scale(gradients: list[Tensor], factor: Any) -> None:
    if gradients and are_ordinary(gradients):
        private.scale_each(gradients, factor.float() if isinstance(factor, Tensor) else factor)
    else:
        for gradient in gradients:
            (gradient.to_local() if is_sharded(gradient) else gradient).detach().mul_(factor)  # type: ignore[attr-defined]


class Guard:
    """Notices a loss or gradient that is not finite: at once on the CPU, and without waiting on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._waits = device, device.type == "cpu"
        self.one = torch.ones((), dtype=torch.float32, device=device)
        self._found = torch.zeros_like(self.one)
        self.skip = None if self._waits else self._found
        """On a GPU, the flag that makes a fused optimizer leave the weights alone."""
        self._bad_steps = torch.zeros((), dtype=torch.float64, device=device)

    def check(self, step: int, loss: Tensor | None, gradients: list[Tensor], norm: Tensor | None) -> None:
        """Give either plain float32 gradients, or their norm."""
        if not self._waits:
            numbers = [number.float() for number in (loss, norm) if number is not None]
            private.flag_non_finite(numbers + gradients, self._found, self.one)
            return
        if loss is not None and not math.isfinite(value := loss.item()):
            raise Diverged(f"the loss is {value} at step {step}", step)
        if suspects := [each for each in gradients if each.numel() < LARGE or not math.isfinite(each.sum().item())]:
            private.flag_non_finite(suspects, self._found, self.one)
        if self._found.item() if suspects else norm is not None and not math.isfinite(norm.item()):
            raise Diverged(f"a gradient is not finite at step {step}", step)

    def end_step(self) -> None:
        if not self._waits:
            self._bad_steps += self._found  # the flag stays up, so this counts from the first bad step

    def settle(self, step: int) -> None:
        """Call this before anything is logged, validated, saved or returned."""
        if not self._waits and (count := int(self._bad_steps.item())):
            first = step - count + 1
            raise Diverged(f"the loss or a gradient is not finite at step {first}", first)


class Scaler:
    """Loss scaling for fp16: halved at each overflow, and doubled after many steps without one."""

    START, GROWTH_STEPS, MOST_SKIPS = 1024.0, 500, 30

    def __init__(self) -> None:
        self.scale, self.streak = self.START, 0  # the streak counts good steps upwards, and skipped ones downwards

    def accepts(self, norm: Tensor, step: int) -> bool:
        if math.isfinite(norm.item()):
            self.streak = max(self.streak, 0) + 1
            self.scale *= 2 if self.streak % self.GROWTH_STEPS == 0 and self.scale < 2**24 else 1
            return True
        self.streak, self.scale = min(self.streak, 0) - 1, self.scale / 2
        if -self.streak >= self.MOST_SKIPS:
            first = step + self.streak + 1
            raise Diverged(
                f"the gradients have overflowed at each of the {self.MOST_SKIPS} updates since step {first}", first
            )
        return False
