"""The private names that eager training uses. On a torch that lacks one, `COMPLETE` is false and runs are plain."""

# mypy: disable-error-code="attr-defined"
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module

GRAIN_SIZE = 32768  # ATen's kernels leave up to this many elements to one thread
MISSING: list[str] = []


def _find(name: str, fallback: Any = None, owner: Any = torch) -> Any:
    try:
        return attrgetter(name)(owner)
    except AttributeError:
        MISSING.append(name)
        return fallback


def _one_by_one(method: Callable[..., Any]) -> Callable[..., list[Any]]:
    def foreach(tensors: list[Tensor], *others: Any) -> list[Any]:
        columns = [other if isinstance(other, list) else [other] * len(tensors) for other in others]
        return list(map(method, tensors, *columns))

    return foreach


def _split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(map(Tensor.view_as, flat.split([each.numel() for each in tensors]), tensors))


foreach_add_ = _find("_foreach_add_", _one_by_one(Tensor.add_))
foreach_lerp_ = _find("_foreach_lerp_", _one_by_one(Tensor.lerp_))
foreach_mul_ = _find("_foreach_mul_", _one_by_one(Tensor.mul_))
foreach_norm = _find("_foreach_norm", _one_by_one(torch.linalg.vector_norm))
fused_adam_, fused_adamw_, fused_sgd_ = map(_find, ("_fused_adam_", "_fused_adamw_", "_fused_sgd_"))
non_finite_check_and_unscale_ = _find("_amp_foreach_non_finite_check_and_unscale_")
flatten = _find("_utils._flatten_dense_tensors", lambda tensors: torch.cat([each.reshape(-1) for each in tensors]))
unflatten = _find("_utils._unflatten_dense_tensors", _split_like)
# The public forms of these two check their arguments, or import the whole compiler.
increment_version = _find("_C._increment_version", torch.autograd.graph.increment_version)
set_deterministic = _find("_C._set_deterministic_algorithms", torch.use_deterministic_algorithms)
profiler_enabled = _find("autograd._profiler_enabled", lambda: False)
current_function_mode = _find("overrides._get_current_function_mode", lambda: None)
_find("autograd.Variable._execution_engine.run_backward")
for _name in ("_backward_hooks", "_post_accumulate_grad_hooks", "_version"):
    _find(_name, owner=Tensor)
for _name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
    _find(_name, owner=optimizer_module)
COMPLETE = not MISSING

_GRAD_HOOKS, _POST_ACCUMULATE_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
_MODULE_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def hooks_of(module: nn.Module) -> list[Any]:
    """Those on the module, and on its own parameters' gradients."""
    tables = [getattr(parameter, "_backward_hooks", None) or {} for parameter in module.parameters(recurse=False)]
    return [hook for hook in chain(module_hooks(module), *(table.values() for table in tables)) if hook is not None]


