"""Reading episodes, drawing samples and augmenting them."""

import codecs
import dataclasses
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from driving.recorded import refusal, settings_for, write_episodes, write_frame
from PIL import Image

import treadle
from treadle.recipes.driving import samples as sampling
from treadle.recipes.driving.augment import Augmenter, strength
from treadle.recipes.driving.batches import Frames
from treadle.recipes.driving.episodes import MAX_BYTES, ROW
from treadle.recipes.driving.network import planes
from treadle.recipes.driving.rows import BLOCK, spilled
from treadle.recipes.driving.samples import Samples, training_samples, validation_samples
from treadle.recipes.driving.splits import Draw, groups

EPISODE = Path("data/episode_00000")


def frames_of(folder="data", **values):
    settings = settings_for(folder, **values)
    return Frames(training_samples(settings), settings)


def everything(folder="data", **values):
    frames = frames_of(folder, **values)
    return frames.take(np.arange(len(frames.samples)))


def test_the_real_frame(shared):
    batch = everything(shared / "driving/dataset")
    steer = 0.03735574707388878
    expected = [[steer, 0.75, 0], [steer + 0.3, 0.75, 0], [steer - 0.3, 0.75, 0]]
    np.testing.assert_allclose(batch["controls"], expected, rtol=1e-6)
    np.testing.assert_allclose(batch["speed"], [7.308496606128756e-06 / 12] * 3, rtol=1e-6)
    assert batch["branch"].tolist() == [0, 0, 0]
    for camera, seen in zip(("Central", "Left", "Right"), planes(batch["picture"]), strict=True):
        rgb = np.asarray(Image.open(shared / f"driving/dataset/episode_00000/{camera}RGB_00000.png"))
        np.testing.assert_allclose(seen, rgb[..., ::-1].transpose(2, 0, 1) / 255, rtol=1e-6)


def test_side_cameras_steer_back_to_the_centre():
    for number, (steer, speed) in enumerate([(0.1, 10), (0.1, 5), (0.9, 0)]):
        write_frame(EPISODE, number, steer=steer, speed=speed)
    expected = [[0.1, 0.266021, -0.066021], [0.1, 0.4, -0.2], [0.9, 1, 0.6]]
    np.testing.assert_allclose(everything()["controls"][:, 0].view(3, 3), expected, atol=1e-6)


def test_speed_from_velocity_and_the_command_at_the_goal():
    motion = {"velocity_x": 3, "velocity_y": 12, "velocity_z": 4, "rotation_yaw": 90, "rotation_pitch": 30}
    write_frame(EPISODE, 0, playerMeasurements={}, directions=0, **motion)
    write_frame(EPISODE, 1, playerMeasurements={}, directions=4)
    file = EPISODE / "measurements_00001.json"
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes() + b"\r\n")
    batch = everything(angles=[0], speed_factor=1)
    assert batch["speed"].tolist() == pytest.approx([6 * 3**0.5 + 2, 0])
    assert batch["branch"].tolist() == [0, 2]


def test_masks_in_both_forms_and_sides_only_with_their_own():
    write_frame(EPISODE, 0, stop_traffic_lights=0.25, stop_vehicle=0.5)
    ids = np.zeros((88, 200), np.uint8)
    ids[0, :13] = range(13)
    Image.fromarray(np.dstack([ids, ids * 0 + 99, ids * 0])).save(EPISODE / "CentralSemanticSeg_00000.png")
    batch = everything(model="squeeze")
    assert batch["stops"].tolist() == [[0.25, 0.5, 1]]
    assert planes(batch["picture"])[0, :, 0, :13].T.nonzero()[:, 1].tolist() == [0, 0, 0, 0, 1, 0, 2, 3, 2, 0, 4, 0, 5]
    (EPISODE / "CentralSemanticSeg_00000.png").unlink()
    Image.fromarray(ids).save(EPISODE / "SemanticSeg_00000.png")
    assert torch.equal(everything(model="squeeze")["picture"], batch["picture"])
    Image.fromarray(ids + 1).save(EPISODE / "SemanticSeg_00000.png")
    with pytest.raises(treadle.UsageError, match=r"SemanticSeg_00000\.png.*id 13"):
        everything(model="squeeze")


