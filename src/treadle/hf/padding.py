"""Hooks that keep padding from a model's stack of layers, and give its output the padded shape again."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.hf.attention import PackedMask
from treadle.hf.families import Family, can_pack
from treadle.hf.groups import by_length
from treadle.hf.layers import first_token_hooks

IGNORED = -100
MOST_REAL = 0.95  # with a greater share of real tokens there is too little to gain
PASS_OVERHEAD = {"cpu": 64, "cuda": 2048}
"""What one more pass through the layers costs, in tokens: it casts each weight and adds to each gradient again."""
PASS_LAUNCHES = {"cpu": 0, "cuda": 2**32}
"""And what launching its operators costs, in tokens times the hidden size squared."""
BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
BY_SOURCE_TOKEN = ("encoder_hidden_states", "encoder_attention_mask")


def hooks(model: Any, family: Family, batch: Mapping[str, Tensor]) -> list[Any]:
    """Functions that each register one."""
    found = []
    for way in _ways(model, family, batch):
        found.append(partial(way.module.register_forward_pre_hook, way.before, with_kwargs=True))
        found.append(partial(way.module.register_forward_hook, way.after))
        reads_first = family.kind == "encoder" and type(model).__name__.endswith("ForSequenceClassification")
        if reads_first and isinstance(way, Pack) and not model.is_activation_checkpointing:
            found += first_token_hooks(way.module, way.lengths)
    return found


def _ways(model: Any, family: Family, batch: Mapping[str, Tensor]) -> list[Any]:
    """None unless the loss reads real positions alone. It waits for the device once."""
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if mask is None or ids.ndim != 2 or mask.shape != ids.shape or not ids.numel():
        return []
    if any(batch[key].shape != ids.shape for key in BY_TOKEN if key in batch):
        return []
    if family.kind == "seq2seq":
        return _seq2seq_ways(model, mask, batch)
    if (read := _positions_read(model, family, batch)) is None:
        return []
    real, wrong = _on_host(mask == 1, (mask != 1) & ((mask != 0) | read))
    lengths, stack = real.sum(1).tolist(), getattr(model.base_model, "decoder", model.base_model)
    if wrong.any() or not min(lengths) or sum(lengths) > MOST_REAL * real.numel():
        return []
    if can_pack(family, model.config, real.shape[1] if not _is_right_padded(real) else max(lengths)):
        return [Pack(stack, family, real, ids.device)]
    return [Split(stack, lengths, None, ids.device)] if _is_right_padded(real) else []


def _positions_read(model: Any, family: Family, batch: Mapping[str, Tensor]) -> Tensor | None:
    """All those whose hidden state may reach the loss."""
    ids, labels, head = batch["input_ids"], batch.get("labels"), type(model).__name__
    if head.endswith("ForSequenceClassification"):
        first = F.pad(torch.ones_like(ids[:, :1], dtype=torch.bool), (0, ids.shape[1] - 1))
        if family.kind == "encoder":
            return first
        if (pad := model.config.pad_token_id) is None:
            return None
        return (ids != pad) | (first & (ids == pad).all(1, keepdim=True))  # it takes the last that is not padding
    if labels is None:
        return torch.zeros_like(ids, dtype=torch.bool)
    if labels.shape != ids.shape:
        return None
    is_causal = head.endswith(("ForCausalLM", "LMHeadModel"))
    return F.pad(labels[:, 1:] != IGNORED, (0, 1)) if is_causal else labels != IGNORED


def _seq2seq_ways(model: Any, mask: Tensor, batch: Mapping[str, Tensor]) -> list[Any]:
    labels = batch.get("labels")
    if labels is None or labels.ndim != 2 or len(labels) != len(mask) or not labels.numel():
        return []
    if any(batch[key].shape != labels.shape for key in batch if key.startswith("decoder_")):
        return []
    seen = batch.get("decoder_attention_mask", torch.ones_like(labels)) == 1
    real, padded, labelled, seen = _on_host(mask == 1, mask == 0, labels != IGNORED, seen)
    if not (_is_right_padded(real) and (real | padded).all() and _is_right_padded(seen)):
        return []
    sources = real.sum(1).tolist()
    targets = (labelled.flip(1).cumsum(1) > 0).sum(1).clamp(min=1).tolist()  # no label depends on what follows the last
    encoder = Split(model.get_encoder(), sources, None, mask.device)
    return [encoder, Split(model.get_decoder(), targets, sources, mask.device)]


def _on_host(*masks: Tensor) -> tuple[Tensor, ...]:
    return torch.cat(masks, 1).cpu().split([mask.shape[1] for mask in masks], 1)


def _is_right_padded(real: Tensor) -> bool:
    return bool(real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all())


def _keywords(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A head passes nothing but `input_ids` by position."""
    named = dict(zip(["input_ids"][: len(args)], args, strict=True)) | kwargs
    return named | {"use_cache": False} if "use_cache" in named else named


