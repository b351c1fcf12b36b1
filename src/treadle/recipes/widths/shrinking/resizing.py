"""Changes the sizes of a model's tensors, and the attributes that state them."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import Run, UsageError
from treadle.recipes.widths.shrinking.calls import Call, Intercepted
from treadle.recipes.widths.shrinking.graph import Graph

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
COUNTS = ("num_features", "num_channels", "num_parameters")


def remove(model: nn.Module, graph: Graph, units: np.ndarray) -> None:
    tensors = model.state_dict()
    narrower: dict[str, Tensor] = {}
    for (name, axis), each in graph.axes.items():
        if (gone := np.isin(each, units)).any():
            tensor = narrower.get(name, tensors[name])
            narrower[name] = tensor.index_select(axis, torch.as_tensor(np.flatnonzero(~gone), device=tensor.device))
    _replace(model, narrower)


def copy_of(model: nn.Module) -> nn.Module:
    """A result that the model holds, as the old `weight_norm` does, is copied without its graph."""

    def detached(call: Call) -> Any:
        return call.input.detach().clone() if call.name == "deepcopy" and not call.input.is_leaf else call.run()

    try:
        with Intercepted(detached):
            return copy.deepcopy(model)
    except Exception as error:  # whatever the model holds may refuse
        raise UsageError(f"shrinking works on a copy, and copy.deepcopy fails on the model: {error}") from error


def with_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> nn.Module:
    """A copy with the sizes and the weights of a narrower one."""
    model = copy_of(model)
    tensors = model.state_dict()
    for name in sorted(tensors.keys() | weights.keys()):
        own, new = tensors.get(name), weights.get(name)
        if own is None or new is None or own.ndim != new.ndim or any(map(int.__gt__, new.shape, own.shape)):
            raise UsageError(f"{source} was not shrunk from a model like this one: {name} does not fit")
    _replace(model, {name: weight.to(tensors[name], copy=True) for name, weight in weights.items()})
    return model


def from_run(run: Run, model: nn.Module, checkpoint: str | int, raw: bool) -> nn.Module:
    return with_weights(model, run.weights(checkpoint, raw=raw), str(run.path)).eval()


def _replace(model: nn.Module, new: Mapping[str, Tensor]) -> None:
    before = {module: tensor.shape for module in model.modules() if (tensor := _sized_by(module)) is not None}
    tensors = model.state_dict(keep_vars=True)
    for name, tensor in new.items():
        tensors[name].data = tensor  # the same object, so that tied weights stay tied
    for module, shape in before.items():
        if (weight := _sized_by(module)) is not None and weight.shape != shape:
            _restate(module, shape, weight.shape)


def _sized_by(module: nn.Module) -> Tensor | None:
    own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    return own.get("weight", own.get("running_mean"))


def _restate(module: nn.Module, old: torch.Size, new: torch.Size) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = new
    elif isinstance(module, CONVOLUTIONS):
        if 1 < module.groups == module.in_channels:
            module.groups = module.groups * new[0] // old[0]
        sides = (new[0], new[1] * module.groups)
        module.in_channels, module.out_channels = sides if module.transposed else reversed(sides)
    elif hasattr(module, "normalized_shape"):
        module.normalized_shape = tuple(new)  # type: ignore[assignment]
    else:
        for name in COUNTS:
            if getattr(module, name, None) == old[0]:
                setattr(module, name, new[0])
