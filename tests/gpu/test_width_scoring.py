"""A width search reads its paths' scores from the device once, however many paths and batches there are."""

import torch
from gpu.devices import Waits

from treadle.recipes.widths import Search
from treadle.recipes.widths.scorers import Recalibrated
from treadle.recipes.widths.task import Task


def test_three_paths_on_three_batches_wait_once():
    task = Task(Search(blocks=1, valid_size=300, calibration=8))
    network, paths = task.network(), [task.space.draw(seed, 0.25) for seed in range(3)]
    on_cpu = Recalibrated(task, network, "fp32")(paths, range(300))
    scorer = Recalibrated(task, network.cuda(), "fp32")
    scorer(paths[:1], range(1))  # this moves the calibration images
    with Waits() as waits:
        answers = scorer(paths, range(300))
    assert waits.count == 1
    torch.testing.assert_close(answers[..., 0], on_cpu[..., 0], rtol=1e-2, atol=1e-2)
