"""Each file is run by torch or onnxruntime alone, and compared with what the recipe itself computes."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from driving.recorded import TINY, refusal, write_episodes
from harness import net, table, train
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import treadle
from treadle.cli import main
from treadle.recipes import sequence
from treadle.recipes.driving.policy import drivable, load_policy
from treadle.recipes.sequence.layout import Layout
from treadle.recipes.sequence.model import Model
from treadle.recipes.sequence.stepper import Stepper
from treadle.recipes.sequence.task import Task
from treadle.recipes.training import package_of

FORMATS = ["pt2", "onnx"]
QUICK = "--run run --steps 3 --batch-size 8 --precision fp32 --device cpu --compile false --quiet"
LOADED_ALONE = """
import sys, torch
sys.modules["treadle"] = None
torch.save(torch.export.load("m.pt2").module()(torch.load("images.pt")), "logits.pt")
"""


def command(line):
    assert main(line.split()) == 0


def loaded(file):
    """A function from inputs by name to a list of outputs."""
    if file.endswith(".pt2"):
        module = torch.export.load(file).module()
        return lambda **inputs: list(out.values()) if isinstance(out := module(*inputs.values()), dict) else [out]
    session = onnxruntime.InferenceSession(file)
    return lambda **inputs: list(map(torch.tensor, session.run(None, {k: x.numpy() for k, x in inputs.items()})))


def close(found, expected):
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "suffixes"),
    [
        ("classify --width 4", FORMATS),
        ("cells train --channels 2 --layers 3", ["onnx"]),
        ("widths train --blocks 1 --path 0.5 --calibration 16", ["onnx"]),
    ],
)
def test_a_classifier_takes_raw_images_and_scores_as_its_run_did(recipe, suffixes):
    images = np.random.default_rng(0).integers(256, size=(58, 8, 8), dtype=np.uint8)
    np.savez("noise.npz", images=images, labels=np.arange(58) % 3)
    command(f"{recipe} --data noise.npz --average 0.5 {QUICK}")
    run = treadle.open("run")
    x, labels = package_of(run).scoring(run)["data"]
    for suffix in suffixes:
        command(f"export run --out m.{suffix}")
        (logits,) = loaded(f"m.{suffix}")(images=x)
        assert nn.functional.cross_entropy(logits, labels).item() == pytest.approx(run.metrics["valid/loss"], rel=1e-4)
    assert json.loads(onnx.load("m.onnx").metadata_props[0].value)["classes"] == ["0", "1", "2"]
    assert not torch.allclose(package_of(run).classifier(run, "last", True)(x), logits, atol=1e-4)
    if "pt2" in suffixes:
        torch.save(x, "images.pt")
        subprocess.run([sys.executable, "-c", LOADED_ALONE], check=True)
        close(torch.load("logits.pt"), logits)
    if "widths" in recipe:
        command("widths export run --checkpoint last --out small.onnx")
        assert sorted(file.suffix for file in Path().glob("small.*")) == [".onnx", ".pt2", ".safetensors"]
        close(loaded("small.onnx")(images=x), [logits])


def stepped(step, symbols, size):
    state, answers = torch.zeros(len(symbols), size), []
    for column in symbols.T.contiguous():
        logits, state = step(symbols=column, state=state)
        answers.append(logits)
    return torch.stack(answers, 1)


@pytest.mark.parametrize("cell", ["rnn", "lstm", "gru", "residual", "mingru"])
@pytest.mark.parametrize("chunk", [1, 3])
@pytest.mark.parametrize(
    "shape",
    [{}, {"vskip": True}, {"periods": [1, 2, 3]}, {"periods": [1, 1, 2], "carry": False, "vskip": True}],
    ids=str,
)
@torch.no_grad()
def test_one_element_at_a_time_is_the_model_on_a_whole_segment(cell, chunk, shape):
    torch.manual_seed(0)
    model = Model(5, Layout([4, 3, 2], [2, 2, 2], **shape), cell=cell, io_sizes=[6], chunk=chunk).eval()
    stepper, symbols = Stepper(model), torch.randint(5, (2, 15 * chunk))
    found = stepped(lambda **inputs: stepper(**inputs).values(), symbols, sum(stepper.sizes))
    close(found[:, chunk - 1 : -1], model(symbols)[0])


def test_a_sequence_model_carries_its_state_through_the_file():
    Path("text.txt").write_text("the quick brown fox\n" * 50)
    shape = {"widths": [8], "periods": [1, 2], "boundaries": [2, 2], "carry": False, "chunk_size": 2, "io_sizes": [8]}
    run = sequence.train(sequence.Train(data="text.txt", run=Path("run"), steps=2, batch_size=2, **shape))
    task = Task.of(run)
    symbols = task.alphabet.encode(torch.tensor([list(b"the quick brown "), list(b"fox\nthe quick br")]))
    for suffix in FORMATS:
        command(f"export run --out m.{suffix}")
        found = stepped(loaded(f"m.{suffix}"), symbols, 1 + 2 + 2 * 2 * 8)
        with torch.no_grad():
            close(found[:, 1:-1], run.load(task.model()).eval()(symbols)[0])
    assert [each.name for each in onnx.load("m.onnx").graph.output] == ["logits", "next_state"]


@pytest.mark.parametrize(("model", "suffix"), [("baseline", "onnx"), ("squeeze", "pt2")])
def test_a_driver_gives_the_controls_of_its_policy(model, suffix, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_DATA", str(tmp_path / "cache"))
    command(f"driving train {TINY} --data {write_episodes('town', 2, 4)} --model {model} --steps 2 --run run")
    command(f"export run --out m.{suffix}")
    random = np.random.default_rng(0)
    rgb, ids = random.integers(256, size=(3, 88, 200, 3), dtype=np.uint8), random.choice([0, 4], (3, 88, 200))
    stops, speeds = random.random((3, 3), np.float32), np.array([0, 4, 9], np.float32)
    expected = load_policy("run", "last")(rgb, ids.astype(np.uint8), stops, speeds, [5, 2, 3])
    pictures = (ids // 4).astype(np.uint8) if model == "squeeze" else rgb[..., ::-1].copy()
    inputs = {"pictures": pictures, "speeds": speeds, "branches": np.array([3, 0, 1])}
    inputs |= {"stops": stops} if model == "squeeze" else {}
    (controls,) = loaded(f"m.{suffix}")(**{name: torch.from_numpy(each) for name, each in inputs.items()})
    close(drivable(controls.numpy(force=True)), expected)


def test_the_command_chooses_the_weights_and_tells_how_to_export_ones_own_model(capsys):
    run = train("run", valid=table(seed=1), validate=5, best=["max:valid/loss", "min:valid/loss"], average=0.5)[2]
    worst, least = (best["step"] for best in run.best.values())
    choices = {"": (20,), "--raw": (20, None, True), "--checkpoint best": (worst,), "--checkpoint 15": (15,)}
    assert worst != least
    for flags, chosen in (choices | {"--checkpoint min:valid/loss": (least,)}).items():
        command(f"export run --force {flags}")
        assert_close(load_file("run.safetensors"), run.weights(*chosen), rtol=0, atol=0)
    assert main(["export", "run", "--out", "m.onnx", "--checkpoint", "best"]) == 2
    assert "treadle.export(treadle.open('run').load(model, 'best'), example, 'm.onnx')" in capsys.readouterr().err
    assert "choose from" in refusal(capsys, "export run --force --checkpoint worst")
    assert "is a folder" in refusal(capsys, "export run --out run")


@pytest.mark.parametrize("suffix", FORMATS)
def test_ones_own_model_is_written_in_eval_mode_and_left_as_it_was(suffix):
    model, x = train(False)[0], table()[0]
    model[1].eval()
    before, random = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    private = torch.full((1, 4), 1234.5678)
    content = treadle.export(model, private, f"new/m.{suffix}").read_bytes()
    assert [part.training for part in model] == [True, False, True, True, True]
    assert_close((model.state_dict(), torch.get_rng_state()), (before, random), rtol=0, atol=0)
    close(loaded(f"new/m.{suffix}")(input=x), [model.eval()(x)])
    assert private.numpy().tobytes() not in content and str(Path(torch.__file__).parent).encode() not in content


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Masked(nn.Module):
    def forward(self, tokens, mask, table, scale=1):
        return {"total": (table[tokens] * mask).sum(1) * scale, "count": mask.sum(1)}


def test_keywords_several_outputs_and_a_free_length():
    example = {"mask": torch.ones(2, 3), "scale": 2, "tokens": torch.ones(2, 3).long(), "table": torch.arange(9.0)}
    treadle.export(Masked(), example, "m.onnx", free=(0, 1))
    inputs = {
        "tokens": torch.tensor([[1, 2, 3, 8]]),
        "mask": torch.tensor([[1.0, 0, 1, 1]]),
        "table": torch.arange(9.0),
    }
    close(loaded("m.onnx")(**inputs), [torch.tensor([24.0]), torch.tensor([3.0])])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)

    def forward(self, batch):
        return self.encoder(batch["x"], src_key_padding_mask=batch["padding"])


def test_a_transformer_with_padding_in_a_dict():
    model, batch = (
        Tagger().eval(),
        {"x": torch.randn(3, 5, 4), "padding": torch.arange(5) > torch.arange(1, 4)[:, None]},
    )
    treadle.export(model, (batch,), "m.pt2", free=(0, 1))
    close(loaded("m.pt2")(batch=batch), [model(batch)])
    assert torch.backends.mha.get_fastpath_enabled()


def test_an_output_may_have_an_inputs_name_and_the_config_keeps_every_number():
    x, config = torch.ones(3, 2), {"means": torch.arange(2000.0), "scale": np.float32(1.5)}
    treadle.export(Calling(lambda x: {"x": x.add_(1) * 2}), x, "m.onnx", config=config)
    file = onnx.load("m.onnx")
    assert [each.name for each in (*file.graph.input, *file.graph.output)] == ["x", "x_out"] and x.sum() == 6
    assert json.loads(file.metadata_props[0].value) == {"means": list(range(2000)), "scale": 1.5}


@pytest.mark.parametrize(
    ("model", "out", "keywords", "message"),
    [
        (net(), "m.pt", {}, "must end in .safetensors, .pt2 or .onnx"),
        (net().state_dict(), "m.pt2", {}, "must be a torch Module"),
        (net(), "m.pt2", {"example": np.ones((3, 4))}, "a tensor, or a tuple or dict"),
        (net(), "m.pt2", {"free": (2,)}, "free must list axes"),
        (net().to("meta"), "m.pt2", {}, "on the CPU"),
        (Calling(lambda x: x.sum().item()), "m.pt2", {}, "must return tensors"),
        (Calling(lambda x: x if x.sum() > 0 else -x), "m.pt2", {}, "cannot trace"),
        (Calling(lambda x: x.view(12)), "m.pt2", {}, r"cannot trace the model with free=\(0,\)"),
        (Calling(lambda x: x + torch.rand_like(x)), "m.onnx", {}, r"does not answer .* \[3, 4\]"),
        (Calling(lambda x: x if x.shape[0] == 1 else 2 * x), "m.pt2", {}, r"does not answer .* \[1, 4\]"),
        (Calling(lambda x: x if x.shape[0] > 2 else 2 * x), "m.onnx", {}, "does not answer"),
        (Calling(lambda x: torch.rand_like(x).masked_fill(torch.arange(4) < 3, -1e9)), "m.pt2", {}, "does not answer"),
        (net(), "m.pt2", {"example": {"x": torch.ones(3, 4)}}, r"fails on the example.*'x'.*give \(example,\)"),
        (net(), "m.pt2", {"example": torch.ones(3, 4).double()}, "fails on the example.*same dtype"),
        (Calling(torch.special.airy_ai), "m.onnx", {}, "no ONNX form.*airy_ai"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_replaces_nothing(model, out, keywords, message):
    Path(out).write_text("earlier")
    with pytest.raises(treadle.UsageError, match=message):
        treadle.export(model, out=out, **{"example": torch.ones(3, 4)} | keywords)
    assert [file.read_text() for file in Path().iterdir()] == ["earlier"]


def test_a_model_for_one_batch_size_is_exported_with_no_free_axis():
    treadle.export(Calling(lambda x: x.view(12)), torch.ones(3, 4), "m.pt2", free=())
    close(loaded("m.pt2")(x=torch.zeros(3, 4)), [torch.zeros(12)])


def test_a_missing_extra_names_the_install_line(monkeypatch):
    monkeypatch.delitem(sys.modules, "treadle.tools.onnx", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(treadle.UsageError, match="pip install onnx onnxscript onnxruntime"):
        treadle.export(net(), torch.ones(2, 4), "m.onnx")
