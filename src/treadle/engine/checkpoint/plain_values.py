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

from treadle.engine.checkpoint.source import short_hash
from treadle.runs.redaction import masked, redacted

MOST_SHOWN = 32
MOST_ITEMS = 100_000
MOST_ELEMENTS = 2**20
LONGEST_TEXT = 500
PLACEMENT = re.compile(
    r"(^|_)(devices?|device_map|gpus?|cuda|world_size|num_replicas|port|host|hostname|pid|verbose|quiet|workers"
    r"|dir|directory|folder|filename|run|run_name|run_id|job_id|timestamp)$"
    r"|^_?((local|global|node|world|ddp)_)?rank$",
    re.IGNORECASE,
)
"""By name. `path` and `file` are so only for text: `drop_path` is a rate."""
PLACE_OR_TIME = re.compile(
    r"^(cpu|cuda|mps|xpu)(:\d+)?$|^(\.{0,2}|~|\w+:/)/\S|^[\w./-]+\.(pt|pth|ckpt|safetensors|log|txt|csv|jsonl?|png)$"
    r"|20\d\d[-_/]?[01]\d[-_/]?[0-3]\d|\d\d:\d\d:\d\d"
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
        return None if _is_clock(value) else value
    return _of_text(value.name if isinstance(value, Enum) else str(value), name)


def _of_text(text: str, name: str) -> str | None:
    in_a_folder = "/" in text and " " not in text and os.path.isdir(text.partition("/")[0])
    if (
        in_a_folder
        or name.lower().endswith(("path", "file"))
        or (len(text) < LONGEST_TEXT and PLACE_OR_TIME.search(text))
    ):
        return None
    text = redacted(masked(text, name)) if len(text) >= 8 else masked(text, name)
    return text if len(text) < LONGEST_TEXT else f"{text[:60]}... ({short_hash(text)})"


def _is_clock(number: float) -> bool:
    """Whether it was read from a clock within the last hour."""
    if isinstance(number, float) and len(repr(number)) > 11 and max(60, time.monotonic() - 3600) < number:
        return number <= time.monotonic() or 0 <= time.time() - number < 3600
    return False


def _of_array(array: Any) -> Any:
    """Rounded, since the last bits may differ between machines."""
    if isinstance(array, np.ndarray):
        if array.dtype.kind not in "biuf" or array.size > MOST_ELEMENTS:
            return None
        array = torch.from_numpy(array.astype(np.float64))
    is_dense = type(array) is Tensor and array.layout == torch.strided and not (array.is_meta or array.is_nested)
    if not is_dense or array.requires_grad or array.is_quantized:
        return None
    if array.is_complex() or array.numel() > MOST_ELEMENTS:
        return f"tensor of shape {list(array.shape)}"
    numbers = array.cpu().double().flatten()
    if len(numbers) <= MOST_SHOWN:
        return f"tensor([{', '.join(f'{number:.5g}' for number in numbers.tolist())}])"
    numbers = numbers.nan_to_num(0, 1, -1)
    weighted = (numbers + 0.5 * numbers.abs()) @ torch.linspace(1, 2, len(numbers), dtype=torch.float64, device="cpu")
    return f"tensor of shape {list(array.shape)}, checksum {weighted.item():.5g}"
