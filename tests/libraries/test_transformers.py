"""Transformers models, with their own losses, against the loop that a user would write."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from harness import train
from libraries.language_models import (
    ROWS,
    assert_evaluates_as_one_batch,
    assert_resumes,
    assert_trains_as_by_hand,
    bert,
    gpt2,
    llama,
    loaded,
    mixtral,
    modes_in_training,
    own_loss,
    seeded,
    sgd,
    t5,
    texts,
)
from torch import nn
from torch.testing import assert_close

import treadle

MODELS = {
    "gpt2": (gpt2, "next"),
    "llama": (llama, "next"),
    "mixture of experts": (mixtral, "next"),
    "masked": (bert(hf.BertForMaskedLM), "masked"),
    "seq2seq": (t5, "translation"),
    "token classification": (bert(hf.BertForTokenClassification, num_labels=3), "tags"),
    "classification": (bert(hf.BertForSequenceClassification, num_labels=3), "class"),
    "regression": (bert(hf.BertForSequenceClassification, num_labels=1), "number"),
    "question answering": (bert(hf.BertForQuestionAnswering), "span"),
}
every_model = pytest.mark.parametrize(("build", "labels"), MODELS.values(), ids=MODELS)


@every_model
@pytest.mark.parametrize("keywords", [{}, {"accumulate": 3}, {"micro_batch_size": 5}], ids=str)
def test_padded_batches_train_as_by_hand(build, labels, keywords):
    assert_trains_as_by_hand(build, labels, **keywords)


@every_model
def test_the_score_does_not_depend_on_the_batch_size(build, labels):
    assert_evaluates_as_one_batch(build, labels)


@every_model
def test_a_stopped_run_resumes_bit_for_bit(build, labels):
    assert_resumes(build, labels)


def test_a_routers_penalty_is_weighted_by_its_batchs_tokens():
    """The penalty depends on all rows of a batch, so the reference is accumulation by hand."""
    model, twin = (seeded(partial(mixtral, output_router_logits=True, router_aux_loss_coef=0.5)) for _ in range(2))
    data, optimizer = texts("next"), sgd(twin.parameters())
    for step in torch.arange(ROWS).split(12):
        optimizer.zero_grad()
        for rows in step.split(4):
            share = data["attention_mask"][rows, 1:].sum() / data["attention_mask"][step, 1:].sum()
            (own_loss(twin, {name: column[rows] for name, column in data.items()}) * share).backward()
        optimizer.step()
    train(
        False, data, model=model, make_optimizer=sgd, loss=own_loss, batch_size=4, accumulate=3, epochs=1, shuffle=False
    )
    assert_close(model.state_dict(), twin.state_dict())


def test_a_penalty_that_the_user_adds_is_refused_only_where_gradients_are_joined():
    def loss(model, batch):
        output = model(**batch)
        return output.loss + 0.01 * output.logits.square().mean()

    assert train(False, texts("next"), model=seeded(gpt2), loss=loss, steps=2)[2].status == "finished"
    with pytest.raises(treadle.UsageError, match=r"treadle\.Mean"):
        train(False, texts("next"), model=seeded(gpt2), loss=loss, steps=2, accumulate=2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    def build(dropout):
        model = gpt2(dropout)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert_trains_as_by_hand(build, "next", accumulate=3)
    assert_resumes(build, "next")


@pytest.mark.parametrize("average", [None, 0.5])
def test_tied_bf16_weights_stay_tied_through_a_resume_and_a_load(average):
    def build(dropout):
        return gpt2(dropout).bfloat16()

    model, run = assert_resumes(build, "next", average=average)
    fresh = run.load(seeded(build))
    assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    for each in (model, fresh):
        assert each.lm_head.weight is each.transformer.wte.weight and each.dtype is torch.bfloat16


def test_tied_bf16_weights_train_as_by_hand():
    assert_trains_as_by_hand(lambda dropout: gpt2(dropout).bfloat16(), "next", rounding=2**-6, accumulate=3)


class Classifier(nn.Module):
    def __init__(self, teacher=None):
        super().__init__()
        self.parts = nn.ModuleDict({"backbone": loaded(bert(hf.BertModel))})
        self.head, self.teacher = nn.Linear(16, 3), teacher
        self.dropouts = [self.parts.backbone.embeddings.dropout, self.parts.backbone.encoder.layer[0].output.dropout]

    def loss(self, batch):
        return F.cross_entropy(self.head(self.parts.backbone(batch["input_ids"]).pooler_output), batch["labels"])


def classifiers_modes(model, *others, **keywords):
    return modes_in_training(model, [*model.dropouts, *others], Classifier.loss, "class", **keywords)


def test_a_loaded_model_trains_in_train_mode():
    model = loaded(gpt2)
    assert modes_in_training(model, [model.transformer.drop]) == [True]


def test_so_does_one_inside_a_wrapper_and_the_run_names_the_way_out(capsys):
    assert classifiers_modes(Classifier(), quiet=False) == [True, True]
    assert "keep_modes=True" in "".join(capsys.readouterr())


def test_keep_modes_leaves_it_in_eval_mode():
    assert classifiers_modes(Classifier(), keep_modes=True) == [False, False]


def test_a_frozen_backbone_and_a_frozen_teacher_stay_in_eval_mode():
    model = Classifier(teacher=loaded(gpt2).requires_grad_(False))
    assert classifiers_modes(model, model.teacher.transformer.drop) == [True, True, False]
    model.parts.backbone.requires_grad_(False)
    assert classifiers_modes(model) == [False, False]


def test_modes_that_the_user_chose_stay():
    model = Classifier().train()
    model.parts.backbone.embeddings.eval()
    model.head.eval()
    assert classifiers_modes(model, model.head) == [False, True, False]
