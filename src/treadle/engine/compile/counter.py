"""How much work a pass is."""

from contextlib import suppress
from typing import Any

import torch

from treadle._torch.dispatch import TorchDispatchMode, flop_registry
from treadle.trees import tensors_in


class OpCounter(TorchDispatchMode):
    """Counts the work of whatever runs inside it."""

    supports_higher_order_operators = True

    def __enter__(self) -> Any:
        self.operators = self.flops = self.bytes = 0
        return super().__enter__()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        self.operators += 1
        if formula := flop_registry.get(getattr(operator, "overloadpacket", None)):
            with suppress(Exception):  # an estimate must not end a run, as a formula's failure on nested tensors would
                self.flops += formula(*args, **(kwargs or {}), out_val=result)
        elif not getattr(operator, "is_view", False):
            tensors = tensors_in([args, result])
            self.bytes += sum(each.nbytes for each in tensors if each.layout == torch.strided and not each.is_nested)
        return result
