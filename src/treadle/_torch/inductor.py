"""Generating code, with the private names of Inductor that it takes. Importing this fails on a torch that lacks one."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._C import _storage_Use_Count
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.cpp_builder import get_cpp_compiler
from torch.utils._triton import has_triton

SETTINGS = {
    "fallback_random": True,  # the same draws as eager's
    "size_asserts": True,  # a library's result in an unforeseen layout may be too faint a fault for the comparison
    "triton.cudagraphs": False,
    "triton.autotune_pointwise": True,
    "cpp_wrapper": False,
    "graph_partition": False,
    "deterministic": False,
}
for _name in SETTINGS:
    getattr(config, _name)
foreach_copy_ = torch._foreach_copy_


def missing_compiler(device: torch.device) -> str | None:
    if device.type == "cuda":
        return None if has_triton() else "Triton is not installed"
    try:
        get_cpp_compiler()
    except RuntimeError:
        return "no C++ compiler was found"
    return None


def generate_code(
    graph: Any, inputs: list[Any], deterministic: bool, settings: Any = None, **keywords: Any
) -> Callable[..., Any]:
    # A kernel that is picked by timing may be another, and round otherwise, in the process that resumes.
    own = SETTINGS | {"deterministic": deterministic, "triton.autotune_pointwise": not deterministic}
    code: Any = compile_fx(graph, inputs, config_patches=own | (settings or {}), **keywords)
    return code


def settings_kept() -> Any:
    """Dynamo would leave Inductor's flag as the run has torch's own."""
    return config.patch(deterministic=config.deterministic)


def abandon_pool(pool: Any) -> None:
    """After a capture that could not be ended, the allocator would still take it for under way."""
    with suppress(AttributeError, RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)


def users_of(storage: torch.UntypedStorage) -> int:
    """It grows by one for each tensor in that memory."""
    return _storage_Use_Count(storage._cdata)
