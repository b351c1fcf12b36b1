"""train, embed, validate and the policy, as people call them."""

import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from driving.recorded import TINY, refusal, settings_for, train, write_episodes, write_frame
from PIL import Image

import treadle
from treadle.cli import main
from treadle.recipes.driving import schedule, training
from treadle.recipes.driving import teacher as teaching
from treadle.recipes.driving.policy import drivable, load_policy
from treadle.recipes.driving.samples import training_samples

LEARNING = "--split command --rate 3e-3 --cosine --steps 80 --validate 40"


@pytest.fixture(scope="module")
def teacher(town, tmp_path_factory, own_cache):
    run = tmp_path_factory.mktemp("teacher")
    train(f"--data {town} --model squeeze {LEARNING} --run {run}")
    return run


def predictions(run, name="outputs/predictions.csv"):
    with Path(run, name).open() as file:
        return list(csv.DictReader(file))


def assert_the_policy_predicts_alike(run):
    rows = [row for row in predictions(run) if row["angle"] == "0"]

    def files(name):
        return [Path(row["episode"], name.format(int(row["frame"]))) for row in rows]

    rgb, masks = (
        np.stack([Image.open(file) for file in files(f"Central{kind}_{{:05d}}.png")]) for kind in ("RGB", "SemanticSeg")
    )
    measured = [json.loads(file.read_text()) for file in files("measurements_{:05d}.json")]
    speeds = [each["playerMeasurements"]["forwardSpeed"] for each in measured]
    commands = [each["directions"] for each in measured]
    controls = load_policy(run)(rgb, masks[..., 0], np.ones((len(rows), 3)), speeds, commands)
    expected = np.array([[row[name] for name in ("steer", "throttle", "brake")] for row in rows], float)
    np.testing.assert_allclose(controls, drivable(expected), atol=1e-5)


def test_a_baseline_beats_always_straight_on_each_turn(town, monkeypatch):
    monkeypatch.setattr(training, "GLIMPSE_EVERY", 40)
    train(f"--data {town} {LEARNING} --workers 2 --run run")
    run = treadle.open("run")
    for command in ("left", "right"):
        assert run.metrics[f"valid/always_straight_mae/{command}"] == pytest.approx(0.5)
        assert run.metrics[f"valid/steer_mae/{command}"] < 0.25
    assert list(run.best) == ["min:valid/loss", "min:valid/mse"]
    rows = predictions("run")
    errors = [float(row[name]) - float(row[f"true_{name}"]) for row in rows for name in ("steer", "throttle", "brake")]
    assert len(rows) == 90 and np.abs(errors).mean() == pytest.approx(run.best["min:valid/loss"]["value"], rel=1e-4)
    assert (
        "predicted" in run.history[0]["train/sample"]
        and Path("run", run.history[0]["train/pictures"]["image"]).exists()
    )
    assert "time/images_per_second" in run.history[-1]
    assert 0 < run.metrics["train/lowest_loss"] <= run.metrics["train/loss"]
    assert_the_policy_predicts_alike("run")


def test_a_mimic_learns_the_embeddings_that_embed_made(town, teacher, capsys, monkeypatch):
    assert_the_policy_predicts_alike(teacher)
    assert main(["driving", "embed", str(teacher)]) == 0
    files = [line.partition(": ")[2] for line in capsys.readouterr().out.splitlines()]
    assert [np.load(file).shape for file in files] == [(60, 288), (30, 288)]
    monkeypatch.setattr(teaching, "Frames", None)
    train(f"--data {town} --model mimic --teacher {teacher} {LEARNING} --run run")
    train(f"--data {town} --model mimic --teacher {teacher} {LEARNING} --mimic-weight 1e-9 --run careless")
    run, careless = treadle.open("run"), treadle.open("careless")
    for name in ("perception", "speed", "intention"):
        assert run.metrics[f"valid/mimic_mse/{name}"] < careless.metrics[f"valid/mimic_mse/{name}"] / 2
    assert main(["validate", "run", "--quiet", "--batch-size", "7", "--device", "cpu"]) == 0
    scored = json.loads(Path("run/validation/valid/step-000000080.json").read_text())["metrics"]
    assert scored == pytest.approx({name: run.metrics[f"valid/{name}"] for name in scored}, rel=1e-4, abs=1e-6)
    assert Path("run/validation/valid/predictions.csv").read_text() == Path("run/outputs/predictions.csv").read_text()


