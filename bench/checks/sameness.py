"""Whether a disturbed run ended like an undisturbed one."""

from pathlib import Path

import torch

import treadle


def assert_same(disturbed: Path, undisturbed: Path) -> None:
    """Weights and history, bit for bit."""
    runs = [treadle.open(disturbed), treadle.open(undisturbed)]
    assert [run.status for run in runs] == ["finished"] * 2, disturbed
    torch.testing.assert_close(*(run.weights("last") for run in runs), rtol=0, atol=0)
    first, second = (
        [{name: value for name, value in row.items() if not name.startswith("time/")} for row in run.history]
        for run in runs
    )
    assert first and first == second, disturbed
