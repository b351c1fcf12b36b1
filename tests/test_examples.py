"""Each example is run as it stands, broken off and run again, and checked against something worked out here."""

import ast
import math
import runpy
import statistics
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import nbformat
import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from harness import Crash, crash_at, untimed
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from torch import nn

import treadle
from treadle.vision import load_images

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name, *hooks):
    """The script's variables, after it has run with these hooks in its loops."""
    plain = treadle.Loop.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(treadle.Loop, "__init__", lambda *given, **keywords: plain(*given, **keywords, hooks=hooks))
        return runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


def resumed(name, crash, saved):
    """The variables of a script that crashed once, and was continued from the checkpoint `saved`."""
    with pytest.raises(Crash):
        example(name, crash_at(crash))
    steps = []
    variables = example(name, lambda step: steps.append(step.number))
    assert steps[0] == saved + 1
    return variables


def checked(name, crash, saved, module="model"):
    """The variables of an undisturbed script. One that is resumed, and then run once more, must end alike."""
    whole = example(name)
    Path("again").mkdir()
    with chdir("again"):
        for other in resumed(name, crash, saved), example(name, lambda step: pytest.fail("it trained again")):
            torch.testing.assert_close(other[module].state_dict(), whole[module].state_dict(), rtol=0, atol=0)
            assert untimed(treadle.open(f"runs/{name}")) == untimed(treadle.open(f"../runs/{name}"))
    return whole


def test_finetuning_weighs_tokens_alike_and_leaves_the_base_alone():
    script = resumed("finetune", crash=6, saved=5)
    model, tokenizer, run = script["model"], script["tokenizer"], script["run"]
    original = type(model).from_pretrained(script["NAME"])

    @torch.no_grad()
    def loss_per_token(model):
        """One exchange at a time, so with no padding."""
        losses = []
        for order, reply in script["exchanges"][80:]:
            order, reply = tokenizer.encode(order), tokenizer.encode(reply)
            logits = model(torch.tensor([order + reply], device=model.device)).logits[0, len(order) - 1 : -1]
            losses += F.cross_entropy(logits.cpu(), torch.tensor(reply), reduction="none").tolist()
        return statistics.fmean(losses)

    before, after = loss_per_token(original), loss_per_token(model)
    assert run.history[0]["valid/loss"] == pytest.approx(before, rel=1e-5)
    assert run.metrics["valid/loss"] == pytest.approx(after, rel=1e-3)
    assert run.metrics["valid/perplexity"] == pytest.approx(math.exp(after), rel=1e-4)
    assert after < before / 10
    assert script["answer"] == "Send me coffee and sugar.\nYour coffee and sugar will ship today."
    for (name, now), was in zip(model.named_parameters(), original.parameters(), strict=True):
        assert torch.equal(now.cpu(), was) != name.startswith("transformer.h.5."), name


def test_lora_learns_the_replies_and_from_pretrained_reads_it():
    script = resumed("lora", crash=16, saved=15)
    run, losses = script["run"], []
    for sample in script["samples"][160:]:
        ids, labels = torch.tensor(sample["input_ids"]), torch.tensor(sample["labels"][1:])
        with torch.no_grad():
            logits = script["tuned"](ids[None]).logits[0, :-1]
        losses += F.cross_entropy(logits, labels, reduction="none")[labels != -100].tolist()
    scores = [row["valid/loss"] for row in run.history if "valid/loss" in row]
    assert min(scores) == pytest.approx(statistics.fmean(losses), rel=1e-3)
    assert min(scores) < scores[0] / 10
    assert script["answer"] == "Cancel coffee and sugar.\nNo coffee and sugar will be sent."


def test_text_classification_gives_the_f1_of_all_messages():
    script = resumed("text_classification", crash=11, saved=10)
    scores = [row["valid/f1"] for row in script["run"].history if "valid/f1" in row]

    @torch.no_grad()
    def macro_f1(model):
        pairs = [(model(torch.tensor([row["input_ids"]])).logits.argmax(), row["labels"]) for row in script["valid"]]
        found, true = torch.tensor(pairs).T
        each = [2 * ((found == k) & (true == k)).sum() / ((found == k).sum() + (true == k).sum()) for k in range(3)]
        return sum(each).item() / 3

    torch.manual_seed(0)
    untrained = type(script["best"]).from_pretrained(script["NAME"], num_labels=3)
    assert scores[0] == pytest.approx(macro_f1(untrained), rel=1e-5)
    assert max(scores) == pytest.approx(macro_f1(script["best"]), rel=1e-5)
    assert scores[0] < 0.6 and max(scores) > 0.95
    assert script["intent"] == "delivery"


def test_diffusion_logs_pictures_of_the_digits_asked_for():
    run = checked("diffusion", 300, 250)["run"]
    logged = {row["step"]: row["valid/drawn"]["image"] for row in run.history if "valid/drawn" in row}
    assert list(logged) == list(range(250, 2001, 250))
    grid = torch.tensor(np.array(PIL.Image.open(run.path / logged[2000]))).view(10, 10, 10, 10)
    drawn = grid[:, 1:-1, :, 1:-1].transpose(1, 2).reshape(100, 64).float()
    real, digits = load_images("digits").test
    nearest = torch.cdist(drawn, real.flatten(1).float()).argmin(1)
    assert (digits[nearest] == torch.arange(100) % 10).sum() >= 85
    assert len(nearest.unique()) >= 40


