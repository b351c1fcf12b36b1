"""Telling weights apart, and putting saved ones into a module."""

from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from xxhash import xxh3_64

from treadle._torch.eager import uncompiled, uncompiled_key, version
from treadle._torch.loading import load_state_dict
from treadle.errors import UsageError
from treadle.runs.subclasses import unwrapped
from treadle.trees import gathered

MOST_NAMED = 5
WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def named_weights(module: Any) -> dict[str, Any]:
    """The state dict's own tensors, under keys that bear no trace of `torch.compile`."""
    return {uncompiled_key(key): value for key, value in module.state_dict(keep_vars=True).items()}


def has_values(value: Any) -> bool:
    """A lazy parameter has none yet, and an offloaded one's are kept elsewhere."""
    return not (is_lazy(value) or getattr(value, "is_meta", False))


def is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor: of no subclass, and neither sparse nor nested."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(WORDS.get(tensor.itemsize, torch.int64))


def digest(tensor: torch.Tensor) -> str:
    return xxh3_64(bits(tensor).cpu().contiguous().numpy().data).hexdigest()


def marks_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """What shows a change without a copy to the host. One through `.data` leaves the version alone, hence the sum."""
    return {
        key: [
            digest(each) if each.is_cpu else (version(each), bits(each).sum(dtype=torch.int64).item())
            for each in unwrapped(tensor)
        ]
        for key, tensor in tensors.items()
    }


def load_weights(module: Any, weights: dict[str, Any], origin: str, flexible: Container[str] | None = None) -> None:
    """Nothing is changed unless everything fits.

    Training may fill a buffer that was None, or resize it. So those in `flexible`, or else all, take the saved shape.
    One in `flexible` that the module lacks was registered during training, and is registered again.
    """
    module = uncompiled(module)
    own, resized = module.state_dict(), {}
    keys = {uncompiled_key(key): key for key in own}
    offloaded = {key: value for key, value in own.items() if getattr(value, "is_meta", False)}  # held elsewhere
    weights = offloaded | {keys.get(uncompiled_key(key), key): value for key, value in weights.items()}
    for key, saved in weights.items():
        if (flexible is None or key in flexible) and isinstance(saved, torch.Tensor) and not is_lazy(saved):
            with suppress(AttributeError):  # it is no buffer
                owner, _, name = key.rpartition(".")
                is_new = flexible is not None and not hasattr(module.get_submodule(owner), name)
                buffer = None if is_new else module.get_buffer(key)
                if buffer is None or (key in own and not is_lazy(buffer) and buffer.shape != saved.shape):
                    beside = next(chain(module.parameters(), module.buffers()), saved) if buffer is None else buffer
                    resized[key] = own[key] = saved.to(beside.device, copy=True)
    faults = [f"{key} is missing" for key in own if key not in weights]
    faults += [f"the module has no {key}" for key in weights if key not in own]
    faults += [
        f"{key} is {list(weights[key].shape)} there and {list(value.shape)} here"
        for key, value in own.items()
        if key in weights and isinstance(value, torch.Tensor) and not is_lazy(value)
        if not is_lazy(weights[key]) and value.shape != weights[key].shape
    ]
    if faults:
        more = f", and {len(faults) - MOST_NAMED} more" if len(faults) > MOST_NAMED else ""
        raise UsageError(f"the weights in {origin} do not fit the module: {'; '.join(faults[:MOST_NAMED])}{more}")
    for key, buffer in resized.items():
        owner, _, name = key.rpartition(".")
        part = module.get_submodule(owner)
        setattr(part, name, buffer) if hasattr(part, name) else part.register_buffer(name, buffer)
    own.update({key: sharded_like(value, weights[key]) for key, value in own.items()})  # `own` has the versions
    load_state_dict(module, own)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


@torch.no_grad()
def local(tensor: Any) -> Any:
    """What this rank holds of a tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def sharded_like(model: Any, saved: Any) -> Any:
    """A saved tensor, whole or sharded, as `model` is."""
    if not isinstance(saved, torch.Tensor) or is_lazy(model) or is_lazy(saved) or not isinstance(model, torch.Tensor):
        return saved
    if is_sharded(saved):
        if is_sharded(model) and (model.device_mesh, model.placements) == (saved.device_mesh, saved.placements):  # type: ignore[attr-defined]
            return saved.to(model.device)
        saved = gathered(saved)
    if not is_sharded(model) or saved.shape != model.shape:
        return saved
    from torch.distributed.tensor import distribute_tensor

    shard = distribute_tensor(saved, model.device_mesh, model.placements, src_data_rank=None)  # type: ignore[attr-defined]
    return shard.to(model.device, copy=True)  # a view would keep the whole alive
