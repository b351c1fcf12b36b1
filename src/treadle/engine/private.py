"""The private names of torch that the engine uses. The compiler's are in `compiler`, `generating` and `loops`."""

# mypy: disable-error-code="attr-defined"
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as optimizer_module
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

add_each, lerp_each, norm_each = torch._foreach_add_, torch._foreach_lerp_, torch._foreach_norm
scale_each, scaled_each = torch._foreach_mul_, torch._foreach_mul
fused_adam, fused_adamw, fused_sgd = torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_
flag_non_finite = torch._amp_foreach_non_finite_check_and_unscale_
# Fused and generated kernels leave this out. Autograd needs it to refuse a stale graph, and the data to see an edit.
note_changed = torch._C._increment_version
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
set_deterministic = torch._C._set_deterministic_algorithms  # the public one imports the whole compiler
profiler_is_on = torch.autograd._profiler_enabled
AUTOGRAD_ENGINE = (torch.autograd.Variable, "_execution_engine")  # every backward pass looks it up there
HARMLESS_WRAPPER = "_wrapped_by_lr_sched"  # marks a wrapper of `optimizer.step` that need not be called

_BEFORE_GRADIENT, _AFTER_GRADIENT = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")


def cpu_has_bf16() -> bool:
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return bool(native and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def backward(objective: Tensor, weight: Tensor, inputs: Sequence[Tensor]) -> None:
    """`objective.backward(weight, inputs=inputs)` without its checks, which take as long as a small layer."""
    torch.autograd.Variable._execution_engine.run_backward(
        (objective,), (weight,), False, False, tuple(inputs), True, True
    )


def has_gradient_hooks(parameters: Sequence[Tensor]) -> bool:
    return any(map(_BEFORE_GRADIENT, parameters)) or any(map(_AFTER_GRADIENT, parameters))


def may_replace_gradients(parameters: Sequence[Tensor]) -> bool:
    """Autograd lays a gradient out like its parameter, but a hook that runs after that need not."""
    return any(map(_AFTER_GRADIENT, parameters))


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


@contextmanager
def hooks_lent(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """A wrapper, as Lookahead is, often skips the constructor that gives `step` its hooks."""
    added: dict[str, Any] = {}
    if not hasattr(optimizer, "_optimizer_step_pre_hooks"):
        step = MethodType(optimizer.profile_hook_step(type(optimizer).step), optimizer)
        added = {"_optimizer_step_pre_hooks": OrderedDict(), "_optimizer_step_post_hooks": OrderedDict(), "step": step}
    vars(optimizer).update(added)
    yield
    for name in added:
        delattr(optimizer, name)


@contextmanager
def step_replaced(optimizer: torch.optim.Optimizer, function: Callable[..., Any]) -> Iterator[None]:
    """`function` is called in its place, with the real one and then its arguments."""
    own, step = vars(optimizer).get("step"), partial(function, optimizer.step)
    setattr(step, HARMLESS_WRAPPER, True)
    vars(optimizer)["step"] = step
    yield
    if vars(optimizer).get("step") is step:
        del optimizer.step
        vars(optimizer).update({"step": own} if own else {})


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
