"""Tracing and guards, with the private names of Dynamo that they take."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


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


class Traced(BaseException):
    """A new graph raises it in place of running, which ends the call that has made it."""


class Graphs:
    """A function's compiled forms, each behind its guards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # Torch keeps them on the code object, so this is a copy.
        self._code, self._globals = function.__code__.replace(), function.__globals__
        self._forms: list[tuple[Any, Callable[..., Any]]] = []

    def find(self, arguments: dict[str, Any]) -> Callable[..., Any] | None:
        for guards, form in self._forms:
            if guards.cache_entry is not None and guards.root.check(arguments):  # else torch has withdrawn it
                return form
        return None

    def add(self, arguments: dict[str, Any], backend: Callable[..., Any], unrolls: bool) -> None:
        """`torch.autograd.grad` is traced, a hook added later is noticed, and NumPy's draws never become torch's."""
        import torch._dynamo.config
        from torch._inductor import config

        with torch._dynamo.config.patch(
            trace_autograd_ops=True,
            skip_nnmodule_hook_guards=False,
            use_numpy_random_stream=True,
            recompile_limit=64,
            record_runtime_overhead=False,
            use_lamba_guard_for_object_aliasing=False,
            allow_rnn=unrolls,
        ):
            function = FunctionType(self._code, self._globals)
            # Dynamo would leave that flag as the run has torch's own.
            with config.patch(deterministic=config.deterministic), suppress(Traced):
                torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(**arguments)
        entries = [entry for entry in _debug_get_cache_entry_list(self._code) if entry.code]
        self._forms = [(entry.guard_manager, FunctionType(entry.code, self._globals)) for entry in entries]
        for name in {name for entry in entries for name in entry.code.co_names if name.startswith("__compiled_fn")}:
            self._globals[name] = inspect.unwrap(self._globals[name])  # it would turn off tracing, which is not on

    def clear(self) -> None:
        if self._forms:
            self._forms = []
            torch._dynamo.reset_code(self._code)


def blank_like(tensor: Tensor, shape: list[int], varying: list[int]) -> Tensor:
    """A graph that is traced with it serves other sizes too, along the axes in `varying`."""
    blank = tensor.new_empty(shape, requires_grad=tensor.requires_grad)
    torch._dynamo.maybe_mark_dynamic(blank, varying)
    return blank


def keep_address(tensor: Tensor) -> None:
    """A CUDA graph may change a tensor in place only if it is known to stay where it is."""
    torch._dynamo.mark_static_address(tensor, guard=False)
