"""Hooks that save work inside a model's layers."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import NewGELUActivation


def gelu_hooks(model: Any) -> list[Any]:
    """GPT-2's GELU is written as eight operators, which keep four tensors for the backward pass. Torch's keeps one."""
    inputs: list[Tensor] = []

    def before(module: Any, args: Any) -> Tensor:
        inputs.append(args[0])
        return args[0].new_empty(0)

    def after(module: Any, args: Any, output: Tensor) -> Tensor:
        return F.gelu(inputs.pop(), approximate="tanh")

    modules = [module for module in model.modules() if type(module) is NewGELUActivation]
    hooks = [partial(module.register_forward_pre_hook, before) for module in modules]
    return hooks + [partial(module.register_forward_hook, after) for module in modules]


def first_token_hooks(stack: Any, lengths: list[int]) -> list[Any]:
    """A packed encoder's classifier reads each sample's first token, so the last feed-forward block needs no other."""
    if stack.config.model_type == "distilbert":
        first = last = stack.transformer.layer[-1].ffn
    else:
        first, last = stack.encoder.layer[-1].intermediate, stack.encoder.layer[-1].output.dense
    starts = torch.tensor([0, *lengths[:-1]], device="cpu").cumsum(0).to(stack.device, non_blocking=True)

    def before(module: Any, args: Any) -> Tensor:
        return args[0].index_select(1, starts)

    def after(module: Any, args: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, sum(lengths), output.shape[2]).index_copy(1, starts, output)

    return [partial(first.register_forward_pre_hook, before), partial(last.register_forward_hook, after)]