class Pack:
    """Lays the samples end to end in one row, each token with the position that it had."""

    def __init__(self, module: Any, family: Family, real: Tensor, device: torch.device) -> None:
        self.module, self._family, self._shape = module, family, real.shape
        self._places = real.flatten().nonzero()[:, 0].to(device, non_blocking=True)
        self.lengths = real.sum(1).tolist()
        self._mask = PackedMask.of(self.lengths, family.kind == "decoder", device)

    def before(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = _keywords(args, kwargs)
        if given.get("position_ids") is None:
            given["position_ids"] = self._positions(given["input_ids"])
        packed = {key: given[key].flatten()[self._places][None] for key in BY_TOKEN if given.get(key) is not None}
        return (), given | packed | {"attention_mask": self._mask}

    def _positions(self, ids: Tensor) -> Tensor:
        if not self._family.counts_positions:
            return torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        pad = self.module.config.pad_token_id
        return (ids != pad).cumsum(1) * (ids != pad) + pad

    def after(self, module: Any, args: Any, output: Any) -> Any:
        packed = output.last_hidden_state.squeeze(0)
        padded = packed.new_zeros(self._shape.numel(), packed.shape[1]).index_copy(0, self._places, packed)
        output.last_hidden_state = padded.unflatten(0, self._shape)
        if output.get("pooler_output") is not None:
            output.pooler_output = module.pooler(output.last_hidden_state)
        return output


class Split:
    """Runs the samples in groups of about the same length, each cut to its longest."""

    def __init__(self, module: Any, lengths: list[int], sources: list[int] | None, device: torch.device) -> None:
        """`sources` are the lengths of what a decoder attends to."""
        self.module, self._lengths, self._sources = module, lengths, sources
        overhead = max(PASS_OVERHEAD[device.type], PASS_LAUNCHES[device.type] / module.config.hidden_size**2)
        self._groups = by_length(lengths, float, overhead)
        order = torch.tensor([index for group in self._groups for index in group], device="cpu")
        self._order, self._back = (each.to(device, non_blocking=True) for each in (order, order.argsort()))
        self._calls: list[dict[str, Any]] = []
        self._width = 0

    def before(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given, sizes = _keywords(args, kwargs), [*map(len, self._groups)]
        self._width, self._calls = given["input_ids"].shape[1], [dict(given) for _ in sizes]
        for keys, lengths in (BY_TOKEN, self._lengths), (BY_SOURCE_TOKEN, self._sources or []):
            for key in (key for key in keys if given.get(key) is not None):
                parts = given[key].index_select(0, self._order).split(sizes)
                for call, group, part in zip(self._calls, self._groups, parts, strict=True):
                    call[key] = part[:, : max(lengths[index] for index in group)].contiguous()
        return (), self._calls[0]

    def after(self, module: Any, args: Any, output: Any) -> Any:
        outputs = [output, *(module.forward(**call) for call in self._calls[1:])]
        states = [each.last_hidden_state for each in outputs]
        padded = torch.cat([F.pad(each, (0, 0, 0, self._width - each.shape[1])) for each in states])
        output.last_hidden_state = padded.index_select(0, self._back)
        if output.get("pooler_output") is not None:
            output.pooler_output = torch.cat([each.pooler_output for each in outputs]).index_select(0, self._back)
        return output
