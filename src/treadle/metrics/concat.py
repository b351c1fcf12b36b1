"""The outputs of many batches as one."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.trees import walk


def concat(outputs: Sequence[Any], counts: Sequence[int | None]) -> Any:
    """`counts` holds each batch's number of samples, where that is clear."""
    first = outputs[0]
    if isinstance(first, Tensor | np.ndarray | np.generic):
        return _arrays(outputs, counts)
    if isinstance(first, Mapping):
        return {key: concat([output[key] for output in outputs], counts) for key in first}
    if isinstance(first, list) and not _holds_fields(outputs, counts):
        return list(chain.from_iterable(outputs))
    if isinstance(first, tuple | list):
        fields = [concat(field, counts) for field in zip(*outputs, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
    if hasattr(first, "__dataclass_fields__"):
        return walk(lambda *leaves: concat(leaves, counts), *outputs)
    return list(outputs)


def _arrays(outputs: Sequence[Any], counts: Sequence[int | None]) -> Any:
    most = max(output.ndim for output in outputs)
    # `squeeze` takes the samples' axis too, from a batch of one.
    outputs = [
        each[None] if not most or (each.ndim < most and count in (1, None)) else each
        for each, count in zip(outputs, counts, strict=True)
    ]
    if len({output.shape[1:] for output in outputs}) > 1:
        return list(chain.from_iterable(outputs))
    return torch.cat(outputs) if isinstance(outputs[0], Tensor) else np.concatenate(outputs)


def _holds_fields(outputs: Sequence[list[Any]], counts: Sequence[int | None]) -> bool:
    """Whether these are lists such as `[logits, features]`, and not of an item for each sample."""
    pairs = list(zip(outputs, counts, strict=True))
    if len({*map(len, outputs)}) > 1 or all(len(output) == count for output, count in pairs):
        return False
    return all(getattr(field, "shape", ())[:1] == (count,) for output, count in pairs for field in output)
