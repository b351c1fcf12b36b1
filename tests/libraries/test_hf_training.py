"""`treadle.hf.loss` inside the engine."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import assert_identical, signal_at, train
from hf_models import WIDTH, own_loss, padded, tiny

import treadle

LENGTHS = [[5, 64, 9, 3, 14, 5, 33, 7], [40, 4, 4, 64, 50, 60, 3, 20], [WIDTH] * 8, [3, 3, 6, 4, 5, 3, 4, 9]]
MODELS = [("gpt2", "causal"), ("bert", "masked"), ("distilbert", "sequence"), ("bert", "token"), ("t5", "seq2seq")]


def batches(task):
    return [padded(task, lengths, seed=seed) for seed, lengths in enumerate(LENGTHS)]


def joined(parts):
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def fit(model, data, run=False, loss=None, **keywords):
    keywords = {"make_optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.1), "batch_size": None} | keywords
    return train(run, data, model=model, loss=loss or treadle.hf.loss, **keywords)


@pytest.mark.parametrize("splitting", [{"accumulate": 4}, {"micro_batch_size": 12}])
@pytest.mark.parametrize(("family", "task"), MODELS)
def test_a_step_in_parts_and_validation_weigh_every_label_alike(family, task, splitting):
    parts, plain = batches(task), tiny(family, task)
    loss = own_loss(plain, joined(parts))
    loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    data = parts if "accumulate" in splitting else [joined(parts)]
    model, _, run = fit(tiny(family, task), data, valid=parts, steps=1, **splitting)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-6)
    assert run.metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert run.metrics["valid/loss"] == pytest.approx(own_loss(plain, joined(parts)).item(), rel=1e-5)


def test_the_logged_loss_weighs_every_label_alike():
    parts, still = batches("causal"), lambda parameters: torch.optim.SGD(parameters, lr=0)
    model, _, run = fit(tiny("llama"), parts, make_optimizer=still, steps=4, log=4)
    assert run.metrics["train/loss"] == pytest.approx(own_loss(model, joined(parts)).item(), rel=1e-5)


def test_a_batch_without_a_label_counts_for_nothing():
    batch = padded()
    blank = batch | {"labels": torch.full_like(batch["labels"], -100)}
    both, alone = fit(tiny("gpt2"), [blank, batch], accumulate=2, steps=1), fit(tiny("gpt2"), [batch], steps=1)
    torch.testing.assert_close(both[0].state_dict(), alone[0].state_dict())


@pytest.mark.parametrize(
    ("family", "settings", "keywords", "tolerance"),
    [
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}, {"accumulate": 2}, 1e-5),
        ("gpt2", {}, {"precision": "fp16", "clip": 1.0}, 5e-4),
        ("llama", {}, {"precision": "bf16", "accumulate": 2}, 5e-3),
        ("llama", {}, {"compile": True}, 1e-5),
    ],
)
def test_training_ends_where_the_models_own_loss_takes_it(family, settings, keywords, tolerance):
    ours = fit(tiny(family, **settings), batches("causal"), steps=3, **keywords)
    own = fit(tiny(family, **settings), batches("causal"), loss=own_loss, steps=3, **keywords | {"compile": False})
    torch.testing.assert_close(ours[0].state_dict(), own[0].state_dict(), rtol=0, atol=tolerance)
    assert ours[2].metrics["train/loss"] == pytest.approx(own[2].metrics["train/loss"], rel=tolerance)


def noisy(run, family, task, **keywords):
    keywords |= {"make_optimizer": torch.optim.AdamW, "precision": "bf16", "steps": 6, "save": 2}
    return fit(tiny(family, task, dropout=0.1), batches(task), run, **keywords)


def test_killed_runs_resume_bit_for_bit():
    """Each is killed in a process of its own, so nothing that the loss might remember is left."""
    cases = MODELS[::2]
    script = f"import test_hf_training as tests; tests.kill_each({cases})"
    folders = [str(folder) for folder in Path(__file__).parents[:2]]
    subprocess.run([sys.executable, "-c", f"import sys; sys.path += {folders}; {script}"], check=True)
    for family, task in cases:
        steps = []
        resumed = noisy(family, family, task, hooks=lambda step, steps=steps: steps.append(step.number))
        assert steps[0] in (3, 5)
        assert_identical(resumed, noisy(f"whole-{family}", family, task))


def kill_each(cases):
    for family, task in cases:
        keywords = {"hooks": signal_at(5, number=signal.SIGKILL)}
        child = torch.multiprocessing.get_context("fork").Process(None, noisy, None, (family, family, task), keywords)
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
