"""Copying tensors to the host for a checkpoint. Of a sharded tensor, each rank copies its own piece."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from treadle.errors import UsageError
from treadle.runs import shards
from treadle.runs.checkpoints import WEIGHTS, shard_name
from treadle.runs.plain import KIND, SUBCLASS, encode
from treadle.runs.subclasses import is_wrapper, taken_apart
from treadle.runs.weights import is_sharded, local
from treadle.trees import gathered

MOST_PINNED = 4 << 30  # pinned memory copies faster, but is locked, and rounded up to a power of two
LARGE_TENSOR = 1 << 16
SAFE_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool, torch.uint8}
SAFE_TYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}


class Copies:
    """A `path` names the buffer that takes a copy. With none, the copy takes fresh memory."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self.buffers: dict[str, Tensor] = {}  # kept, because fresh memory is several times slower to fill
        self._pinned = 0
        self.begin()

    def begin(self) -> None:
        self.shard_files: dict[str, dict[str, Any]] = {}
        """This rank's, for the checkpoint that is being taken."""
        self._keys: set[tuple[str, str]] = set()
        self._loads: dict[str, list[int]] = defaultdict(lambda: [0] * self._ranks)

    def shared(self, path: str, tensor: Tensor, contiguous: bool = False) -> Any:
        """Of a whole tensor, which rank 0 writes for all."""
        tensor = gathered(tensor.detach()) if is_sharded(tensor) else tensor
        return torch.empty(0) if self._rank else self.own(path, tensor, contiguous)

    def own(self, path: str, tensor: Tensor, contiguous: bool = False) -> Any:
        tensor = gathered(tensor.detach()) if is_sharded(tensor) else tensor
        if is_wrapper(tensor):
            parts = encode(taken_apart(tensor), path, lambda inner, each: self.own(path and inner, each))
            return {KIND: SUBCLASS, "value": parts}
        tensor, layout = tensor.detach(), torch.contiguous_format if contiguous else torch.preserve_format
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.nbytes < LARGE_TENSOR or not path:
            return tensor.to("cpu", copy=True, **({"memory_format": layout} if tensor.layout == torch.strided else {}))  # type: ignore[call-overload]
        buffer = self.buffers.get(path)
        if (
            buffer is None
            or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype)
            or not (contiguous or buffer.stride() == tensor.stride())
        ):
            pins = tensor.is_cuda and self._pinned + tensor.nbytes < MOST_PINNED
            self._pinned += pins * tensor.nbytes
            buffer = self.buffers[path] = torch.empty_like(tensor, device="cpu", memory_format=layout, pin_memory=pins)
        return buffer.copy_(tensor)

    def sharded(self, stem: str, key: str, tensor: Tensor, like: str, whole: bool = False, once: bool = False) -> Any:
        """Returns its marker. One that is to be stored `whole` goes to the rank that has the least of those so far."""
        while (stem, key) in self._keys:  # paths may coincide
            key += "'"
        self._keys.add((stem, key))
        layout, piece = shards.layout_of(tensor), local(tensor)
        if whole or layout is None:
            loads = self._loads[stem]
            loads[rank := loads.index(min(loads))] += tensor.numel() * tensor.itemsize
            layout, piece = shards.whole_on(rank), gathered(tensor.detach())
        box = shards.boxes(tuple(tensor.shape), layout, True).get(self._rank)
        if box is not None and (whole or all(box)):
            if list(piece.shape) != [*map(len, box)]:
                raise UsageError(f"{key} is not sharded as torch.chunk would cut it, so it cannot be saved")
            file = self.shard_files.setdefault(shard_name(stem, self._rank, WEIGHTS if is_safe(piece) else ".pt"), {})
            file[key] = self.own("" if once else f"{stem}/{key}", piece, True)
        return shards.marker(stem, key, tensor, layout, like)


def is_safe(value: Any) -> bool:
    """Whether safetensors holds it."""
    if not isinstance(value, Tensor) or is_wrapper(value):
        return False
    return value.layout == torch.strided and value.dtype in SAFE_TYPES
