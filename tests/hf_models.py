"""Tiny Transformers models without dropout, and padded batches for them."""

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

VOCABULARY, PAD, WIDTH = 600, 1, 64
LENGTHS = [5, 64, 9, 3, 14, 5, 33, 7]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": PAD,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
WHERE_KNOWN = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "embedding_size": 64,
}
HALVES = {f"decoder_{name}": size for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 96}.items()}
HALVES |= {"encoder_ffn_dim": 96, "decoder_start_token_id": 2}
T5 = {"d_kv": 16, "d_ff": 96, "num_decoder_layers": 2, "decoder_start_token_id": PAD}
OWN = {
    "bart": HALVES,
    "mbart": HALVES,
    "pegasus": HALVES,
    "t5": T5,
    "mt5": T5,
    "distilbert": {"hidden_dim": 96},
    "deberta-v2": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]}
    | {"pooler_hidden_size": 64},
    "gemma2": {"final_logit_softcapping": 0.5},
    "gptj": {"rotary_dim": 8},
    "granite": {"logits_scaling": 0.25, "attention_multiplier": 0.3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "falcon_mamba": {"state_size": 4},
    "mamba2": {"num_heads": 8, "n_groups": 1, "state_size": 4, "chunk_size": 16},
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2, "classifier_pooling": "mean"},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
}
TASKS = {
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
}


def tiny(family, task="causal", dropout=0.0, **settings):
    kind = transformers.CONFIG_MAPPING[family]
    defaults = vars(kind())
    given = SIZES | {name: size for name, size in WHERE_KNOWN.items() if name in defaults}
    given |= {name: dropout for name in defaults if name.endswith(("dropout", "pdrop", "dropout_prob", "dropout_rate"))}
    given = {kind.attribute_map.get(name, name): value for name, value in given.items()}
    attention = {"attn_implementation": settings.pop("attention")} if "attention" in settings else {}
    torch.manual_seed(0)
    config = kind(**given | {"num_labels": 3} | OWN.get(family, {}) | settings)
    model = TASKS[task].from_config(config, **attention).train()
    with torch.no_grad():  # as they are made, the weights are so small that attention is nearly even
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = dropout
    return model


def padded(task="causal", lengths=LENGTHS, left=False, seed=0):
    """A language model's labels leave out the first two tokens, as they would a prompt."""
    generator = torch.Generator().manual_seed(seed)
    real = torch.arange(WIDTH) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if left else real
    ids, others = torch.randint(3, VOCABULARY, (2, *real.shape), generator=generator)
    labels = {
        "causal": ids.where(real & (real.cumsum(1) > 2), -100),
        "masked": others.where(real & (others % 3 == 0), -100),
        "seq2seq": others.where(real.roll(3, 0), -100),
        "sequence": others[:, 0] % 3,
        "token": (others % 3).where(real & (others % 5 > 0), -100),
    }
    return {"input_ids": ids.where(real, PAD), "attention_mask": real.long(), "labels": labels[task]}


def own_loss(model, batch):
    return model(**batch).loss


def outcome(function, model, batch, half=None, scale=1.0):
    """The loss, the gradients, and the arithmetic that they took."""
    model.zero_grad()
    with FlopCounterMode(display=False) as counter:
        with torch.autocast("cpu", half, enabled=half is not None):
            loss = function(model, batch)
        (loss * scale).backward()
    gradients = {name: each.grad / scale for name, each in model.named_parameters() if each.grad is not None}
    return loss.detach(), gradients, counter.get_total_flops()
