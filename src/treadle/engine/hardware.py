"""The device, its precisions, and torch's global settings while a run lasts."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from treadle.engine import private
from treadle.engine.options import check_precision
from treadle.errors import UsageError
from treadle.runs.provenance import processor

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3  # of mallopt
_keepers: list[None] = []  # one for each open `heap_kept`


def pick_device(wanted: str | torch.device | None) -> torch.device:
    if wanted is None or wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise UsageError(f"device must be cpu, cuda or such as cuda:1, not {wanted!r}")
    if not torch.cuda.is_available():
        raise UsageError(f"device is {wanted}, but torch finds no CUDA device here")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise UsageError(f"this process needs cuda:{index}, but there are only {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else processor()


def pick_precision(wanted: str, device: torch.device) -> str:
    check_precision(wanted)
    if wanted != "auto":
        return wanted
    if device.type == "cpu":
        return "bf16" if private.cpu_has_bf16() else "fp32"
    major = torch.cuda.get_device_capability(device)[0]
    return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, HALVES[precision]) if precision in HALVES else nullcontext()


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Make a GPU the one that new tensors, seeds and streams refer to."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def configured(device: torch.device, deterministic: bool, threads: int) -> Iterator[None]:
    cudnn, memory = torch.backends.cudnn, torch.utils.deterministic
    before = cudnn.benchmark, cudnn.deterministic, memory.fill_uninitialized_memory, torch.get_num_threads()  # type: ignore[attr-defined]
    try:
        if deterministic:
            memory.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        cudnn.benchmark, cudnn.deterministic = not deterministic, deterministic
        if threads != before[3]:
            torch.set_num_threads(threads)
        with determinism(True) if deterministic else nullcontext(), torch.enable_grad(), heap_kept():
            yield
    finally:
        cudnn.benchmark, cudnn.deterministic, memory.fill_uninitialized_memory, _ = before  # type: ignore[attr-defined]
        if torch.get_num_threads() != before[3]:
            torch.set_num_threads(before[3])


@contextmanager
def determinism(wanted: bool) -> Iterator[None]:
    """An operator with no deterministic form is a warning, unless the user has made it an error."""
    mode, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    private.set_deterministic(wanted, warn_only=not mode or warn_only)
    try:
        yield
    finally:
        private.set_deterministic(mode, warn_only=warn_only)


@contextmanager
def heap_kept() -> Iterator[None]:
    """glibc would hand each step's activations back to the system, and fault them in again page by page."""
    if not _tunes_glibc():
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(MMAP_THRESHOLD, 32 << 20)
    mallopt(TRIM_THRESHOLD, 1 << 30)
    _keepers.append(None)
    try:
        yield
    finally:
        _keepers.pop()
        if not _keepers:
            mallopt(TRIM_THRESHOLD, 64 << 20)  # the old values cannot be read; glibc's own rise to these two


@cache
def _tunes_glibc() -> bool:
    """Not if the user has. Their variables are read once, as glibc reads them."""
    return platform.libc_ver()[0] == "glibc" and not any(
        name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ
    )
