"""`treadle.hf.loss` against the model's own loss on the padded batch."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hf_models import LENGTHS, PAD, WIDTH, outcome, own_loss, padded, tiny
from torch import nn

import treadle
from treadle.hf.attention import PackedMask
from treadle.hf.families import FAMILIES

TASKS = {"decoder": ["causal"], "encoder": ["masked", "sequence", "token"], "seq2seq": ["seq2seq"]}
CASES = [(name, task) for name, family in FAMILIES.items() for task in TASKS[family.kind]]
CASES += [(name, task) for name in ("gpt2", "llama", "qwen3", "bloom") for task in ("sequence", "token")]
CASES += [("opt", "sequence")]


def work(model, batch, half=None, scale=1.0, tolerance=2e-5):
    """Checks the loss and every gradient. Returns the share of the padded batch's arithmetic that was done."""
    loss, gradients, flops = outcome(treadle.hf.loss, model, batch, half, scale)
    expected, wanted, all_flops = outcome(own_loss, model, batch, half, scale)
    torch.testing.assert_close(loss, expected, rtol=tolerance, atol=0)
    assert not any(gradient.is_sparse for gradient in gradients.values())
    assert gradients.keys() == wanted.keys() != set()
    largest = max(gradient.norm() for gradient in wanted.values())
    for name, gradient in wanted.items():
        assert gradients[name].dtype == gradient.dtype
        assert (gradients[name] - gradient).norm() <= tolerance * (gradient.norm() + 0.01 * largest), name
    return flops / all_flops


@pytest.mark.parametrize(("family", "task"), CASES)
def test_every_listed_family_gives_the_same_gradients_for_less_work(family, task):
    assert work(tiny(family, task), padded(task)) < (0.4 if FAMILIES[family].packs else 0.55)


@pytest.mark.parametrize(("family", "task"), [case for case in CASES if case[1] != "token"])
def test_left_padding(family, task):
    share = work(tiny(family, task), padded(task, left=True))
    reads_padding = task == "sequence" and FAMILIES[family].kind == "encoder"
    assert share < 0.4 if FAMILIES[family].packs and not reads_padding else share > 0.55


def labelled_everywhere(batch):
    return batch | {"labels": batch["input_ids"]}


def labelled_from_the_start(batch):
    return batch | {"labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)}


def with_a_hole(batch):
    batch["attention_mask"][1, 10:20] = 0
    batch["labels"][1, 10:21] = -100
    return batch


def with_an_empty_row(batch):
    batch["attention_mask"][0], batch["labels"][0] = 0, -100
    return batch


def without(key):
    return lambda batch: {name: value for name, value in batch.items() if name != key}


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        labelled_everywhere,
        labelled_from_the_start,
        with_a_hole,
        with_an_empty_row,
        without("attention_mask"),
        lambda batch: batch | {"attention_mask": batch["attention_mask"].bool()},
        lambda batch: batch | {"num_items_in_batch": torch.tensor(7)},
        lambda batch: batch | {"shift_labels": batch["input_ids"].flip(1)},
        lambda batch: {name: value[:1] for name, value in batch.items()},
        transformers.BatchEncoding,
    ],
)
def test_unusual_batches(family, left, change):
    work(tiny(family), change(padded(left=left)))


@pytest.mark.parametrize(("family", "task"), [("gpt2", "causal"), ("bert", "sequence"), ("albert", "masked")])
def test_positions_and_token_types_go_with_their_tokens(family, task):
    batch = padded(task)
    batch |= {"position_ids": batch["input_ids"] % 100, "token_type_ids": batch["input_ids"] % 2}
    assert work(tiny(family, task), batch) < 0.55


