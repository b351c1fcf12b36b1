import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

import treadle
from treadle.cli import main
from treadle.cli.commands import recipe_settings, run_recipe
from treadle.recipes.widths import Search, Train, scoring, search, train
from treadle.recipes.widths.descent import summed_loss
from treadle.recipes.widths.distributions import Distribution
from treadle.recipes.widths.paths import path_of
from treadle.recipes.widths.scorers import Replica, Replicas, answers
from treadle.recipes.widths.searching import Searcher
from treadle.recipes.widths.space import Space, text
from treadle.recipes.widths.standalone import extract
from treadle.recipes.widths.task import Task
from treadle.recipes.widths.training import Trainer

SPACE = Space((1, 8, 8), 3, 1)
SETTINGS = {"blocks": 1, "batch_size": 16, "ratios": [0.25, 1.0], "calibration": 16, "precision": "fp32"}
SETTINGS |= {"data": "bars.npz", "valid_size": 12, "device": "cpu", "quiet": True}
TINY = " ".join(f"--{name.replace('_', '-')} {str(value).replace(' ', '')}" for name, value in SETTINGS.items())
TRAIN, SEARCH = f"widths train {TINY}", f"widths search {TINY} --samples 2 --jobs 2 --job-epochs 1 --finalists 1"
REPLICAS = f"{SEARCH} --method replicas --shared-epochs 1 --replica-epochs 0.5 --epochs 2"
KILLED_AT_STEP_6 = """
import os, signal, sys, time
from pathlib import Path
from treadle.cli import main
from treadle import Reporter

def refresh(self, prepare=None):
    if Path("killed/outputs/epochs/0002.html").exists():
        while not Path("killed/checkpoints/step-000000004").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

Reporter.refresh = refresh
main(sys.argv[1:])
"""
LOADED_ALONE = """
import sys, torch
from torch.utils.flop_counter import FlopCounterMode
sys.modules["treadle"] = None
network, images = torch.export.load("small.pt2").module(), torch.load("images.pt")
with FlopCounterMode(display=False) as counter:
    network(images[:1])
torch.save((network(images), counter.get_flop_counts()["Global"][torch.ops.aten.convolution] // 2), "answers.pt")
"""