def cpu_has_bf16() -> bool:
    try:
        native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return bool(native and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    except AttributeError:
        return False


def has_float64(device: torch.device) -> bool:
    backend = torch.get_device_module(device)
    properties = backend.get_device_properties(device) if hasattr(backend, "get_device_properties") else None
    return getattr(properties, "has_fp64", device.type != "mps")


def run_backward(objective: Tensor, gradient: Tensor, inputs: Sequence[Tensor]) -> None:
    """`objective.backward(gradient, inputs=inputs)` without its checks, which take as long as a small layer."""
    torch.autograd.Variable._execution_engine.run_backward(
        (objective,), (gradient,), False, False, tuple(inputs), allow_unreachable=True, accumulate_grad=True
    )


def nll_denominator(node: Any) -> Tensor | None:
    """What the mean of `nll_loss` or `cross_entropy` was divided by, if this autograd node is of one."""
    saved = getattr(node, "_raw_saved_total_weight", None)
    if saved is None or getattr(saved, "data", True) is None:  # another node, or a backward pass has freed its tensors
        return None
    try:
        return node._saved_total_weight if node._saved_reduction == 1 else None
    except (AttributeError, RuntimeError):
        return None


def has_gradient_hooks(parameters: Sequence[Tensor]) -> bool:
    return any(map(_GRAD_HOOKS, parameters)) or has_post_accumulate_hooks(parameters)


def has_post_accumulate_hooks(parameters: Sequence[Tensor]) -> bool:
    return any(map(_POST_ACCUMULATE_HOOKS, parameters))


def has_hooks(module: nn.Module) -> bool:
    for name in _MODULE_HOOKS:
        if getattr(module, f"_{name}", True) or getattr(nn.modules.module, f"_global_{name}", True):
            return True
    return False


def module_hooks(module: nn.Module) -> list[Any]:
    """Its own hooks. None stands for what else may run around `forward`, as after `module.compile()`."""
    own, unknown = vars(module), {0: None}
    hooks = [hook for name in _MODULE_HOOKS for hook in own.get(f"_{name}", unknown).values()]
    return [*hooks, None] if own.get("_compiled_call_impl") else hooks


def step_is_watched(optimizer: Optimizer) -> bool:
    """Whether anything but the engine's own hook and torch's schedulers expects `step` to be called."""
    replaced = vars(optimizer).get("step")
    return bool(
        len(getattr(optimizer, "_optimizer_step_pre_hooks", "unknown")) > 1
        or len(getattr(optimizer, "_optimizer_step_post_hooks", "unknown")) > 1
        or optimizer_module._global_optimizer_pre_hooks
        or optimizer_module._global_optimizer_post_hooks
        or (replaced and not hasattr(replaced, "_wrapped_by_lr_sched"))
    )


def tell_scheduler_of_step(optimizer: Optimizer) -> None:
    """It would warn that the optimizer never steps, where the fused kernel is called in place of `step`."""
    if hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        optimizer._opt_called = True


@contextmanager
def step_hooks_enabled(optimizer: Optimizer) -> Iterator[None]:
    """A wrapper, as Lookahead is, often skips the constructor that gives `step` its hooks."""
    added: dict[str, Any] = {}
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        step = MethodType(optimizer.profile_hook_step(type(optimizer).step), optimizer)
        added = {"_optimizer_step_pre_hooks": OrderedDict(), "_optimizer_step_post_hooks": OrderedDict(), "step": step}
    vars(optimizer).update(added)
    try:
        yield
    finally:
        for name in added:
            delattr(optimizer, name)


def chained_schedulers(scheduler: Any) -> list[Any]:
    """Those inside a SequentialLR or ChainedScheduler, or inside its state dict."""
    return list((scheduler if isinstance(scheduler, dict) else vars(scheduler)).get("_schedulers", ()))


def version(tensor: Tensor) -> int:
    """It grows whenever the tensor is changed in place."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def is_view(tensor: Tensor) -> bool:
    return getattr(tensor, "_base", True) is not None


def uncompiled(module: Any) -> Any:
    """The module inside what `torch.compile` returns."""
    return getattr(module, "_orig_mod", module)


def uncompiled_key(key: str) -> str:
    """A state dict's key, as it would be had no submodule been given to `torch.compile`."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def broadcast_coalesced(tensors: list[Tensor]) -> None:
    dist = torch.distributed
    if hasattr(dist, "_broadcast_coalesced"):
        return dist._broadcast_coalesced(dist.group.WORLD, tensors, 1 << 28, 0)  # type: ignore[arg-type]
    for tensor in tensors:
        dist.broadcast(tensor, 0)


def buffers_in(modules: Iterable[nn.Module]) -> list[Tensor]:
    """As `buffers` gives them, in another order and several times faster."""
    parts = dict.fromkeys(modules)
    if not all(hasattr(part, "_buffers") and hasattr(part, "_modules") for part in parts):
        return [buffer for part in parts for buffer in part.buffers()]
    found, waiting = {}, [*parts]
    for part in waiting:
        for buffer in part._buffers.values():
            found[id(buffer)] = buffer
        for child in part._modules.values():
            if child is not None and child not in parts:
                parts[child] = None
                waiting.append(child)
    return [buffer for buffer in found.values() if buffer is not None]


def is_in_fsdp(module: nn.Module) -> bool:
    """Whether `fully_shard` has taken it, by itself or as a part of another."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_tensor_parallel(module: nn.Module) -> bool:
    """Whether `parallelize_module` or `distribute_module` has taken it."""
    return getattr(module, "_distribute_module_applied", False)


def default_store() -> Any:
    get = getattr(torch.distributed.distributed_c10d, "_get_default_store", None)
    return get() if get else None


ATTENTION_BACKWARD = [
    f"aten::{name}"
    for name in ("_scaled_dot_product_flash_attention_backward", "_scaled_dot_product_efficient_attention_backward")
    if hasattr(torch.ops.aten, name)
]
