"""The engine's keywords as the flags of each recipe."""

import shlex

import pytest
import torch

import treadle
from treadle.cli import main

CELLS = "--channels 2 --layers 3 --valid-size 16 --batch-size 8"
WIDTHS = "--blocks 1 --ratios 0.5 1 --valid-size 16 --calibration 8 --batch-size 8"


def train(words, run="run"):
    assert main(shlex.split(f"{words} --run {run} --device cpu --precision fp32 --quiet")) == 0
    return treadle.open(run)


@pytest.mark.parametrize(
    "words",
    [
        f"cells train {CELLS} --train-size 20",
        f"cells search {CELLS} --nodes 1 --train-size 40 --finalists 2",
        f"widths train {WIDTHS} --train-size 20",
    ],
)
def test_twenty_samples_give_two_whole_batches_of_eight(words):
    run = train(f"{words} --epochs 1 --drop-last --micro-batch-size 4")
    assert (run.step, run.settings["micro_batch_size"]) == (2, 4)


def test_a_search_drops_batches_of_its_weight_trainings_alone():
    words = f"widths search {WIDTHS} --train-size 20 --shared-epochs 1 --samples 2 --jobs 1 --search-batch 12"
    run = train(f"{words} --finalists 2 --epochs 1 --drop-last --micro-batch-size auto")
    assert (run.step, treadle.open("run/shared").step) == (2, 2)


def test_channels_last_is_on_unless_it_is_turned_off_and_changes_only_rounding():
    words = "classify --model resnet20 --steps 2 --batch-size 16 --valid-size 16 --rate 0.01"
    usual, off, plain = train(words), train(f"{words} --channels-last false", "off"), train(f"{words} --plain", "plain")
    assert [run.plan["channels_last"] for run in (usual, off, plain)] == [True, False, False]
    for run in (usual, off):
        torch.testing.assert_close(run.weights(), plain.weights(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("sequence train --micro-batch-size 4", "does not take"),
        ("driving train --drop-last", "does not take"),
        ("classify --micro-batch-size 0", "--micro-batch-size must be at least 1"),
        ("classify --micro-batch-size half", "a whole number or auto"),
        ("classify --batch-size 5000 --drop-last", "no batch of 5000"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(words, cause, capsys):
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err
