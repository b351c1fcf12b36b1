"""COiLTRAiNE's own config files."""

import shutil
from pathlib import Path

import pytest
import torch
from driving.recorded import refusal, write_episodes

import treadle
from treadle.cli import main
from treadle.cli.config import read_config
from treadle.recipes.driving.network import Driver
from treadle.recipes.driving.settings import Driving
from treadle.recipes.settings import build

SHORT = "--steps 1 --batch-size 2 --compile false --device cpu --precision fp32 --quiet --pretrained null --save 1"


@pytest.fixture
def configs(shared):
    return shared / "driving/configs"


def read(path):
    return build(Driving, read_config(Driving, path))


def edited(configs, name, added="", old="", new=""):
    text = (configs / f"{name}.yaml").read_text()
    assert old in text
    Path("mine.yaml").write_text(f"{text.replace(old, new)}\n{added}\n")
    return Path("mine.yaml")


@pytest.mark.parametrize(
    ("name", "count"), [("sam_squeeze", 23_825_677), ("sam_mimic", 45_280_653), ("cilrs_baseline", 23_405_517)]
)
def test_parameter_counts(configs, name, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in Driver(read(configs / f"{name}.yaml")).parameters()) == count


@pytest.mark.parametrize(
    "chain",
    [
        {
            "sam_squeeze": "nocrash_segmaskinput_allintentions/resnet34segmaskinputallrealintentions10",
            "sam_mimic": "a/b",
        },
        {"cilrs_baseline": "nocrash/resnet34imnet10", "preload": "a/b"},
        {"conv_sample": "a/b", "eccv_augmented": "a/c"},
    ],
    ids="-".join,
)
def test_each_takes_a_step(configs, monkeypatch, chain):
    episodes = write_episodes("episodes", 1, 2).resolve()
    monkeypatch.setenv("COIL_DATASET_PATH", str(episodes.parent))
    for name in [
        "Town01_coiltraine",
        "Town01_val",
        "CoILTrain",
        "TrainValidation",
        "CoILTrainTown03",
        "5HoursW1-3-6-8",
    ]:
        Path(name).symlink_to(episodes)
    for name, place in chain.items():
        file = Path("configs", f"{place}.yaml")
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(configs / f"{name}.yaml", file)
        start = "--init-checkpoint 1 --rate 0" if name == "preload" else ""
        assert main(f"driving train --config {file} {SHORT} {start}".split()) == 0
        run = treadle.open(Path("runs", place))
        assert (run.status, run.step) == ("finished", 1) and run.metrics["train/loss"] > 0
        assert ("train/mimic" in run.metrics) == (name == "sam_mimic")
    if "preload" in chain:
        assert torch.equal(*(treadle.open(f"runs/{place}").weights()["join.0.weight"] for place in chain.values()))
    shutil.rmtree("runs")  # a gigabyte


