"""Numbers, text and the like as they are compared, less those that only say where or when a program runs."""

import math
import os
import re
import time
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from treadle.engine.checkpoint.text import concealed, short_hash
from treadle.runs.redaction import masked, redacted
from treadle.runs.weights import is_dense

MOST_SHOWN = 32
MOST_ITEMS = 100_000
BLOCK, MOST_BLOCKS, SAMPLED = 2**16, 256, 1024
MONTH = 31 * 24 * 3600
PLACEMENT = re.compile(
    r"(^|_)(devices?|device_map|gpus?|cuda|world_size|num_replicas|port|host|hostname|pid|verbose|quiet|workers"
    r"|dir|directory|folder|filename|run|run_name|run_id|job_id|timestamp)$"
    r"|^_?(local|global|node|world|ddp)_rank$",
    re.IGNORECASE,
)
"""By name. `path` and `file` are so only for text: `drop_path` is a rate."""
PLACE_OR_TIME = re.compile(
    r"^(cpu|cuda|mps|xpu)(:\d+)?$|^(\.{0,2}|~|\w+:/)/\S|^[\w./-]+\.(pt|pth|ckpt|safetensors|log|txt|csv|jsonl?|png)$"
    rf"|{time.strftime('%Y')}[-_/]?[01]\d[-_/]?[0-3]\d|\d\d:\d\d:\d\d"
)
PLAIN = (bool, int, float, complex, str, bytes, type(None), Enum, np.generic, range, slice, torch.dtype)


def is_plain(value: Any, depth: int = 0) -> bool:
    if isinstance(value, tuple | list | set | frozenset) and not hasattr(value, "_fields"):
        return depth < 4 and len(value) <= MOST_ITEMS and all(is_plain(item, depth + 1) for item in value)
    return isinstance(value, PLAIN)


def compared_form(value: Any, name: str) -> Any:
    """JSON for a plain value, a tensor or an array. None if it is not compared."""
    if isinstance(value, Tensor | np.ndarray):
        return _of_array(value)
    if isinstance(value, tuple | list | set | frozenset):
        items = list(value) if isinstance(value, tuple | list) else sorted(value, key=repr)
        if len(items) > MOST_SHOWN:
            return f"{len(items)} items ({short_hash(items)})"
        return [compared_form(item, name) for item in items]
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in (bool, int) or (isinstance(value, float) and math.isfinite(value)):
        is_rank = name.lower().strip("_") == "rank" and value <= 0  # rank 0 reads, so any other is a matrix's
        return None if is_rank or _is_clock(value) else value
    if isinstance(value, Enum):
        return value.name
    return _of_text(str(value), name) if isinstance(value, str | bytes) else str(value)


def _of_text(text: str, name: str) -> str | None:
    in_a_folder = "/" in text and " " not in text and os.path.isdir(text.partition("/")[0])
    if in_a_folder or name.lower().endswith(("path", "file")) or (len(text) < 500 and PLACE_OR_TIME.search(text)):
        return None
    return concealed(redacted(masked(text, name)) if len(text) >= 8 else masked(text, name))


def _is_clock(number: float) -> bool:
    """Whether it is a start or a deadline: close to what a clock shows, and no round number."""
    if number < 60 or number % 1000 == 0:
        return False
    if isinstance(number, float) and len(repr(number)) > 13 and -3600 < number - time.monotonic() < MONTH / 4:
        return True
    return any((time.time() - MONTH) * unit < number < (time.time() + MONTH) * unit for unit in (1, 1e3, 1e6, 1e9))


def _has_numbers(tensor: Tensor) -> bool:
    return is_dense(tensor) and not (tensor.is_meta or tensor.is_quantized or tensor.is_complex())


def sampled_form(tensor: Tensor) -> str | None:
    """Quick for a model of any size."""
    if not _has_numbers(tensor):
        return None
    numbers = tensor.detach().flatten()
    return _of_numbers(numbers[:: len(numbers) // SAMPLED | 1], tensor.shape)


def _of_array(array: Any) -> str | None:
    if isinstance(array, np.ndarray):
        return _of_numbers(np.asarray(array).reshape(-1), array.shape) if array.dtype.kind in "biuf" else None
    return _of_numbers(array.flatten(), array.shape) if _has_numbers(array) and not array.requires_grad else None


def _of_numbers(numbers: Any, shape: Any) -> str:
    """Rounded, since the last bits may differ between machines."""
    starts = range(0, len(numbers), BLOCK)
    sums = []
    for start in starts[:: len(starts) // MOST_BLOCKS + 1]:
        block = numbers[start : start + BLOCK]
        block = block.cpu().double().numpy() if isinstance(block, Tensor) else block.astype(np.float64)
        if len(numbers) <= MOST_SHOWN:
            return f"tensor([{', '.join(f'{number:.5g}' for number in block)}])"
        block = np.nan_to_num(block, posinf=1, neginf=-1)
        total = ((block + 0.5 * abs(block)) * np.linspace(1, 2, len(block))).sum()
        sums.append(f"{total:.5g}" if (block % 1).any() else xxh3_64_hexdigest(block.data))
    return f"tensor of shape {list(shape)}, checksum {short_hash(sums)}"
