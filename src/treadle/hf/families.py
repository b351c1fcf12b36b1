"""What is known of each architecture. Every entry is tested against the padded batch."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import transformers
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from treadle._torch import eager


class Family(NamedTuple):
    """In each, padding on the right changes nothing at the real positions."""

    kind: Literal["decoder", "encoder", "seq2seq"]
    packs: bool = False
    """Whether tokens meet only in attention, which takes a 4D mask, and know their place only by `position_ids`."""
    counts_positions: bool = False
    """Whether positions count the tokens that are not padding, as RoBERTa's do."""


_NAMES = {
    Family("decoder", packs=True): "cohere gemma gemma3_text gpt2 gpt_neox granite llama mistral mixtral olmo2 "
    "phi phi3 qwen2 qwen3 qwen3_moe smollm3 starcoder2",
    Family("decoder"): "bloom falcon falcon_mamba gemma2 gptj jamba lfm2 mamba mamba2 opt",
    Family("encoder", packs=True): "bert distilbert electra",
    Family("encoder", packs=True, counts_positions=True): "roberta xlm-roberta",
    Family("encoder"): "albert deberta-v2 modernbert mpnet",
    Family("seq2seq"): "bart mbart mt5 pegasus t5",
}
FAMILIES = {name: family for family, names in _NAMES.items() for name in names.split()}
CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification")
HEADS = {
    "decoder": ("ForCausalLM", "LMHeadModel", *CLASSIFIERS),
    "encoder": ("ForMaskedLM", *CLASSIFIERS),
    "seq2seq": ("ForConditionalGeneration",),
}
KEYS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "labels"}
KEYS |= {"decoder_input_ids", "decoder_attention_mask"}
WHOLE_BATCH_OUTPUTS = ("output_router_logits", "output_hidden_states", "output_attentions")
LIBRARIES = ("torch.nn.modules.", "transformers.", "peft.")
IS_KNOWN_VERSION = (5, 27) <= tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < (6, 0)


def unwrapped(model: Any) -> Any:
    """The Transformers model, which PEFT may have wrapped. None for anything else."""
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    return inner if IS_KNOWN_VERSION and isinstance(inner, transformers.PreTrainedModel) else None


def family_of(model: Any, inner: Any, batch: Mapping[str, Any]) -> Family | None:
    """None unless this model, as it is configured, can do without this batch's padding."""
    config = inner.config
    family = FAMILIES.get(config.model_type)
    if family is None or not type(inner).__name__.endswith(HEADS[family.kind]):
        return None
    if not (batch.keys() <= KEYS and all(type(value) is Tensor for value in batch.values())):
        return None
    if not config.return_dict or any(getattr(config, name, False) for name in WHOLE_BATCH_OUTPUTS):
        return None
    if getattr(config, "chunk_size_feed_forward", 0):  # the width must be a multiple of it
        return None
    if re.search("dynamic|longrope", str(getattr(config, "rope_parameters", ""))):  # these follow the batch's width
        return None
    return family if all(map(_treats_tokens_alike, getattr(model, "peft_config", {}).values())) else None


def _treats_tokens_alike(adapter: Any) -> bool:
    by_position = getattr(adapter, "alora_invocation_tokens", None) or getattr(adapter, "arrow_config", None)
    return adapter.peft_type in ("LORA", "IA3") and not by_position


def can_pack(family: Family, config: Any, longest: int) -> bool:
    """Whether attention is torch's own, and each token sees its whole sample, or in a decoder all before it."""
    if not family.packs or getattr(config, "_attn_implementation", None) != "sdpa":
        return False
    if not _is_library_code(ALL_ATTENTION_FUNCTIONS["sdpa"]):
        return False
    if longest > (getattr(config, "sliding_window", None) or longest):
        return False
    if family.kind == "encoder":
        return not getattr(config, "is_decoder", False)
    return getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)


def is_unmodified(model: nn.Module) -> bool:
    """Whether only the libraries' code runs. Anyone else's might read padding, or expect the batch's shape."""
    modules: list[Any] = list(model.modules())
    kinds: set[Any] = set(map(type, modules))
    code = [*kinds, *(kind.forward for kind in kinds)]
    for module in modules:
        code += eager.module_hooks(module)
        if "forward" in (own := vars(module)):
            return False
        if "_loss_function" in own:
            code.append(own["_loss_function"])
    return all(map(_is_library_code, code))


def _is_library_code(code: Any) -> bool:
    return (getattr(code, "__module__", None) or "").startswith(LIBRARIES)
