"""A change that alters training is refused by name, unless it is allowed."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import Crash, crash_at, interrupted, loss, net, signal_at, table, train
from torch import nn
from torch.optim import SGD, AdamW, lr_scheduler
from torch.testing import assert_close

import treadle


def stopped(**keywords):
    with pytest.raises(SystemExit):
        train("run", hooks=signal_at(5), **keywords)


def doubled(model, batch):
    return loss(model, batch)["loss"] * 2


def frozen_net():
    model = net(noisy=True)
    model[0].bias.requires_grad = False
    return model


def partly_asleep():
    model = net(noisy=True)
    model[1].eval()
    return model


@pytest.mark.parametrize(
    ("change", "words", "allow"),
    [
        (lambda: {"batch_size": 4}, "batch_size was 8 and is now 4", "batch_size"),
        (lambda: {"seed": 2}, "seed was 1 and is now 2", "seed"),
        (lambda: {"accumulate": 2}, "accumulate was 1 and is now 2", "accumulate"),
        (lambda: {"clip": 0.5}, "clip was unset and is now 0.5", "clip"),
        (lambda: {"average": 0.5}, "average was unset", "average"),
        (lambda: {"precision": "fp16"}, "precision was 'fp32' and is now 'fp16'", "precision"),
        (lambda: {"schedule": treadle.Cosine(2)}, "Cosine", "schedule"),
        (lambda: {"config": {"net": {"width": 9}}}, "config.net.width was 8 and is now 9", "width"),
        (lambda: {"make_optimizer": partial(AdamW, lr=0.5)}, "optimizer.lr was 0.001 and is now 0.5", "lr"),
        (lambda: {"make_optimizer": partial(SGD, momentum=0.9)}, "'AdamW' and is now 'SGD'", "optimizer"),
        (lambda: {"data": table(60)}, "data.length was 50 and is now 60", "data"),
        (lambda: {"data": table(seed=1)}, "data.sample", "data"),
        (lambda: {"loss": doubled}, "loss was", "loss"),
        (lambda: {"model": frozen_net()}, "frozen.model.0.bias", "frozen"),
        (lambda: {"model": partly_asleep()}, "eval.model.1", "eval"),
        (lambda: {"make_optimizer": lambda p: AdamW([{"params": p, "betas": [0.5, 0.6]}])}, r"now \[0.5, 0.6", "betas"),
        (lambda: {"make_optimizer": partial(AdamW, lr=np.float32(0.5))}, "lr was 0.001 and is now 0.5", "lr"),
        (lambda: {"steps": 3}, "steps was", "steps"),
    ],
)
def test_a_change_is_refused_until_it_is_allowed(change, words, allow):
    config = {"config": {"net": {"width": 8}}}
    stopped(**config)
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(treadle.Changed, match=words):
        train("run", **config | change())
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert train("run", allow=[allow], **config | change())[2].status == "finished"
    assert train("run", **config | change())[2].status == "finished"


def test_other_shapes_are_named():
    stopped(model=nn.Linear(4, 3))
    with pytest.raises(treadle.Changed, match=r"model.weight was '\[3, 4\].*now '\[5, 4\]"):
        train("run", model=nn.Linear(4, 5))


def test_what_does_not_alter_training_may_change():
    stopped()
    assert train("run", log=7, save=2, keep=5, valid=table(9), validate=3, seed=None, compile=False)[2].step == 20


@pytest.mark.parametrize("scheduled", [False, True])
def test_an_allowed_rate_takes_effect(scheduled):
    def keywords(rate):
        model = net()
        optimizer = SGD(model.parameters(), lr=rate)
        schedule = treadle.PerStep(lr_scheduler.ExponentialLR(optimizer, 0.5)) if scheduled else None
        return {"model": model, "make_optimizer": lambda _: optimizer, "schedule": schedule, "log": 1}

    stopped(**keywords(0.1))
    rates = [row["train/lr"] for row in train("run", allow=["lr"], **keywords(0.4))[2].history]
    assert rates[4:6] == ([0.1 / 16, 0.4 / 32] if scheduled else [0.1, 0.4])


def test_a_longer_run_that_reshapes_the_schedule_needs_leave():
    train("run", schedule=treadle.Linear(), steps=10, log=1)
    with pytest.raises(treadle.Changed, match=r"schedule.steps was 10 and is now 20.*allow=\['schedule'\]"):
        train("run", schedule=treadle.Linear())
    run = train("run", schedule=treadle.Linear(), log=1, allow=["schedule"])[2]
    assert [row["train/lr"] for row in run.history[9:11]] == pytest.approx([1e-4, 5e-4])


def loop(choose, hook=(), steps=8, **keywords):
    model = net()
    optimizer = SGD(model.parameters(), lr=0.1)
    keywords |= {"batch_size": 8, "steps": steps, "run": "run", "hooks": hook, "device": "cpu"}
    with treadle.Loop(table(), state={"model": model, "optimizer": optimizer}, **keywords) as running:
        for step in running:
            choose(step, optimizer, model)
    return running.run


def test_a_loop_notices_another_loss():
    def using(function):
        return lambda step, optimizer, model: step.update(optimizer, lambda batch: function(model, batch))

    loop(using(loss), steps=4)
    with pytest.raises(treadle.Changed, match=r"(?s)was edited.*\+    return loss\(model, batch\)\[.loss.\] \* 2"):
        loop(using(doubled))
    assert loop(using(doubled), allow=["loss"]).step == 8


def test_a_loop_may_move_on_to_its_next_loss_right_after_a_resume():
    def phases(step, optimizer, model):
        step.update(optimizer, partial(loss if step.number <= 4 else doubled, model))

    assert interrupted(partial(loop, phases), [4, 6]).step == 8


def test_a_body_that_follows_progress_is_a_schedule_too():
    loop(lambda step, *_: step.progress, steps=4)
    with pytest.raises(treadle.Changed, match="schedule"):
        loop(lambda step, *_: step.progress)


def test_a_hook_that_follows_progress_is_a_schedule_too():
    train("run", steps=4, hooks=lambda step: step.progress)
    with pytest.raises(treadle.Changed, match="schedule"):
        train("run", hooks=lambda step: step.progress)


def test_another_best_needs_leave_and_counts_from_there():
    best = train("run", valid=table(9), validate=2, steps=6)[2].best
    with pytest.raises(treadle.Changed, match=r"best was \['min:valid/loss'\]"):
        train("run", valid=table(9), best="max:valid/accuracy")
    assert treadle.open("run").best == best
    train("run", valid=table(9), best="max:valid/accuracy", steps=8, allow=["best"])
    assert "counts from step 7" in Path("run/log.txt").read_text()
    assert train("run", valid=table(9), best="max:valid/accuracy", steps=10)[2].step == 10


def test_another_seed_starts_the_epoch_again():
    stopped()
    rows = []
    train("run", seed=2, allow=["seed"], steps=12, hooks=lambda step: rows.append(step.batch[0]))
    assert len(torch.cat(rows).unique(dim=0)) == 50


def falling(step, total):
    return 1 - step / total


TO_THE_END = {
    "cosine": lr_scheduler.CosineAnnealingLR,
    "partial": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, partial(falling, total=steps)),
    "closure": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "nested": lambda optimizer, steps: lr_scheduler.ChainedScheduler([TO_THE_END["partial"](optimizer, steps)]),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("kind", TO_THE_END)
def test_a_torch_scheduler_for_a_longer_run_needs_leave_and_takes_effect(kind, by_hand):
    def program(steps):
        model = net()
        optimizer = SGD(model.parameters(), lr=0.1)
        scheduler, rates = TO_THE_END[kind](optimizer, steps), []

        def go(hook=print, **keywords):
            hooks = [lambda _: rates.append(optimizer.param_groups[0]["lr"]), lambda _: by_hand and scheduler.step()]
            keywords |= {"state": {"own": scheduler}} if by_hand else {"schedule": treadle.PerStep(scheduler)}
            train("run", model=model, make_optimizer=lambda _: optimizer, steps=steps, hooks=[*hooks, hook], **keywords)
            return rates

        return go

    def expected(steps):
        shares = np.arange(steps) / steps
        return list(0.1 * ((1 + np.cos(np.pi * shares)) / 2 if kind == "cosine" else 1 - shares))

    assert interrupted(program(4), [2]) == pytest.approx(expected(4))
    with pytest.raises(treadle.Changed, match=r"allow=\['schedule'\]"):
        program(8)()
    assert program(8)(allow=["schedule"]) == pytest.approx(expected(8)[4:])


def test_a_plateau_scheduler_in_the_state_keeps_its_course_under_a_new_setting():
    def go(steps, factor, **keywords):
        model = net()
        optimizer = SGD(model.parameters(), lr=1)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=factor, patience=0)
        keywords |= {"state": {"plateau": plateau}, "hooks": lambda _: plateau.step(1), "log": 1}
        return train("run", model=model, make_optimizer=lambda _: optimizer, steps=steps, **keywords)[2]

    go(3, 0.5)
    assert [row["train/lr"] for row in go(4, 0.25, allow=["factor"]).history] == [1, 0.5, 0.25, 0.0625]


def defined(source, **names):
    exec(source, space := {"__name__": "script", "torch": torch, "partial": partial, "treadle": treadle} | names)
    return space


EDITS = {
    "default": "def own(model, batch, weight=%s): return model(batch[0]) * weight",
    "partial": "def f(model, batch, weight): return model(batch[0]) * weight\nown = partial(f, weight=%s)",
    "criterion": "class C(torch.nn.Module):\n def forward(self, out): return out * %s\n"
    "c = C()\ndef own(model, batch): return c(model(batch[0]))",
    "method": "class C:\n def part(self, out): return out * %s\n"
    " def loss(self, model, batch): return self.part(model(batch[0]))\nown = C().loss",
}


@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_behind_the_loss_is_noticed(kind):
    first, same, edited = (defined(EDITS[kind] % weight)["own"] for weight in (0.1, 0.1, 0.5))
    train("fit", loss=first, steps=2)
    with pytest.raises(treadle.Changed, match=r"(?s)loss\..*0\.1.*0\.5"):
        train("fit", loss=edited, steps=4)
    assert train("fit", loss=same, steps=4)[2].step == 4

    def using(own, steps):
        loop(lambda step, optimizer, model: step.update(optimizer, partial(own, model)), steps=steps)

    using(first, 2)
    using(same, 4)
    for steps in (4, 6):
        with pytest.raises(treadle.Changed, match=r"(?s)0\.1.*0\.5"):
            using(edited, steps)


SCRIPT = """
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
def square(batch): return model(batch[0]).square()
def absolute(batch): return model(batch[0]).abs()
with treadle.Loop(data, state={"m": model, "o": optimizer}, batch_size=8, steps=%d, run="run", hooks=hook) as loop:
    for step in loop:
        step.log(step.update(optimizer, %s))
    loop.record({"test/score": 1})
    (loop.outputs / "final.txt").write_text("done")