def test_a_batch_that_is_packed_already():
    ids = padded(lengths=[WIDTH] * 8)["input_ids"].view(1, -1)
    work(
        tiny("llama", use_cache=False), {"input_ids": ids, "labels": ids, "position_ids": torch.arange(512)[None] % 50}
    )


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_a_decoders_own_inputs(family):
    model, batch = tiny(family, "seq2seq"), padded("seq2seq")
    batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    batch["decoder_attention_mask"] = (batch["labels"] != -100).long()
    batch["labels"][:, 1], batch["labels"][2] = -100, -100
    assert work(model, batch) < 0.55


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("mistral", "causal", {"sliding_window": 6}),
        ("mistral", "causal", {"sliding_window": WIDTH - 1}),
        ("mistral", "causal", {"sliding_window": WIDTH}),
        ("gemma3_text", "causal", {"sliding_window": 6, "final_logit_softcapping": 1.0}),
        ("gemma3_text", "causal", {"use_bidirectional_attention": True}),
        ("gemma2", "causal", {"attention": "eager", "attn_logit_softcapping": 0.2, "sliding_window": 6}),
        ("mixtral", "causal", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("qwen3_moe", "causal", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("llama", "causal", {"attention": "eager"}),
        ("llama", "causal", {"is_causal": False}),
        ("llama", "causal", {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("llama", "sequence", {"pad_token_id": 0}),
        ("falcon", "causal", {"alibi": True}),
        ("deberta-v2", "token", {"conv_kernel_size": 3}),
        ("bert", "causal", {"is_decoder": True}),
        ("bert", "token", {"is_decoder": True}),
        ("bert", "token", {"chunk_size_feed_forward": 16}),
        ("bart", "causal", {}),
        ("xglm", "causal", {"ffn_dim": 96}),
        ("convbert", "masked", {}),
        ("fnet", "masked", {}),
        ("recurrent_gemma", "causal", {"lru_width": 64, "block_types": ["recurrent", "attention"]}),
    ],
)
def test_unusual_models(family, task, settings, left):
    batch = padded(task, left=left)
    work(tiny(family, task, **settings), without("attention_mask")(batch) if family == "fnet" else batch)


def test_an_unlisted_model_still_makes_logits_only_at_labels():
    assert 0.6 < work(tiny("xglm", ffn_dim=96), padded()) < 0.8


@pytest.mark.parametrize("labels", [torch.linspace(0, 1, 8), torch.eye(8)[:, :3]])
def test_regression_and_several_labels(labels):
    model = tiny("bert", "sequence", num_labels=labels[0].numel())
    assert work(model, padded("sequence") | {"labels": labels}) < 0.4


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_a_classifiers_last_block_works_on_first_tokens_alone(family):
    assert work(tiny(family, "sequence"), padded("sequence")) < 0.85 * work(tiny(family, "token"), padded("token"))


@pytest.mark.parametrize(("family", "task"), [("gpt2", "causal"), ("t5", "seq2seq"), ("bert", "masked")])
def test_without_padding(family, task):
    work(tiny(family, task, hidden_size=512, num_hidden_layers=1), padded(task, lengths=[WIDTH] * 8))


def test_long_samples():
    ids = torch.randint(3, 600, (2, 400))
    real = torch.arange(400) < torch.tensor([[400], [30]])
    assert work(tiny("llama"), {"input_ids": ids, "attention_mask": real, "labels": ids.where(real, -100)}) < 0.6


@pytest.mark.parametrize(
    ("family", "task", "adapter", "most"),
    [
        ("llama", "causal", peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"), 0.4),
        ("llama", "causal", peft.LoraConfig(target_modules=["q_proj"], use_dora=True), 0.4),
        ("llama", "causal", peft.LoraConfig(target_modules=["q_proj", "lm_head", "embed_tokens"]), 0.6),
        ("llama", "causal", peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), 0.4),
        ("llama", "causal", peft.IA3Config(task_type="CAUSAL_LM"), 0.4),
        ("bert", "sequence", peft.LoraConfig(task_type="SEQ_CLS"), 0.4),
        ("bert", "token", peft.LoraConfig(task_type="TOKEN_CLS"), 0.4),
        ("t5", "seq2seq", peft.LoraConfig(task_type="SEQ_2_SEQ_LM"), 0.55),
        ("llama", "causal", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), 0.8),
        ("llama", "causal", peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), 0.8),
        ("bert", "sequence", peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=4), 1.01),
    ],
)
def test_adapters(family, task, adapter, most):
    model = peft.get_peft_model(tiny(family, task), adapter)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            nn.init.normal_(parameter, std=0.1)
    assert work(model, padded(task)) < most


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("family", "task"), [("gpt2", "causal"), ("llama", "causal"), ("bert", "sequence"), ("t5", "seq2seq")]
)
def test_gradient_checkpointing(family, task, reentrant):
    model = tiny(family, task)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert work(model, padded(task)) < 0.55


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("family", "task"), [("gpt2", "causal"), ("bert", "token"), ("t5", "seq2seq")])
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(family, task, checkpointing):
    model, batch = tiny(family, task, dropout=0.2).double(), padded(task)
    if checkpointing:
        model.activation_checkpointing_enable()

    def loss(seed=0, step=0.0):
        with torch.no_grad():
            for parameter in model.parameters() if step else ():
                parameter += step * parameter.grad
        torch.manual_seed(seed)
        return treadle.hf.loss(model, batch)

    loss().backward()
    assert abs(loss(seed=1) - loss()) > 1e-4
    slope = sum(parameter.grad.square().sum() for parameter in model.parameters()).item()
    step = 1e-3 / slope
    assert (loss(step=step) - loss(step=-2 * step)).item() == pytest.approx(2e-3, rel=0.01)


