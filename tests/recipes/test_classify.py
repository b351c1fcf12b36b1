"""classify, predict, resume and export, as people call them."""

import io
import json
import shutil
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

import treadle
from treadle import vision
from treadle.cli import main
from treadle.recipes.classify import scoring
from treadle.recipes.classify.fast import FastNet

SMALL = "classify --width 8 --batch-size 64 --compile false --device cpu --quiet"
COLOURS = {"blue": (20, 40, 200), "grün": (30, 190, 50), "red": (210, 30, 30)}


def run_command(line):
    assert main(line.split()) == 0


def refusal(capsys, line):
    assert main(line.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    return message


def assert_same_run(first, second):
    runs = treadle.open(first), treadle.open(second)
    torch.testing.assert_close(runs[0].weights(), runs[1].weights(), rtol=0, atol=0)
    histories = [[{k: v for k, v in row.items() if not k.startswith("time/")} for row in r.history] for r in runs]
    assert histories[0] == histories[1] and "test/accuracy" in histories[0][-1]


def paint(root, names=COLOURS, count=10, size=(10, 12)):
    noise = np.random.default_rng(0)
    for name in names:
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            pixels = noise.integers(-20, 20, (*size, 3)) + COLOURS[name]
            Image.fromarray(pixels.astype(np.uint8)).save(Path(root, name, f"{index}.png"))


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A run on a folder of images that has since been deleted."""
    root = tmp_path_factory.mktemp("colours")
    paint(root / "data")
    run_command(f"{SMALL} --data {root}/data --steps 60 --validate 30 --run {root}/run")
    shutil.rmtree(root / "data")
    return root / "run"


def test_the_defaults_learn_the_digits():
    run_command("classify")
    (folder,) = Path("runs").iterdir()
    run = treadle.open(folder)
    assert run.status == "finished" and run.metrics["test/accuracy"] >= 0.98
    assert sum("test/accuracy" in row for row in run.history) == 1
    assert "Confusion matrix" in (folder / "report.html").read_text()


def test_resnet20_learns_from_an_npz_and_its_scores_are_those_of_its_weights():
    x, y = vision.load_images("digits").train
    np.savez("d.npz", x_train=x[:600], y_train=y[:600], x_test=x[600:900], y_test=y[600:900])
    run_command(f"{SMALL} --model resnet20 --data d.npz --epochs 6 --precision fp32 --run r")
    run = treadle.open("r")
    keywords = scoring(run)
    run.load(model := keywords["model"].eval())
    assert run.metrics["test/accuracy"] == pytest.approx((model(x[600:900]).argmax(1) == y[600:900]).double().mean())
    assert run.metrics["test/accuracy"] > 0.8
    assert treadle.evaluate(**keywords)["loss"] == pytest.approx(run.metrics["valid/loss"], rel=1e-4)


KILL_AT_STEP_27 = """
import os, signal, sys, time, treadle
from treadle.cli import main
log = treadle.Step.log
def fatal(step, values):
    if step.number == 27:
        while 25 not in treadle.open("killed").checkpoints:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    log(step, values)
treadle.Step.log = fatal
main(sys.argv[1:])
"""


def test_a_killed_run_resumes_from_elsewhere_bit_for_bit(monkeypatch):
    np.savez("d.npz", **dict(zip("xy", vision.load_images("digits").train, strict=True)))
    line = f"{SMALL} --data d.npz --epochs 4 --flip --crop 1 --cutout 2 --average 0.9 --log 4 --save 5"
    killed = subprocess.run([sys.executable, "-c", KILL_AT_STEP_27, *line.split(), "--run", "killed"], timeout=120)
    assert killed.returncode == -signal.SIGKILL and treadle.open("killed").status == "failed"
    run_command(f"{line} --run whole")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run_command("resume ../killed")
    assert_same_run("../whole", "../killed")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("data: absent\nsmothing: 0.1\n", "c.yaml, line 2: there is no setting 'smothing'; did you mean smoothing?"),
        ("data: absent\nmodel:\n  width: 8\n", "c.yaml, line 3: expected a value, not a section"),
        ("data: absent\nrate: 1\nrate: 2\n", "c.yaml, line 3: 'rate' is given twice, first on line 2"),
    ],
)
def test_a_bad_config_fails_before_the_data_is_looked_for(capsys, text, words):
    Path("c.yaml").write_text(text)
    assert words in refusal(capsys, "classify --config c.yaml")
    assert not Path("runs").exists()


def test_the_saved_settings_reproduce_the_run():
    Path("c.yaml").write_text("rate: 1e-4\nsteps: 5\nseed: 3\ncrop: 1\naccumulate: 2\n")
    run_command(f"{SMALL} --config c.yaml --run first")
    assert treadle.open("first").config["rate"] == 0.0001
    run_command("classify --config first --run second")
    assert_same_run("first", "second")


def test_resume_keeps_a_finished_run_refuses_a_change_and_extends(capsys):
    run_command(f"{SMALL} --steps 4 --run r")
    shutil.copytree("r", "before")
    run_command("resume r")
    assert "rate" in refusal(capsys, "resume r --rate 0.5")
    assert "--allow schedule" in refusal(capsys, "resume r --steps 8")
    assert_same_run("before", "r")
    run_command("resume r --steps 8 --allow schedule")
    run = treadle.open("r")
    assert run.step == 8 and run.metrics["test/loss"] < treadle.open("before").metrics["test/loss"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data absent", "absent does not exist"),
        ("--image-size 4", "--image-size 5 or more"),
        ("--data=", "name is empty"),
        ("--epochs 2 --steps 2", "not both"),
        ("--crop 8", "shorter side, 8"),
        ("--smoothing 1", "--smoothing must be below 1"),
        ("--valid-size 5000", "too few images"),
    ],
)
def test_bad_settings_leave_no_run(capsys, flags, words):
    assert words in refusal(capsys, f"classify {flags}")
    assert not Path("runs").exists()


def test_predict_needs_only_the_run_and_takes_any_size(colours, capsys):
    paint("new", count=1, size=(90, 50))
    run_command(f"predict {colours} new")
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert [row[:2] for row in rows] == [[f"new/{name}/0.png", name] for name in COLOURS]
    run_command(f"predict {colours} new/red/0.png --top 9 --json --checkpoint best")
    chances = json.loads(capsys.readouterr().out)["classes"]
    assert next(iter(chances)) == "red" and len(chances) == 3 and sum(chances.values()) == pytest.approx(1)


def test_an_everyday_folder_trains_and_predicts_as_the_clean_one(capsys, monkeypatch):
    names = ["猫\u3000白", "vélo", "گل\u200cها"]
    exif = Image.Exif()
    exif[0x0112] = 6
    ways = {
        "PNG": lambda picture, path: picture.convert("RGBA").save(path),
        "gif": lambda picture, path: picture.convert("P").save(path),
        "Tiff": lambda picture, path: picture.convert("CMYK").save(path),
        "pgm": lambda picture, path: Image.fromarray(np.asarray(picture, np.int32) * 257).save(path),
        "png": lambda picture, path: picture.rotate(90, expand=True).save(path, exif=exif),
    }
    noise = np.random.default_rng(0)
    for name in names:
        clean, messy = Path("clean", name), Path("messy", unicodedata.normalize("NFD", name))
        clean.mkdir(parents=True), messy.mkdir(parents=True)
        for index, (suffix, write) in enumerate(ways.items()):
            picture = Image.fromarray(noise.integers(256, size=(9 + index, 30 - index), dtype=np.uint8))
            picture.convert("RGB").save(clean / f"{index}.png")
            write(picture, messy / f"{index}.{suffix}")
    strays = [f"{messy.name}/{name}" for name in (".DS_Store", "._0.png", "Thumbs.db", ".ipynb_checkpoints/0.png")]
    for name in (*strays, "__MACOSX/a/0.png", "$RECYCLE.BIN/0.png", "README.txt"):
        Path("messy", name).parent.mkdir(parents=True, exist_ok=True)
        Path("messy", name).write_text("stray")

    answers = []
    for folder in ("clean", "../messy"):
        monkeypatch.chdir(folder)
        run_command(f"{SMALL} --data . --image-size 8 --steps 3 --run runs/a")
        run_command("resume runs/a")  # runs/ now stands among the classes
        run_command("predict runs/a .")
        rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
        assert {Path(row[0]).is_file() and row[1] in names for row in rows} == {True} and len(rows) == 15
        answers.append([row[1:] for row in rows])
    assert_same_run("../clean/runs/a", "runs/a")
    assert answers[0] == answers[1]


def test_predict_prints_any_class_in_any_encoding(colours, monkeypatch):
    paint("new", ["grün"], count=1)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii", write_through=True))
    run_command(f"predict {colours} new")
    assert printed.getvalue().split(b"\t")[1] == rb"gr\xfcn"


def test_predict_names_a_file_that_it_cannot_read(colours, capsys):
    Path("note.png").write_text("words")
    assert "cannot read note.png" in refusal(capsys, f"predict {colours} note.png")


def test_other_data_is_scored_by_class_name(colours):
    paint("new", ["red", "grün"], count=3, size=(20, 20))
    run = treadle.open(colours)
    keywords = scoring(run, "new")
    run.load(keywords["model"])
    assert keywords["data"][1].tolist() == [1, 1, 1, 2, 2, 2]
    assert treadle.evaluate(**keywords)["accuracy"] == 1
    with pytest.raises(treadle.UsageError, match="the class '0', which the model was not trained on"):
        scoring(run, "digits")


def test_export_writes_plain_weights_and_replaces_nothing_unasked(colours, capsys):
    run_command(f"export {colours}")
    torch.testing.assert_close(load_file("run.safetensors"), treadle.open(colours).weights(), rtol=0, atol=0)
    with safe_open("run.safetensors", "pt") as file:
        assert json.loads(file.metadata()["config"])["classes"] == list(COLOURS)
    assert "must end in .safetensors" in refusal(capsys, f"export {colours} --out run.pt")
    assert "--force" in refusal(capsys, f"export {colours}")
    run_command(f"export {colours} --checkpoint 30 --force")
    torch.testing.assert_close(load_file("run.safetensors"), treadle.open(colours).weights(30), rtol=0, atol=0)


def test_a_users_own_run_exports_but_does_not_resume_or_predict(capsys):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    treadle.fit(
        model, lambda m, x: m(x).square().mean(), torch.ones(4, 2), optimizer=optimizer, batch_size=2, steps=2, run="r"
    )
    run_command("export r --out new/tied.safetensors")
    torch.testing.assert_close(load_file("new/tied.safetensors"), dict(model.state_dict()), rtol=0, atol=0)
    capsys.readouterr()
    for line in ("resume r", "predict r a.png"):
        assert "not made by a treadle command" in refusal(capsys, line)


def test_a_small_folder_with_a_validation_part_trains_on_all_the_rest():
    paint("data/train"), paint("data/val", count=2)
    run_command(f"{SMALL} --data data --steps 2 --run r")
    assert "30 training, 6 validation and 0 test images" in Path("r/log.txt").read_text()
    assert (
        "test/accuracy" not in treadle.open("r").metrics and "6 validation images" in Path("r/report.html").read_text()
    )
    run_command(f"{SMALL} --data data --steps 2 --hold-out-test --run tested")
    assert "24 training, 6 validation and 6 test images" in Path("tested/log.txt").read_text()


def test_a_run_keeps_the_split_and_the_flips_that_an_earlier_release_gave_it():
    paint("data/train", size=(32, 32)), paint("data/val", count=2, size=(32, 32))
    line = f"{SMALL} --data data --run r"
    run_command(f"{line} --steps 2 --hold-out-test --flip false --model fast")
    record = json.loads(Path("r/run.json").read_text())
    for name in ("hold_out_test", "pretrained", "fine_tune"):
        del record["notes"]["settings"][name]
    Path("r/run.json").write_text(json.dumps(record))
    run_command(f"{line} --steps 4 --allow schedule")
    assert treadle.open("r").step == 4 and "--pretrained" in Path("r/log.txt").read_text()


def test_init_brings_the_model_that_its_weights_are_of():
    paint("data", size=(32, 32))
    run_command(f"{SMALL} --data data --steps 1 --run r --model fast")
    run_command(f"{SMALL} --data data --steps 1 --run tuned --init r")
    assert treadle.open("tuned").config["model"] == "fast"


def test_flips_follow_the_evidence_and_the_run_says_so(colours):
    assert treadle.open(colours).config["flip"] is True and "Flips are on" in (colours / "log.txt").read_text()
    x, y = vision.load_images("digits").train
    np.savez("d.npz", x=x[:200], y=y[:200])
    run_command(f"{SMALL} --data d.npz --steps 1 --run r")
    assert treadle.open("r").config["flip"] is False and "Flips are off" in Path("r/log.txt").read_text()


def test_photos_train_small_at_first_and_a_stop_on_either_side_changes_nothing(monkeypatch):
    paint("data", size=(32, 40))
    line, sizes, forward = f"{SMALL} --data data --steps 8 --flip", [], FastNet.forward
    monkeypatch.setattr(
        FastNet, "forward", lambda net, x: sizes.append((net.training, *x.shape[2:])) or forward(net, x)
    )
    run_command(f"{line} --run whole")
    trained = [size for training, *size in sizes if training]
    assert trained == sorted(trained) and trained[0] < trained[-1] == [32, 40]
    assert {tuple(size) for training, *size in sizes if not training} == {(32, 40)}
    log = treadle.Step.log

    def stopping(step, values):
        log(step, values)
        if step.number in (2, 7):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(treadle.Step, "log", stopping)
    assert [main(f"{line} --run stopped".split()) > 0 for _ in range(3)] == [True, True, False]
    assert_same_run("whole", "stopped")
