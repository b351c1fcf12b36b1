"""The short trainings that end a width search and a cell search."""

import json
import math
import os
import random
import shutil
import signal
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import exit_code, forked, untimed
from stored.folders import unpack

import treadle
from treadle.cli import main
from treadle.cli.commands import recipe_settings
from treadle.recipes import cells, finals, widths
from treadle.recipes.cells.choosing import offers
from treadle.recipes.cells.derivation import derive_genotype
from treadle.recipes.cells.parsing import read_genotype
from treadle.recipes.widths.paths import path_of
from treadle.recipes.widths.space import text
from treadle.recipes.widths.task import Task

TINY = "--data bars.npz --valid-size 12 --batch-size 36 --steps 1 --precision fp32 --device cpu --quiet"
WIDTHS = f"widths search {TINY} --blocks 1 --ratios 0.5 --calibration 8 --shared-epochs 1 --samples 2 --jobs 0"
CELLS = f"cells search {TINY} --channels 2 --layers 3 --nodes 1"


def save_bars(wrong_test_labels=False):
    labels = np.arange(48) % 3
    images = np.random.default_rng(0).integers(100, size=(48, 8, 8), dtype=np.uint8)
    images[np.arange(48), 3 * labels] = 255
    np.savez("bars.npz", x_train=images, y_train=labels, x_test=images, y_test=(labels + wrong_test_labels) % 3)


@pytest.fixture(autouse=True)
def short_rounds(in_scratch_folder, monkeypatch):
    save_bars()
    monkeypatch.setattr(finals, "LEAST_STEPS", 2)


def run(command, folder="run"):
    assert main([*command.split(), "--run", folder]) == 0
    return treadle.open(folder)


def ranking(folder="run"):
    return json.loads(Path(folder, "outputs/finalists.json").read_text())


@pytest.mark.parametrize(
    ("count", "steps", "trainings"),
    [(8, 40, {10: 8, 20: 4, 40: 2}), (5, 40, {10: 5, 20: 3, 40: 2}), (2, 1, {1: 2}), (16, 4, {2: 16, 4: 2})],
)
def test_halving_sorts_finalists_whose_losses_never_cross(count, steps, trainings):
    losses, lengths = random.Random(count).sample(range(100), count), []

    def train(finalist, length):
        lengths.append(length)
        return {"loss": finalist.network + 1000 / length}

    ranked = finals.halve([finals.Finalist("", loss, {}) for loss in losses], steps, train)
    assert [finalist.network for finalist in ranked] == sorted(losses)
    assert Counter(lengths) == trainings


@pytest.mark.parametrize("command", [WIDTHS, CELLS], ids=["widths", "cells"])
def test_the_choice_survives_a_kill_and_a_stop_and_ignores_the_test_labels(command, monkeypatch):
    command += " --finalists 3 --final-steps 4"
    whole, steps_of, taken = run(command, "whole"), treadle.Loop.__iter__, []

    def signalled_at(count, number):
        def steps(loop):
            for step in steps_of(loop):
                if loop.run.path.parent.name == "finals":
                    taken.append(step.number)
                    if len(taken) == count:
                        os.kill(os.getpid(), number)
                yield step

        monkeypatch.setattr(treadle.Loop, "__iter__", steps)

    save_bars(wrong_test_labels=True)
    signalled_at(4, signal.SIGKILL)
    assert exit_code(forked(lambda: run(command, "cut"))) == -signal.SIGKILL
    signalled_at(6, signal.SIGTERM)
    assert main(["resume", "cut"]) == 128 + signal.SIGTERM
    assert treadle.open("cut").status == "stopped"
    assert main(["resume", "cut"]) == main(["resume", "cut"]) == 0
    assert taken == [1, 2] * 2 + [1, 2, 3, 4] * 2  # all but the one that had ended before the kill, and none twice
    cut, winner = treadle.open("cut"), ranking("cut")[0]
    assert ranking("cut") == ranking("whole") and untimed(cut) == untimed(whole)
    assert cut.status == "finished" and not Path("cut/finals").exists()
    assert winner.get("widths", winner.get("genotype")) == (
        text(path_of(cut)) if "widths" in winner else str(read_genotype("cut"))
    )
    assert all(row["origin"] in Path("cut/report.html").read_text() for row in ranking("cut"))