@pytest.mark.parametrize("left", [False, True])
def test_dropout_has_the_models_own_distribution(left):
    """After padding on the left, the first token is predicted from a position that attends to nothing."""
    model = tiny("gpt2", dropout=0.3, num_hidden_layers=1, hidden_size=512 if left else 64, n_inner=32)
    batch = labelled_from_the_start(padded(lengths=[5, 40] if left else LENGTHS, left=left))
    real = F.pad(batch["labels"][:, 1:] != -100, (0, 1))
    with torch.no_grad():
        ours = torch.stack([treadle.hf.forward(model, batch).logits[real] for _ in range(40)])
        own = torch.stack([model(**batch).logits[real] for _ in range(40)])
    assert ours.var(0).mean() / own.var(0).mean() == pytest.approx(1, rel=0.02)
    assert (ours.mean(0) - own.mean(0)).square().mean() / own.var(0).mean() == pytest.approx(2 / 40, rel=0.1)


@pytest.mark.parametrize(("half", "scale", "tolerance"), [(torch.bfloat16, 1, 0.06), (torch.float16, 1024, 0.01)])
@pytest.mark.parametrize(("family", "task"), [("gemma2", "causal"), ("bert", "masked"), ("bart", "seq2seq")])
def test_autocast(family, task, half, scale, tolerance):
    assert work(tiny(family, task), padded(task), half, scale, tolerance) < 0.55


def test_bf16_weights():
    assert work(tiny("llama").bfloat16(), padded(), tolerance=0.04) < 0.4


def test_a_large_loss_scale_overflows_in_fp16_so_that_it_is_lowered():
    gradients = outcome(treadle.hf.loss, tiny("llama"), padded(), torch.float16, 2.0**30)[1]
    assert not gradients["lm_head.weight"].isfinite().all()


def test_logits_in_several_chunks_are_never_all_held():
    model = tiny("gpt2", vocab_size=70_000, hidden_size=8, n_embd=8, num_hidden_layers=1)
    batch = padded(lengths=[WIDTH] * 7 + [20])
    with torch.profiler.profile(profile_memory=True) as profile:
        treadle.hf.loss(model, batch).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 0.3 * 8 * WIDTH * 70_000 * 4
    work(model, batch)


def test_two_backward_passes_and_a_penalty():
    def twice(function):
        model = tiny("gpt2")
        loss = function(model, padded())
        (3 * loss).backward(retain_graph=True)
        (loss.square() + model.lm_head.weight.square().sum()).backward()
        return model.lm_head.weight.grad

    torch.testing.assert_close(twice(treadle.hf.loss), twice(own_loss), rtol=1e-4, atol=1e-4)


