"""No state that has stopped being finite reaches a checkpoint."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.engine.state import State
from treadle.engine.state_io import everything
from treadle.runs.subclasses import is_wrapper, unwrapped
from treadle.runs.weights import has_values


def count_non_finite(state: State) -> dict[str, int]:
    """By name. Only NaN counts where infinities are in ordinary use: in caches, arrays and the user's own objects."""
    parts = state.of_type(object)
    inside = {
        key: value
        for name, part in parts.items()
        if hasattr(part, "state_dict") and not isinstance(part, nn.Module | Optimizer | type)
        for key, value in everything(part.state_dict(), name, 1)
    }
    found = inside | parts | state.parameters() | state.named_buffers()
    arrays = {name: each for name, each in found.items() if isinstance(each, np.ndarray) and each.dtype.kind in "fc"}
    for name, optimizer in state.optimizers.items():
        for index, own in enumerate(optimizer.state.values()):
            found |= {f"{name}.{index}.{key}": value for key, value in own.items()} if isinstance(own, dict) else {}
    for name in [name for name, each in found.items() if isinstance(each, Tensor) and is_wrapper(each)]:
        inner = filter(_holds_floats, unwrapped(found.pop(name)))
        found |= {name + "'" * index: each for index, each in enumerate(inner)}
    local = {name: _elements(each) for name, each in found.items() if _holds_floats(each)}
    suspects = []
    for device in {tensor.device for tensor in local.values()}:
        sums = {name: tensor.sum().abs() for name, tensor in local.items() if tensor.device == device}
        finite = torch.stack([*sums.values()]).isfinite().tolist()  # far cheaper than testing each element
        suspects += [name for name, is_finite in zip(sums, finite, strict=True) if not is_finite]
    lenient = {*inside, *state.reshaped(), *map(".".join, state.unlisted_buffers())} if suspects else ()
    bad = {name: int((local[name].isnan() if name in lenient else ~local[name].isfinite()).sum()) for name in suspects}
    return bad | {name: int(np.isnan(array).sum()) for name, array in arrays.items()}


def _holds_floats(value: Any) -> bool:
    if not (isinstance(value, Tensor) and has_values(value)) or value.layout not in (torch.strided, torch.sparse_coo):
        return False
    return value.dtype.itemsize > 1 and (value.is_floating_point() or value.is_complex())


def _elements(tensor: Any) -> Tensor:
    tensor = tensor.detach()
    return tensor.coalesce().values() if tensor.is_sparse else tensor
