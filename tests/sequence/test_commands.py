import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from bench.recipes.sequence_plain import Plain
from treadle.cli import main
from treadle.recipes import sequence
from treadle.recipes.sequence import Train, corpus, training
from treadle.recipes.sequence.alphabet import Alphabet
from treadle.recipes.sequence.task import Task

LINE = "the quick brown fox\n"
SMALL = {"widths": [16], "io_sizes": [16], "boundaries": [8], "batch_size": 4, "precision": "fp32", "quiet": True}
FLAGS = ["--widths", "32", "--io-sizes", "32", "--boundaries", "8", "--batch-size", "8", "--rate", "0.02", "--quiet"]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    (folder / "text.txt").write_text(LINE * 100)
    flags = ["--data", str(folder / "text.txt"), "--run", str(folder / "run"), "--steps", "150", "--average", "0.5"]
    assert main(["sequence", "train", *FLAGS, *flags, "--sample-every", "150"]) == 0
    return treadle.open(folder / "run")


@pytest.fixture
def text():
    Path("text.txt").write_bytes(np.random.default_rng(0).choice(list(b"abc \n"), 600).astype(np.uint8).tobytes())
    return "text.txt"


def timeless(run):
    return [{name: value for name, value in row.items() if not name.startswith("time/")} for row in run.history]


def test_it_learns_and_reports(learned):
    first, last = learned.history[0], learned.history[-1]
    assert (first["step"], first["valid/bpc"]) == (0, pytest.approx(math.log2(len(set(LINE))), abs=0.1))
    assert last["test/error"] < 0.1 > last["train/error"]
    for part in ("train", "valid", "test"):
        assert last[f"{part}/bpc"] == pytest.approx(last[f"{part}/loss"] / math.log(2), rel=1e-5)
    assert "quick brown" in last["train/sample"]
    assert "quick brown" in (learned.path / "report.html").read_text()