def test_full_frames_are_cut():
    write_frame(EPISODE, 0, cameras=["Central"])
    frame = np.zeros((600, 800, 3), np.uint8)
    frame[90:485] = (200, 100, 50)
    Image.fromarray(frame).save(EPISODE / "CentralRGB_00000.png")
    assert everything()["picture"].flatten(0, 2).unique(dim=0).tolist() == [[50, 100, 200]]
    assert not everything(cut=[115, 510])["picture"][0, -1].any()


def test_hours_take_whole_episodes_in_natural_order_and_count_frames():
    for name in ("episode_10", "episode_9", "episode_100"):
        for number in range(2):
            write_frame(Path("data", name), number)
    Path("data/episode_1").mkdir()
    settings = settings_for("data", hours=3 / 36_000)
    samples = training_samples(settings)
    assert ([path.name for path in samples.episodes], len(samples)) == (["episode_9", "episode_10"], 12)
    assert len(validation_samples(settings)) == 18
    assert len(training_samples(dataclasses.replace(settings, more_data=[settings.data]))) == 24
    held = settings_for("data", valid=None)
    assert [path.name for path in validation_samples(held).episodes] == ["episode_100"]
    assert [path.name for path in training_samples(held).episodes] == ["episode_9", "episode_10"]


def test_the_cache_goes_by_content(monkeypatch):
    write_episodes("data", 1, 2)
    before = everything()
    with monkeypatch.context() as patch:
        patch.setattr(sampling, "read_picture", None)
        Path("data").rename("moved")
        assert torch.equal(everything("moved")["picture"], before["picture"])
    write_frame(Path("moved/episode_00000"), 1, steer=0.5)
    after = everything("moved")
    assert after["controls"][3, 0] == 0.5 and not torch.equal(after["picture"][3], before["picture"][3])
    frames_of("moved").samples.pictures("rgb", [90, 485]).path.write_bytes(b"")
    assert torch.equal(everything("moved")["picture"], after["picture"])


@pytest.mark.parametrize(
    "rename",
    [str.upper, str.lower, lambda name: name[:-4] + name[-4:].upper(), lambda name: name.replace("_0000", "_")],
)
@pytest.mark.parametrize("model", ["baseline", "squeeze"])
def test_names_as_copying_leaves_them_and_stray_files(rename, model):
    clean = everything(write_episodes("data", 2, 2), model=model)
    for path in [*Path("data").glob("*/*_00001.*"), *EPISODE.glob("Left*0.png"), EPISODE]:
        path.rename(path.with_name(rename(path.name)))
    for folder in [Path("data"), *Path("data").iterdir()]:
        for name in (".DS_Store", "._measurements_00000.json", "measurements_00000.json.bak", "episode_7.zip"):
            (folder / name).write_bytes(b"\0")
        (folder / "latest").symlink_to("nowhere")
    torch.testing.assert_close(everything(model=model), clean, rtol=0, atol=0)


def test_two_files_for_one_frame_are_refused():
    write_frame(EPISODE, 0)
    shutil.copyfile(EPISODE / "LeftRGB_00000.png", EPISODE / "LeftRGB_0.png")
    with pytest.raises(treadle.UsageError, match=r"both LeftRGB_0\.png and LeftRGB_00000\.png"):
        everything()


def test_data_without_any_speed_is_pointed_out(capsys):
    write_frame(EPISODE, 0, playerMeasurements={"forward_speed": 3})
    everything()
    assert "has a forwardSpeed or a velocity" in capsys.readouterr().err
    write_frame(EPISODE, 1)
    everything()
    assert not capsys.readouterr().err


def test_saved_runs_know_their_data_by_this_name(shared):
    """Version 0.1.0 gave it. With another, its runs would refuse to continue."""
    assert frames_of(shared / "driving/dataset").describe() == {
        "length": 3,
        "sample": "85cd459a707e1848bda98fd45a4ef3e6",
    }