def test_the_map_loss_is_the_distance_to_the_teachers_first_channels(town, teacher, capsys):
    flags = f"--data {town} --model mimic --teacher {teacher} --map-weight 2 --steps 2"
    train(f"{flags} --run run")
    run = treadle.open("run")
    keywords = training.scoring(run)
    samples, mimic = keywords["data"].samples, run.load(keywords["model"]).eval()
    rows, squeeze = np.arange(len(samples)), teaching.Teacher(teacher)
    batch, masks = keywords["data"].take(rows), training.Frames(samples, squeeze.settings).take(rows)["picture"]
    own = torch.nn.Sequential(*list(mimic.perception)[:8])(batch["picture"].permute(0, 3, 1, 2) / 255)
    one_hot = torch.nn.functional.one_hot(masks.long(), 6).permute(0, 3, 1, 2).float()
    target = torch.nn.Sequential(*list(squeeze.model.perception)[:8])(one_hot)
    expected = (own - target)[:, :6].square().mean().item()
    assert run.metrics["valid/map_mse"] == pytest.approx(expected, rel=1e-4)
    settings = dataclasses.replace(training.settings_of(run), embedding_weights=[0, 0, 0], mimic_weight=0.5)
    assert training.losses(mimic(batch), batch, settings)["mimic"].item() == pytest.approx(expected, rel=1e-4)
    assert "--map-weight 0" in refusal(capsys, f"driving train {TINY} {flags} --rows 60 --run other")


def test_only_training_withholds_intentions_and_never_a_lights():
    write_frame(Path("data/episode_0"), 0, stop_traffic_lights=0, stop_vehicle=0, stop_pedestrian=0)
    settings = settings_for("data", model="squeeze", withhold=0.75)
    frames = training.Frames(training_samples(settings), settings)
    ((drawn, _),) = frames.read(treadle.Reading(batch_size=400, training=True), 0, 0)
    assert drawn["stops"].mean(0).tolist() == pytest.approx([0, 0.75, 0.75], abs=0.07)
    assert not next(frames.in_order("cpu"))["stops"].any()


def test_each_checkpoint_keeps_its_predictions():
    write_episodes("data", 2, 8)
    train("--data data --steps 4 --validate 2 --keep all --batch-size 5 --rate 0.01 --log 2 --run run")
    assert main(["validate", "run", "--quiet", "--batch-size", "7"]) == 0
    history = treadle.open("run").history
    assert [row["step"] for row in history if "valid/loss" in row] == [2, 4]
    assert not any("predictions" in name for row in history for name in row)
    settings = training.settings_of(treadle.open("run"))
    frames = training.scoring(treadle.open("run"))["data"]
    batch = frames.take(np.arange(len(frames.samples)))
    for step in (2, 4):
        model = treadle.open("run").load(training.Driver(settings), step).eval()
        expected = model(batch).controls(batch["branch"]).detach()
        for folder in ("outputs", "validation/valid"):
            rows = predictions("run", f"{folder}/predictions/step-{step:09d}.csv")
            found = [[float(row[name]) for name in ("steer", "throttle", "brake")] for row in rows]
            np.testing.assert_allclose(found, expected, atol=1e-5)
            assert [row["frame"] for row in rows] == [row["frame"] for row in predictions("run")]


def test_preloading_can_keep_the_optimizer(capsys):
    write_episodes("data", 1, 4)
    train("--data data --steps 4 --save-at 3 --keep all --run first")
    flags = "--data data --init first --init-checkpoint 3"
    train(f"{flags} --steps 1 --run fresh")
    train(f"{flags} --init-optimizer --steps 1 --run kept")
    old, fresh, kept = (
        treadle.open(name).optimizer_state(step)["state"] for name, step in [("first", 3), ("fresh", 1), ("kept", 1)]
    )
    assert old
    for place, own in old.items():  # both have had the same gradient
        assert (fresh[place]["step"], kept[place]["step"]) == (1, 4)
        torch.testing.assert_close(kept[place]["exp_avg"], 0.9 * own["exp_avg"] + fresh[place]["exp_avg"])
    assert main(["resume", "kept", "--steps", "2"]) == 0
    assert treadle.open("kept").optimizer_state()["state"][0]["step"] == 5
    weights = treadle.open("first").checkpoint() / "model.safetensors"
    assert "needs a run" in refusal(capsys, f"driving train {TINY} --data data --init {weights} --init-optimizer")