def test_values_and_the_note_on_inert_keys(configs, capsys):
    mimic = read(configs / "sam_mimic.yaml")
    (note,) = capsys.readouterr().err.splitlines()
    assert note.count("DATA_USED") == 1 and "BALANCE_DATA" in note
    assert (mimic.angles, mimic.hours, mimic.valid, mimic.stale) == ([0], 10, "Town01_val", True)
    assert (mimic.mimic_weight, mimic.embedding_weights, mimic.pretrained) == (0.067, [0.43, 0.14, 0.43], "imagenet")
    assert mimic.validate_at == list(range(20_000, 1_000_001, 20_000))
    eccv = read(configs / "eccv_augmented.yaml")
    assert (eccv.seed, eccv.hours, eccv.decay_after, eccv.augmentation, eccv.oracle) == (42, 1, 1000, "high", True)
    assert (eccv.loss, eccv.speed_factor, eccv.join.dropouts) == ("L2", 40, [0.5])
    preload = read(configs / "preload.yaml")
    assert (preload.init, preload.init_checkpoint) == (Path("runs/nocrash/resnet34imnet10"), 320_000)


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        (
            "SPLIT: [['speed_module', [0.0666]], ['throttle', [0.1]], ['weights', [1, 3]]]",
            {"split": "speed-throttle", "thresholds": [0.0666, 0.1], "shares": [1, 3]},
        ),
        (
            "SPLIT: {pedestrian: [], vehicle: [], traffic_lights: [], move: [], weights: inverse}",
            {"split": "hazards-moving", "shares": []},
        ),
        ("REMOVE: {angle: -30}\nTRAIN_DATASET_NAMES: [a, b]", {"angles": [0, 30], "data": "a", "more_data": ["b"]}),
        (
            "SAVE_SCHEDULE: range( 0 , 5 , 2 )\nTARGETS: ('steer', 'throttle', 'brake')\nINPUTS: ('speed_module',)",
            {"save_at": [0, 2, 4]},
        ),
        ("WEATHERS: [1, 3]\nPEDESTRIAN_PERCENTAGE: 0\nLOG_IMAGE_WRITING_FREQUENCY: 10", {"hours": 50}),
        ("TRAIN_DATASET_NAME: (old)\nTRAIN_DATASET_NAMES: '[]'\nSPLIT: []", {"data": "(old)", "split": None}),
        ("TRAIN_DATASET_NAME:", {"data": "1HoursW1-3-6-8", "cosine": False}),
        ("USE_SPEED_REP_LOSS: False", {"embedding_weights": [0.333, 0, 0.334]}),
        (
            "USE_REPRESENTATION_LOSS: True\nEXPERT_EXP_FOLDER: a\nEXPERT_EXP: '010'\nPERCEPTION_REP_SIZE: 400",
            {"intention_trunk": "shared", "intention_size": 112, "teacher": Path("runs/a/010")},
        ),
    ],
)
def test_other_keys(configs, added, expected):
    settings = read(edited(configs, "cilrs_baseline", added))
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(configs, encoding):
    text = (configs / "sam_mimic.yaml").read_text().replace("\n", " \n\n")
    Path("MINE.YAML").write_text(text, encoding, newline="\r\n")
    assert vars(read(Path("MINE.YAML"))) == vars(read(configs / "sam_mimic.yaml"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"added": "BATCH_SIZ: 3"}, "no key 'BATCH_SIZ'; did you mean BATCH_SIZE?"),
        ({"old": "  Gas:", "new": "  Gaz:"}, "VARIABLE_WEIGHT: there is no key 'Gaz'; did you mean Gas?"),
        ({"added": "batch_size: 3"}, "no key 'batch_size'; did you mean BATCH_SIZE?"),
        ({"added": "SAVE_SCHEDULE: sorted([2, 1])"}, "SAVE_SCHEDULE must be a list"),
        ({"added": "SAVE_SCHEDULE: range(0, 999999999999)"}, "more than 100,000 steps"),
        ({"added": "A: &a [1, 1]\nB: &b [*a, *a]\nSPLIT: [*b, *b]"}, "alias"),
        ({"added": "SPLIT: " + "[" * 5000}, "nested"),
        ({"added": "REMOVE: {angles: [-30, 0, 30]}"}, "REMOVE leaves no camera"),
        ({"old": "  perception:", "new": "  Perception:"}, "the section perception is missing"),
        ({"added": "SEQUENCE_STRIDE: 2"}, "SEQUENCE_STRIDE can only be 1"),
        ({"added": "SPLIT: {steer: [0], weights: [1, 1]}"}, "steer is no grouping"),
        ({"old": "resnet34", "new": "resnet50"}, "name must be conv or resnet18 or resnet34"),
    ],
)
def test_mistakes_are_named(configs, capsys, change, cause):
    message = refusal(capsys, f"driving train --config {edited(configs, 'cilrs_baseline', **change)}")
    assert "mine.yaml" in message and cause in message
