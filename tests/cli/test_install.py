"""Treadle on a machine with no extras, no git and no C++ compiler."""

import json
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import treadle
from treadle.errors import EXTRAS

pytestmark = pytest.mark.xdist_group("bare")

HIDDEN = "soundfile soxr tensorboard ray optuna highway_env huggingface_hub onnx onnxscript onnxruntime mlflow wandb"
TRAINING = {
    "classify": "classify --width 8",
    "sequence": "sequence train --widths 8 --io-sizes 8 --boundaries 4",
    "cells": "cells train --channels 4 --layers 3 --batch-size 8",
    "widths": "widths train --blocks 1 --batch-size 8",
}
NEEDING = {
    "audio": "sequence train --data a.wav",
    "tensorboard": "classify --tensorboard",
    "ray": "sweep ray --recipe classify seed=1 --ray",
    "optuna": "sweep optuna --recipe classify --method optuna --trials 1 seed=1..9",
    "driving": "driving collect --out episodes",
    "onnx": "export classify --out a.onnx",
}
BARE = """
import contextlib, io, json, pathlib, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
import torch, treadle
from treadle.cli import main

model = torch.nn.Linear(2, 2)
keywords = dict(optimizer=torch.optim.AdamW(model.parameters()), batch_size=2, device="cpu", run="own")
treadle.fit(model, lambda m, x: m(x).mean(), torch.ones(2, 2), steps=10**8, hooks=lambda s: s.stop(), **keywords)
endings = {}
for line in sys.argv[2:]:
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        endings[line] = main(line.split()), errors.getvalue()
pathlib.Path("endings.json").write_text(json.dumps(endings))
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The folder in which one such process ran a script that is long enough to compile, and then all the commands."""
    folder = tmp_path_factory.mktemp("bare")
    (folder / "a.wav").write_text("sound")
    lines = [*(f"{line} --steps 1 --device cpu --run {name}" for name, line in TRAINING.items()), *NEEDING.values()]
    environment = os.environ | {"PATH": str(folder), "CXX": "g++"}
    subprocess.run([sys.executable, "-c", BARE, HIDDEN, *lines], cwd=folder, env=environment, check=True, timeout=300)
    return folder


def test_everything_trains_without_a_compiler(bare):
    assert [plan["why"] for plan in treadle.open(bare / "own").plan["updates"].values()] == [
        "no C++ compiler was found"
    ]
    assert {name: treadle.open(bare / name).status for name in TRAINING} == dict.fromkeys(TRAINING, "finished")


@pytest.mark.parametrize("extra", NEEDING)
def test_a_command_names_the_line_that_installs_its_extra(bare, extra):
    status, message = json.loads((bare / "endings.json").read_text())[NEEDING[extra]]
    declared = declared_extras()[extra]
    assert status == 2 and len(message.splitlines()) == 1
    assert shlex.split(message.partition("Install it with:")[2]) == [sys.executable, "-m", "pip", "install", *declared]


def declared_extras():
    return tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_every_extra_has_its_install_line():
    assert {name: packages for name, packages in declared_extras().items() if name not in ("dev", "bench")} == EXTRAS