def test_a_folders_name_never_reads_as_a_formula():
    write_frame(Path("=1+1/episode_0"), 0)
    train("--data =1+1 --valid =1+1 --steps 1 --run run")
    assert {row["episode"] for row in predictions("run")} == {str(Path("=1+1/episode_0").resolve())}


def test_embeddings_follow_the_sample_and_the_teacher(teacher):
    def embeddings(by, steers, speed=3):
        for number, steer in enumerate(steers):
            write_frame(Path("data/episode_0"), number, steer=steer, speed=speed)
        return by.embeddings(training_samples(settings_for("data", model="squeeze")))[np.arange(2)]

    first = teaching.Teacher(teacher)
    before = embeddings(first, [-0.5, 0.5])
    assert not np.allclose(before[0], before[1])
    np.testing.assert_allclose(embeddings(first, [0.5, -0.5]), before[::-1], atol=1e-6)
    assert not np.allclose(embeddings(first, [-0.5, 0.5], speed=9), before)
    train("--data data --model squeeze --steps 1 --run other")
    assert not np.allclose(embeddings(teaching.Teacher(Path("other")), [-0.5, 0.5]), before)


def test_a_run_continues_bit_for_bit_and_not_on_other_data(capsys):
    write_episodes("data", 2, 8)
    flags = "--data data --augmentation high --split camera --accumulate 2 --validate 3 --save-at 0 2"
    train(f"{flags} --steps 6 --run whole")
    train(f"{flags} --steps 3 --run parts --keep all")
    assert treadle.open("parts").checkpoints == [0, 2, 3]
    assert main(["resume", "parts", "--steps", "6"]) == 0
    torch.testing.assert_close(treadle.open("parts").weights(), treadle.open("whole").weights(), rtol=0, atol=0)
    assert predictions("parts") == predictions("whole")
    write_frame(Path("data/episode_00000"), 5, throttle=0.9)
    assert "data" in refusal(capsys, "resume parts --steps 9")


def test_the_rate_is_cut_alike_across_a_resume(monkeypatch):
    monkeypatch.setattr(schedule, "CHECK_EVERY", 10)
    write_episodes("data", 1, 4)
    flags = "--data data --rate 1e-5 --decay-after 8 --log 1"
    train(f"{flags} --steps 40 --run whole")
    for steps in (7, 25, 40):
        train(f"{flags} --steps {steps} --run parts")
    whole, parts = ([row["train/lr"] for row in treadle.open(name).history] for name in ("whole", "parts"))
    assert whole == parts and whole[-1] < whole[0] / 5


def test_a_stale_validation_finishes_the_run():
    for number in range(2):
        write_frame(Path("data/episode_0"), number, throttle=50)
        write_frame(Path("opposite/episode_0"), number, throttle=-50)
    train("--data data --valid opposite --stale --rate 3e-3 --steps 90 --validate-at 5 10 15 20 25 30 --run run")
    run = treadle.open("run")
    assert (run.status, run.step, run.best["min:valid/loss"]["step"]) == ("finished", 20, 5)


def test_mistakes_about_the_teacher(town, teacher, capsys):
    line = f"driving train {TINY} --data {town} --model mimic"
    assert "needs --teacher" in refusal(capsys, line)
    assert "is not a run" in refusal(capsys, f"{line} --teacher nowhere")
    assert "[32, 128, 128] features" in refusal(capsys, f"{line} --teacher {teacher} --intention-size 8")
    train(f"--data {town} --model mimic --mimic-weight 0 --steps 1 --run untaught")
    assert "a teacher is a --model squeeze" in refusal(capsys, "driving embed untaught")