def test_many_samples_are_checked_and_drawn_without_being_held():
    block = np.zeros(BLOCK - 1, ROW)
    block["brake"][::100] = 1
    settings = settings_for(".", split="brake", thresholds=[0.5], shares=[0, 1])
    tracemalloc.start()
    try:
        samples = Samples([], spilled([block] * 100, ROW))
        samples.require(("steer",), "this test")
        rows = Draw(samples, settings)(np.random.default_rng(0), 1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * block.nbytes
    assert (rows % len(block) % 100 == 0).all() and len(set(rows // len(block))) > 95


def without(name):
    return lambda text: json.dumps({key: value for key, value in json.loads(text).items() if key != name}).encode()


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("CentralRGB_00001.png", lambda content: content[:200], "Truncated"),
        ("LeftRGB_00001.png", lambda content: b"text", "not a PNG"),
        ("LeftRGB_00001.png", lambda content: content[:-13] + b"?" + content[-12:], "checksum"),
        ("LeftRGB_00001.png", lambda content: bytes(MAX_BYTES + 1), "larger than"),
        ("measurements_00001.json", lambda content: b"[" * 1_000_000, "nested too deeply"),
        ("RightRGB_00001.png", None, "is missing"),
        ("measurements_00001.json", without("steer"), "'steer' is missing"),
        ("measurements_00001.json", lambda content: content[:20], "not valid JSON"),
        ("measurements_00001.json", lambda content: content.replace(b"0.5", b"NaN"), "throttle must be a finite"),
        ("measurements_00001.json", lambda content: content.replace(b'ions": 2', b'ions": 7'), "directions must be"),
    ],
)
def test_a_fault_names_its_file_and_cause(capsys, file, damage, cause):
    write_episodes("data", 2, 2)
    path = EPISODE / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    message = refusal(capsys, "driving train --data data --workers 2 --run run")
    assert str(path) in message and cause in message
    assert not Path("run").exists()


def test_a_missing_or_empty_folder(capsys):
    assert "there is no folder nowhere" in refusal(capsys, "driving train --data nowhere --workers 2")
    assert "has no episodes" in refusal(capsys, "driving train --data . --workers 2")


@pytest.mark.parametrize(
    ("split", "thresholds", "expected"),
    [
        ("brake", [0, 0.3], [[0, 3, 4, 5], [1], [2]]),
        ("speed", [0.05, 0.5], [[3, 4], [0, 1, 2], [5]]),
        ("speed-throttle", [0.1, 0.5], [[4], [0, 1, 2, 3, 5]]),
        ("hazards", [], [[1], [2], [2], [3, 5], [0, 4]]),
        ("hazards-moving", [], [[1], [2], [2], [5], [0, 3, 4]]),
        ("noise", [], [[0], [1, 4], [2, 3, 5]]),
    ],
)
def test_groups(split, thresholds, expected):
    rows = [
        {"steer_noise": 0.2},
        {"brake": 0.3, "brake_noise": 0, "stop_pedestrian": 0.4},
        {"brake": 1, "stop_pedestrian": 0, "stop_vehicle": 0.9},
        {"speed": 0.5, "stop_traffic_lights": 0},
        {"speed": 0.5, "throttle": 0.8, "throttle_noise": 1},
        {"speed": 9, "stop_traffic_lights": 0.5},
    ]
    for number, fields in enumerate(rows):
        write_frame(EPISODE, number, cameras=["Central"], **fields)
    settings = settings_for("data", split=split, thresholds=thresholds)
    assert [
        np.flatnonzero(each).tolist() for each in groups(training_samples(settings).table[:], settings).values()
    ] == expected


@pytest.mark.parametrize(
    ("split", "shares", "field", "expected"),
    [
        (None, [], "branch", [0.9, 1 / 30, 1 / 30, 1 / 30]),
        ("command", [], "branch", [0.25] * 4),
        ("command", [4, 3, 2, 1], "branch", [0.4, 0.3, 0.2, 0.1]),
        ("camera", [0.1, 0.7, 0.2], "angle", [0.1, 0.7, 0.2]),
    ],
)
def test_draws_reach_the_shares_and_every_sample(town, split, shares, field, expected):
    settings = settings_for(town, split=split, shares=shares)
    samples = training_samples(settings)
    rows = Draw(samples, settings)(np.random.default_rng(0), 50_000)
    assert np.unique(samples.table[field][rows], return_counts=True)[1] / len(rows) == pytest.approx(expected, abs=0.01)
    assert len(set(rows)) == len(samples)


def test_a_share_for_an_empty_group_is_refused(town, capsys):
    line = f"driving train --data {town} --split noise --shares 1 1"
    assert "a share for each of" in refusal(capsys, line)
    assert "'steering noise' has a share of 1, but no samples" in refusal(capsys, f"{line} 1")


def test_batches_follow_from_their_position(town):
    frames = frames_of(town, augmentation="hard_harder")
    reading = treadle.Reading(seed=3, batch_size=60, training=True)
    batches = [batch for batch, _ in frames.read(reading, 2, 0)]
    torch.testing.assert_close([batch for batch, _ in frames.read(reading, 2, 3)], batches[3:], rtol=0, atol=0)
    assert not torch.equal(batches[0]["speed"], next(frames.read(reading, 1, 0))[0]["speed"])
    for epoch, low, high in [(2, 0.1, 0.6), (200_000, 0.99, 1)]:
        augmented, plain = (next(each.read(reading, epoch, 0))[0]["picture"] for each in (frames, frames_of(town)))
        assert low <= (augmented != plain).flatten(1).any(1).float().mean() <= high
    scored = [next(each.read(treadle.Reading(), 0, 0))[0]["picture"] for each in (frames, frames_of(town))]
    assert torch.equal(*scored)


def test_strength_follows_the_presets():
    high = strength("high", 180 * 80_000)
    assert (high.chance, high.per_channel, high.blur, high.light) == pytest.approx((0.15, 0.1, 1, 50 / 3))
    assert (*high.gain, *high.contrast) == pytest.approx((0.818, 11 / 7, 0.9, 39 / 35))
    assert strength("soft_harder", 120_000) == strength("soft", 180_000)
    assert strength("medium", round(180 * 196416.6)).damage == pytest.approx(0.198667 - 0.1601 / 2)


def test_each_operation_keeps_to_its_range():
    limits = dataclasses.replace(strength("high", 180 * 80_000), damage=0.2, per_channel=0.5)
    augmenter, flat = Augmenter(limits, 0), torch.full((400, 3, 20, 20), 28.0)
    for changed, (low, high) in [
        (augmenter.add(flat) - 28, (-limits.light, limits.light)),
        (augmenter.gain(flat) / 28, limits.gain),
        ((128 - augmenter.contrast(flat)) / 100, limits.contrast),
    ]:
        assert [changed.min(), changed.max()] == pytest.approx([low, high], abs=(high - low) / 50)
        assert (changed[:, 0] != changed[:, 1]).float().mean() == pytest.approx(0.5, abs=0.1)
    for drop in (augmenter.patches, augmenter.specks):
        assert (drop(flat) == 0).float().mean() == pytest.approx(0.1, abs=0.025)
    assert augmenter.noise(flat).std((1, 2, 3)).max() == pytest.approx(0.2, abs=0.02)
    point = torch.zeros_like(flat)
    point[:, 2, 10, 10] = 1
    blurred = augmenter.blur(point)
    torch.testing.assert_close(blurred.sum((2, 3)), point.sum((2, 3)))
    assert (blurred[:, 2].sum(1) @ (torch.arange(20.0) - 10) ** 2).max() == pytest.approx(1, abs=0.05)
    assert augmenter.grey(point)[:, 0, 10, 10].max() == pytest.approx(0.299, abs=0.01)
