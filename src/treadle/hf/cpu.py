"""Dropout, attention and the gradients of embeddings, where torch's own are slow on the CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

LEAST_ELEMENTS = 2**15  # of a layer's output. Below that, looking at each operator costs more than it saves
WIDE = 512
LONG = 384  # up to so many keys, attention is quicker in float32 than in bf16
LEVELS = 2**16


def suits(model: Any, ids: Tensor, skips_work: bool) -> bool:
    """In a narrow model the mode may cost a little more than it saves, which a batch without padding would show."""
    width = model.config.hidden_size
    if not ids.is_cpu or ids.numel() * width < LEAST_ELEMENTS or not (skips_work or width >= WIDE):
        return False
    return not model.is_activation_checkpointing  # a layer that is run again, outside the mode, must do the same


class Kernels(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._tables: dict[Tensor, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.dropout:
            function = dropout
        elif function is F.scaled_dot_product_attention and all(kind is Tensor for kind in types):
            function = attention
        elif function is F.embedding and _looks_up_few_rows(*args, **kwargs):
            ids, table = args
            if table not in self._tables:
                self._tables[table] = DenseGradient.apply(table)
            args, kwargs = (ids, self._tables[table]), kwargs | {"sparse": True}
        elif function is F.linear and len(args) > 1 and args[1] in self._tables:  # a head that is tied to the table
            args = (args[0], self._tables[args[1]], *args[2:])
        return function(*args, **kwargs)


def _looks_up_few_rows(ids: Tensor, table: Tensor, padding_idx: Any = None, norm_type: Any = 2, **options: Any) -> bool:
    is_trained = table.requires_grad and torch.is_grad_enabled() and type(table) is torch.nn.Parameter
    return is_trained and ids.numel() < len(table) and not any(options.values())


class DenseGradient(torch.autograd.Function):
    """The look-ups' sparse gradients meet here, and fill one table between them. Else each would fill its own."""

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        return table.view_as(table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.to_dense()


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Torch draws a number for each element. Here one serves four, and `p` is rounded to a multiple of 1/65536."""
    dropped = round(p * LEVELS)
    if inplace or not training or not 0 < dropped < LEVELS:
        return F.dropout(input, p, training, inplace)
    bits = torch.empty(-(-input.numel() // 4), dtype=torch.int64, device=input.device).random_(-(2**63), None)
    kept = bits.view(torch.int16)[: input.numel()].view(input.shape) >= dropped - LEVELS // 2
    return input * kept.view(torch.uint8) * (LEVELS / (LEVELS - dropped))


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `F.scaled_dot_product_attention`."""
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    if not dropout_p and key.shape[-2] > LONG:
        return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    dtype = value.dtype
    if torch.is_autocast_enabled("cpu") and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if attn_mask is not None and attn_mask.is_floating_point():
        attn_mask = attn_mask.to(wide)
    with torch.autocast("cpu", enabled=False):
        if not dropout_p or enable_gqa:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **options).to(dtype)
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            output = dropout((scores + ~attn_mask * torch.finfo(torch.float32).min).softmax(-1), dropout_p) @ value
            return (output * attn_mask.any(-1, keepdim=True)).to(dtype)  # torch gives 0 to a query that sees no key
        return (dropout((scores if attn_mask is None else scores + attn_mask).softmax(-1), dropout_p) @ value).to(dtype)
