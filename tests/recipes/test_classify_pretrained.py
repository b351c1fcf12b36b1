"""classify --pretrained, on tiny backbones that are saved to folders."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import treadle
from treadle import vision
from treadle.cli import main
from treadle.recipes.classify import backbone, classifier, scoring, transfer

pytestmark = pytest.mark.xdist_group("pretrained")
COLOURS = {"blue": (20, 40, 200), "green": (30, 190, 50), "red": (210, 30, 30)}
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TINY_VIT = TINY | {"image_size": 16, "patch_size": 4}
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
BACKBONES = {
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**TINY_VIT)),  # has no pooler
    "resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    ),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**TINY_VIT | {"image_size": 32})),
    "clip": lambda: transformers.CLIPModel(transformers.CLIPConfig(vision_config=TINY_VIT, text_config=TINY)),
}


def save_backbone(kind, folder):
    torch.manual_seed(0)
    BACKBONES[kind]().save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(sizes | {"image_mean": MEAN, "image_std": STD}))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, noise = tmp_path_factory.mktemp("pretrained"), np.random.default_rng(0)
    for part, count in (("train", 6), ("val", 3)):
        for name, colour in COLOURS.items():
            (folder := root / "photos" / part / name).mkdir(parents=True)
            for index in range(count):
                pixels = noise.integers(-20, 20, (30 + index, 40, 3)) + colour
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.jpg")
    save_backbone("vit", root / "vit")
    return root


def classify(root, flags, name=None):
    line = f"classify --data {root}/photos --pretrained {name or root / 'vit'} --device cpu --precision fp32 --quiet"
    return main(f"{line} {flags}".split())


def assert_same_weights(first, second):
    torch.testing.assert_close(treadle.open(first).weights(), treadle.open(second).weights(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", BACKBONES)
def test_a_head_is_fitted_and_the_run_then_needs_no_backbone(root, capsys, kind):
    save_backbone(kind, "backbone")
    assert classify(root, "--run r", "backbone") == 0
    shutil.rmtree("backbone")
    run = treadle.open("r")
    assert run.metrics["valid/accuracy"] == 1 and run.config["shape"] == [3, 16, 16]
    assert "Wrong answers: 0 of 9 validation images" in Path("r/report.html").read_text()
    capsys.readouterr()
    assert main(f"predict r {root}/photos/val".split()) == 0
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == np.repeat([*COLOURS], 3).tolist()
    run.load((keywords := scoring(run))["model"])
    assert treadle.evaluate(**keywords)["loss"] == pytest.approx(run.metrics["valid/loss"], rel=1e-4)


def test_the_model_and_its_export_are_the_untouched_backbone_under_a_linear_layer(root):
    assert classify(root, "--run r") == 0 == main(["export", "r", "--out", "r.pt2"])
    x = torch.randint(256, (5, 3, 16, 16), dtype=torch.uint8)
    pixels = (x / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    tokens = transformers.AutoModel.from_pretrained(root / "vit")(pixels).last_hidden_state
    weights = treadle.open("r").weights()
    features = torch.cat([tokens[:, 0], tokens[:, 1:].max(1).values, tokens[:, 1:].min(1).values], 1)
    expected = features @ weights["net.head.weight"].T + weights["net.head.bias"]
    for model in (classifier(treadle.open("r")), torch.export.load("r.pt2").module()):
        torch.testing.assert_close(model(x), expected, atol=1e-3, rtol=1e-3)


def test_each_training_image_passes_the_backbone_once_and_never_again(root, monkeypatch):
    counts, features = [], backbone.Backbone.features
    monkeypatch.setattr(backbone.Backbone, "features", lambda net, x: counts.append(len(x)) or features(net, x))
    assert classify(root, "--run r") == 0 and counts.count(18) == 1 == counts.count(9)
    assert classify(root, "--run r") == 0 == main(["resume", "r"]) and counts.count(18) == 1


def test_fine_tuning_from_disk_stops_and_resumes_to_the_same_weights_as_from_memory(root, monkeypatch):
    flags = "--steps 6 --batch-size 8 --rate 1e-3 --flip --crop 1 --image-size 12"
    assert classify(root, f"{flags} --run whole") == 0
    monkeypatch.setattr("treadle.vision.dataset.MOST_BYTES_KEPT", 0)
    with monkeypatch.context() as patch:
        patch.setattr(treadle.Step, "log", lambda step, _: step.number == 3 and signal.raise_signal(signal.SIGTERM))
        assert classify(root, f"{flags} --run stopped") and treadle.open("stopped").step == 3
    assert main(["resume", "stopped"]) == 0
    assert_same_weights("whole", "stopped")
    tuned = classifier(treadle.open("whole")).net.body.layernorm.weight
    assert not torch.equal(tuned, torch.ones(8)) and "It is kept" in Path("stopped/log.txt").read_text()


def test_fine_tuning_that_does_harm_is_undone(root):
    assert classify(root, "--run head") == 0 == classify(root, "--steps 3 --rate 10 --run harmed")
    assert_same_weights("head", "harmed")
    assert treadle.open("harmed").metrics["valid/accuracy"] == 1


def test_a_run_of_a_head_alone_says_how_to_fine_tune_it(root, capsys):
    assert classify(root, "--run head") == 0
    for flags in ("--run head --epochs 2", "--fork head --run tuned --fine-tune --steps 2"):
        assert classify(root, flags) == 2 and "give --init" in capsys.readouterr().err
    assert classify(root, "--init head --run tuned --steps 2") == 0 and treadle.open("tuned").step == 2


def test_fine_tuning_follows_by_itself_only_with_enough_images_and_errors(root, monkeypatch):
    monkeypatch.setattr(transfer, "LEAST_IMAGES", 18)
    monkeypatch.setitem(treadle.recipes.classify.settings.LEAST_STEPS, "pretrained", 1)
    assert classify(root, "--run easy") == 0 and treadle.open("easy").step == 1
    shutil.copytree(root / "photos", "photos")
    Path("photos/train/red/0.jpg").rename("photos/train/blue/red.jpg")
    assert classify(root, "--data photos --run hard") == 0 and treadle.open("hard").step == 3


def test_photos_on_disk_are_those_in_memory_and_a_bad_one_is_named_at_once(root, monkeypatch):
    monkeypatch.setattr("treadle.vision.dataset.MOST_BYTES_KEPT", 0)
    monkeypatch.setattr("treadle.vision.parts.MAX_BYTES", 5 * 3 * 16 * 16)
    opened = vision.open_images(root / "photos", (3, 16, 16))
    batches = list(torch.utils.data.DataLoader(opened.train, batch_size=5))
    with pytest.raises(treadle.UsageError, match="memory"):
        vision.load_images(root / "photos", 16)
    monkeypatch.setattr("treadle.vision.parts.MAX_BYTES", 2**30)
    for read, expected in zip(zip(*batches, strict=True), vision.load_images(root / "photos", 16).train, strict=True):
        assert torch.equal(torch.cat(read), expected)
    shutil.copytree(root / "photos", "photos")
    Path("photos/val/red/note.jpg").write_text("words")
    with pytest.raises(treadle.UsageError, match=r"note\.jpg"):
        vision.open_images("photos", (3, 16, 16))


def drop_a_weight():
    weights = load_file("vit/model.safetensors")
    del weights["vit.layernorm.weight"]
    save_file(weights, "vit/model.safetensors", {"format": "pt"})


def keep_only_a_pickle():
    torch.save(load_file("vit/model.safetensors"), "vit/pytorch_model.bin")
    Path("vit/model.safetensors").unlink()


@pytest.mark.parametrize(
    ("damage", "flags", "words"),
    [
        (drop_a_weight, "", "its weights lack layernorm.weight"),
        (keep_only_a_pickle, "", "model.safetensors"),
        (Path("vit/preprocessor_config.json").unlink, "", "no preprocessor_config.json"),
        (Path("vit/config.json").unlink, "", "it has no config.json"),
        (None, "--pretrained ./absent/backbone", "absent/backbone as an image backbone: it is not a folder"),
        (None, "--model fast", "not for --pretrained"),
        (None, "--fine-tune false --epochs 2", "need --fine-tune"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(root, capsys, damage, flags, words):
    shutil.copytree(root / "vit", "vit")
    damage and damage()
    assert classify(root, flags, "vit") == 2 and not Path("runs").exists()
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message


def test_a_runs_record_cannot_name_code_for_the_backbone(root):
    assert classify(root, "--run r") == 0
    record = json.loads(Path("r/run.json").read_text())
    record["notes"]["backbone"] |= dict.fromkeys(("attn_implementation", "_attn_implementation"), "eager")
    Path("r/run.json").write_text(json.dumps(record))
    assert classifier(treadle.open("r")).net.body.config._attn_implementation == "sdpa"
