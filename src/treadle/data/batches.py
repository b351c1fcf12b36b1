"""What can be done with any batch."""

from functools import cache
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from treadle.trees import tensors_in, walk


class Batches(list[Any]):
    """The batches that one step joins, when `accumulate` is above 1."""


def parts_of(batch: Any) -> list[Any]:
    """The separate batches of a step. A tuple of `Batches`, as `Zip` gives, is walked in step."""
    if type(batch) is Batches:
        return batch
    if type(batch) is tuple and batch and type(batch[0]) is Batches:
        return list(zip(*batch, strict=True))
    return [batch]


def count_samples(batch: Any) -> int | None:
    """The length that all of a batch's tensors share, or None if they share none."""
    if batch is None:
        return 1
    lengths = {tensor.shape[0] for tensor in tensors_in(batch) if tensor.ndim}
    if not lengths:
        walk(lambda leaf: lengths.update(leaf.shape[:1] if isinstance(leaf, np.ndarray) else ()), batch)
    return lengths.pop() if len(lengths) == 1 else None


def fingerprint(batch: Any) -> str:
    digest = blake2b(digest_size=6)

    def add(leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            flat = torch.empty(leaf.numel(), dtype=leaf.dtype).copy_(leaf.detach().flatten())
            digest.update(f"{leaf.dtype}{list(leaf.shape)}".encode() + flat.view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray) and leaf.dtype != object:
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | int | float | np.integer):
            digest.update(repr(leaf.item() if isinstance(leaf, np.generic) else leaf).encode())

    walk(add, batch)
    return digest.hexdigest()


def needs_moving(batch: Any, device: torch.device) -> bool:
    return device.type != "cpu" or not all(tensor.is_cpu for tensor in tensors_in(batch))


def to_device(batch: Any, device: torch.device) -> Any:
    """On CUDA the copy runs on a stream of its own, beside the step that the GPU is still working on."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf
        if not leaf.is_cpu or device.type != "cuda" or leaf.layout != torch.strided or leaf.requires_grad:
            return leaf.to(device)
        with torch.cuda.stream(_copier(device)):
            moved = leaf.contiguous().pin_memory().to(device, non_blocking=True)
        consumer = torch.cuda.current_stream(device)
        consumer.wait_stream(_copier(device))
        moved.record_stream(consumer)
        return moved

    return walk(move, batch, whole=PackedSequence)  # its batch_sizes must stay on the CPU


@cache
def _copier(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
