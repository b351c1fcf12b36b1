"""Runs stored by an earlier release continue without `allow`, and end as that release ended them."""

import re

import pytest
import torch
from stored.folders import RUNS, ending, rewrite_states, unpack
from stored.programs import PROGRAMS, STOP
from torch.testing import assert_close

import treadle

ROUNDING = {"fp16": 1e-3, "driving": 1e-3}  # BatchNorm on flat pictures magnifies it
# That release left BatchNorm's statistics out of the average, so they and the scores of the averaged model differ now.
AVERAGED_STATISTICS = r"(saved|left)/.*running_|valid/"
NOT_COMPARED = {
    "average_with_batch_norm": AVERAGED_STATISTICS,
    # A bias before BatchNorm has rounding noise for a gradient, which Adam turns into whole steps.
    "format_1": AVERAGED_STATISTICS + r"|.*/model\.(0\.bias|1\.running_mean)|state/optimizer\.1\.exp",
    "driving": r"valid/|.*/model\.perception\.([04]\.bias|[15]\.running_mean)",
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def assert_ends_as_stored(name):
    history, tensors = ending(PROGRAMS[name](first=False))
    stored_history, stored_tensors = torch.load(RUNS / f"{name}.pt")
    rounding = ROUNDING.get(name, 5e-5)

    def compared(values):
        return {key: value for key, value in values.items() if not re.match(NOT_COMPARED.get(name, "$"), key)}

    assert tensors.keys() == stored_tensors.keys()
    for key, stored in compared(stored_tensors).items():
        allowed = rounding * stored.abs().max().item() + 1e-7 if stored.is_floating_point() else 0
        assert_close(tensors[key], stored, rtol=0, atol=allowed, msg=lambda text, key=key: f"{key}: {text}")
    assert [row["step"] for row in history] == [row["step"] for row in stored_history]
    for row, stored in zip(history, stored_history, strict=True):
        assert row.keys() == stored.keys()
        for key, value in compared(stored).items():
            if isinstance(value, float | list):
                assert_close(row[key], value, rtol=rounding, atol=1e-6, msg=lambda text, key=key: f"{key}: {text}")
            else:
                assert row[key] == value, key


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_stored_run_ends_as_its_release_ended_it(name):
    unpack(name)
    assert_ends_as_stored(name)


@pytest.mark.parametrize(
    ("name", "key", "lost"),
    [
        ("format_1", "exp_avg", torch.zeros_like),
        ("two_optimizers", "exp_avg_sq", torch.zeros_like),
        ("classify", "mean", torch.zeros_like),
        ("driving", "exp_avg", torch.zeros_like),
        ("stateful_sampler", "sampler.passes", lambda passes: 0 if passes == 1 else passes),
        ("stateful_stream", "position", lambda position: 8),
        ("fp16", "scale", lambda scale: 1024.0),
    ],
)
def test_the_comparison_notices_lost_state(name, key, lost):
    def damaged(value):
        if type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == key:
            return key, lost(value[1])
        if isinstance(value, dict):
            return {inner: damaged(item) for inner, item in value.items()}
        return type(value)(map(damaged, value)) if type(value) in (list, tuple) else value

    unpack(name)
    rewrite_states(damaged)
    with pytest.raises(AssertionError, match="not close"):
        assert_ends_as_stored(name)


def test_a_stored_run_opens():
    unpack("format_1")
    run = treadle.open("run")
    assert (run.status, run.step, run.checkpoints) == ("stopped", STOP, [7, STOP])
    assert run.best["min:valid/loss"]["step"] == 7 and [row["step"] for row in run.history] == [3, 6, 7, 9]
    assert_close(run.weights("best"), run.weights(7), rtol=0, atol=0)
