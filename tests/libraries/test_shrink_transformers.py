import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import treadle
from treadle.cli import main
from treadle.recipes import widths

STAGES = {"hidden_sizes": [32, 64], "depths": [1, 2]}
ATTENTION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
CONFIGS = {
    "resnet": lambda: tf.ResNetConfig(embedding_size=16, **STAGES),
    "mobilenet": lambda: tf.MobileNetV2Config(depth_multiplier=0.25),
    "regnet": lambda: tf.RegNetConfig(embedding_size=16, groups_width=8, **STAGES),
    "convnext": lambda: tf.ConvNextConfig(num_stages=2, drop_path_rate=0.1, **STAGES),
    "convnextv2": lambda: tf.ConvNextV2Config(num_stages=2, **STAGES),
    "vit": lambda: tf.ViTConfig(image_size=32, patch_size=8, **ATTENTION),
}


def loss(model, batch):
    return model(**batch).loss


def macs(model, x):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model.eval()(x)
    return counter.get_total_flops()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_vision_model_is_halved_and_rebuilt(name):
    torch.manual_seed(0)
    model, again = (tf.AutoModelForImageClassification.from_config(CONFIGS[name]()) for _ in range(2))
    x = torch.randn(32, 3, 32, 32)
    data = {"pixel_values": x, "labels": torch.randint(2, (32,))}
    small = widths.shrink(model, loss, data, valid=data, budget=0.5, rounds=2, batch_size=16, epochs=1, run="run")
    assert 0.42 < macs(small, x) / macs(model, x) <= 0.5
    torch.testing.assert_close(widths.shrunk("run", again)(x).logits, small(x).logits)
    whole = treadle.open("run").notes["shrink"]["whole"]
    assert sum("heads of attention" in why for why in whole.values()) == (6 if name == "vit" else 0)
    assert all("classifier" in layer or "attention" in layer for layer in whole)
    if name == "convnext":
        treadle.export(small, x[:2], "small.pt2")


def test_the_command_shrinks_a_pretrained_backbone_on_two_ranks(capsys):
    torch.manual_seed(0)
    tf.Dinov2Model(
        tf.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8)
    ).save_pretrained("body")
    Path("body/preprocessor_config.json").write_text(json.dumps({"size": 24, "image_mean": 0.5, "image_std": 0.2}))
    for name, colour in (("blue", (30, 30, 200)), ("red", (200, 30, 30))):
        Path("photos", name).mkdir(parents=True)
        for index in range(20):
            pixels = np.random.default_rng(index).integers(-20, 20, (24, 24, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{name}/{index}.png")
    assert main(["classify", "--data", "photos", "--pretrained", "body", "--run", "big"]) == 0
    flags = ["--run", "small", "--budget", "0.8", "--steps", "3", "--distill", "1", "--ranks", "2"]
    subprocess.run([sys.executable, "-m", "treadle", "widths", "shrink", "big", *flags], check=True, timeout=300)
    before, after = treadle.open("small").notes["shrink"]["macs"]
    assert after <= 0.8 * before and treadle.open("small").metrics["test/accuracy"] == 1
    capsys.readouterr()
    assert main(["predict", "small", "photos/red/0.png"]) == 0
    assert "\tred\t" in capsys.readouterr().out
    assert main(["validate", "small"]) == 0
