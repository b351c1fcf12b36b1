"""A Transformers model's own loss, without the work on padding and on logits that have no label."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import UsageError, needs_extra

with needs_extra("hf"):
    from treadle.hf import cpu, families, layers, logits, padding

__all__ = ["forward", "loss"]

# Below these sizes a step's time goes to launching its operators, and any more of those would only slow it.
LEAST_LOGITS = {"cpu": 2**18, "cuda": 2**26}
LEAST_LAYER = {"cpu": 0, "cuda": 2**30}  # positions times the hidden size squared


def loss(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """The value and the gradients of `model(**batch).loss`. The engine weighs it by its count of labels."""
    found = getattr(_call(model, batch, keep_logits=False), "loss", None)
    if not isinstance(found, Tensor):
        raise UsageError(
            f"{type(model).__name__} returned no loss for a batch of {list(batch)}: the batch needs labels, and the "
            "model a head and return_dict=True, as AutoModelForCausalLM gives"
        )
    return found


def forward(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    """As `model(**batch)`, with `loss` and all the `logits`. Those at padding mean nothing."""
    return _call(model, batch, keep_logits=True)


def _call(model: nn.Module, batch: Mapping[str, Any], keep_logits: bool) -> Any:
    if not isinstance(batch, Mapping):
        raise UsageError(
            f"the batch must be a dict of the model's arguments, as a collator gives, not a {type(batch).__name__}"
        )
    inner, ids = families.unwrapped(model), batch.get("input_ids")
    if inner is None or not isinstance(ids, Tensor) or ids.device.type not in LEAST_LAYER:
        return model(**batch)
    config, device = inner.config.get_text_config(), ids.device.type
    skips_padding = ids.numel() * getattr(config, "hidden_size", 0) ** 2 >= LEAST_LAYER[device]
    labels = batch.get("labels")
    positions = labels.numel() if isinstance(labels, Tensor) and labels.ndim == 2 and not keep_logits else 0
    skips_logits = positions * getattr(config, "vocab_size", 0) >= LEAST_LOGITS[device]
    if not (skips_padding or skips_logits):
        return model(**batch)
    return _call_with_hooks(model, inner, batch, skips_padding, skips_logits)


@torch.compiler.disable(reason="treadle.hf gives each batch shapes of its own")
def _call_with_hooks(model: Any, inner: Any, batch: Mapping[str, Any], skips_padding: bool, skips_logits: bool) -> Any:
    """The model's own code runs from end to end, so its pooling, scaling and loss are never rewritten here."""
    family = families.family_of(model, inner, batch) if skips_padding else None
    hooks = padding.hooks(inner, family, batch) if family else []
    hooks += logits.hooks(inner, batch["labels"]) if skips_logits else []
    faster_kernels = family is not None and cpu.suits(inner, batch["input_ids"], bool(hooks))
    hooks += layers.gelu_hooks(inner) if faster_kernels else []
    if not (hooks or faster_kernels) or not families.is_unmodified(model):
        return model(**batch)
    with ExitStack() as exits:
        for register in hooks:
            exits.enter_context(register())
        if faster_kernels:
            exits.enter_context(cpu.Kernels())
        return model(**batch)
