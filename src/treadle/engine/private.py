"""Every private name of torch that the engine uses, so that a new release is checked in one place."""

# mypy: disable-error-code="attr-defined"
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.optim import optimizer as optimizer_module
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

add_each, copy_each, lerp_each, norm_each = (
    torch._foreach_add_,
    torch._foreach_copy_,
    torch._foreach_lerp_,
    torch._foreach_norm,
)
scale_each, scaled_each = torch._foreach_mul_, torch._foreach_mul
fused_adam, fused_adamw, fused_sgd = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
flag_non_finite = torch._amp_foreach_non_finite_check_and_unscale_
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
set_deterministic = torch._C._set_deterministic_algorithms  # the public one imports the whole compiler
profiler_is_on = torch.autograd._profiler_enabled
AUTOGRAD_ENGINE = (torch.autograd.Variable, "_execution_engine")  # every backward pass looks it up there
HARMLESS_WRAPPER = "_wrapped_by_lr_sched"  # marks a wrapper of `optimizer.step` that need not be called

ATEN_GRAIN = 32768  # eager kernels leave fewer elements than this to one thread, and generated ones gain by it too
_BEFORE_GRADIENT, _AFTER_GRADIENT = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def cpu_has_bf16() -> bool:
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(native and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def backward(objective: Tensor, one: Tensor, inputs: Sequence[Tensor]) -> None:
    """`objective.backward(inputs=inputs)` without its checks, which take as long as a small layer."""
    torch.autograd.Variable._execution_engine.run_backward(
        (objective,), (one,), False, False, tuple(inputs), True, True
    )


def has_gradient_hooks(parameters: Sequence[Tensor]) -> bool:
    return any(map(_BEFORE_GRADIENT, parameters)) or any(map(_AFTER_GRADIENT, parameters))


def step_is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything but the engine's own hooks expects `step` to be called."""
    replaced = vars(optimizer).get("step")
    return bool(
        len(optimizer._optimizer_step_pre_hooks) > 1
        or len(optimizer._optimizer_step_post_hooks) > 1
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
        or (replaced and not hasattr(replaced, HARMLESS_WRAPPER))
    )


def lend_hooks(optimizer: torch.optim.Optimizer) -> list[str]:
    """A wrapper, as Lookahead is, often skips the constructor that gives `step` its hooks. Returns what was added."""
    if hasattr(optimizer, "_optimizer_step_pre_hooks"):
        return []
    step = MethodType(optimizer.profile_hook_step(type(optimizer).step), optimizer)
    added = {"_optimizer_step_pre_hooks": OrderedDict(), "_optimizer_step_post_hooks": OrderedDict(), "step": step}
    vars(optimizer).update(added)
    return list(added)


def note_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Torch's schedulers would warn that it never steps, since its fused kernel is called directly."""
    optimizer._opt_called = True


def version(tensor: Tensor) -> int:
    return tensor._version


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def pre_hooks(module: torch.nn.Module) -> dict[Any, Any]:
    return module._forward_pre_hooks


def broadcast_together(tensors: list[Tensor]) -> None:
    torch.distributed._broadcast_coalesced(torch.distributed.distributed_c10d._get_default_group(), tensors, 1 << 28, 0)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def missing_compiler(device: torch.device) -> str | None:
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        return None if has_triton() else "Triton is not installed"
    from torch._inductor import cpp_builder

    try:
        cpp_builder.get_cpp_compiler()
    except RuntimeError:
        return "no C++ compiler was found"
    return None


def tracing() -> Any:
    """`torch.autograd.grad` is traced, a hook added later is noticed, and NumPy's draws never become torch's."""
    import torch._dynamo.config

    return torch._dynamo.config.patch(
        trace_autograd_ops=True,
        skip_nnmodule_hook_guards=False,
        use_numpy_random_stream=True,
        recompile_limit=64,
        record_runtime_overhead=False,
    )


def generate_code(graph: Any, inputs: list[Any], device: torch.device, deterministic: bool) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    settings: dict[str, Any] = {"fallback_random": True}
    if device.type == "cpu":
        least = max(512, ATEN_GRAIN // torch.get_num_threads())
        settings |= {"cpp_wrapper": True, "compile_threads": 1, "cpp.min_chunk_size": least}
    else:
        settings |= {"triton.cudagraphs": True, "deterministic": deterministic}
    return compile_fx(graph, inputs, config_patches=settings)  # type: ignore[return-value]


class Shortcut:
    """Calls generated code directly, once a first call has shown that torch's wrappers only pass values through."""

    def __init__(self, compiled: Callable[..., Any]) -> None:
        self._compiled = compiled
        self._watched = False
        self._direct: Callable[[list[Any]], Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if self._direct is None:
            return self._compiled(*arguments) if self._watched else self._watch(arguments)
        torch._C._set_grad_enabled(False)
        try:
            return self._direct([*arguments])
        finally:
            torch._C._set_grad_enabled(True)

    def _watch(self, arguments: Sequence[Any]) -> Any:
        from torch._inductor.output_code import CompiledFxGraph

        calls, original = [], CompiledFxGraph.__call__

        def spy(graph: Any, inputs: list[Any]) -> Any:
            given, plain = list(inputs), not torch.is_grad_enabled()
            calls.append((graph, given, plain, outputs := original(graph, inputs)))
            return outputs

        CompiledFxGraph.__call__ = spy  # type: ignore[method-assign, assignment]
        try:
            results = self._compiled(*arguments)
        finally:
            CompiledFxGraph.__call__, self._watched = original, True  # type: ignore[method-assign]
        if len(calls) == 1 and not torch._C._is_any_autocast_enabled():
            graph, given, plain, outputs = calls[0]
            if plain and [*map(id, given), None, *map(id, outputs)] == [*map(id, arguments), None, *map(id, results)]:
                self._direct = graph.current_callable
        return results


def call_if_compiled(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Run a compiled form whose guards hold, or else the function itself. Nothing is compiled."""
    before = set_eval_frame(False)
    try:
        return function(*arguments)
    finally:
        set_eval_frame(before)


def forget_compiled(function: Callable[..., Any]) -> None:
    torch._dynamo.reset_code(function.__code__)


def keep_address(tensor: Tensor) -> None:
    """A CUDA graph may change a tensor in place only if it is known to stay where it is."""
    torch._dynamo.mark_static_address(tensor, guard=False)
