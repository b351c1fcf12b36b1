"""Of the ways to shard a model, only FSDP2 over all ranks fits ranks that each take other samples."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from treadle._torch import eager
from treadle.errors import UsageError
from treadle.runs.weights import is_sharded


def refuse_unless_fsdp(modules: Mapping[str, nn.Module], parameters: Mapping[str, Tensor] | None = None) -> None:
    """`parameters` may add some that are in no module."""
    import torch.distributed as dist
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import Replicate, Shard

    if dist.get_world_size() == 1:
        return
    parts = [part for module in modules.values() for part in module.modules()]
    inside = {part for unit in parts if isinstance(unit, FSDPModule) for part in unit.modules()}
    owners = [
        part for part in parts if (part in inside or eager.is_in_fsdp(part)) and not eager.is_tensor_parallel(part)
    ]
    managed = {parameter for part in owners for parameter in part.parameters(recurse=False)}
    named: dict[str, Any] = {key: p for name, module in modules.items() for key, p in module.named_parameters(name)}
    named.update(parameters or {})
    for name, tensor in named.items():
        if not is_sharded(tensor):
            continue
        *outer, inner = map(type, tensor.placements)
        if tensor not in managed or outer not in ([], [Replicate]) or inner not in (Shard, Replicate):
            raise UsageError(
                f"{name} is sharded by tensor parallelism, or otherwise than by fully_shard. That needs the same "
                "batch on several ranks, and Treadle gives each rank other samples: use fully_shard alone"
            )
        if (size := tensor.device_mesh.size()) != dist.get_world_size():
            raise UsageError(
                f"{name} is sharded over {size} of the {dist.get_world_size()} ranks, so the others' gradients would "
                "not reach it, as under tensor or pipeline parallelism: give fully_shard a mesh of all ranks"
            )
