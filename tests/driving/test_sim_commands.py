"""`driving collect` and `driving drive`."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from driving.recorded import train
from PIL import Image

import treadle
from treadle.cli import main
from treadle.recipes.driving.policy import load_policy
from treadle.recipes.driving.settings import Small
from treadle.recipes.driving.sim.drivers import load_drivers
from treadle.recipes.driving.sim.interface import LEFT, Route
from treadle.recipes.driving.sim.scoring import Outcome

pytest.importorskip("highway_env")

from treadle.recipes.driving.sim import testing
from treadle.recipes.driving.sim.expert import expert, pedals
from treadle.recipes.driving.sim.junction import Junction

COLLECT = ["driving", "collect", "--episodes", "2", "--noise", "0.5"]


@pytest.fixture(scope="module")
def collected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collected")
    assert main([*COLLECT, "--out", str(folder)]) == 0
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def measurements(episode):
    return [json.loads(path.read_text()) for path in sorted(episode.glob("measurements_*.json"))]


def test_files_and_fields_are_those_of_a_real_carla_episode(collected, shared):
    real, ours = shared / "driving/dataset/episode_00000", collected / "episode_00000"
    assert {path.name for path in real.iterdir()} <= {path.name for path in ours.iterdir()}
    with Image.open(real / "LeftRGB_00000.png") as theirs, Image.open(ours / "LeftRGB_00000.png") as image:
        assert (image.size, image.mode) == (theirs.size, "RGB")
    theirs, frame = measurements(real)[0], measurements(ours)[0]
    absent = {"frameNumber", "platformTimestamp", "hand_brake", "reverse", "nonPlayerAgents", "waypoints"}
    assert frame.keys() == theirs.keys() - absent


def test_each_frame_has_every_view_and_masks_hold_ids_in_red(collected):
    episode = collected / "episode_00000"
    frames = measurements(episode)
    assert [frame["gameTimestamp"] for frame in frames] == list(range(0, 100 * len(frames), 100))
    assert len(list(episode.glob("*.png"))) == 6 * len(frames)
    left, right = (np.array(Image.open(episode / f"{side}SemanticSeg_00000.png")) for side in ("Left", "Right"))
    assert not left[..., 1:].any()
    assert (right[..., 0] == 8).sum() > (left[..., 0] == 8).sum()  # the near sidewalk is on the right


def test_targets_steer_against_the_noise(collected):
    frames = [frame for episode in collected.glob("episode_*") for frame in measurements(episode)]
    moving = [frame for frame in frames if frame["playerMeasurements"]["forwardSpeed"] > 3 and frame["directions"] == 2]
    target, driven = np.array([(frame["steer"], frame["steer_noise"]) for frame in moving]).T
    assert np.corrcoef(target, driven - target)[0, 1] < -0.2


def test_disturbed_pedals_are_recorded_and_never_the_targets():
    assert (
        main(
            [
                "driving",
                "collect",
                "--episodes",
                "1",
                "--noise",
                "0",
                "--pedal-noise",
                "1",
                "--sides",
                "false",
                "--out",
                "data",
            ]
        )
        == 0
    )
    frames = measurements(Path("data/episode_00000"))
    for frame in frames:
        stops = [frame[f"stop_{name}"] for name in ("traffic_lights", "vehicle", "pedestrian")]
        wanted = pedals(frame["playerMeasurements"]["forwardSpeed"], frame["directions"], stops)
        assert (frame["throttle"], frame["brake"], frame["steer_noise"]) == (*wanted, frame["steer"])
    pushes = [frame["throttle_noise"] - frame["throttle"] for frame in frames]
    assert min(pushes) < -0.2 and max(pushes) > 0.2


def test_lapses_disturb_the_car_and_never_the_targets_and_each_frame_has_its_own_look():
    flags = "--episodes 1 --noise 0 --lapses 1 --random-looks 1 --every 5 --traffic dense --sides false --out data"
    assert main(["driving", "collect", *flags.split()]) == 0
    episode = Path("data/episode_00000")
    frames = measurements(episode)
    assert [frame["gameTimestamp"] for frame in frames] == list(range(0, 500 * len(frames), 500))
    assert json.loads((episode / "metadata.json").read_text())["density"] == "dense"
    for frame in frames:
        stops = [frame[f"stop_{name}"] for name in ("traffic_lights", "vehicle", "pedestrian")]
        wanted = pedals(frame["playerMeasurements"]["forwardSpeed"], frame["directions"], stops)
        assert (frame["throttle"], frame["brake"]) == wanted
    assert any(frame["brake"] > 0 and frame["throttle_noise"] > 0 for frame in frames)
    skies = set()
    for number in range(len(frames)):
        image, mask = (
            np.array(Image.open(episode / f"Central{name}_{number:05d}.png")) for name in ("RGB", "SemanticSeg")
        )
        skies.add(tuple(np.median(image[mask[..., 0] == 0], 0)))
    assert len(skies) == len(frames) > 3


def test_random_speeds_change_the_stored_speed_and_pedals_and_nothing_else(collected):
    assert main([*COLLECT, *["--episodes", "1", "--random-speeds", "0.5", "--sides", "false", "--out", "data"]]) == 0
    ours, plain = (measurements(folder / "episode_00000") for folder in (Path("data"), collected))
    changed = []
    for frame, true in zip(ours, plain, strict=True):
        speed = frame["playerMeasurements"]["forwardSpeed"]
        stops = [true[f"stop_{name}"] for name in ("traffic_lights", "vehicle", "pedestrian")]
        assert (frame["throttle"], frame["brake"]) == pedals(speed, true["directions"], stops)
        assert (frame["steer"], frame["throttle_noise"]) == (true["steer"], true["throttle_noise"])
        changed.append(speed != true["playerMeasurements"]["forwardSpeed"])
    assert np.mean(changed) == pytest.approx(0.5, abs=0.15)


def test_a_collection_that_knew_no_pedal_noise_is_continued(collected):
    shutil.copytree(collected, "old")
    Path("old/metadata.json").write_text(json.dumps({"treadle": {"noise": 0.5, "seed": 0, "sides": True}}))
    assert main([*COLLECT, "--out", "old"]) == 0


def test_train_without_data_records_a_few_drives_and_flags_beat_its_small_defaults():
    assert main(["driving", "train", "--steps", "2", "--batch-size", "64", "--quiet", "--run", "run"]) == 0
    run = treadle.open("run")
    assert (run.step, run.settings["batch_size"], run.config["perception_size"]) == (2, 64, Small.perception_size)
    assert "valid/loss" in run.metrics and main(["resume", "run"]) == 0


def test_an_interrupted_collection_ends_as_the_same_files(collected):
    shutil.copytree(collected, "again")
    Path("again/episode_00001").rename("again/unfinished")
    Path("again/unfinished/CentralRGB_09999.png").write_text("half")
    assert main([*COLLECT, "--out", "again"]) == 0
    assert contents(Path("again")) == contents(collected)


def test_other_settings_and_other_folders_are_refused(collected, capsys):
    assert main([*COLLECT, "--out", str(collected), "--seed", "1"]) == 2
    assert "--seed 0, not 1" in capsys.readouterr().err
    assert main([*COLLECT, "--out", str(collected), "--random-looks", "0.5"]) == 2
    assert "--random-looks 0.0, not 0.5" in capsys.readouterr().err
    Path("notes.txt").write_text("mine")
    assert main([*COLLECT, "--out", "."]) == 2
    assert "did not write" in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("notes.txt")]


def test_drive_writes_scores_and_an_animation(capsys):
    flags = "--routes 3 --densities empty --out new/scores.csv --record new/drive.gif"
    assert main(["driving", "drive", "straight", *flags.split()]) == 0
    assert "33% (6%-79%)" in capsys.readouterr().out
    rows = list(csv.DictReader(Path("new/scores.csv").read_text().splitlines()))
    assert [(row["model"], row["look"], row["density"], row["routes"], float(row["nocrash"])) for row in rows] == [
        ("straight", look, "empty", "3", 1 / 3) for look in ("seen", "unseen")
    ]
    with Image.open("new/drive.gif") as animation:
        assert animation.n_frames > 50


@pytest.mark.parametrize("model", ["baseline", "squeeze"])
def test_a_run_senses_on_the_road_what_was_recorded_for_it(collected, model):
    train(f"--data {collected} --model {model} --angles 0 --steps 2 --run run")
    (kind, drivers), policy, junction = load_drivers("run"), load_policy("run"), Junction()
    state, episode = junction.reset(Route(LEFT, "empty", "noon", False, (0, 0, 0, 0))), collected / "episode_00000"
    for number, frame in enumerate(measurements(episode)[:60]):
        image, mask = (
            np.array(Image.open(episode / f"Central{name}_{number:05d}.png")) for name in ("RGB", "SemanticSeg")
        )
        stops = [frame["stop_traffic_lights"], frame["stop_vehicle"], frame["stop_pedestrian"]]
        speed = frame["playerMeasurements"]["forwardSpeed"]
        expected = policy(image[None], mask[None, ..., 0], [stops], [speed], [int(frame["directions"])])
        assert list(drivers([state], [junction.view])[0]) == expected[0].tolist()
        state = junction.step((frame["steer_noise"], frame["throttle_noise"], frame["brake_noise"]))
    assert kind == model


def test_drive_takes_the_best_weights_or_the_last(collected, monkeypatch):
    train(f"--data {collected} --angles 0 --steps 1 --run run")
    loaded, load = [], treadle.Run.load
    monkeypatch.setattr(treadle.Run, "load", lambda run, model, which, raw: loaded.append(which) or load(run, model, 1))
    monkeypatch.setattr(testing, "attempts", lambda *arguments: [Outcome("lost", True)])
    for flags in ("", "--checkpoint last"):
        assert main(f"driving drive run --looks seen --densities empty {flags}".split()) == 0
    assert loaded == ["best", "last"]


def test_an_oracle_run_has_the_experts_pedals(collected):
    train(f"--data {collected} --angles 0 --steps 2 --oracle --run run")
    junction = Junction()
    state = junction.reset(Route(LEFT, "empty", "noon", True, (0,)))
    (controls,), experts = load_drivers("run")[1]([state], [junction.view]), expert(state, junction.view)
    assert controls[1:] == pytest.approx(experts[1:]) and controls.steer != experts.steer
    assert load_drivers("run")[0] == "baseline+oracle"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("collect --episodes 0", "--episodes must be"),
        ("collect --noise nan", "--noise must be"),
        ("collect --every 0", "--every must be"),
        ("collect --lapses 2", "--lapses must be"),
        ("collect --seed -1", "--seed must be"),
        ("drive expert --routes 10", "multiple of 3"),
        ("drive expert --densities busy", "empty or regular or dense"),
        ("drive expert --record drive.mp4", "ends in .gif"),
        ("drive .", "not a run"),
        ("drive exprt", "'exprt' is not a run"),
    ],
)
def test_mistakes_are_named(words, cause, capsys):
    assert main(["driving", *words.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_missing_simulator_names_the_extra():
    code = "import sys; sys.modules['highway_env'] = None; from treadle.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, "driving", "collect"], capture_output=True, text=True)
    assert done.returncode == 2 and "highway-env" in done.stderr
