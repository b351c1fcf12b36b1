"""Generated programs, the recipes and the examples, each for a few steps."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from differential.check import TORCH_REFUSES, check, describe
from differential.program import generate
from gpu.devices import SIMULATED, simulated_only
from harness import signal_at, untimed
from stored.programs import write_episodes

import treadle
from treadle.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
NEED_THE_NETWORK = ("finetune", "lora", "text_classification")
CELLS = "--layers 3 --batch-size 8 --train-size 96 --valid-size 8 --epochs 1"
RECIPES = {
    "classify": "classify --width 4 --batch-size 16 --steps 6 --valid-size 32",
    "classify resnet": "classify --model resnet20 --batch-size 16 --steps 6 --valid-size 32",
    "cells search": f"cells search {CELLS} --channels 8 --nodes 1 --finalists 2 --final-steps 5",
    "cells train": f"cells train {CELLS} --channels 8 --auxiliary 0 --batch-size 16",
    "widths": "widths search --blocks 1 --batch-size 8 --train-size 48 --valid-size 16 --calibration 16 "
    "--ratios 0.25 0.5 --shared-epochs 1 --optimizer sgd --epochs 1 --search-batch 8 --samples 2 --jobs 0 "
    "--finalists 2",
    "sequence": "sequence train --data text.txt --widths 16 --io-sizes 16 --boundaries 8 --batch-size 4 --steps 6",
    "driving": "driving train --data town --angles 0 --conv.channels 2 2 --conv.kernels 5 3 --conv.strides 4 4 "
    "--conv.dropouts 0 0 --conv-fc.neurons 8 --conv-fc.dropouts 0 --perception-size 8 --speed-fc.neurons 8 "
    "--speed-fc.dropouts 0 --join.neurons 8 --join2.neurons 8 --branches.neurons 8 --branches.dropouts 0.1 "
    "--speed-head.neurons 8 8 --batch-size 4 --steps 6",
}


@pytest.mark.parametrize("seed", range(100, 145))
def test_a_generated_program_matches_the_plain_loop(seed):
    program = generate(seed, ["sparse_embedding"] * SIMULATED)
    try:
        outcome = check(program, "cuda")
    except Exception as error:
        raise AssertionError(describe(program, error, "cuda")) from error
    if outcome == TORCH_REFUSES:
        pytest.skip(f"plain torch refuses {program} here")


def before_each_step(monkeypatch, hook):
    """Commands and scripts take no hooks, so it is called from around their loops."""
    steps_of = treadle.Loop.__iter__

    def hooked(loop):
        for step in steps_of(loop):
            hook(loop, step)
            yield step

    monkeypatch.setattr(treadle.Loop, "__iter__", hooked)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_does_not_wait_needs_no_float64_and_resumes(recipe, monkeypatch):
    def watch(loop, step):
        seen.append((loop.device.type, step.number))
        # A step of the logits needs the scores of its paths.
        trains = recipe != "widths" or "distribution" not in loop.state
        torch.cuda.set_sync_debug_mode("error" if step.number == 3 and trains else "default")
        if stops and step.number == 4:
            signal_at(stops.pop())(step)

    def go(run):
        return main(f"{RECIPES[recipe]} --device cuda --compile false --log 100 --quiet --run {run}".split())

    write_episodes()
    Path("text.txt").write_text("".join(f"{number * number} " for number in range(300)))
    if SIMULATED:
        monkeypatch.setattr(torch.cuda.get_device_properties(), "has_fp64", False)
    seen, stops = [], []
    before_each_step(monkeypatch, watch)
    try:
        assert go("straight") == 0 and ("cuda", 4) in seen
        stops.append(4)
        assert go("stopped") != 0 and go("stopped") == 0
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert untimed(treadle.open("stopped")) == untimed(treadle.open("straight"))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(path.name, marks=[simulated_only] * (path.stem in NEED_THE_NETWORK))
        for path in sorted([*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*.ipynb")])
    ],
)
def test_an_example_runs(name, monkeypatch):
    def shorten(loop, step):
        devices.add(loop.device.type)
        if step.number == 2:
            step.stop()

    devices = set()
    before_each_step(monkeypatch, shorten)
    if name.endswith(".ipynb"):
        cells = json.loads((EXAMPLES / name).read_text())["cells"]
        exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {})
    else:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert devices == {"cpu" if name == "physics.py" else "cuda"}
