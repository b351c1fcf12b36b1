import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import treadle
from bench.recipes import cells_reference as reference
from bench.recipes.cells_weights import copy_weights, counterparts
from treadle.cli import main
from treadle.recipes.cells import Retraining, Search, classifier, scoring
from treadle.recipes.cells.derivation import derive_genotype
from treadle.recipes.cells.parsing import read_genotype
from treadle.recipes.cells.retraining import Retrainer
from treadle.recipes.cells.searching import Searcher
from treadle.recipes.cells.task import Task
from treadle.trees import tensors_in

TINY = "--data bars.npz --channels 2 --layers 3 --batch-size 8 --precision fp32 --device cpu --quiet"
SEARCH, TRAIN = f"cells search {TINY} --nodes 2 --finalists 1", f"cells train {TINY}"
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
KILLED_AT_STEP_6 = """
import os, signal, sys, time
from pathlib import Path
from treadle.cli import main
from treadle import Step

def log_and_die(step, values, log=Step.log):
    log(step, values)
    if step.number == 6:
        while not Path("killed/checkpoints/step-000000005").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

Step.log = log_and_die
main(sys.argv[1:])
"""


def save_bars(name="bars.npz", classes=3, dim=1):
    """Noise, with a bright row that tells the class. 42 images are left to train on."""
    labels = np.arange(58) % classes
    images = np.random.default_rng(0).integers(100, size=(58, 8, 8), dtype=np.uint8)
    images[np.arange(58), 2 * labels] = 255
    np.savez(name, images=images // dim, labels=labels)


@pytest.fixture(autouse=True)
def bars(in_scratch_folder):
    save_bars()


def run(command, folder="run"):
    assert main([*command.split(), "--run", folder]) == 0
    return treadle.open(folder)


def column(run, name):
    return [row[name] for row in run.history if name in row]


@pytest.fixture
def doubles(monkeypatch):
    """Double precision, so that two implementations stay together over many steps. Gives the batches trained on."""
    batches, augmented, normalised = [], Task.augmented, Task.normalised
    monkeypatch.setattr(Task, "normalised", lambda task, x: normalised(task, x).double())
    monkeypatch.setattr(Task, "augmented", lambda *given: batches.append(augmented(*given)) or batches[-1])
    torch.set_default_dtype(torch.float64)
    yield batches
    torch.set_default_dtype(torch.float32)


def assert_same_weights(ours, plain):
    for tensor, parts in counterparts(ours, plain):
        if tensor.requires_grad:
            assert_close(tensor, torch.cat(parts), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("order", [1, 2])
def test_a_search_follows_the_plain_loop(order, doubles):
    found = run(f"{SEARCH} --order {order} --epochs 2 --clip 0.5 --alpha-rate 0.01")
    ours, plain = Searcher(Task.load(Search.of(found))).model, reference.SearchNetwork(2, 3, 1, 3, 2)
    copy_weights(ours, plain)
    alphas = torch.nn.Parameter(ours.alphas.detach().clone())
    sgd = torch.optim.SGD(plain.parameters(), 0.025, 0.9, weight_decay=3e-4)
    adam = torch.optim.Adam([alphas], 0.01, (0.5, 0.999), weight_decay=1e-3)
    schedule, batches = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 2, 0.001), iter(doubles)
    for _ in range(2):
        for _ in range(3):
            reference.search_step(plain, alphas, sgd, adam, next(batches), next(batches), order == 2, clip=0.5)
        schedule.step()
    found.load(ours, "last")
    assert_close(ours.alphas, alphas, atol=1e-4, rtol=1e-4)
    assert_same_weights(ours, plain)


def test_retraining_follows_the_plain_loop(doubles):
    found = run(f"{TRAIN} --epochs 2 --batch-size 24 --image-size 32 --drop-path 0 --cutout 8")
    ours, plain = (
        Retrainer(Task.load(Retraining.of(found))).model,
        reference.Network(read_genotype("DARTS_V2"), 2, 3, 1, 3),
    )
    copy_weights(ours, plain)
    sgd = torch.optim.SGD(plain.parameters(), 0.025, 0.9, weight_decay=3e-4)
    for batch, rate in zip(doubles, [0.025, 0.025, 0.0125, 0.0125], strict=True):
        sgd.param_groups[0]["lr"] = rate
        reference.retraining_step(plain, sgd, batch, 0.0)
    found.load(ours, "last")
    assert_same_weights(ours, plain)


@pytest.mark.parametrize(
    "command",
    [
        f"{SEARCH} --order 2 --epochs 3 --warmup 1 --beta 1 --augment affine",
        f"{TRAIN} --epochs 3 --batch-size 16 --cutout 2",
    ],
    ids=["search", "train"],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_a_killed_run_ends_bit_for_bit_the_same(command, device):
    command += f" --save 1 --log 2 --precision bf16 --device {device}"
    whole = run(command, "whole")
    child = subprocess.run([sys.executable, "-c", KILLED_AT_STEP_6, *command.split(), "--run", "killed"], timeout=200)
    killed = treadle.open("killed")
    assert child.returncode == -signal.SIGKILL and killed.checkpoints[-1] == 5
    assert main(["resume", "killed"]) == 0

    def ending(run):
        state = list(tensors_in(torch.load(run.path / "checkpoints/step-000000009/state.pt")))
        rows = [{name: value for name, value in row.items() if not name.startswith("time/")} for row in run.history]
        files = {file.name: file.read_bytes() for file in (run.path / "outputs").rglob("*.*")}
        return run.weights(), state, rows, files

    (weights, state, *rest), (other_weights, other_state, *other_rest) = ending(whole), ending(killed)
    assert len(state) > 50  # the optimizers' momenta
    assert_close((weights, state), (other_weights, other_state), rtol=0, atol=0)
    assert rest == other_rest


def test_search_then_retrain_then_show(capsys):
    search = run(f"{SEARCH} --epochs 3 --max-skips 0 --alpha-rate 0.1", "search")
    genotype = derive_genotype(search.weights()["alphas"], 0)
    assert Path("search/outputs/genotype.txt").read_text() == f"{genotype}\n"
    assert len(column(search, "train/genotype")) == 3 and column(search, "train/genotype")[-1] == str(genotype)
    assert column(search, "train/skips") == [0, 0, 0] and "test/accuracy" not in search.metrics
    page = Path("search/report.html").read_text()
    assert all(title in page for title in ("normal cell", "Operations in the reduce cell", "Skip connections"))

    trained = run(f"{TRAIN} --genotype search --epochs 8 --channels 4 --rate 0.1 --augment none")
    assert trained.metrics["test/accuracy"] > 0.9 and trained.metrics["test/top5"] == 1
    assert column(trained, "train/drop_path")[-1] == pytest.approx(0.2 * 7 / 8)
    Path("search").rename("gone")
    assert main(["resume", "run"]) == 0
    capsys.readouterr()
    assert main(["cells", "show", "run", "--channels=4", "--layers=3", "--input=1x8x8", "--classes=3"]) == 0
    shown = capsys.readouterr().out
    assert str(genotype) in shown and f" {int(trained.metrics['parameters']):,}\n" in shown


def test_the_weights_step_never_moves_the_logits_and_warm_up_holds_them():
    found = run(f"{SEARCH} --epochs 2 --warmup 1 --keep all --decay 0.1")
    first = Searcher(Task.load(Search.of(found))).model.state_dict()
    assert torch.equal(found.weights(3)["alphas"], first["alphas"])
    assert not torch.equal(found.weights(3)["classifier.weight"], first["classifier.weight"])
    assert not torch.equal(found.weights(6)["alphas"], first["alphas"])


def test_the_beta_penalty_grows_from_nothing():
    plain, penalised = (run(f"{SEARCH} --epochs 2 --alpha-rate 0 --beta {beta}", str(beta)) for beta in (0, 4))
    added = np.subtract(column(penalised, "train/alpha_loss"), column(plain, "train/alpha_loss"))
    assert added == pytest.approx([0, 2 * math.log(8)], abs=2e-3)


@pytest.mark.parametrize("command", [f"{SEARCH} --order 2", f"{TRAIN} --auxiliary 0"], ids=["search", "train"])
def test_a_validator_gets_the_runs_own_scores(command):
    found = run(f"{command} --steps 3 --accumulate 2")
    for name, same in ((None, True), ("dim.npz", False)):
        save_bars("dim.npz", dim=2)
        keywords = scoring(found, name)
        found.load(keywords["model"], "last")
        assert (treadle.evaluate(**keywords)["loss"] == pytest.approx(found.metrics["valid/loss"])) == same
    save_bars("four.npz", classes=4)
    with pytest.raises(treadle.UsageError, match="has the class '3'"):
        scoring(found, "four.npz")


def test_a_retrained_run_classifies_new_files_without_its_data(capsys):
    found = run(f"{TRAIN} --epochs 2")
    x, labels = Retraining.of(found).load().test
    Path("bars.npz").unlink()
    logits = classifier(found)(x)
    assert torch.nn.functional.cross_entropy(logits, labels).item() == pytest.approx(found.metrics["test/loss"])
    Image.fromarray(x[0, 0].numpy()).save("new.png")
    capsys.readouterr()
    assert main(["predict", "run", "new.png", "--json", "--top=3"]) == 0
    chances = json.loads(capsys.readouterr().out)["classes"]
    assert chances == pytest.approx(dict(zip("012", logits[0].softmax(0).tolist(), strict=True)), abs=1e-5)


def test_an_extended_run_is_tested_again():
    first = run(f"{TRAIN} --epochs 1").metrics["test/loss"]
    longer = run(f"{TRAIN} --epochs 2 --allow schedule")
    assert column(longer, "test/loss") == [longer.metrics["test/loss"]] != [first]


def test_a_cell_with_an_unused_node_and_a_last_batch_of_one_trains():
    cell = "[('sep_conv_3x3',0),('none',1),('skip_connect',0),('dil_conv_3x3',1)]"
    found = run(f"{TRAIN} --epochs 1 --train-size 9 --genotype Genotype({cell},[3],{cell},[3])")
    assert found.status == "finished" and found.step == 2


def test_a_changed_genotype_file_is_noticed(capsys):
    Path("cell.txt").write_text(str(read_genotype("DARTS_V1")))
    run(f"{TRAIN} --steps 1 --genotype cell.txt")
    Path("cell.txt").write_text(str(read_genotype("random:4")))
    assert main(f"{TRAIN} --steps 1 --genotype cell.txt --run run".split()) == 2
    assert "genotype" in capsys.readouterr().err


def test_show_counts_and_draws(capsys):
    assert main(["cells", "show", "DARTS_V2", "--draw", "cells.html"]) == 0
    shown = capsys.readouterr().out
    assert (
        "3,349,342" in shown
        and "3,825,768" in shown
        and "node 3 = skip_connect(c[k-2]) + dil_conv_3x3(node 0)" in shown
    )
    page = Path("cells.html").read_text()
    assert page.count("<svg") >= 2 and ">dil_conv_3x3<" in page


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} --genotype DARTS_V9", "is not DARTS_V1"),
        (f"{TRAIN} --image-size 10", "multiple of 4"),
        (f"{TRAIN} --drop-path 1", "--drop-path must be below 1"),
        (f"{TRAIN} --layers 2", "3 to 100 layers"),
        (f"{TRAIN} --cutout 16", "--cutout below 16"),
        (f"{TRAIN} --rate 0", "--rate must be above"),
        (f"{SEARCH} --warmup 10", "nothing would be searched"),
        (f"{SEARCH} --order 3", "--order must be 1 or 2"),
        (f"{SEARCH} --nodes 0", "--nodes must be at least 1"),
        ("cells show DARTS_V1 --input 32x32", "like 3x32x32"),
        ("cells show DARTS_V1 --input 3x30x30", "multiple of 4"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
