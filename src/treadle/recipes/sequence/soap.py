"""One-sided SOAP (Vyas and others, 2024): AdamW in the eigenbasis of each matrix's input side.

A recurrent layer's inputs are strongly correlated, so AdamW's updates crowd into a few directions. Here they do not.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WIDEST = 1024
"""A matrix with more columns is taken in blocks, since the time to find a basis grows with the cube of their number."""
BASIS_EVERY, COVARIANCE_EVERY, COVARIANCE_DECAY = 20, 2, 0.95
EPS = 1e-8


class Soap(torch.optim.Optimizer):
    """Parameters that are not matrices take AdamW's step."""

    dtype: torch.dtype | None = None
    """Of the products in each step. By default the parameters' own."""

    def __init__(self, params: Iterable[Any], lr: float, betas: tuple[float, float], weight_decay: float = 0) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._move(weight, weight.grad, group)

    def _move(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2), is_matrix = self.state[weight], group["betas"], weight.ndim == 2
        if is_matrix:
            gradient = _in_blocks(gradient.to(self.dtype or weight.dtype))
        if not state:
            state.update(step=0, mean=weight.new_zeros(gradient.shape), square=weight.new_zeros(gradient.shape))
        step = state["step"] = state["step"] + 1
        if is_matrix:
            _follow(state, gradient)
            basis = state["basis"].to(gradient.dtype)
            gradient = (gradient @ basis).to(weight.dtype)
        state["mean"].lerp_(gradient, 1 - beta1)
        state["square"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        bias = (1 - beta2**step) ** 0.5
        update = state["mean"] / state["square"].sqrt().add_(EPS * bias)
        if is_matrix:
            update = (update.to(basis.dtype) @ basis.mT).transpose(0, 1).flatten(1)[:, : weight.shape[1]]
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update, alpha=group["lr"] * bias / (1 - beta1**step))


def _in_blocks(matrix: Tensor) -> Tensor:
    """As (blocks, rows, columns), padded with zeros."""
    blocks = -(-matrix.shape[1] // WIDEST)
    if missing := -matrix.shape[1] % blocks:
        matrix = F.pad(matrix, (0, missing))
    return matrix.unflatten(1, (blocks, -1)).transpose(0, 1)


def _follow(state: dict[str, Any], gradient: Tensor) -> None:
    """Keeps the covariance of the gradient's rows, and now and then turns the moments to its eigenbasis."""
    step, mean = state["step"], state["mean"]
    if step == 1:
        state["covariance"] = (gradient.mT @ gradient).to(mean.dtype)
    elif step % COVARIANCE_EVERY == 0:
        state["covariance"].lerp_((gradient.mT @ gradient).to(mean.dtype), 1 - COVARIANCE_DECAY)
    if step % BASIS_EVERY and step not in (1, 2, 4, 8):  # it turns fastest at first
        return
    # Not every device has eigh, and in fp32 it can fail on many equal eigenvalues.
    basis = torch.linalg.eigh(state["covariance"].cpu().double().nan_to_num_(0, 0, 0))[1].to(mean).contiguous()
    if step > 1:
        turn = state["basis"].mT @ basis
        state["mean"], state["square"] = mean @ turn, state["square"] @ turn.square()
    state["basis"] = basis