def test_after_an_allowed_change_every_finalist_trains_anew(monkeypatch):
    command = f"{CELLS} --finalists 2 --final-steps 2"
    with monkeypatch.context() as patch:
        patch.setattr(finals, "_publish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(command)
    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("finals"))
    for folder in ("run", "copy"):
        run(f"{command} --cutout 4 --allow cutout", folder)
    assert ranking("run") == ranking("copy")


def test_each_paths_score_is_that_of_a_plain_training_and_the_lowest_wins():
    done = run(f"{WIDTHS} --finalists 4 --final-steps 1 --optimizer sgd --rate 0.3")
    task, rows = Task(widths.Search.of(done)), ranking()
    (x, y), (held_out, labels) = task.images.train, task.images.valid
    assert {"mode", "uniform"} < {row["origin"] for row in rows}
    assert all(0.9 < row["MACs"] / task.space.budget(0.25) <= 1 for row in rows)
    losses = {}
    for row in rows:
        path = tuple(map(int, row["widths"].split(",")))
        torch.manual_seed(treadle.derive(0, "finals", 1))
        model = task.network([path])
        F.cross_entropy(model(x, path), y).backward()
        torch.optim.SGD(model.parameters(), 0.3, weight_decay=4e-5).step()
        losses[path] = F.cross_entropy(model.eval()(held_out, path), labels).item()
    assert [row["loss, 1 steps"] for row in rows] == pytest.approx(list(losses.values()), rel=1e-3)
    assert path_of(done) == min(losses, key=losses.get)


def test_a_dry_run_tries_two_finalists_for_a_few_steps(capsys):
    assert main(f"{CELLS} --final-steps 1000 --dry-run --quiet false --run run".split()) == 0
    assert "2 finalists, in rounds of 3 steps" in capsys.readouterr().out and not Path("run").exists()


def test_a_budget_that_only_one_path_fills_needs_no_training():
    assert text(path_of(run(f"{WIDTHS} --budget 1"))) == "16,16,16,32,32,64,64"
    assert "Choosing" not in Path("run/log.txt").read_text()


@pytest.mark.parametrize("broken", [{"derived"}, {"derived", "perturbed 1"}], ids=["one", "all"])
def test_a_finalist_that_diverges_loses(broken, monkeypatch, capsys):
    trained = finals.Trainings._trained

    def poisoned(self, finalist, steps):
        if finalist.origin not in broken:
            return trained(self, finalist, steps)
        with monkeypatch.context() as patch:
            patch.setattr(cells.task.Task, "normalised", lambda _, x: x * math.nan)
            return trained(self, finalist, steps)

    monkeypatch.setattr(finals.Trainings, "_trained", poisoned)
    status = main(f"{CELLS} --finalists 2 --run run".split())
    if len(broken) == 2:
        assert status == 1 and "every finalist diverged" in capsys.readouterr().err
    else:
        assert [(row["origin"], row["loss, 2 steps"] == "diverged") for row in ranking()] == [
            ("perturbed 1", False),
            ("derived", True),
        ]


def test_rival_cells_keep_to_the_searchs_limits():
    alphas = torch.randn(2, 9, 8, generator=torch.Generator().manual_seed(0))
    alphas[..., 3] += 1  # skip connections
    offered = [genotype for _, genotype in islice(offers(alphas, cells.Search(nodes=3, max_skips=1)), 30)]
    assert offered[0] == derive_genotype(alphas, 1) and len(set(offered)) == 30
    assert {(len(each.normal.nodes), each.normal.skips <= 1) for each in offered} == {(3, True)}


@pytest.mark.parametrize(("name", "command"), [("widths", "widths search"), ("cells_search", "cells search")])
def test_new_searches_have_finalists_and_stored_ones_and_the_papers_have_one(name, command):
    unpack(name)
    assert recipe_settings(command, {"run": "new"}).settled().finalists == 8
    assert recipe_settings(command, {"run": "run"}).settled().finalists == 1
    assert recipe_settings(command, {"preset": "paper"}).settled().finalists == 1
