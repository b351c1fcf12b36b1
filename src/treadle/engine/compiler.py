"""Tracing and guards, with the private names of Dynamo that they take."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list


def missing(device: torch.device) -> str | None:
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        return None if has_triton() else "Triton is not installed"
    from torch._inductor import cpp_builder

    try:
        cpp_builder.get_cpp_compiler()
    except RuntimeError:
        return "no C++ compiler was found"
    return None


class Graphs:
    """A function's compiled forms, each behind its guards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # Torch keeps them on the code object, so this is a copy.
        self._code, self._globals = function.__code__.replace(), function.__globals__

    def find(self, arguments: dict[str, Any]) -> Callable[..., Any] | None:
        for entry in _debug_get_cache_entry_list(self._code):
            if (code := entry.code) and entry.guard_manager.root.check(arguments):
                return FunctionType(code, self._globals)
        return None

    def add(self, arguments: dict[str, Any], backend: Callable[..., Any], unrolls: bool) -> None:
        """`torch.autograd.grad` is traced, a hook added later is noticed, and NumPy's draws never become torch's."""
        import torch._dynamo.config

        with torch._dynamo.config.patch(
            trace_autograd_ops=True,
            skip_nnmodule_hook_guards=False,
            use_numpy_random_stream=True,
            recompile_limit=64,
            record_runtime_overhead=False,
            allow_rnn=unrolls,
        ):
            function = FunctionType(self._code, self._globals)
            torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(**arguments)

    def clear(self) -> None:
        if _debug_get_cache_entry_list(self._code):
            torch._dynamo.reset_code(self._code)


def blank_like(tensor: Tensor, shape: list[int], varying: list[int]) -> Tensor:
    """A graph that is traced with it serves other sizes too, along the axes in `varying`."""
    blank = tensor.new_empty(shape, requires_grad=tensor.requires_grad)
    torch._dynamo.maybe_mark_dynamic(blank, varying)
    return blank


def keep_address(tensor: Tensor) -> None:
    """A CUDA graph may change a tensor in place only if it is known to stay where it is."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def generate_code(graph: Any, inputs: list[Any], device: torch.device, deterministic: bool) -> Callable[..., Any]:
    from treadle.engine import generating  # Inductor takes a second to import

    return generating.generate_code(graph, inputs, device, deterministic)
