"""The norm of gradients, and scaling them, whatever their types, layouts and devices."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from treadle._torch import eager
from treadle.runs.weights import is_sharded
from treadle.trees import gathered

is_sparse = attrgetter("is_sparse")


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def total_norm(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    if not gradients:
        return torch.zeros((), device=device)
    if device.type != "cpu" and all(gradient.is_cpu and not is_sharded(gradient) for gradient in gradients):
        device = gradients[0].device  # an optimizer of the host's need not wait for the run's device
    if torch.compiler.is_compiling():
        return torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
    kinds = {(type(gradient), gradient.dtype, gradient.layout, gradient.device) for gradient in gradients}
    if kinds == {(Tensor, torch.float32, torch.strided, gradients[0].device)}:  # one foreach kernel takes them all
        return torch.linalg.vector_norm(torch.stack(eager.foreach_norm(list(gradients)))).to(device)
    groups: dict[Any, list[Tensor]] = {}
    for gradient in gradients:
        dense = gradient if gradient.layout == torch.strided else gradient.to_sparse_coo().coalesce().values()
        dense = dense.float() if dense.dtype is torch.float16 else dense  # its norm would overflow
        groups.setdefault((is_sharded(dense), dense.dtype), []).append(dense)
    norms: list[Any] = [torch.nn.utils.get_total_norm(group) for group in groups.values()]
    norms = [gathered(norm).to(device) for norm in norms]
    return torch.linalg.vector_norm(torch.stack([norm if norm.itemsize > 2 else norm.float() for norm in norms]))


def clip_factor(norm: Tensor, most: float) -> Tensor:
    return (most / (norm + 1e-6)).clamp(max=1)


def scale_(gradients: list[Tensor], factor: Any) -> None:
    groups: dict[torch.device, list[Tensor]] = {}
    with torch.no_grad():
        for gradient in gradients:
            if gradient.layout != torch.strided:
                gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)
            else:
                local = gradient.to_local() if is_sharded(gradient) else gradient  # type: ignore[attr-defined]
                groups.setdefault(local.device, []).append(local)
        for device, group in groups.items():
            eager.foreach_mul_(group, factor.to(device) if isinstance(factor, Tensor) else factor)
