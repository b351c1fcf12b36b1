"""What can be wrong with an update: a number that is not finite, an fp16 overflow, a count that is unknown.

On the CPU an error comes at once. On an accelerator a flag stays there until `sync`, so that no step waits for it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from treadle._torch import eager
from treadle.engine.backend.device import scalar
from treadle.engine.counts import UNKNOWN_COUNT
from treadle.errors import Diverged, UsageError

LARGE = 8192  # from here on a sum, which only reads, is the quicker check


class Checks:
    def __init__(self, device: torch.device, plain: bool) -> None:
        self._device, self.immediate = device, device.type == "cpu"
        self.has_kernel = not plain and device.type in ("cpu", "cuda")
        """Whether `finite` can take gradients in place of their norm."""
        self.one, self._found = scalar(1, device), scalar(0, device)
        self.skip = None if self.immediate else self._found
        """On an accelerator, the flag that makes a fused optimizer leave the weights alone."""
        self._bad_steps = scalar(0, device)
        self._unknown_count: Any = False

    def finite(self, step: int, loss: Tensor | None, gradients: list[Tensor], norm: Tensor | None) -> None:
        """Give either uniform gradients, or their norm."""
        if not self.immediate:
            numbers = [scalar(number, self._device) for number in (loss, norm) if number is not None]
            if self.has_kernel and (numbers or gradients):
                eager.non_finite_check_and_unscale_(numbers + gradients, self._found, self.one)
            elif numbers:
                self._found.masked_fill_(~torch.stack(numbers).isfinite().all(), 1)
            return
        if loss is not None and not math.isfinite(value := loss.item()):
            raise Diverged(f"the loss is {value} at step {step}", step)
        if suspects := [each for each in gradients if each.numel() < LARGE or not math.isfinite(each.sum().item())]:
            eager.non_finite_check_and_unscale_(suspects, self._found, self.one)
        if self._found.item() if suspects else norm is not None and not math.isfinite(norm.item()):
            raise Diverged(f"a gradient is not finite at step {step}", step)

    def count_is_known(self, doubt: Any) -> None:
        if isinstance(doubt, Tensor) and not doubt.is_cpu:
            self._unknown_count = self._unknown_count | doubt.to(self._device)
        elif doubt:
            raise UsageError(UNKNOWN_COUNT)

    def end_step(self) -> None:
        if not self.immediate:
            self._bad_steps += self._found  # the flag stays up, so this counts from the first bad step

    def sync(self, step: int) -> None:
        if self._unknown_count:
            raise UsageError(UNKNOWN_COUNT)
        if not self.immediate and (count := int(self._bad_steps.item())):
            first = step - count + 1
            raise Diverged(f"the loss or a gradient is not finite at step {first}", first)


class LossScaler:
    """For fp16: the scale is halved at each overflow, and doubled after many steps without one."""

    START, MOST, GROWTH_STEPS, MOST_SKIPS = 1024.0, 2.0**24, 500, 30

    def __init__(self, device: torch.device) -> None:
        self.scale = scalar(self.START, device)
        self._streak = scalar(0, device).long()  # counts good updates upwards, and skipped ones downwards

    def update(self, overflow: Tensor) -> None:
        self._streak = torch.where(overflow, self._streak.clamp(max=0) - 1, self._streak.clamp(min=0) + 1)
        grows = (self._streak % self.GROWTH_STEPS == 0) & (self.scale < self.MOST)
        self.scale.mul_(torch.where(overflow, 0.5, 1 + grows))

    def sync(self, step: int) -> None:
        if (skips := -int(self._streak)) >= self.MOST_SKIPS:
            first = step - skips + 1
            raise Diverged(f"the gradients have overflowed at each of the {skips} updates since step {first}", first)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale.item(), "streak": int(self._streak)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale.fill_(state["scale"])
        self._streak.fill_(state["streak"])