"""


@pytest.mark.parametrize("crashed", [False, True])
def test_a_script_that_switches_its_loss_is_refused_and_its_folder_left_as_it_was(crashed):
    def files():
        return {path: path.read_bytes() for path in Path("run").rglob("*.*") if path.name != "log.txt"}

    defined(SCRIPT % (4, "square"), data=table(), hook=())
    if crashed:
        with pytest.raises(Crash):
            defined(SCRIPT % (8, "square"), data=table(), hook=crash_at(6))
    before = files()
    with pytest.raises(treadle.Changed, match=r"loss\.o"):
        defined(SCRIPT % (8, "absolute"), data=table(), hook=())
    assert files() == before
    defined(SCRIPT % (8, "square if step.number < 5 else absolute"), data=table(), hook=())
    assert treadle.open("run").step == 8


def test_a_loop_may_change_its_criterion_or_method_right_after_a_resume():
    class Mild:
        def __call__(self, out):
            return out.abs()

    class Strict:
        def __call__(self, out):
            return out.square()

    class Trainer:
        def advance(self, step, optimizer, model):
            criterion = Mild() if step.number <= 2 else Strict()
            self.first, self.model = lambda batch: criterion(model(batch[0])), model
            self.update(step, optimizer, self.first if step.number <= 4 else self.second)

        def update(self, step, optimizer, own):
            step.update(optimizer, own)

        def second(self, batch):
            return self.model(batch[0]).exp()

    assert interrupted(partial(loop, Trainer().advance), [2, 4]).step == 8


@pytest.mark.parametrize("own", ["lambda batch: chosen(batch)", "partial(lambda f, batch: f(batch), chosen)"])
def test_a_loss_may_move_on_to_another_helper_that_the_loop_names(own):
    def script(steps, choice):
        text = SCRIPT.replace("        step.log", f"        chosen = {choice}\n        step.log")
        defined(text % (steps, own), data=table(), hook=())

    script(4, "square if step.number < 3 else absolute")
    with pytest.raises(treadle.Changed):
        script(8, "absolute")
    script(8, "square if step.number < 3 else absolute")
    assert treadle.open("run").step == 8


def test_comments_and_variable_names_are_not_changes():
    def compiled(source):
        exec(source, space := {"loss": loss})
        return space["own"]

    stopped(loss=compiled("def own(model, batch):\n  value = loss(model, batch)['loss']\n  return value * 2"))
    with pytest.raises(treadle.Changed):
        train("run", loss=compiled("def own(model, batch):\n  value = loss(model, batch)['loss']\n  return value * 3"))
    same = "\n\ndef own(m, b):\n  'Twice.'\n  # why\n  v = loss(\n    m, b)['loss']\n  return v * 2"
    assert train("run", loss=compiled(same))[2].step == 20


def test_a_change_before_any_checkpoint_starts_afresh():
    with pytest.raises(treadle.Diverged):
        train("run", make_optimizer=partial(SGD, lr=1e30), loss=lambda model, batch: model(batch[0]).square().mean())
    assert_close(train("run")[0].state_dict(), train(False)[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", ["first", "weights.safetensors", "weights.pt", "a state dict"])
def test_init_takes_weights_and_nothing_else(source):
    first = train("first")[0]
    safetensors.torch.save_file(first.state_dict(), "weights.safetensors")
    torch.save(first.state_dict(), "weights.pt")
    source = torch.load("weights.pt") if source == "a state dict" else source
    assert_close(
        train("second", init=source)[0].state_dict(), train(False, model=first)[0].state_dict(), rtol=0, atol=0
    )
    with pytest.raises(treadle.UsageError, match="do not fit"):
        train("third", model=nn.Linear(4, 3), init=source)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"epoch": 3}, "did you mean epochs"),
        ({"steps": None}, "give a limit"),
        ({"steps": 2.5}, "whole number"),
        ({"batch_size": None}, "batch_size is needed"),
        ({"precision": "half"}, "precision must be"),
        ({"device": "gpu"}, "device must be"),
        ({"best": "valid/loss"}, "which way"),
        ({"patience": 2}, "need valid="),
        ({"log": "often"}, "no trigger"),
        ({"hooks": [3]}, "a hook is"),
        ({"sinks": [treadle.Reporter]}, "not its class"),
        ({"clip": {"other": 1}}, "clip names 'other'"),
        ({"schedule": treadle.Cosine(), "steps": float("inf")}, "length"),
        ({"schedule": lr_scheduler.StepLR(SGD(net().parameters()), 1)}, "PerStep"),
        ({"make_optimizer": lambda _: SGD(net().parameters())}, "in no module"),
        ({"data": (torch.zeros(3), torch.zeros(4))}, "one length"),
        ({"init": "absent.pt"}, "no such file"),
        ({"init": net()}, "not a Sequential"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(keywords, words):
    with pytest.raises(treadle.UsageError, match=words):
        train("run", **keywords)
    assert not Path("run").exists()
