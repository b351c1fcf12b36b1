"""Loading a state dict in time that grows with its size. Torch's method searches all of it for each child."""

from collections import defaultdict
from typing import Any

from torch import nn

MANY_CHILDREN = 100


def load_state_dict(module: nn.Module, weights: dict[str, Any]) -> None:
    """As `module.load_state_dict(weights)`, which does the work unless some container is long."""
    parts = list(module.modules())
    hooks = [getattr(part, "_load_state_dict_post_hooks", None) for part in parts]
    is_known = None not in hooks and hasattr(module, "_load_from_state_dict") and hasattr(module, "_modules")
    is_stock = getattr(module.load_state_dict, "__func__", None) is nn.Module.load_state_dict
    if not (is_known and is_stock) or any(hooks) or max(len(part._modules) for part in parts) < MANY_CHILDREN:
        module.load_state_dict(weights)
        return
    versions, faults = getattr(weights, "_metadata", {}), ([], [], [])  # type: ignore[var-annotated]

    def load(part: nn.Module, own: dict[str, Any], prefix: str) -> None:
        part._load_from_state_dict(own, prefix, versions.get(prefix[:-1], {}), True, *faults)
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in own.items():
            by_child[key.removeprefix(prefix).partition(".")[0]][key] = value
        for name, child in part._modules.items():
            if child is not None:
                load(child, by_child[name], f"{prefix}{name}.")

    load(module, dict(weights), "")
    if any(faults):
        module.load_state_dict(weights)  # for its error