def test_a_batch_without_a_label_is_nan_with_no_gradient():
    batch = padded()
    loss, gradients, _ = outcome(treadle.hf.loss, tiny("gpt2"), batch | {"labels": batch["labels"].fill_(-100)})
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients.values())


class MeanOverAll(transformers.BertForSequenceClassification):
    def forward(self, labels, **inputs):
        logits = self.classifier(self.bert(**inputs).last_hidden_state.mean(1))
        return transformers.modeling_outputs.SequenceClassifierOutput(F.cross_entropy(logits, labels), logits)


class Centred(nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(1, keepdim=True)


def test_a_subclass_gets_the_padded_batch():
    assert work(MeanOverAll(tiny("bert", "sequence").config).eval(), padded("sequence")) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.norm.register_forward_hook(lambda _, __, hidden: Centred()(hidden)),
        lambda model: model.lm_head.register_forward_pre_hook(lambda _, inputs: Centred()(*inputs)),
        lambda model: setattr(model.model, "norm", Centred()),
        lambda model: setattr(model.model.norm, "forward", Centred().forward),
        lambda model: setattr(model, "loss_function", lambda logits, **_: logits.square().mean()),
    ],
)
def test_a_model_with_other_code_in_it_gets_the_padded_batch(change):
    model = tiny("llama")
    change(model)
    assert work(model, padded()) == 1


def test_an_attention_of_ones_own_never_sees_samples_side_by_side(monkeypatch):
    def attend(module, query, key, value, mask, **_):  # with padding on the right, a decoder needs no mask
        return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2), None

    monkeypatch.setitem(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, "sdpa", attend)
    assert work(tiny("gpt2"), padded()) < 0.55


@pytest.mark.parametrize("causal", [False, True])
def test_the_packed_mask_is_an_ordinary_one_to_code_that_reads_it(causal):
    mask, blocks = (
        PackedMask.of([2, 3], causal, torch.device("cpu")),
        torch.block_diag(torch.ones(2, 2), torch.ones(3, 3)),
    )
    assert torch.equal(mask[0, 0].float(), blocks.tril() if causal else blocks)


def test_inference_mode():
    model, batch = tiny("gpt2"), padded()
    with torch.inference_mode():
        torch.testing.assert_close(treadle.hf.loss(model, batch), own_loss(model, batch))


@pytest.mark.parametrize(("family", "task"), [("granite", "causal"), ("bert", "sequence"), ("t5", "seq2seq")])
def test_forward_gives_the_logits(family, task):
    model, batch = tiny(family, task), padded(task)
    ours, own, labelled = treadle.hf.forward(model, batch), model(**batch), batch["labels"] != -100
    assert type(ours) is type(own) and type(ours.logits) is torch.Tensor and ours.logits.shape == own.logits.shape
    torch.testing.assert_close(ours.loss, own.loss)
    torch.testing.assert_close(ours.logits[labelled], own.logits[labelled], rtol=1e-4, atol=1e-4)


def test_forward_needs_no_labels():
    model, batch = tiny("bert", "token"), without("labels")(padded())
    real = batch["input_ids"] != PAD
    torch.testing.assert_close(treadle.hf.forward(model, batch).logits[real], model(**batch).logits[real])


def test_an_error_leaves_nothing_on_the_model_or_the_batch():
    model, batch = tiny("gpt2"), padded()
    before = model(**batch).logits
    with pytest.raises(IndexError):
        treadle.hf.loss(model, batch | {"input_ids": batch["input_ids"] + 10**6})
    treadle.hf.loss(model, batch)
    assert torch.equal(model(**batch).logits, before)
    torch.testing.assert_close(batch, padded(lengths=LENGTHS), rtol=0, atol=0)


def test_mistakes_are_named():
    with pytest.raises(treadle.UsageError, match="needs labels"):
        treadle.hf.loss(tiny("gpt2"), without("labels")(padded()))
    with pytest.raises(treadle.UsageError, match="must be a dict"):
        treadle.hf.loss(tiny("gpt2"), tuple(padded().values()))
