"""What users of Trainer and Lightning bring along: their keywords, data sets, collators and outputs."""

import re
from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf
from harness import assert_identical, net, train, untimed
from libraries.language_models import column, gpt2, hand_loop, mixtral, own_loss, seeded, sgd, t5, texts
from tokenizers import Tokenizer, models
from torch.testing import assert_close

import treadle
from treadle.engine import foreign
from treadle.engine.keywords import Keywords

PAGE = (Path(__file__).parents[2] / "docs/how-to/migrate.md").read_text()


@pytest.mark.parametrize(
    ("keyword", "ours"),
    [
        ({"num_train_epochs": 3}, "`epochs=`"),
        ({"max_epochs": 3}, "`epochs=`"),
        ({"gradient_accumulation_steps": 2}, "`accumulate=`"),
        ({"learning_rate": 0.1}, "lr="),
        ({"precision": "bf16-mixed"}, 'precision="bf16"'),
        ({"precision": 16}, 'precision="fp16"'),
    ],
)
def test_another_trainers_keyword_is_answered_with_ours(keyword, ours):
    with pytest.raises(treadle.UsageError, match=f"{next(iter(keyword))}.*in Treadle, use .*{ours}"):
        train(False, **keyword)


def test_the_manual_lists_the_tables_and_they_name_real_keywords():
    for table, form in (
        (foreign.TRAINER, "`{}`"),
        (foreign.LIGHTNING, "`{}`"),
        (foreign.PRECISIONS, '`precision="{}"`'),
    ):
        for names, ours in table.items():
            assert f"| {', '.join(map(form.format, names))} | {ours} |" in PAGE.replace("\\|", "|")
            assert set(re.findall(r"`(\w+)=", ours)) <= {*Keywords.__annotations__, "optimizer"}
            assert set(re.findall(r"treadle\.(\w+)", ours)) <= set(treadle.__all__)
            assert not set(names) & set(Keywords.__annotations__)


def test_a_dataset_with_a_collator_trains_as_by_hand():
    def rows(padded):
        pairs = zip(padded["input_ids"], padded["attention_mask"], strict=True)
        return datasets.Dataset.from_dict({"input_ids": [ids[mask == 1].tolist() for ids, mask in pairs]})

    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1}, "<unk>"))
    collate = hf.DataCollatorForLanguageModeling(hf.TokenizersBackend(tokenizer_object=words, pad_token="<pad>"), False)
    data, valid, model, twin = texts("next"), texts("next", 17), seeded(gpt2), seeded(gpt2)
    losses, scores = hand_loop(twin, data, valid, 12)
    keywords = {"batch_size": 4, "accumulate": 3, "clip": 1.0, "shuffle": False, "log": 1, "epochs": 2}
    keywords |= {"collate": collate, "valid": rows(valid), "loss": whole_output, "make_optimizer": sgd}
    run = train("run", rows(data), model=model, **keywords)[2]
    assert_close((column(run, "train/loss"), column(run, "valid/loss")), (losses, scores), rtol=2e-5, atol=0)
    score = treadle.evaluate(model, whole_output, rows(valid), collate=collate, batch_size=5)
    assert_close(score, {"loss": scores[-1]}, rtol=2e-5, atol=0)


def whole_output(model, batch):
    return model(**batch, output_hidden_states=True, use_cache=True)


@pytest.mark.parametrize(("build", "labels"), [(gpt2, "next"), (t5, "translation")])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_model_output_counts_as_its_loss(build, labels, accumulate):
    keywords = {"valid": texts(labels, 9), "steps": 3, "accumulate": accumulate}
    runs = [
        train(False, texts(labels), model=seeded(build), loss=loss, **keywords) for loss in (whole_output, own_loss)
    ]
    assert_identical(*runs)


def test_an_outputs_other_losses_are_logged_in_a_hand_stepped_loop_too():
    model = seeded(lambda dropout: mixtral(dropout, output_router_logits=True))
    state = {"model": model, "optimizer": sgd(model.parameters())}
    with treadle.Loop(texts("next"), state=state, batch_size=8, steps=1, run=False, quiet=True) as loop:
        for step in loop:
            output = whole_output(model, step.batch)
            output.loss.backward()
            state["optimizer"].step()
            step.log(output)
    expected = {"train/loss": output.loss.item(), "train/aux_loss": output.aux_loss.item(), "train/lr": 0.05}
    assert_close(untimed(loop.run), [{"step": 1, "epoch": 1, **expected}])


def test_an_output_without_a_loss_is_explained():
    with pytest.raises(treadle.UsageError, match=r"logits.*no loss.*labels"):
        train(False, texts("next"), model=seeded(gpt2), loss=lambda model, batch: model(batch["input_ids"]))


@pytest.mark.parametrize(
    ("cast", "precision", "said"),
    [
        ((), "fp32", "fp32"),
        ((0, 2), "fp32", "bf16 weights"),
        ((0,), "bf16", "bf16 on bf16 and fp32 weights"),
    ],
)
def test_the_plan_names_the_weights_type(cast, precision, said, capsys):
    model = net()
    for index in cast:
        model[index].bfloat16()

    def loss(model, batch):
        return model(batch[0].to(model[0].weight.dtype)).square().mean()

    train(False, model=model, loss=loss, steps=1, precision=precision, quiet=False)
    assert f"threads, {said}, eager" in capsys.readouterr().out


def test_samples_show_on_the_console_as_one_harmless_line(capsys):
    def score(batch):
        return {"loss": torch.ones(()), "answer": "four\n\x1b[2Jstep 9" + "!" * 1000}

    def sample(step):
        step.log({"phase": "warm", "sample": f"text {step.number}"})

    train(False, valid=[None], score=score, validate=None, hooks=sample, steps=100, quiet=False)
    lines = capsys.readouterr().out.splitlines()
    (answer,) = [line for line in lines if "valid/answer" in line]
    assert answer.startswith(r"step 100  valid/answer: four\n\x1b[2Jstep 9!!") and len(answer) < 500
    assert answer.endswith("... (1,015 characters)")
    assert {"step 1  train/sample: text 1", "step 2  train/sample: text 2", "step 1  train/phase: warm"} <= {*lines}
    assert "step 2  train/phase: warm" not in lines and len(lines) < 40
