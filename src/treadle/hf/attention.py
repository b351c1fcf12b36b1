"""The mask of samples that lie end to end in one row. Attention with it works within each sample alone."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.hf import cpu
from treadle.hf.groups import by_length
from treadle.hf.lazy import Lazy

GROUP_OVERHEAD = {"cpu": 4000, "cuda": 1e12}
"""In pairs of a query and a key. A GPU gets one call."""
CHECKPOINTING = (Tensor.detach, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
"""What the reentrant kind does to each argument."""


class PackedMask(Lazy):
    """It travels with a layer's arguments, so gradient checkpointing finds it again in the backward pass."""

    lengths: list[int]
    causal: bool
    groups: list[tuple[int, int, Tensor | None]]
    """Each one's samples, width and mask of keys."""
    spread: Tensor
    """For each place in the padded groups, its place in the row."""
    collect: Tensor
    """The other way."""

    @classmethod
    def of(cls, lengths: list[int], causal: bool, device: torch.device) -> "PackedMask":
        self = cls.shaped((1, 1, sum(lengths), sum(lengths)), torch.bool, device)
        self.lengths, self.causal, self.groups = lengths, causal, []
        starts, places, real = [0, *accumulate(lengths)], [], []
        for group in by_length(lengths, lambda length: length * (length + 32), GROUP_OVERHEAD[device.type]):
            first, size = (torch.tensor([each[i] for i in group], device="cpu")[:, None] for each in (starts, lengths))
            columns = torch.arange(lengths[group[-1]], device="cpu")
            is_real = columns < size
            places.append((first + columns * is_real).flatten())
            real.append(is_real.flatten())
            keys = None if causal or is_real.all() else is_real[:, None, None].to(device, non_blocking=True)
            self.groups.append((len(group), len(columns), keys))
        spread, kept = torch.cat(places), torch.cat(real).nonzero()[:, 0]
        self.spread = spread.to(device, non_blocking=True)
        self.collect = kept[spread[kept].argsort()].to(device, non_blocking=True)
        return self

    def make(self) -> Tensor:
        samples = torch.repeat_interleave(torch.tensor(self.lengths, device=self.device))
        same = samples[:, None] == samples
        return (same.tril() if self.causal else same)[None, None]

    def shortcut(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is F.scaled_dot_product_attention and len(args) == 3 and not kwargs.get("is_causal"):
            return self._attend(args, kwargs)
        return self if function in CHECKPOINTING else NotImplemented

    def _attend(self, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> Tensor:
        """The query, key and value are each (1, heads, tokens, size)."""
        attend: Any = cpu.attention if self.device.type == "cpu" else F.scaled_dot_product_attention
        sizes = [samples * width for samples, width, _ in self.groups]
        parts = [each.squeeze(0).transpose(0, 1).index_select(0, self.spread).split(sizes) for each in inputs]
        outputs = []
        for (samples, width, keys), *own in zip(self.groups, *parts, strict=True):
            padded = [each.unflatten(0, (samples, width)).transpose(1, 2) for each in own]
            output = attend(*padded, **options | {"attn_mask": keys, "is_causal": self.causal})
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return joined.index_select(0, self.collect).transpose(0, 1).unsqueeze(0)
