"""Generated programs give the plain loop's result, and resume bit for bit. The long form is a benchmark."""

import sys
from dataclasses import fields, replace

import pytest
import torch
from differential.check import DEVICE, TORCH_REFUSES, Mismatch, check, compare_with_plain, describe, shrink
from differential.models import LAYERS
from differential.on_ranks import check_on_ranks
from differential.optimizers import OPTIONS
from differential.program import CHANGES, DATA, LOSSES, SCHEDULES, SEVERAL_A_CALL, STOPS, STYLES, Program, generate
from differential.treadle_loop import TreadleLoop

WITHOUT = ["sparse_embedding"] if "simulator.cuda" in sys.modules else []  # the simulated GPU has no sparse tensors
SEEDS = range(100)


def assert_passes(program):
    try:
        outcome = check(program)
    except Exception as error:
        raise AssertionError(describe(*shrink(program, error))) from error
    if outcome == TORCH_REFUSES:
        pytest.skip(f"plain torch refuses {program} here")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program(seed):
    assert_passes(generate(seed, WITHOUT))


def test_a_compiled_program():
    options, changes, stops = (("amsgrad", True),), (("edit_lr", 2),), (("signal", 3),)
    program = Program(compile=True, layers=("tied", "scalar"), optimizer="AdamW", options=options, loss="ignored")
    assert_passes(replace(program, **SEVERAL_A_CALL, clip=0.3, average=0.5, schedule="cosine"))
    assert_passes(replace(program, clip=0.3, average=0.5, schedule="cosine", changes=changes, stops=stops))


@pytest.mark.skipif(DEVICE != "cpu" and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_programs_on_two_ranks():
    outcomes = check_on_ranks([generate(seed, WITHOUT, ranks=2) for seed in range(15)], DEVICE)
    assert not (failures := [failure for _, failure in outcomes if failure]), "\n".join(failures)


def test_the_quick_sample_holds_every_feature():
    wanted = {*LAYERS, *OPTIONS, *LOSSES, *DATA, *STYLES, *SCHEDULES, *CHANGES, *STOPS}
    wanted |= {field.name for field in fields(Program)} - {"ranks", "compile"}
    assert not wanted.difference(*(generate(seed).features for seed in SEEDS))


@pytest.mark.parametrize(
    "fault",
    [{"clip": 0.301}, {"average": 0.505}, {"options": (("eps", 1e-6),)}, {"options": (("weight_decay", 0.02),)}],
    ids=str,
)
def test_the_comparison_notices_a_small_fault(fault):
    program = Program(layers=("conv",), optimizer="AdamW", clip=0.3, average=0.5)
    loop = TreadleLoop(replace(program, **fault), DEVICE)
    with pytest.raises(Mismatch, match="off by"):
        compare_with_plain(program, DEVICE, loop.run(), loop.hook.order, {})