class Always(Distribution):
    def __init__(self, path):
        super().__init__(["all"], ["a", "b"])
        self.path = path

    def sample(self):
        return self.path, torch.zeros_like(self.logits)

    def mode(self):
        return self.path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Noise with a bright row that tells the class, of which 48 images are left to train on, and a supernet."""
    folder, labels = tmp_path_factory.mktemp("widths"), np.arange(75) % 3
    images = np.random.default_rng(0).integers(100, size=(75, 8, 8), dtype=np.uint8)
    images[np.arange(75), 3 * labels] = 255
    np.savez(folder / "bars.npz", images=images, labels=labels)
    own = {
        "data": str(folder / "bars.npz"),
        "method": "supernet",
        "epochs": 8,
        "rate": 0.02,
        "run": folder / "supernet",
    }
    train(Train(**SETTINGS | own))
    return folder


@pytest.fixture(autouse=True)
def files(in_scratch_folder, home):
    shutil.copy(home / "bars.npz", ".")
    Path("supernet").symlink_to(home / "supernet")


def run(command, folder="run"):
    assert main([*command.split(), "--run", folder]) == 0
    return treadle.open(folder)


def column(run, name):
    return [row[name] for row in run.history if name in row]


def timeless(run):
    return [{name: value for name, value in row.items() if not name.startswith("time/")} for row in run.history]


def panels(run, title):
    sections = [json.loads(file.read_text()) for file in (run.path / "outputs/sections").glob("*.json")]
    return next(section["panels"] for section in sections if section["title"] == title)


def table(panel):
    return [dict(zip(panel["header"], row, strict=True)) for row in panel["rows"]]


def alphas(run):
    return (run.path / "outputs/alphas.csv").read_text()


def assert_same_search(a, b):
    assert alphas(a) == alphas(b)
    assert timeless(a) == timeless(b)
    assert torch.equal(a.weights(name="distribution")["logits"], b.weights(name="distribution")["logits"])


def test_listed_training_is_a_plain_loop_that_sums_each_paths_gradient():
    options = SETTINGS | {"batch_size": 48, "epochs": 2, "schedule": "constant", "optimizer": "sgd"}
    trained, trainer = train(Train(**options, run=Path("run"))), Trainer(Train(**options))
    model, (x, y) = trainer.model, trainer.task.images.train
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=4e-5)
    for _ in range(2):
        optimizer.zero_grad()
        for path in (SPACE.uniform(0.25), SPACE.full):
            F.cross_entropy(model(x, path), y).backward()
        optimizer.step()
    assert_close(trained.weights(), dict(model.state_dict()), rtol=1e-2, atol=1e-3)
    metrics = trained.metrics
    for name in ("train/loss", "valid/loss", "valid/accuracy", "test/accuracy"):
        assert metrics[name] == pytest.approx((metrics[f"{name}/0.25"] + metrics[f"{name}/1"]) / 2)


def test_only_the_widest_path_of_a_supernet_sees_labels():
    trainer = Trainer(Train(**SETTINGS | {"ratios": [0.25, 0.5]}, method="supernet"))
    model, (x, y), paths = trainer.model, trainer.task.images.train, trainer.paths_at(1, 1)
    assert list(paths.values())[:2] == [SPACE.full, SPACE.uniform(0.25)]
    assert len({*paths.values(), *trainer.paths_at(1, 2).values()}) == 6

    def beyond_the_widest(labels):
        rest = summed_loss(model, (x, labels), paths, distil=True)["loss"] - F.cross_entropy(
            model(x, SPACE.full), labels
        )
        return torch.autograd.grad(rest, model.head.weight)[0]

    gradient = beyond_the_widest(y)
    assert_close(gradient, beyond_the_widest((y + 1) % 3))
    used = max(path[-1] for path in list(paths.values())[1:])
    assert gradient[:, :used].abs().max() > 1e-3 and gradient[:, used:].abs().max() < 1e-6


def test_a_supernet_learns_and_a_validator_scores_it_alike():
    supernet = treadle.open("supernet")
    assert min(supernet.metrics["test/accuracy/0.25"], supernet.metrics["test/accuracy/1"]) > 0.9
    keywords = scoring(supernet)
    scores = treadle.evaluate(supernet.load(keywords.pop("model")), **keywords)
    assert scores["loss/0.25"] == pytest.approx(supernet.metrics["valid/loss/0.25"], rel=1e-4)


def test_passes_are_counted_for_each_epoch_and_pages_come_at_their_interval():
    trained = run(f"{TRAIN} --path 4,8,6,8,8,16,16 --with-uniform --epochs 3 --page-every 3")
    counts = {row["layer"]: row["filters: passes"] for row in table(panels(trained, "Forward passes")[0])}
    assert (counts["stem"], counts["second1"], counts["shortcut1"]) == ("4: 6, 16: 3", "4: 3, 6: 3, 16: 3", "6: 3")
    assert sorted(page.name for page in Path("run/outputs/epochs").iterdir()) == ["0001.html", "0003.html"]


def test_a_stopped_training_continues_exactly_and_a_stop_rule_ends_one():
    options = SETTINGS | {"method": "sampled", "epochs": 2, "crop": 1, "flip": True}
    whole = train(Train(**options, run=Path("whole")))
    with pytest.raises(KeyboardInterrupt):
        train(Train(**options, run=Path("cut")), [lambda step: step.number == 4 and signal.raise_signal(signal.SIGINT)])
    assert main(["resume", "cut"]) == 0
    cut = treadle.open("cut")
    assert_close(cut.weights(), whole.weights(), rtol=0, atol=0)
    assert panels(cut, "Forward passes") == panels(whole, "Forward passes")
    assert train(Train(**options, run=Path("ruled")), [lambda step: step.number == 2 and step.stop()]).step == 2


def test_pretrained_weights_are_reported_and_taken():
    assert main(["export", "supernet", "--checkpoint", "best"]) == 0
    trained, supernet = (
        run(f"{TRAIN} --init supernet.safetensors --path 0.5 --rate 0 --steps 1"),
        treadle.open("supernet"),
    )
    best = next(row for row in supernet.history if row["step"] == supernet.best["max:valid/accuracy"]["step"])
    assert f"supernet.safetensors: {best['valid/accuracy/0.25']:.1%} at 0.25" in Path("run/log.txt").read_text()
    assert torch.equal(trained.weights()["layers.first2.weight"], supernet.weights("best")["layers.first2.weight"])


def test_a_killed_search_continues_to_the_same_logits_and_csv():
    command = f"{SEARCH} --shared-epochs 1 --epochs 3 --search-batch 2 --parts 2 --save 4"
    whole = run(command, "whole")
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_STEP_6, *command.split(), "--run", "killed"])
    assert killed.returncode == -signal.SIGKILL
    assert len(alphas(treadle.open("killed")).splitlines()) == 2 + 6
    assert main(["resume", "killed"]) == 0
    assert_same_search(treadle.open("killed"), whole)
    assert len(list(Path("killed/jobs").glob("*.json"))) == 3 * 2 + 3
    header, first, *rows = csv.reader(alphas(whole).splitlines())
    assert header == ["Epoch", "Batch", *(f"Layer_{n}" for n in range(7))]
    assert first == ["init", "init", *["0.00000"] * 7]
    assert [row[:2] for row in rows] == [[epoch, batch] for epoch in "123" for batch in "123"]
    assert rows[-1][2:] == [f"{logit:.5f}" for logit in whole.weights(name="distribution")["logits"][:, 0]]


def test_a_search_is_extended_and_refuses_a_change_unless_allowed(capsys):
    command = f"{SEARCH} --init supernet"
    run(f"{command} --epochs 1")
    assert_same_search(run(f"{command} --epochs 2"), run(f"{SEARCH} --init run --epochs 2", "whole"))
    assert main(["resume", "run", "--epochs", "3", "--samples", "3"]) == 2
    assert "samples was 2 and is now 3" in capsys.readouterr().err
    assert run(f"{command} --epochs 3 --samples 3 --allow samples").step == 3


def test_one_worker_and_two_give_the_same_search_and_the_shared_weights_stay():
    one, two = run(f"{REPLICAS} --workers 1", "one"), run(f"{REPLICAS} --workers 2", "two")
    assert_same_search(one, two)
    assert one.weights(name="distribution")["logits"].any()
    assert_close(one.weights(), treadle.open("one/shared").weights("best"), rtol=0, atol=0)


def test_paths_drawn_once_an_epoch_step_the_logits_on_each_batch_as_a_plain_loop_does(monkeypatch):
    calls, call = [], Replicas.__call__
    monkeypatch.setattr(Replicas, "__call__", lambda *given: calls.append((given[1], call(*given))) or calls[-1][1])
    steps, rows_of = [], Searcher.rows_of
    monkeypatch.setattr(Searcher, "rows_of", lambda *given: steps.append(rows_of(*given)) or steps[-1])
    options = {"method": "replicas", "init": Path("supernet"), "replica_epochs": 0.3, "workers": 1, "samples": 2}
    options |= {"epochs": 3, "search_batch": 4, "draw": "epoch", "jobs": 0, "finalists": 1}
    options |= {"loss": "square", "penalty": 0, "alpha_optimizer": "sgd", "alpha_rate": 0.1}
    options |= {"alpha_momentum": 0.5, "alpha_decay": 0.2, "alpha_patience": 0} | SETTINGS
    done = search(Search(**options, run=Path("run")))
    assert (len(calls), done.step) == (1 + 3, 9)  # the uniform widths, and then one set of replicas an epoch

    logits, most = torch.zeros(7, dtype=torch.float64, requires_grad=True), torch.tensor(SPACE.full)
    sgd = torch.optim.SGD([logits], 0.1, 0.5, weight_decay=0.2)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd, factor=0.95, patience=0)
    for epoch, (paths, scored) in enumerate(calls[1:]):
        for rows in steps[3 * epoch : 3 * epoch + 3]:
            chances = torch.distributions.Binomial(most - 1, logits=logits).log_prob(torch.tensor(paths) - 1.0)
            sgd.zero_grad()
            losses = scored[:, rows, 0].mean(1)
            ((losses - losses.flip(0)) * chances.sum(1)).mean().backward()
            sgd.step()
        plateau.step(scored[:, :, 0].mean())
    assert_close(done.weights(name="distribution")["logits"][:, 0], logits.detach())

    stop = [lambda step: step.number == 4 and signal.raise_signal(signal.SIGINT)]
    with pytest.raises(KeyboardInterrupt):
        search(Search(**options, run=Path("cut")), stop)
    assert main(["resume", "cut"]) == 0
    assert_same_search(treadle.open("cut"), done)
    assert len(calls) == 2 * (1 + 3)


def test_the_logits_rate_falls_when_their_patience_ends():
    options = SETTINGS | {"init": Path("supernet"), "epochs": 4, "jobs": 0, "finalists": 1, "alpha_rate": 1}
    done = search(Search(**options, alpha_patience=1, run=Path("run")), distribution=Always(SPACE.full))
    assert column(done, "epoch/lr") == [1, 1, 1, 0.95]


def test_a_replica_inherits_nothing_from_the_one_before():
    settings = Search(**SETTINGS, method="replicas", workers=1)
    task = Task(settings)
    path, scorer = SPACE.draw(0, 0.25), Replicas(task, settings, task.network(), "fp32", torch.device("cpu"))
    first, other, again = scorer([path, SPACE.full, path], range(12))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("path", [SPACE.uniform(0.25), SPACE.draw(0, 0.25)])
def test_a_replica_is_scored_with_the_statistics_of_its_last_weights(path):
    task = Task(Search(**SETTINGS, method="replicas"))
    replica, (x, y) = Replica(task, treadle.open("supernet").weights(), path), task.images.valid
    assert extract(replica.network, path).stem[1].weight.eq(1).all()
    replica.train(2)
    reference = extract(replica.network, path)
    torch.optim.swa_utils.update_bn(task.calibration, reference)
    assert_close(
        answers(replica.network, [path], (x, y), "fp32")[0, :, 0].mean().float(), F.cross_entropy(reference(x), y)
    )


def test_a_path_from_the_users_distribution_is_checked():
    with pytest.raises(treadle.UsageError, match="must be from 1 to 16, not 17"):
        search(Search(**SETTINGS, init=Path("supernet"), run=Path("run")), distribution=Always([17] * 7))


def test_a_uniform_path_scores_exactly_on_the_measured_curve():
    options = {"method": "replicas", "shared_epochs": 0, "epochs": 1, "search_batch": 6, "workers": 1, "jobs": 0}
    done = search(Search(**SETTINGS, **options, finalists=1, run=Path("run")), distribution=Always(SPACE.uniform(0.25)))
    assert column(done, "search/total") == pytest.approx([0.1, 0.1], abs=1e-5)
    assert path_of(done) == SPACE.uniform(0.25)


@pytest.mark.parametrize(
    ("flags", "last_column"),
    [
        ("--distribution block-binomial --alpha-optimizer sgd --alpha-rate 0.002", "Block_[64]"),
        ("--distribution categorical --estimator enumerate --samples 1 --epochs 2", "Layer_6_1"),
        ("--distribution categorical --loss square --estimator plain --samples 1", "Layer_6_1"),
        ("--distribution multinomial", "Alphas_1"),
    ],
)
def test_each_distribution_moves_towards_a_small_budget(flags, last_column):
    done = run(f"{SEARCH} --init supernet --loss budget --budget 0.05 --jobs 0 --epochs 4 --samples 4 {flags}")
    assert alphas(done).splitlines()[0].endswith(last_column)
    assert SPACE.macs(path_of(done)) <= SPACE.budget(0.05)
    assert "below the narrowest of --ratios" in Path("run/log.txt").read_text()
    logits = done.weights(name="distribution")["logits"]
    assert logits.any()
    assert "plain" in flags or logits[:, -1].mean() < 0


def test_parts_cover_the_held_out_images_and_are_then_shuffled_again():
    searcher = Searcher(Search(**SETTINGS, parts=3), None)
    parts = [searcher.rows_of(type("Step", (), {"epoch": n, "batch": torch.arange(4)})) for n in range(1, 7)]
    assert sorted(np.ravel(parts[:3])) == sorted(np.ravel(parts[3:])) == list(range(12))
    assert parts[:3] != parts[3:]


def test_the_export_is_smaller_fits_the_budget_and_runs_without_treadle(capsys):
    done = run(f"{SEARCH} --init supernet --budget 0.4 --epochs 3")
    assert main(["widths", "export", "run", "--out", "small"]) == 0
    task, path = Task(Search.of(done)), path_of(done)
    torch.save(task.images.test[0], "images.pt")
    subprocess.run([sys.executable, "-c", LOADED_ALONE], check=True)
    logits, macs = torch.load("answers.pt")
    assert_close(logits, task.pretrained(Path("supernet")).eval()(task.images.test[0], path), rtol=1e-4, atol=1e-4)
    assert 0.3 < macs / SPACE.macs(SPACE.full) <= 0.4
    assert max(column(done, "search/flops")) * SPACE.macs(SPACE.uniform(0.25)) <= SPACE.budget(0.4)
    tensors = load_file("small.safetensors")
    assert tensors["blocks.2.second.0.weight"].shape == (path[6], path[5], 3, 3)
    assert sum(map(torch.numel, tensors.values())) < 0.6 * SPACE.parameters(SPACE.full)
    assert main(["widths", "export", "run", "--out", "small.pt2"]) == 2
    Image.fromarray(task.images.test[0][0, 0].numpy()).save("first.png")
    assert main(["predict", "run", "first.png", "--json", "true"]) == 0
    chances = json.loads(capsys.readouterr().out.splitlines()[-1])["classes"]
    assert max(chances.values()) == pytest.approx(logits[0].softmax(0).max().item(), abs=1e-3)


def test_a_jobs_result_fills_in_the_report_and_is_what_is_exported(capsys):
    done = run(f"{SEARCH} --init supernet --epochs 1 --warm-jobs --loss budget")
    jobs = sorted(Path("run/jobs").glob("*.json"))
    assert [job.stem[16:] for job in jobs] == ["01-01", "01-02", "step1-found", "step1-random", "step1-uniform"]
    contents = [json.loads(job.read_text()) for job in jobs]
    assert contents[0]["settings"]["path"] == [text(SPACE.uniform(0.5))]
    job = run_recipe(contents[2]["recipe"], contents[2]["settings"] | {"run": str(jobs[2].with_suffix(""))})
    found, uniform, _ = table(panels(done, "Paths")[0])
    assert (found["test/accuracy"], found["valid/loss"]) == (job.metrics["test/accuracy"], job.metrics["valid/loss"])
    assert (uniform["status"], uniform["test/accuracy"]) == ("waiting", "")
    assert "found, trained" in Path("run/report.html").read_text()
    assert main(["widths", "show", "--path", "run"]) == main(["widths", "export", "run", "--out", "small"]) == 0
    assert f"{job.metrics['test/accuracy']:.2%} on the test set" in capsys.readouterr().out
    assert torch.equal(load_file("small.safetensors")["head.bias"], job.weights("best")["head.bias"])


def test_a_fatal_error_reaches_the_report():
    with pytest.raises(ZeroDivisionError):
        search(Search(**SETTINGS, init=Path("supernet"), run=Path("run")), [lambda step: 1 / 0])
    assert "ZeroDivisionError" in Path("run/report.html").read_text()


def test_the_papers_settings_reach_its_jobs():
    settings = recipe_settings("widths search", {"preset": "paper"})
    assert (settings.objective, settings.share, settings.epochs, settings.alpha_rate) == ("uniform", None, 1000, 0.5)
    assert (settings.draw, settings.search_batch, settings.finalists) == ("epoch", settings.batch_size, 1)
    assert settings.training(epochs=settings.job_epochs) == recipe_settings("widths train", {"preset": "paper"})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SEARCH} --budget 0.001", "no network fits --budget 0.001"),
        (f"{SEARCH} --budget 25", "--budget is a share"),
        (f"{SEARCH} --finalists 0", "--finalists must be from 1 to 64"),
        (f"{SEARCH} --alpha-momentum 1", "--alpha-momentum must be from 0"),
        (f"{SEARCH} --samples 1", "--samples must be from 2"),
        (f"{SEARCH} --estimator enumerate", "needs --distribution categorical"),
        (f"{SEARCH} --parts 13", "at most the 12 held-out"),
        (f"{SEARCH} --shared-epochs 0", "need --init"),
        (f"{SEARCH} --init absent.safetensors", "there is no such file"),
        (f"{TRAIN} --init bars.npz", "no safetensors file"),
        (f"{TRAIN} --init supernet --blocks 2", "with --blocks 2"),
        (f"{TRAIN} --path 8 8 8 16 16 32 32", "commas and no spaces"),
        (f"{TRAIN} --path supernet", "trained several widths"),
        ("widths train --ratios 0.5 0.501", "give the same network"),
        (f"{TRAIN} --rate nan", "--rate must be"),
        (f"{TRAIN} --crop 8", "shorter side"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_are_named_and_leave_nothing(command, message, capsys):
    assert main([*command.split(), "--run", "run"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_weights_that_cannot_serve_are_refused(capsys):
    run(f"{TRAIN} --steps 1", "listed")
    run(f"{REPLICAS} --init listed --epochs 1 --workers 1", "replicas")
    for command, message in {
        f"{SEARCH} --init listed": "is no supernet",
        "widths export listed --path 0.5": "did not train",
        "widths export replicas": "treadle jobs",
        "validate replicas": "validate one of its jobs",
    }.items():
        assert main(command.split()) == 2
        assert message in capsys.readouterr().err