def test_what_validation_shows_is_from_the_first_batch_and_the_averaged_weights():
    model, seen = nn.Linear(1, 1, bias=False), []
    nn.init.zeros_(model.weight)

    def score(batch):
        return {"loss": model(batch), "weight": treadle.Image(model.weight), "first": f"{batch[0].item():.0f}"}

    run = treadle.fit(
        model,
        lambda model, _: -model.weight.sum(),
        valid=treadle.Sets(a=torch.arange(4.0)[:, None]),
        score=score,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.4),
        average=0.5,
        batch_size=2,
        steps=2,
        hooks=lambda step: seen.append(model.weight.item()),
    )
    row = run.history[-1]
    assert seen == pytest.approx([0.4, 0.8])
    assert PIL.Image.open(run.path / row["valid/a/weight"]["image"]).getpixel((0, 0)) == round(0.6 * 255)
    assert row["valid/a/first"] == "0"


def test_the_gan_finds_all_eight_clusters():
    script = checked("gan", 600, 500, module="maker")
    made = torch.view_as_complex(script["make"](4000, script["loop"].device).detach().cpu())
    centres = torch.polar(torch.tensor(2.0), torch.arange(8) * math.pi / 4)
    shares = ((made[:, None] - centres).abs() < 0.3).float().mean(0)
    assert shares.sum() > 0.75  # an even ring would score 0.38
    assert shares.min() > 0.02
    assert script["loop"].run.metrics["test/in_a_cluster"] == pytest.approx(shares.sum().item(), abs=0.04)


def test_the_spring_follows_the_analytic_solution():
    script = checked("physics", 13, 10)
    t, turning = torch.linspace(0, 1, 201, dtype=torch.float64)[:, None], math.sqrt(10**2 - 1)
    exact = (-t).exp() * ((turning * t).cos() + (turning * t).sin() / turning)
    torch.testing.assert_close(script["position"](script["model"], t), exact, rtol=0, atol=2e-3)


def test_segmentation_stops_by_patience_and_predicts_with_the_best_weights():
    script = checked("segmentation", 40, 32)
    run, model = script["run"], script["model"].cpu().eval()
    rows = [row for row in run.history if "valid/night/iou" in row]
    best = max(rows, key=lambda row: row["valid/night/iou"])
    assert rows.index(best) == len(rows) - 4
    for name, least in ("day", 0.85), ("night", 0.7):
        pictures, masks = script[name]
        found = model(pictures).argmax(1)
        each = [
            ((found == k) & (masks == k)).sum().item() / ((found == k) | (masks == k)).sum().item() for k in range(3)
        ]
        assert best[f"valid/{name}/iou"] == pytest.approx(statistics.fmean(each), abs=1e-3)
        assert best[f"valid/{name}/iou"] > least
    assert torch.equal(script["found"], model(script["unseen"][0]).argmax(1))
    assert "By night" in (run.path / "report.html").read_text()


def test_cross_validation_ends_in_one_table():
    with pytest.raises(Crash):
        example("cross_validation", crash_at(60))
    command = [sys.executable, EXAMPLES / "cross_validation.py"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.split()[:2] for line in printed] == [["width", "runs"], ["64", "6"], ["8", "6"]]

    x, y = load_images("digits").train
    for width, line in zip((64, 8), printed[1:], strict=True):
        model, accuracies = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10)), []
        for run in map(treadle.open, Path("runs/cross-validation").glob(f"width-{width}-*")):
            held_out = slice(run.config["fold"], None, 3)
            right = run.load(model)(x[held_out].flatten(1) / 255).argmax(1) == y[held_out]
            accuracies.append(right.double().mean().item())
        assert line.endswith(f"{statistics.fmean(accuracies):.5g} ± {statistics.stdev(accuracies):.2g}")
        assert statistics.fmean(accuracies) > 0.8


def test_the_notebook_does_what_it_says_when_cells_are_run_again():
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    code = {cell.id: cell.source for cell in notebook.cells if cell.cell_type == "code"}
    assert not any(cell.get("outputs") for cell in notebook.cells)
    longer = code["keep"].replace("epochs=10", "epochs=12")
    interrupted = longer.replace('run="', 'hooks=lambda step: step.number == 430 and os.kill(os.getpid(), 2), run="')
    cells = code | {
        "by hand": "x, y = digits.test\n(model.cpu().eval()(x.flatten(1) / 255).argmax(1) == y).double().mean().item()",
        "start over": code["model"],
        "first trial": code["trial"] + ".metrics['train/loss']",
        "second trial": code["trial"] + ".metrics['train/loss']",
        "finished": code["keep"],
        "interrupted": f"import os\n{interrupted}",
        "continued": longer,
        "changed": longer.replace("lr=0.003", "lr=0.001"),
    }
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in cells.values()]
    kernel = AsyncKernelManager(transport="ipc", ip="kernel")
    NotebookClient(notebook, km=kernel, allow_errors=True).execute(cleanup_kc=True)

    outputs = {name: cell.outputs for name, cell in zip(cells, notebook.cells, strict=True)}
    errors = {name: output.ename for name, each in outputs.items() for output in each if output.output_type == "error"}
    assert errors == {"interrupted": "KeyboardInterrupt", "changed": "Changed"}

    def result(name):
        return ast.literal_eval(outputs[name][-1].data["text/plain"])

    assert result("test")["accuracy"] == pytest.approx(result("by hand"))
    assert result("by hand") > 0.9
    assert result("second trial") < 0.75 * result("first trial")
    assert "valid/accuracy" in outputs["keep"][-1].data["text/html"]
    assert "has finished already" in outputs["finished"][0].text
    assert "from step 430" in outputs["continued"][0].text
    assert treadle.open("runs/notebook").step == 12 * math.ceil(1294 / 32)
