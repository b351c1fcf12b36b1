"""The private names that tune CPU graphs. Importing this fails on a torch that the tuning was not tested on."""

import os
import platform
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from operator import is_
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher as no_python_dispatcher
from torch._functorch import config as aot_config
from torch._inductor import config
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._inductor.custom_graph_pass import get_hash_for_files as get_hash_for_files
from torch._inductor.decomposition import decompositions as decompositions
from torch._inductor.inductor_prims import force_stride_order as force_stride_order

TESTED = ("2.11.", "2.13.", "2.14.")
if not torch.__version__.startswith(TESTED):
    raise ImportError(f"CPU graphs are not tuned on torch {torch.__version__}")


# Torch would spend ten seconds on finding out that the compiler knows AVX. It still tries the newer sets.
COMPILER = {"cpp.vec_isa_ok": True if platform.machine() == "x86_64" else None}


@cache
def prepare_compiler() -> None:
    """With a cold cache, the header that all kernels include takes longer than tracing. A thread has it built now."""

    def build() -> None:
        source = (
            '#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void kernel() { at::vec::Vectorized<float>(); }'
        )
        with suppress(Exception), config.patch(COMPILER):  # the kernels' own build reports any error
            CppPythonBindingsCodeCache.load_pybinding_async([], source)

    (thread := threading.Thread(target=build)).start()
    if hasattr(os, "register_at_fork"):  # a child would inherit the thread's locks, and nobody to release them
        os.register_at_fork(before=thread.join)


def settings(small: bool, graph_pass: CustomGraphPass, least_per_thread: int) -> dict[str, Any]:
    return COMPILER | {
        "pattern_matcher": not small,  # its patterns lead back to library calls
        "post_grad_custom_post_pass": graph_pass,
        "cpp.threads": 1 if small else -1,
        "cpp.min_chunk_size": 512 if small else max(512, least_per_thread),
    }


class Code:
    """Generated code. `generate` makes it, given the keywords for `compile_fx`."""

    SEEN = ("torch", "aten", "extern_kernels", "inf", "nan", "device")  # all that these do, a TorchFunctionMode sees
    IDLE = ("empty_strided_cpu", "reinterpret_tensor")

    def __init__(self, generate: Callable[..., Callable[..., Any]]) -> None:
        self._parts: list[Any] = []
        with aot_config.patch(enable_autograd_cache=False):  # a hit would skip the hook. Inductor's own cache is used
            self._call = generate(inner_compile=self._compile)

    def _compile(self, *arguments: Any, **keywords: Any) -> Any:
        self._parts.append(compile_fx_inner(*arguments, **keywords))
        return self._parts[-1]

    def __call__(self, *inputs: Any) -> Any:
        return self._call(*inputs)

    def watched(self, inputs: list[Any], mode: Any, on_kernel: Callable[..., None]) -> tuple[Any, bool]:
        """Run it in a TorchFunctionMode, with its kernels called through `on_kernel`. Also tells if that saw all."""
        wrapper = getattr(self._parts[0], "current_callable", None) if len(self._parts) == 1 else None
        if not isinstance(wrapper, FunctionType) or torch.is_autocast_enabled("cpu"):
            return self(*inputs), False
        names = {name: wrapper.__globals__[name] for name in wrapper.__code__.co_names if name in wrapper.__globals__}
        # The code has passed these in its rehearsal. Each version of torch adds some.
        checks = {name: lambda *_, **__: None for name in names if name.startswith("assert_")}
        others = {name: each for name, each in names.items() if name not in (*self.SEEN, *self.IDLE, *checks)}
        kernels = {name: partial(on_kernel, each) for name, each in others.items() if _is_kernel(each)}
        constants = [name for name, each in others.items() if isinstance(each, torch.Tensor)]
        seen: list[Any] = []

        def call(arguments: list[Any]) -> Any:
            seen.append({*map(id, arguments)} <= {*map(id, inputs)})
            with mode:
                results = FunctionType(wrapper.__code__, wrapper.__globals__ | kernels | checks)(arguments)
            seen.append(results)
            return results

        self._parts[0].current_callable = call
        try:
            outputs = self(*inputs)
        finally:
            self._parts[0].current_callable = wrapper
        unwrapped = len(seen) == 2 and seen[0] and len(seen[1]) == len(outputs) and all(map(is_, seen[1], outputs))
        return outputs, unwrapped and others.keys() == {*kernels, *constants}


def _is_kernel(function: Any) -> bool:
    return isinstance(function, BuiltinFunctionType) and function.__name__ == "kernel"


def keep_eager_kernel(node: torch.fx.Node) -> None:
    node.meta["should_fallback"] = True
