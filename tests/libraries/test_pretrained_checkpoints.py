"""Checkpoints that Transformers and PEFT read, and adapters whose base is recorded in place of a copy."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from harness import assert_identical, interrupted, train
from huggingface_hub import constants
from libraries.language_models import SIZES, bert, gpt2, llama, mixtral, own_loss, seeded, t5, texts
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import treadle
from treadle.cli import main

NAME, FIRST, SECOND = "someone/tiny", "a" * 40, "b" * 40
CACHED = Path("hub/models--someone--tiny")
classifier = bert(hf.BertForSequenceClassification, num_labels=3)


@pytest.fixture(autouse=True)
def own_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def publish(build=llama, revision=FIRST, seed=0):
    """As if it had been downloaded. No tensor is constant, as in a trained model."""
    torch.manual_seed(seed)
    model = build(0.1)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(CACHED / "snapshots" / revision)
    (CACHED / "refs").mkdir(exist_ok=True)
    (CACHED / "refs/main").write_text(revision)


def base(name=NAME, **keywords):
    return hf.AutoModelForCausalLM.from_pretrained(name, **keywords)


def lora(model, task="CAUSAL_LM", **keywords):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(task_type=task, r=2, lora_dropout=0.1, **keywords))


def adamw(parameters):
    return torch.optim.AdamW([each for each in parameters if each.requires_grad], 0.02)


def tune(model, labels="next", run="run", **keywords):
    keywords = {"loss": own_loss, "steps": 4, "make_optimizer": adamw} | keywords
    return train(run, texts(labels), model=model, **keywords)


def assert_same_outputs(loaded, trained, labels="next"):
    with torch.no_grad():
        assert_close(*(model.eval()(**texts(labels)).logits for model in (loaded, trained)), rtol=0, atol=0)


def assert_same_weights(weights, model):
    assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)


def stored_values(folder):
    files = [file for file in folder.glob("*.safetensors") if ".raw." not in file.name]
    return sum(tensor.numel() for file in files for tensor in load_file(file).values())


def size(parameters):
    return sum(each.numel() for each in parameters)


def trainable(model):
    return size(each for each in model.parameters() if each.requires_grad)


def large_and_partly_frozen(dropout):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES | {"vocab_size": 70000}))
    model.transformer.wte.requires_grad_(False)
    return model


def untied_by_hand(dropout):
    model = gpt2(dropout)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def in_bf16(dropout):
    model = llama(dropout)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


MODELS = {
    "tied": (gpt2, hf.AutoModelForCausalLM, "next"),
    "untied by hand": (untied_by_hand, hf.AutoModelForCausalLM, "next"),
    "tied four ways": (t5, hf.AutoModelForSeq2SeqLM, "translation"),
    "bf16": (in_bf16, hf.AutoModelForCausalLM, "next"),
    "converted on load": (mixtral, hf.AutoModelForCausalLM, "next"),
    "partly frozen": (large_and_partly_frozen, hf.AutoModelForCausalLM, "next"),
    "classifier": (classifier, hf.AutoModelForSequenceClassification, "class"),
}


@pytest.mark.parametrize(("build", "auto", "labels"), MODELS.values(), ids=MODELS)
def test_from_pretrained_gives_the_averaged_model_from_one_copy(build, auto, labels):
    model, _, run = tune(seeded(build), labels, average=0.5, save=2)
    loaded, report = auto.from_pretrained(run.checkpoint(), output_loading_info=True)
    assert not any(report.values())
    assert_same_outputs(loaded, model, labels)
    assert stored_values(run.checkpoint()) == size(model.parameters()) == size(loaded.parameters())
    assert_same_weights(run.load(seeded(build)).state_dict(), model)


def test_a_tie_that_the_config_denies_is_stored_under_both_keys():
    model = seeded(gpt2)
    model.config.tie_word_embeddings = False
    assert_same_outputs(base(tune(model)[2].checkpoint()), model)


def test_a_partly_frozen_model_resumes_and_its_frozen_file_is_written_once():
    def start(run, hook=()):
        return tune(seeded(large_and_partly_frozen), run=run, hooks=hook, keep="all", average=0.5)

    resumed = interrupted(lambda hook: start("run", hook), [2])
    assert_identical(resumed, start(False))
    assert len({(resumed[2].checkpoint(step) / "model.frozen.safetensors").stat().st_ino for step in (2, 4)}) == 1


def test_the_configs_are_kept_without_secrets():
    model, token = seeded(gpt2), "hf_" + "aB3" * 12
    model.generation_config.max_new_tokens, model.config.origin = 3, f"https://me:{token}@example.com/model"
    model.config.api_key = model.generation_config.hub = token
    folder = tune(model)[2].checkpoint()
    assert base(folder).generate(torch.tensor([[2, 3]]), eos_token_id=None).shape == (1, 5)
    assert not [file for file in Path("run").rglob("*.*") if token.encode() in file.read_bytes()]


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_loads(adapted, whole):
    publish()
    layers = (model := base()).model.layers
    model = lora(model) if adapted else model
    if whole:
        model = torch.compile(model, backend="eager")
    else:
        layers[0] = torch.compile(layers[0], backend="eager")
    with torch.compiler.set_stance("force_eager"):
        folder = tune(model)[2].checkpoint()
        assert_same_outputs(peft.PeftModel.from_pretrained(base(), folder) if adapted else base(folder), model)
    assert stored_values(folder) == trainable(model)


def test_in_a_loop_the_folder_is_the_model_that_trains():
    student, teacher = seeded(gpt2), seeded(llama).requires_grad_(False)
    state = {"teacher": teacher, "student": student, "optimizer": adamw(student.parameters())}
    with treadle.Loop(texts("next"), state=state, batch_size=8, steps=2, run="run", quiet=True) as loop:
        for step in loop:
            step.update(state["optimizer"], lambda batch: own_loss(student, batch))
    assert_same_outputs(base(loop.run.checkpoint()), student)


def test_checkpoint_picks_as_load_does_and_checks_the_files():
    run = tune(seeded(gpt2), valid=texts("next"), validate=2, best="max:valid/loss")[2]
    assert [run.checkpoint(which).name[-1] for which in ("best", "last", 2)] == ["2", "4", "2"]
    started = tune(seeded(gpt2), run=False, init=run.checkpoint("best"), make_optimizer=lambda p: torch.optim.SGD(p, 0))
    assert_same_weights(run.weights(2), started[0])
    (run.checkpoint() / "config.json").write_text("{}")
    with pytest.warns(UserWarning, match="config.json does not match its checksum"):
        assert run.checkpoint().name[-1] == "2"


def edited():
    model = base()
    model.model.layers[1].mlp.up_proj.weight.data.copy_(model.model.layers[0].mlp.up_proj.weight)
    return lora(model)


def with_trained_norm():
    model = lora(base())
    model.get_base_model().model.norm.requires_grad_()
    return model


def added_by_transformers():
    model = base()
    model.add_adapter(peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    return model


# Each with the number of frozen values that exist nowhere else.
ADAPTERS = {
    "lora": (lambda: lora(base()), 0),
    "dora": (lambda: lora(base(), use_dora=True), 0),
    "modules_to_save": (lambda: lora(base(), modules_to_save=["lm_head"]), 0),
    "named": (lambda: peft.get_peft_model(base(), peft.LoraConfig(task_type="CAUSAL_LM"), "mine"), 0),
    "trained norm": (with_trained_norm, 0),
    "added by transformers": (added_by_transformers, 0),
    "edited": (edited, 256),
    "merged": (lambda: lora(lora(base(), init_lora_weights=False).merge_and_unload()), 4 * 256),
    "pissa": (lambda: lora(base(), init_lora_weights="pissa_niter_1"), 4 * 256),
    "rounded": (lambda: lora(base().bfloat16().float()), 4304),
}


@pytest.mark.parametrize(("build", "new"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_stores_what_its_base_lacks_and_peft_loads_it(build, new):
    publish()
    model, _, run = tune(build(), average=0.5, make_optimizer=torch.optim.AdamW)  # with the frozen parameters too
    assert stored_values(run.checkpoint()) == trainable(model) + new
    assert_same_weights(run.weights(), model)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(run.checkpoint())
    loaded.get_base_model().model.rotary_emb = next(m for m in model.modules() if hasattr(m, "inv_freq"))  # not saved
    assert_same_outputs(loaded, model)


def test_the_adapter_file_is_the_one_that_peft_writes():
    publish(bert(hf.BertModel))
    model = lora(hf.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=3), "SEQ_CLS")
    run = tune(model, "class")[2]
    model.save_pretrained("theirs", save_embedding_layers=False)
    assert_close(*(load_file(each / "adapter_model.safetensors") for each in (run.checkpoint(), Path("theirs"))))
    assert_same_weights(run.weights(), model)


def test_a_new_frozen_head_is_stored():
    publish(bert(hf.BertForMaskedLM))  # which has no pooler
    model = lora(hf.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=3), "SEQ_CLS")
    folder = tune(model, "class")[2].checkpoint()
    loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    assert_same_outputs(loaded, model, "class")


def test_resized_embeddings_are_stored():
    def resized():
        model = base()
        model.resize_token_embeddings(24, mean_resizing=False)
        return model

    publish(gpt2)
    model, _, run = tune(lora(resized(), fan_in_fan_out=True))
    assert_same_weights(run.weights(), model)
    assert_same_outputs(peft.PeftModel.from_pretrained(resized(), run.checkpoint()), model)


@pytest.mark.parametrize("config", [peft.PromptTuningConfig, peft.PromptEncoderConfig])
def test_a_prompt_loads_as_averaged(config):
    publish()
    model = peft.get_peft_model(base(), config(task_type="CAUSAL_LM", num_virtual_tokens=3))
    folder = tune(model, average=0.5)[2].checkpoint()
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert_close(*(each.eval()(**texts("next")).logits for each in (loaded, model)))
    assert stored_values(folder) == trainable(model) + 3 * 16


@pytest.mark.parametrize(("build", "dtype"), [(gpt2, "float32"), (llama, "bfloat16"), (mixtral, "bfloat16")])
def test_a_base_that_loading_ties_casts_or_converts_is_not_copied(build, dtype):
    publish(build)
    model, _, run = tune(lora(base(dtype=dtype), None, target_modules=["q_proj", "c_attn"]))
    assert stored_values(run.checkpoint()) == trainable(model)
    assert_same_weights(run.weights(), model)
    assert_same_outputs(peft.AutoPeftModel.from_pretrained(run.checkpoint(), dtype=dtype), model)


def test_an_adapter_inside_another_module_is_stored_without_its_base():
    publish()
    model, _, run = tune(nn.Sequential(lora(base())), loss=lambda model, batch: own_loss(model[0], batch))
    assert stored_values(run.checkpoint()) == trainable(model)
    assert_same_weights(run.weights(), model)


@pytest.mark.parametrize("origin", ["config", "folder"])
def test_a_base_that_no_hub_holds_is_stored(origin):
    seeded(llama).save_pretrained("folder")
    model, _, run = tune(lora(seeded(llama) if origin == "config" else base("folder")))
    assert_same_outputs(peft.PeftModel.from_pretrained(base("folder"), run.checkpoint()), model)
    assert all("lora_" in key for key in load_file(run.checkpoint() / "adapter_model.safetensors"))
    shutil.rmtree("folder")
    assert_same_weights(run.weights(), model)


def test_an_adapter_resumes_bit_for_bit_though_a_frozen_weight_changes():
    def start(run, hook=lambda step: None):
        model = lora(base())
        weight = model.get_base_model().lm_head.weight

        def roll(step):
            if step.number == 3:
                weight.data.copy_(weight.data.roll(1, 0))

        return tune(model, run=run, hooks=[roll, hook], steps=6, save=1, average=0.5, keep="all")

    publish()
    resumed = interrupted(lambda hook: start("run", hook), [2, -5])
    assert_identical(resumed, start(False))
    assert [stored_values(resumed[2].checkpoint(step)) - trainable(resumed[0]) for step in (2, 3, 6)] == [0, 320, 320]


def test_another_base_is_refused_and_the_recorded_one_is_found_again():
    publish()
    model, _, run = tune(lora(base()))
    publish(revision=SECOND, seed=1)
    with pytest.raises(treadle.Changed, match=f"adapter on {NAME} at revision {FIRST}.*another base.*embed_tokens"):
        tune(lora(base()), steps=6)
    assert_same_outputs(peft.AutoPeftModelForCausalLM.from_pretrained(run.checkpoint()), model)
    assert_same_outputs(run.load(lora(base())), model)
    assert_same_outputs(
        tune(lora(base()), run=False, init=run, make_optimizer=lambda p: torch.optim.SGD(p, 0))[0], model
    )
    main(["export", "run"])
    assert_same_weights(load_file("run.safetensors"), model)

    tune(lora(base(revision=FIRST)), steps=6)
    record = json.loads((run.checkpoint(6) / "model.base.json").read_text())
    assert (record["name"], record["revision"]) == (NAME, FIRST)


def test_a_base_that_is_damaged_or_gone_is_named():
    publish()
    model, _, run = tune(lora(base()))
    fresh, file = lora(base()), CACHED / "snapshots" / FIRST / "model.safetensors"
    save_file({key: 2 * value for key, value in load_file(file).items()}, "other.safetensors")
    Path("other.safetensors").replace(file)
    with pytest.raises(treadle.UsageError, match=f"{NAME} at revision {FIRST}, but the cached copy"):
        run.weights()
    shutil.rmtree("hub")
    for use in (run.weights, lambda: tune(fresh, run=False, init="run")):
        with pytest.raises(treadle.UsageError, match=f"{NAME} at revision {FIRST}, and that cannot be read"):
            use()
    assert_same_outputs(run.load(fresh), model)


def test_a_model_that_peft_cannot_read_back_still_trains_and_says_so():
    publish()
    model = lora(base())
    model.add_adapter("second", peft.LoraConfig(task_type="CAUSAL_LM"))
    model.base_model.set_adapter(["default", "second"])
    run = tune(model)[2]
    assert Path("run/log.txt").read_text().count("from_pretrained cannot read") == 1
    assert_same_weights(run.weights(), model)
