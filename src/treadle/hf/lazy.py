"""A tensor that is made only if the model does something with it that has no shortcut."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from treadle.trees import on_tensors, tensors_in

PROPERTIES = ("shape", "ndim", "dtype", "device", "requires_grad")  # profilers ask for the last, to hook the tensor
METADATA = {Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in PROPERTIES)}


class Lazy(Tensor):
    @classmethod
    def shaped(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> Self:
        """It takes the memory of one element."""
        return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(cls)

    def make(self) -> Tensor:
        """The ordinary tensor that this stands for."""
        raise NotImplementedError

    def shortcut(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The function's result, or NotImplemented."""
        raise NotImplementedError

    @cached_property
    def made(self) -> Tensor:
        return self.make()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        given = (args, kwargs or {})
        lazy = next(tensor for tensor in tensors_in(given) if isinstance(tensor, Lazy))
        # One that has been made may since have been changed in place.
        if "made" not in vars(lazy) and (result := lazy.shortcut(function, *given)) is not NotImplemented:
            return result
        args, kwargs = on_tensors(lambda tensor: tensor.made if isinstance(tensor, Lazy) else tensor, given)
        return function(*args, **kwargs)
