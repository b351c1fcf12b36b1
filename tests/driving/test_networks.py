"""Networks, losses and schedules, against the original's figures."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import treadle
from treadle.recipes.driving.jitter import jittered
from treadle.recipes.driving.losses import losses, scores
from treadle.recipes.driving.network import Driver, Outputs
from treadle.recipes.driving.policy import drivable
from treadle.recipes.driving.schedule import Stalling, is_flat
from treadle.recipes.driving.settings import Driving
from treadle.recipes.driving.trunks import ResNet

BATCH = {
    "branch": torch.tensor([0, 2]),
    "controls": torch.tensor([[0, 0.5, 0], [-0.2, 0, 1]]),
    "speed": torch.tensor([0.25, 1]),
    "embeddings": torch.zeros(2, 768),
}
OUTPUTS = Outputs(
    torch.tensor([0.1, 0.2, 0.3, 0.4]).view(1, 4, 1).expand(2, 4, 3),
    torch.full((2,), 0.5),
    (torch.full((2, 512), 0.1), torch.full((2, 128), -0.2), torch.full((2, 128), 0.5)),
)


def test_the_control_loss():
    assert losses(OUTPUTS, BATCH, Driving())["loss"] == pytest.approx(0.329875)
    for loss, expected in (("L1", 0.3205), ("L2", 0.130969)):
        original = Driving(loss=loss, branch_weights=[0.95] * 4 + [0.05 / 2])
        assert losses(OUTPUTS, BATCH, original)["loss"] == pytest.approx(expected, abs=1e-6)


def test_the_mimic_loss_and_the_validation_errors():
    settings = Driving(model="mimic", teacher=Path("teacher"))
    trained, scored = losses(OUTPUTS, BATCH, settings), scores(OUTPUTS, BATCH, settings)
    assert (trained["mimic"], trained["loss"]) == pytest.approx((1.117453, 1.117453 + 0.329875))
    assert (scored["mimic_mse"], scored["mimic_mae"]) == pytest.approx((0.943360, 3.144533))
    assert (scored["loss"], scored["mse"]) == pytest.approx((2.1 / 6 + 3.144533, 1.01 / 6 + 0.943360))
    by_command = [float(scored[f"{name}_mae/right"]) for name in ("control", "steer", "always_straight")]
    assert by_command == pytest.approx([0.5, 0.5, 0.2])
    assert float(scored["mimic_mae/right"]) == pytest.approx(3.144533)
    assert scored["steer_mae/left"].value is None


@pytest.mark.parametrize("model", ["baseline", "mimic"])
def test_a_lone_sample_trains_its_own_head_only(model):
    settings = Driving(model=model, intention_trunk="shared", mimic_weight=0)
    network = Driver(settings)
    batch = {name: field[1:] for name, field in BATCH.items()}
    batch["picture"] = torch.randint(256, (1, 88, 200, 3), dtype=torch.uint8)
    losses(network(batch), batch, settings)["loss"].backward()
    assert [any(p.grad.any() for p in head.parameters()) for head in network.branches] == [False, False, True, False]
    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize(("lag", "cuts"), [(1000, (7000, 13_000)), (1, (6001, 12_001))])
def test_the_rate_falls_on_a_stalled_loss(lag, cuts):
    schedule, rates = Stalling(2e-4, 0.1, 5000, lag), {}
    for number in range(1, 25_001):
        step = SimpleNamespace(number=number, values={"loss": torch.tensor(1 + 1e-5 * number)})
        rates[number] = 2e-4 * schedule.factor_at(step, None)
        schedule.after_step(step, lambda value: [value])
    found = [rates[number] for cut in cuts for number in (cut - 1, cut)]
    assert [*found, rates[25_000]] == pytest.approx([2e-4, 2e-5, 2e-5, 2e-6, 1e-7])


def test_staleness():
    errors, spiked = [0.5, 0.4, 0.3, 0.31, 0.32], [0.5, 0.4, 0.35, 0.3, 0.26, 0.23, 0.2, 0.9]
    for series, counts in ((errors, [3, 3]), ([*errors, 0.33], [4, 4]), (spiked, [8, 0])):
        assert [treadle.steps_without_decrease(series, discard=share) for share in (0, 0.1)] == counts
        assert is_flat(series, 3) == (counts == [4, 4])


def test_a_slight_brake_is_dropped():
    controls = np.array([[-2, 0, 0.04], [0, 0.5, 0.4], [0, -1, 1.5], [0.1, 0.2, 0.3]])
    assert drivable(controls).tolist() == [[-1, 0, 0], [0, 0.5, 0], [0, 0, 1], [0.1, 0.2, 0.3]]


def test_pretrained_weights_see_bgr_as_they_saw_rgb():
    published, trunk = ResNet("resnet18", 3, 8).eval(), ResNet("resnet18", 3, 8).eval()
    trunk.embedding = published.embedding
    weights = {key: value for key, value in published.state_dict().items() if "embedding" not in key}
    save_file(weights | {"fc.bias": torch.zeros(1000)}, "net.safetensors")
    trunk.load_pretrained("net.safetensors")
    rgb = torch.rand(1, 3, 88, 200)
    torch.testing.assert_close(trunk(rgb.flip(1)), published(rgb), rtol=1e-4, atol=1e-4)
    save_file({"conv1.weight": torch.zeros(1)}, "other.safetensors")
    with pytest.raises(treadle.UsageError, match="not those of a resnet18"):
        trunk.load_pretrained("other.safetensors")
    with pytest.raises(treadle.UsageError, match="neither a file"):
        trunk.load_pretrained("absent.safetensors")


def test_imagenet_weights_from_hugging_face():
    hub, name = pytest.importorskip("huggingface_hub"), "timm/resnet18.a1_in1k"
    if not os.environ.get("CI") and not hub.try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"{name} is not downloaded")
    trunk = ResNet("resnet18", 3, 8)
    trunk.load_pretrained(name)
    assert trunk.layer4[1].bn2.num_batches_tracked > 0


def test_jitter_varies_each_frame_and_keeps_a_red_light_red():
    frames = torch.tensor([[[[25, 30, 255], [110, 255, 30], [100, 95, 95]]]], dtype=torch.uint8).repeat(500, 1, 1, 1)
    torch.manual_seed(0)
    torch.testing.assert_close(jittered(frames, 0), frames.float())
    red, green, road = jittered(frames, 0.5)[:, 0].unbind(1)
    assert (red[:, 2] > red[:, 1]).all() and (green[:, 1] > green[:, 2]).all()
    assert road.min() < 60 and road.max() > 160 and red.max() == 255
