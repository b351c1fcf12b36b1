"""LoRA and prompt tuning, against the loop that a user would write."""

import peft
import pytest
import transformers as hf
from libraries.language_models import (
    assert_evaluates_as_one_batch,
    assert_resumes,
    assert_trains_as_by_hand,
    bert,
    llama,
    loaded,
    modes_in_training,
    own_loss,
    seeded,
    t5,
)
from torch import nn
from torch.testing import assert_close


def with_lora(base, dropout, task="CAUSAL_LM"):
    return peft.get_peft_model(base, peft.LoraConfig(task_type=task, r=2, lora_dropout=dropout))


def with_prompt(base):
    return peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def checkpointed_lora(dropout):
    base = llama(dropout)
    base.gradient_checkpointing_enable({"use_reentrant": True})
    return with_lora(base, dropout)


classifier = bert(hf.BertForSequenceClassification, num_labels=3)
MODELS = {
    "lora": (lambda dropout: with_lora(llama(dropout), dropout), "next"),
    "lora with checkpointing": (checkpointed_lora, "next"),
    "lora for seq2seq": (lambda dropout: with_lora(t5(dropout), dropout, "SEQ_2_SEQ_LM"), "translation"),
    "lora with a new head": (lambda dropout: with_lora(classifier(dropout), dropout, "SEQ_CLS"), "class"),
    # The prompt stands before the first token, which so gets a label: the batch alone does not show the count.
    "prompt tuning": (lambda dropout: with_prompt(llama(dropout)), "next"),
}
every_model = pytest.mark.parametrize(("build", "labels"), MODELS.values(), ids=MODELS)


@every_model
def test_padded_batches_accumulate_as_by_hand(build, labels):
    assert_trains_as_by_hand(build, labels, accumulate=3)


@every_model
def test_the_score_does_not_depend_on_the_batch_size(build, labels):
    assert_evaluates_as_one_batch(build, labels)


@every_model
def test_a_stopped_run_resumes_bit_for_bit_and_loads(build, labels):
    model, run = assert_resumes(build, labels, average=0.5)
    assert_close(run.load(seeded(build)).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_lora_on_a_bf16_model_resumes():
    assert_resumes(lambda dropout: with_lora(llama(dropout).bfloat16(), dropout), "next")


@pytest.mark.parametrize("adapt", [lambda base: with_lora(base, 0.1), with_prompt], ids=["lora", "prompt tuning"])
@pytest.mark.parametrize("keep_modes", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_loaded_model_under_an_adapter_trains_in_train_mode(adapt, keep_modes, wrapped):
    base = loaded(llama)
    adapted, attention = adapt(base), base.model.layers[0].self_attn
    model, loss = (
        (nn.Sequential(adapted), lambda model, batch: own_loss(model[0], batch)) if wrapped else (adapted, own_loss)
    )
    assert modes_in_training(model, [attention], loss, keep_modes=keep_modes) == [not keep_modes]