def test_sampling_text(learned, capsys):
    def sample(*flags):
        assert main(["sequence", "sample", str(learned.path), *flags]) == 0
        return capsys.readouterr().out

    assert sample("--primer", LINE + "the qu", "--length", "17", "--temperature", "0") == LINE * 2 + "the\n"
    wild = [sample("--temperature", "9", "--length", "40", "--seed", seed) for seed in "112"]
    assert wild[0] == wild[1] != wild[2]
    assert sample("--temperature", "9", "--length", "40", "--seed", "1", "--output", "out.txt") == ""
    assert Path("out.txt").read_text() + "\n" == wild[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--primer", "the Zoo"], "the primer has unknown symbols: 'Z'"),
        (["--primer", "null"], "the primer has unknown symbols: 'l'"),
        (["--primer", "the: null"], "the primer has unknown symbols: ':l'"),
        (["--temperature", "-1"], "--temperature"),
        (["--length", "9" * 12], "--length must be from 0"),
        (["--output", "text.txt"], "exists already"),
        (["--output", "no/text.txt"], "no folder"),
    ],
)
def test_sampling_mistakes(learned, text, capsys, flags, message):
    assert main(["sequence", "sample", str(learned.path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_scoring_rebuilds_the_validation(learned, text):
    def bpc(*data):
        keywords = sequence.scoring(learned, *data)
        learned.load(keywords["model"])
        return treadle.evaluate(**keywords)["bpc"]

    assert bpc() == pytest.approx(learned.metrics["valid/bpc"], abs=0.01)
    Path("other.txt").write_text(LINE[::-1] * 9)
    assert bpc("other.txt") > 3
    with pytest.raises(treadle.UsageError, match=r"text\.txt has unknown symbols: 'a'"):
        bpc(text)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", [], "data.txt is empty"),
        ("too short", [], "shorter than a segment"),
        ("x" * 40, [], "validation set with nothing to predict"),
        (LINE * 9, ["--alphabet", "the"], "unknown symbols"),
        (LINE * 9, ["--accumulate", "2"], "carried state"),
        (LINE * 9, ["--carry", "false"], "needs a wayback model"),
        (LINE * 9, ["--widths", "1000000"], "must be at most"),
        (LINE * 9, ["--dropout", "1"], "--dropout must be below 1"),
    ],
)
def test_training_mistakes_leave_nothing(capsys, content, flags, message):
    Path("data.txt").write_text(content)
    assert main(["sequence", "train", "--data", "data.txt", "--run", "run", *FLAGS, *flags]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "shape",
    [
        {"precision": "bf16"},
        {"cell": "gru", "widths": [8, 8], "vskip": True, "chunk_size": 2, "io_sizes": [], "schedule": "plateau"},
        {"periods": [1, 2], "boundaries": [1, 64], "carry": False},
        {"cell": "mingru", "widths": [8, 8], "optimizer": "adamw", "embedding": None},
    ],
)
def test_an_interrupted_run_ends_the_same(text, shape):
    class Interrupt:
        def before_step(self, step):
            if step.number == 8:
                raise KeyboardInterrupt

    def train(run, *hooks):
        chosen = Train(**SMALL | shape, data=text, run=Path(run), steps=12, log=1, validate=3, sample_every=10)
        return sequence.train(chosen, hooks)

    whole = train("whole")
    with pytest.raises(KeyboardInterrupt):
        train("broken", Interrupt())
    assert main(["resume", "broken"]) == 0
    broken = treadle.open("broken")
    assert timeless(broken) == timeless(whole)
    torch.testing.assert_close(broken.weights(raw=True), whole.weights(raw=True), rtol=0, atol=0)


def test_a_continued_run_keeps_the_defaults_that_it_began_with(text):
    former = {name: value for name, value in Train.FORMER_DEFAULTS.items() if name not in ("steps", *SMALL)}
    sequence.train(Train(**SMALL | former, data=text, run=Path("run"), schedule="constant", steps=1))
    flags = "--widths 16 --io-sizes 16 --precision fp32 --schedule constant --quiet --data text.txt --run run"
    assert main(["sequence", "train", *flags.split(), "--steps", "2"]) == 0
    kept = Train.of(treadle.open("run"))
    assert (kept.steps, kept.optimizer, kept.embedding, kept.rate, kept.boundaries) == (2, "adamw", None, 0.008, [8])
    assert main(["sequence", "train", *flags.split(), "--steps", "1", "--restart"]) == 0
    assert Train.of(treadle.open("run")).optimizer == "soap"


def test_python_keeps_the_defaults_that_it_left_out_and_no_others(text):
    given = SMALL | {"data": text, "run": Path("run"), "schedule": "constant"}
    first = sequence.train(Train(**given, optimizer="adamw", embedding=None, rate=0.008, steps=1))
    assert (first.config["optimizer"], first.config["embedding"]) == ("adamw", None)
    kept = Train.of(sequence.train(Train(**given, steps=2)))
    assert (kept.steps, kept.optimizer, kept.embedding, kept.rate) == (2, "adamw", None, 0.008)
    with pytest.raises(treadle.Changed, match="rate"):
        sequence.train(Train(**given, steps=3, rate=Train.rate))


def test_a_run_keeps_its_limit_in_epochs(text):
    command = ["sequence", "train", *FLAGS, "--batch-size", "2", "--data", text, "--run", "run"]
    assert main([*command, "--epochs", "1"]) == 0
    steps = treadle.open("run").step
    assert main(command) == 0
    assert treadle.open("run").step == steps


@pytest.mark.parametrize("whole_run", [True, False])
def test_init_brings_the_shape_of_its_model(text, whole_run):
    first = sequence.train(Train(**Train.FORMER_DEFAULTS | SMALL | {"steps": 1}, data=text, run=Path("first")))
    init = first.path if whole_run else max((first.path / "checkpoints").glob("step-*"))
    flags = ["--io-sizes", "16", "--data", text, "--run", "run", "--steps", "1", "--rate", "0", "--quiet"]
    assert main(["sequence", "train", *flags, "--init", str(init)]) == 0
    taken = Train.of(run := treadle.open("run"))
    assert (taken.widths, taken.embedding, taken.io_activation, taken.optimizer) == ([16], None, "elu", "soap")
    torch.testing.assert_close(run.weights(raw=True), first.weights())


def test_the_rate_falls_when_validation_stalls(text):
    keywords = {"schedule": "plateau", "rate": 0.5, "average": None, "steps": 8, "validate": 1, "log": 1}
    rows = sequence.train(Train(**SMALL, data=text, run=Path("run"), **keywords)).history
    best, since, rate = rows[0]["valid/loss"], 0, 0.5
    for row in rows[1:]:
        assert row["train/lr"] == pytest.approx(rate)
        if row["valid/loss"] < best:
            best, since = row["valid/loss"], row["step"]
        elif row["step"] - since > 1:
            rate, since = rate / 10, row["step"]
    assert rate < 0.5


def test_an_overfitted_run_is_tested_and_sampled_at_its_best(text, capsys):
    keywords = {"schedule": "constant", "rate": 0.5, "average": None, "steps": 6, "validate": 1}
    run = sequence.train(Train(**Train.FORMER_DEFAULTS | SMALL | keywords, data=text, run=Path("run")))
    task = Task.of(run)
    test = training.scored_data(task.settings, corpus.load(text, 1).examples("test"), "test")
    losses, samples = [], []
    for which in ("best", "last"):
        losses.append(treadle.evaluate(**training.evaluation(task, run.load(task.model(), which), test))["loss"])
    for flags in ([], ["--which", "best"], ["--which", "last"]):
        assert main(["sequence", "sample", "run", "--length", "60", *flags]) == 0
        samples.append(capsys.readouterr().out)
    assert losses[0] == pytest.approx(run.metrics["test/loss"]) != losses[1]
    assert samples[0] == samples[1] != samples[2]


def test_init_keeps_the_alphabet_of_its_weights(learned, text, capsys):
    shutil.copytree(learned.path, "first")
    Path("fox.txt").write_text(LINE.replace("\n", " ") * 200)  # without the first symbol, all classes would shift
    command = ["sequence", "train", *FLAGS, "--init", "first", "--steps", "1"]
    assert main([*command, "--data", text]) == 2
    assert "unknown symbols: 'a'" in capsys.readouterr().err
    assert main([*command, "--data", "fox.txt", "--run", "run"]) == 0
    assert treadle.open("run").history[0]["valid/error"] < 0.4
    shutil.rmtree("first")
    assert main(["resume", "run", "--steps", "2", "--allow", "schedule"]) == 0


@settings(max_examples=25)
@given(sizes=st.lists(st.integers(1, 30), max_size=4), chunk=st.integers(1, 4), boundary=st.integers(1, 5))
def test_each_target_is_scored_once_from_its_whole_past(sizes, chunk, boundary):
    shape = {"cell": "rnn", "boundaries": [boundary] * 2, "periods": [1, 2]}
    task = Task(Train(**SMALL | shape, chunk_size=chunk), Alphabet(range(4)), is_audio=False)
    model, texts = task.model().double(), [torch.randint(4, (size,)) for size in (9, *sizes)]
    each = []
    for x in (x for x in texts if len(x) > chunk):
        with torch.no_grad():
            logits = Plain(model, **shape)(F.pad(x, (0, -len(x) % chunk))[None])[0][0]
        each.append(F.cross_entropy(logits[: len(x) - chunk], x[chunk:], reduction="none"))
    data = training.scored_data(task.settings, [x.numpy() for x in texts], "test")
    found = treadle.evaluate(**training.evaluation(task, model, data))
    assert found["loss"] == pytest.approx(torch.cat(each).mean().item(), rel=1e-9)


def test_the_norm_penalty_adds_a_unit_gradient_and_no_loss():
    def run(penalty):
        task = Task(Train(**SMALL, dropout=0, norm_penalty=penalty), Alphabet(b"ab"), is_audio=False)
        torch.manual_seed(0)
        model = task.model()
        batch, _ = next(treadle.Segments(b"abba" * 9, 9).read(treadle.Reading(batch_size=2), 0, 0))
        total, count = training.make_loss(task, {})(model, batch)["loss"].parts
        (total / count).backward()
        return total, list(model.parameters())

    (bare, before), (penalised, after) = run(0), run(0.25)
    assert bare == penalised
    for a, b in zip(before, after, strict=True):
        torch.testing.assert_close(b.grad - a.grad, 0.25 * a / a.norm() if a.ndim > 1 else torch.zeros_like(a))


def test_the_default_data_needs_no_file():
    run = sequence.train(Train(**SMALL | {"boundaries": [256]}, run=Path("run"), steps=1, valid_segments=1))
    assert run.metrics["test/bpc"] == pytest.approx(math.log2(len(run.config["symbols"])), abs=0.2)


def test_audio_from_end_to_end(capsys, monkeypatch):
    monkeypatch.setattr(training, "SHOWN_FRAMES", 20)
    soundfile.write("tone.wav", np.sin(np.arange(4000) / 3), 16000)
    flags = ["--data", "tone.wav", "--sample-rate", "8000", "--chunk-size", "2", "--steps", "2", "--sample-every", "2"]
    assert main(["sequence", "train", "--run", "run", *FLAGS, *flags]) == 0
    assert soundfile.info("run/outputs/sample.wav").frames == 22
    assert "Latest sample" in Path("run/report.html").read_text()
    shutil.move("tone.wav", "moved.wav")
    assert main(["sequence", "sample", "run"]) == 2
    assert "--output" in capsys.readouterr().err
    assert main(["sequence", "sample", "run", "--primer", "moved.wav", "--length", "7", "--output", "out.wav"]) == 0
    sound, rate = soundfile.read("out.wav")
    assert (len(sound), rate) == (2007, 8000)
    assert np.corrcoef(sound[:2000], np.sin(np.arange(2000) * 2 / 3))[0, 1] > 0.99


def test_a_run_whose_scores_are_never_finite_says_so(monkeypatch):
    monkeypatch.setattr("treadle.recipes.sequence.cells.Residual.initialize", staticmethod(lambda *weights: None))
    unbounded = "--widths 8 8 --cell residual --activation elu --vskip --io-sizes 8 --batch-size 8 --precision fp32"
    unbounded += " --embedding null --io-activation elu --boundaries 32"
    assert main(["sequence", "train", *unbounded.split(), "--steps", "1", "--run", "run", "--quiet"]) == 0
    assert treadle.open("run").metrics["valid/loss"] is None
    assert "no validation score was finite" in Path("run/log.txt").read_text()


def test_a_run_that_models_carriage_returns_keeps_them(monkeypatch):
    Path("text.txt").write_bytes(LINE.replace("\n", "\r\n").encode() * 30)
    settings = SMALL | {"data": "text.txt", "schedule": "constant"}
    assert "\r" not in sequence.train(Train(**settings, steps=1, run=Path("new"))).config["symbols"]
    with monkeypatch.context() as patched:  # as stored by the first release
        patched.setattr(training, "models_returns", lambda settings: True)
        sequence.train(Train(**settings, steps=1, run=Path("old")))
    run = sequence.train(Train(**settings, steps=2, run=Path("old")))
    assert run.step == 2 and "\r" in run.config["symbols"]
    assert treadle.evaluate(**training.scoring(run) | {"model": run.load(Task.of(run).model())})["loss"] == (
        pytest.approx(run.metrics["valid/loss"])
    )
