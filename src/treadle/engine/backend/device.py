"""The device and its precisions. Other parts of the engine ask here what differs between accelerators."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from treadle._torch import eager
from treadle.engine.backend import slurm
from treadle.engine.keywords import Precision
from treadle.errors import UsageError
from treadle.runs.provenance import processor
from treadle.runs.weights import is_sharded

ACCELERATORS = ("cuda", "mps", "xpu")
TESTED = ("cpu", "cuda")
"""Only these are taken unasked, and only on these is an update fused or compiled."""
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(wanted: str | torch.device | None) -> torch.device:
    """The device that a run takes for `device=wanted`. With None, CUDA if present, and else the CPU."""
    if wanted is None or wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type not in ACCELERATORS:
        raise UsageError(f"device must be cpu, cuda, mps, xpu or such as cuda:1, not {wanted!r}")
    if not torch.get_device_module(device).is_available():
        raise UsageError(f"device is {wanted}, but torch finds no {device.type.upper()} device here")
    index, count = device.index, torch.accelerator.device_count()
    index = _default_index(count) if index is None else index
    if index >= count:
        raise UsageError(f"this process needs {device.type}:{index}, but there are only {count} GPUs")
    return torch.device(device.type, index)


def _default_index(count: int) -> int:
    current = torch.accelerator.current_device_index()
    if slurm.has_own_gpus(count):
        return current
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return current or (int(os.environ.get("SLURM_LOCALID", 0)) % count if slurm.tasks() > 1 else 0)


def accelerator_of(tensors: Iterable[Any], by_rank: bool) -> str | None:
    """Where the user has put a model, if on an accelerator. With `by_rank`, under torchrun, only that one's kind."""
    for tensor in tensors:
        if is_sharded(tensor) and tensor.device_mesh.device_type != "cpu":  # it may be offloaded
            return str(tensor.device if tensor.device.type != "cpu" else tensor.device_mesh.device_type)
        if tensor.device.type in ACCELERATORS:
            is_open = by_rank and "LOCAL_RANK" in os.environ and not tensor.device.index
            return str(tensor.device.type if is_open else tensor.device)
    return None


def is_spread(module: torch.nn.Module) -> bool:
    """Whether the user has sharded a module, or laid it out over several devices. It is then never moved."""
    parameters = list(module.parameters())
    offloaded = any(parameter.is_meta for parameter in parameters)  # Accelerate loads these for each pass
    return offloaded or len({parameter.device for parameter in parameters}) > 1 or any(map(is_sharded, parameters))


def describe_precision(precision: str, parameters: Iterable[Tensor]) -> str:
    """With the weights' own types, where they are not float32, since "fp32" casts nothing."""
    short = {dtype: name for name, dtype in HALF_TYPES.items()} | {torch.float32: "fp32", torch.float64: "fp64"}
    types = " and ".join(sorted({short.get(each.dtype, str(each.dtype).removeprefix("torch.")) for each in parameters}))
    if types in ("", "fp32"):
        return precision
    return f"{types} weights" if precision == "fp32" else f"{precision} on {types} weights"


def hints(device: torch.device, precision: str, channels_first: bool) -> Iterator[str]:
    """Of speed that the plan leaves unused. `channels_first` is whether it has left convolutions in that layout."""
    idle = torch.accelerator.current_accelerator() if device.type == "cpu" else None
    if idle and idle.type not in TESTED and torch.accelerator.is_available():
        yield f'The {idle.type.upper()} device is idle. To use it, which is untested, give device="{idle.type}".'
    if precision == "fp32" and offers_tf32(device):
        yield 'In fp32, matrix products leave the tensor cores idle: precision="tf32" or "bf16" uses them.'
    if channels_first and device.type == "cuda" and precision in HALF_TYPES:
        yield "Tensor cores run convolutions faster with channels_last=True."


def name_of(device: torch.device) -> str:
    if device.type == "cpu":
        return processor()
    module = torch.get_device_module(device)
    return str(module.get_device_name(device) if hasattr(module, "get_device_name") else device.type)


def pick_precision(wanted: Precision, device: torch.device) -> Precision:
    if wanted != "auto":
        return wanted
    if device.type != "cuda":
        return "bf16" if device.type == "xpu" or (device.type == "cpu" and eager.cpu_has_bf16()) else "fp32"
    major = torch.cuda.get_device_capability(device)[0]
    return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"


def offers_tf32(device: torch.device) -> bool:
    if device.type != "cuda" or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return False
    return torch.cuda.get_device_capability(device)[0] >= 8


def autocast(device_type: str, half: torch.dtype | None) -> AbstractContextManager[Any]:
    """Without its cache of cast weights, which would hide an edit that the loss makes to one."""
    return nullcontext() if half is None else torch.autocast(device_type, half, cache_enabled=False)


@contextmanager
def selected(device: torch.device, precision: str = "fp32") -> Iterator[None]:
    """Make it the device that new tensors, seeds and streams refer to, with TF32 if that is the precision."""
    matmul, sets_tf32 = torch.backends.cuda.matmul, precision == "tf32" and offers_tf32(device)
    with nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index):
        getattr(torch.get_device_module(device), "init", bool)()  # its generators must exist before they are seeded
        before = matmul.fp32_precision
        if sets_tf32:
            matmul.allow_tf32 = True  # it sets the newer flag too; that one alone would make this one raise when read
        try:
            yield
        finally:
            if sets_tf32:
                matmul.allow_tf32, matmul.fp32_precision = False, before


def scalar(value: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A number as a tensor. Unlike `torch.tensor`, it does not wait for the device."""
    if isinstance(value, Tensor) and (device.type == "cpu" or not value.is_cpu):
        return value.detach().to(device, dtype)
    value = value.to(dtype).item() if isinstance(value, Tensor) else value
    return torch.full((), value, dtype=dtype, device=device)


def is_oom(error: BaseException) -> bool:
    """Only CUDA's and XPU's allocators raise the error that is meant for it."""
    words = ("MPS backend out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(each in str(error) for each in words)


def memory_in_use(device: torch.device) -> str:
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return ""
    taken, total = module.memory_allocated(device), module.mem_get_info(device)[1]
    return f" Tensors take {taken / 2**30:.1f} of the device's {total / 2**30:.1f} GiB."
