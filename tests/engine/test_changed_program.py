"""Another model, other code or other values are never taken for the old ones, and an honest rerun is never refused."""

import importlib
import json
import os
import runpy
import shutil
import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import Crash, crash_at, loss, net, table, train
from torch import nn

import treadle

HELPERS = """
SHARPNESS = 1.0

def squash(x):
    return (x * SHARPNESS).tanh()
"""
PROGRAM = """
import os, time
from argparse import Namespace
from functools import partial
import torch, torch.nn.functional as F, treadle
from torch import nn
import own_helpers

WEIGHT, KIND, BOUNDS, DEVICE, PORT, VERBOSE, FAIL = 0.1, "l1", (-9, 9), "cpu", 29500, False, False
LOG, STARTED, HF_TOKEN, STOP_AT = "/tmp/first/log", time.time(), "Zq7xxxxxxxxxxxxxxxxxxxxxx", 99
args = Namespace(decay=0.01, unread=1, rank=0)
cfg = {"w": 2.0, "epochs": 1}
TERMS = {"a": 1.0, "b": 0.5}
criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 1.0, 2.0]), label_smoothing=0.0)

class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 3

class Net(nn.Module):
    gain = 1.5

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.0))
        self.pool = nn.AvgPool1d(1, stride=1)
        self.head = nn.Linear(8, 3)
        nn.init.zeros_(self.head.bias)
        self.act, self.shift, self.limit, self.label = F.gelu, 0.25, None, None

    def forward(self, x):
        hidden = self.act(self.pool(self.layers(x))) + self.shift
        hidden = hidden if self.limit is None else hidden.clamp(max=self.limit)
        return self.head(Scale.apply(own_helpers.squash(hidden))) * self.gain

    def plot(self):
        return "a picture"

@torch.autocast("cpu", enabled=False)
def penalty(model, power=2):
    return model.head.weight.abs().pow(power).sum() * (WEIGHT if KIND == "l1" else args.decay)

def loss(model, batch, scale):
    logits = model(batch[0].to(DEVICE)).clamp(*BOUNDS)
    context = (PORT, LOG, STARTED, HF_TOKEN, args.rank)
    if VERBOSE or FAIL:
        print(logits, context)
    extra = sum(weight for weight in TERMS.values())
    return criterion(logits, batch[1]) * cfg["w"] * scale + penalty(model) * extra

def score(batch):
    return {"loss": model(batch[0]).square().mean()}

torch.manual_seed(0)
model = Net()
model.label = "first"
optimizer = torch.optim.SGD(model.parameters(), 0.01)
own = partial(loss, scale=1.0)
keywords = dict(steps=STEPS, batch_size=8, run="run", quiet=True, device="cpu", valid=DATA, score=score, allow=ALLOW)
"""
FIT = "treadle.fit(model, own, DATA, optimizer=optimizer, **keywords)"
LOOP = """
def clamp(model, bound, shown):
    if shown:
        print("clamping")
    model.head.weight.data.clamp_(-bound, bound)

with treadle.Loop(DATA, state={"model": model, "optimizer": optimizer}, **keywords) as loop:
    for step in loop:
        ramp = min(1, step.number / 3)
        optimizer.param_groups[0]["lr"] = 0.01 * ramp
        step.log(step.update(optimizer, lambda batch: own(model, batch)))
        clamp(model, 5.0, STOP_AT)
        if step.number == STOP_AT:
            break
    loop.record({"test/score": 1})
"""


def script(ending, *edits, steps=2, allow=()):
    """Write the program and its second file with the edits made, and run it."""
    texts = {"program.py": PROGRAM + ending, "own_helpers.py": HELPERS}
    assert all(any(old in text for text in texts.values()) for old, _ in edits)
    for name, text in texts.items():
        for old, new in edits:
            text = text.replace(old, new)
        Path(name).write_text(text)
    sys.modules.pop("own_helpers", None)
    importlib.invalidate_caches()
    runpy.run_path(os.path.abspath("program.py"), {"STEPS": steps, "DATA": table(8), "ALLOW": allow}, "__main__")
    return treadle.open("run")


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


EDITS = [
    ("nn.ReLU()", "nn.Sigmoid()", "model.layers.1 was 'ReLU' and is now 'Sigmoid'"),
    ("Dropout(0.0)", "Dropout(0.5)", "model.layers.2.p was 0.0 and is now 0.5"),
    ("Dropout(0.0))", "Dropout(0.0), nn.Tanh())", "children was '0, 1, 2' and is now '0, 1, 2, 3'"),
    ("stride=1", "stride=2", r"model.pool.stride was \[1\] and is now \[2\]"),
    ("F.gelu", "F.silu", "model.act was 'gelu' and is now 'silu'"),
    ("0.25, None", "0.25, 6.0", "model.limit was 'None' and is now 6.0"),
    ("gain = 1.5", "gain = 2.5", "model.Net.gain was 1.5 and is now 2.5"),
    ("+ self.shift", "- self.shift", r"Net.forward was edited.*\n    -.* \+ self.shift\n    \+.* - self.shift\n"),
    ("init.zeros_", "init.ones_", r"\+    nn.init.ones_"),
    ("gradient * 3", "gradient * -3", "Scale.backward was edited"),
    (".tanh()", ".sin()", "own_helpers.squash was edited"),
    ("SHARPNESS = 1.0", "SHARPNESS = 2.0", "SHARPNESS was 1.0 and is now 2.0"),
    ('0.1, "l1"', '0.2, "l1"', "WEIGHT was 0.1 and is now 0.2"),
    ('0.1, "l1"', '0.1, "l2"', "KIND was 'l1' and is now 'l2'"),
    ("(-9, 9)", "(-9, 8)", r"BOUNDS was \[-9, 9\] and is now \[-9, 8\]"),
    ("decay=0.01", "decay=0.02", "args.decay was 0.01 and is now 0.02"),
    ('"w": 2.0', '"w": 3.0', "cfg.w was 2.0 and is now 3.0"),
    ('"b": 0.5', '"b": 0.7', "TERMS.b was 0.5 and is now 0.7"),
    (', "b": 0.5', "", "TERMS.keys"),
    ("smoothing=0.0", "smoothing=0.1", "criterion.label_smoothing was 0.0 and is now 0.1"),
    ("1.0, 2.0]", "1.0, 4.0]", r"criterion.weight was 'tensor\(\[1, 1, 2\]\)' and is now 'tensor\(\[1, 1, 4\]\)'"),
    ("power=2", "power=1", "penalty.power was 2 and is now 1"),
    ("scale=1.0", "scale=0.5", "scale was 1.0 and is now 0.5"),
    (".square().mean()", ".abs().mean()", "score was edited"),
]
HARMLESS = [
    ('"cpu", 29500, False, False', '"cpu:0", 29501, True, True'),
    ("/tmp/first/log", "/tmp/second/log"),
    ("Zq7x", "Yp6w"),
    ("unread=1, rank=0", "unread=2, rank=1"),
    ('"epochs": 1', '"epochs": 2'),
    ('"first"', '"second"'),
    ("a picture", "another picture"),
    ("def forward(self, x):", 'def forward(self, x: torch.Tensor) -> torch.Tensor:\n        "Logits."\n        # why'),
    ("hidden", "features"),
    ("    extra =", "    print('here')\n    assert len(batch) == 2\n\n    extra ="),
    ("import os, time", "\n\n\nimport os, time"),
    (", 99", ", 98"),
]


@pytest.mark.parametrize("ending", [FIT, LOOP], ids=["fit", "loop"])
def test_each_edit_is_refused_by_a_finished_run_in_words(ending):
    script(ending)
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for old, new, words in EDITS:
        with pytest.raises(treadle.Changed, match=f"(?s){words}"):
            script(ending, (old, new))
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert not any(b"Zq7x" in content for content in files.values())


@pytest.mark.parametrize("ending", [FIT, LOOP], ids=["fit", "loop"])
def test_harmless_edits_are_no_change(ending):
    script(ending)
    assert script(ending, *HARMLESS).step == 2
    assert script(ending, *HARMLESS, steps=3).step == 3
    assert "with a change" not in Path("run/log.txt").read_text()


def test_the_loops_own_training_is_compared_and_its_reporting_is_not():
    script(LOOP)
    for old, new in [("number / 3", "number / 4"), ("own(model, batch)", "2 * own(model, batch)"), ("5.0", "0.1")]:
        with pytest.raises(treadle.Changed, match=r"(?s)loss.loop was edited.*\n    \+"):
            script(LOOP, (old, new))
    with pytest.raises(treadle.Changed, match=r"loss.clamp was edited"):
        script(LOOP, ("(-bound, bound)", "(0, bound)"))
    reporting = [
        (
            "step.log(step.update(optimizer, lambda batch: own(model, batch)))",
            "v = step.update(optimizer, lambda batch: own(model, batch))",
        ),
        ("            break", "            step.log({'ramp': ramp})\n        loop.say(str(v))"),
        ('"test/score": 1', '"test/score": 2'),
    ]
    assert script(LOOP, *reporting, steps=3).step == 3


def test_a_hand_written_backward_is_compared():
    update = "step.log(step.update(optimizer, lambda batch: own(model, batch)))"
    by_hand = "value = own(model, step.batch) * %s; optimizer.zero_grad(); value.backward(); optimizer.step()"
    script(LOOP, (update, by_hand % 1))
    with pytest.raises(treadle.Changed, match=r"\+ +value = own\(model, step.batch\) \* 2"):
        script(LOOP, (update, by_hand % 2))


def test_an_allowed_edit_needs_leave_once_and_by_one_name():
    edits = [("Dropout(0.0)", "Dropout(0.5)"), ("power=2", "power=1")]
    script(FIT)
    with pytest.raises(treadle.Changed, match=r"allow=\['model', 'loss'\]"):
        script(FIT, *edits, steps=3)
    script(FIT, *edits, steps=3, allow=["model", "loss"])
    assert script(FIT, *edits, steps=4).step == 4


def test_a_value_that_is_also_in_the_config_is_allowed_with_it():
    def go(weight, **keywords):
        return train("run", loss=lambda m, b: loss(m, b)["loss"] * weight, config={"w": weight}, **keywords)[2]

    go(0.1, steps=2)
    assert go(0.3, steps=3, allow=["config"]).step == 3


def test_a_score_may_be_mended_unless_it_steers():
    def go(run, factor, **keywords):
        model = net()
        keywords |= {"score": lambda batch: loss(model, batch)["loss"] * factor, "valid": table(9), "validate": 2}
        return train(run, model=model, steps=4, **keywords)[2]

    for run, keywords in (("free", {}), ("steered", {"patience": 5})):
        with pytest.raises(Crash):
            go(run, 1, hooks=crash_at(3), **keywords)
    assert go("free", 2).step == 4
    with pytest.raises(treadle.Changed, match=r"score.factor was 1 and is now 2"):
        go("steered", 2, patience=5)


def test_a_file_edited_after_its_import_does_not_stand_for_the_code_that_runs():
    def go(steps):
        train("run", loss=lambda model, batch: helpers.squash(model(batch[0])).mean(), steps=steps)

    Path("stale.py").write_text(HELPERS)
    helpers = importlib.import_module("stale")
    del sys.modules["stale"]
    Path("stale.py").write_text(HELPERS.replace("x *", "x +"))
    go(2)
    helpers = importlib.import_module("stale")
    del sys.modules["stale"]
    with pytest.raises(treadle.Changed, match="squash was edited"):
        go(3)


class Annealed(nn.Linear):
    def __init__(self, temperature):
        super().__init__(4, 3)
        self.temperature, self.calls, self.cache, self.drop = temperature, 0, None, nn.Dropout(0.5)

    def forward(self, x):
        self.calls += 1
        self.temperature *= 0.9
        if self.cache is None:
            self.cache = torch.ones(3)
        return self.drop(super().forward(x)) / self.temperature * self.cache


def test_what_the_run_itself_changed_is_no_change():
    settings, seen, calls = Namespace(weight=1.0), [], 0

    def counting(model, batch):
        nonlocal calls
        calls += 1
        seen.append(calls)
        return loss(model, batch)["loss"] * settings.weight

    def go(model, steps):
        def anneal(step):
            settings.weight, model.drop.p = settings.weight / 2, model.drop.p / 2

        return train("run", model=model, loss=counting, hooks=anneal, steps=steps)[2].step

    model = Annealed(1.0)
    assert go(model, 2) == go(model, 2) == 2
    treadle.evaluate(model, counting, table(8))
    assert go(model, 4) == 4
    settings.weight = 1.0
    assert go(Annealed(1.0), 5) == 5
    with pytest.raises(treadle.Changed, match=r"model.temperature was 1.0 and is now 2.0\. There are"):
        go(Annealed(2.0), 6)
    settings.weight = 3.0
    with pytest.raises(treadle.Changed, match=r"settings.weight was 1.0 and is now 3.0\. There are"):
        go(model, 6)


def test_lazy_and_compiled_modules_are_what_they_stand_for():
    model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))
    train("run", model=model, steps=2)
    assert train("run", model=model, steps=3)[2].step == 3
    compiled = partial(torch.compile, backend="eager")
    assert train("run", model=compiled(model), loss=compiled(loss), steps=3)[2].step == 3


def test_a_transformers_config_and_an_adapters_settings_are_compared():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def build(alpha=8, **settings):
        sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
        model = transformers.GPT2Model(transformers.GPT2Config(**sizes | settings))
        lora = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
        return peft.get_peft_model(model, lora)

    def go(model, steps):
        data = torch.arange(32).view(8, 4) % 8
        return train("run", data, model=model, loss=lambda m, x: m(x)[0].square().mean(), steps=steps)[2].step

    go(model := build(), 1)
    model.save_pretrained("saved")
    assert go(model, 2) == 2
    assert go(build(name_or_path="elsewhere", transformers_version="0.1", use_cache=False), 3) == 3
    with pytest.raises(treadle.Changed, match=r"config.scale_attn_weights was True and is now False"):
        go(build(scale_attn_weights=False), 3)
    with pytest.raises(treadle.Changed, match=r"lora_alpha.* was 8 and is now 16"):
        go(build(alpha=16), 3)


def test_a_schedule_is_compared_by_the_attributes_that_it_reads():
    def go(args):
        return train("run", schedule=lambda share: args.floor + share, steps=2)[2]

    go(Namespace(floor=0.1, started=time.time()))
    assert go(Namespace(floor=0.1, started=time.time())).step == 2
    with pytest.raises(treadle.Changed, match=r"-# args.floor = 0.1\n    \+# args.floor = 0.2"):
        go(Namespace(floor=0.2))


def test_init_is_compared_by_its_weights():
    first, other = (net(noisy=True, seed=seed).state_dict() for seed in (1, 2))
    torch.save(first, "weights.pt")
    train("run", init="weights.pt", steps=2)
    assert train("run", init=first, steps=3)[2].step == 3
    with pytest.raises(treadle.Changed, match=r"init.contents"):
        train("run", init=other, steps=3)
    torch.save(first, "moved.pt")
    assert train("run", init="moved.pt", steps=4)[2].step == 4
    os.remove("moved.pt")
    assert train("run", init="moved.pt", steps=5)[2].step == 5
    torch.save(other, "moved.pt")
    with pytest.raises(treadle.Changed, match=r"init.contents"):
        train("run", init="moved.pt", steps=5)


def test_an_init_that_is_the_models_own_state_dict_may_come_again():
    model = net()
    train("run", model=model, init=model.state_dict(), steps=2)
    assert train("run", model=model, init=model.state_dict(), steps=3)[2].step == 3


def test_the_run_of_an_init_may_train_on_but_not_be_replaced():
    train("base", steps=4, keep=1)
    train("run", init="base", steps=2)
    assert train("base", steps=8)[2].checkpoints == [8]
    assert train("run", init="base", steps=3)[2].step == 3
    for steps in (4, 8):
        shutil.rmtree("base")
        train("base", steps=steps, make_optimizer=partial(torch.optim.AdamW, lr=0.1))
        with pytest.raises(treadle.Changed, match=r"init.contents was 'step 4 of run"):
            train("run", init="base", steps=3)


def test_seeds_share_a_row_whatever_their_code_reads():
    for seed in range(2):
        offset, model = seed * 3.0, net(seed=seed)
        own = lambda m, b: F.cross_entropy(m(b[0]) + offset, b[1])  # noqa: B023, E731
        train(f"runs/{seed}", model=model, loss=own, init=net(seed=seed).state_dict(), seed=seed, steps=1)
    found = treadle.table("runs")
    assert (found.by, [len(row.runs) for row in found.rows]) == ([], [2])


def test_facts_that_an_old_record_lacks_are_recorded_from_then_on():
    def go(dropout, steps):
        return train("run", model=nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 3)), steps=steps)[2].step

    go(0.1, 1)
    record = json.loads(Path("run/run.json").read_text())
    del record["program"], record["identity_version"]
    Path("run/run.json").write_text(json.dumps(record))
    with pytest.raises(treadle.Changed, match="loss was edited"):
        train("run", model=nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 3)), loss=lambda m, b: m(b[0]).mean())
    assert go(0.2, 2) == 2
    with pytest.raises(treadle.Changed, match=r"model.0.p was 0.2 and is now 0.1"):
        go(0.1, 3)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, spread, root):
        self.rows, self.spread, self.root = table(8), spread, root

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.rows[0][index] + self.spread * torch.randn(4) * bool(self.root), self.rows[1][index]


def test_a_datasets_code_and_settings_are_compared():
    def go(spread, root, **keywords):
        subset = torch.utils.data.Subset(Noisy(spread, root), range(8))
        return train("run", torch.utils.data.DataLoader(subset, 4, **keywords), steps=2)[2].step

    assert go(0.1, "/data/here") == go(0.1, "/data/there") == 2
    with pytest.raises(treadle.Changed, match=r"data.code.*spread was 0.1 and is now 0.2.*allow=\['data'\]"):
        go(0.2, "/data/here")
    with pytest.raises(treadle.Changed, match=r"data.code.* was 'default_collate' and is now 'lambda"):
        go(0.1, "/data/here", collate_fn=lambda rows: torch.utils.data.default_collate(rows[::-1]))


def test_an_optimizers_own_code_is_compared():
    def make(sign):
        class Own(torch.optim.SGD):
            def step(self):
                for parameter in self.param_groups[0]["params"]:
                    parameter.data += sign * parameter.grad

        return Own

    train("run", make_optimizer=make(-0.1), steps=1)
    assert train("run", make_optimizer=make(-0.1), steps=2)[2].step == 2
    with pytest.raises(treadle.Changed, match=r"sign was -0.1 and is now -0.2"):
        train("run", make_optimizer=make(-0.2), steps=2)


def test_tensors_that_a_resume_puts_back_may_begin_at_random():
    def go(seed, steps):
        model, generator = nn.Linear(4, 3), torch.Generator().manual_seed(seed)
        model.register_buffer("shift", shift := torch.randn(3, generator=generator))
        state = {"bank": {"scale": torch.randn(3, generator=generator)}}

        def own(model, batch):
            return ((model(batch[0]) + shift) * state["bank"]["scale"]).mean()

        return train("run", model=model, loss=own, state=state, steps=steps)[2].step

    assert (go(0, 1), go(1, 2)) == (1, 2)


def test_a_dataset_may_come_with_the_epoch_of_another_run():
    class Told(Noisy):
        def __getitem__(self, index):
            return super().__getitem__((index + self.epoch) % 8)

    for steps, epoch in ((1, 7), (2, 0)):
        dataset = Told(0.1, "/data")
        dataset.epoch = epoch
        assert train("run", dataset, steps=steps)[2].step == steps


SECRETS = ["swordfish", "hunter2", "correct horse", "Tr0ub4dor&3", "opensesame", "letmein", "K3y9Zq81LmX04p"]


@pytest.mark.parametrize("has_source", [True, False])
def test_no_text_of_the_program_reaches_a_file(has_source):
    text = """
import torch
class Rows(torch.utils.data.Dataset):
    def __init__(self, word):
        self.word, self.pair = word, ("me", "hunter2")
    def __len__(self):
        return 8
    def __getitem__(self, index, raw=b"opensesame"):
        used = self.word, self.pair, "correct horse", f"{index}:letmein", ("x", "Tr0ub4dor&3")
        return torch.ones(4), 0
users = {"K3y9Zq81LmX04p": 1.0}
def own(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="mean") * sum(users.values())
"""
    text = "\n" * has_source + text  # code objects are equal whatever their file
    Path("rows.py").write_text(text)
    exec(compile(text, os.path.abspath("rows.py" if has_source else "gone.py"), "exec"), space := {"__name__": "own"})
    train("run", space["Rows"]("other"), loss=space["own"], steps=1)
    with pytest.raises(treadle.Changed, match="word was 'other' and is now 'swordfish'"):
        train("run", space["Rows"]("swordfish"), loss=space["own"], steps=2)
    train("run", space["Rows"]("swordfish"), loss=space["own"], steps=2, allow=["data"])
    stored = b"".join(path.read_bytes() for path in Path("run").rglob("*") if path.is_file())
    assert [secret for secret in SECRETS if secret.encode() in stored] == []
    assert b"word was '<text" in stored and (b"reduction='mean'" in stored) == has_source


def drawn(seed, make):
    torch.manual_seed(seed)
    return make()


@pytest.mark.parametrize("part", ["frozen", "buffer", "teacher", "table"])
def test_other_fixed_weights_are_another_experiment(part):
    def go(seed):
        seeds = {"frozen": 1, "buffer": 2, "teacher": 3, "table": 4} | {part: seed}
        frozen = drawn(seeds["frozen"], lambda: nn.Linear(4, 4).requires_grad_(False))
        frozen.register_buffer("prior", drawn(seeds["buffer"], lambda: torch.rand(3)), persistent=False)
        teacher, rows = drawn(seeds["teacher"], lambda: nn.Linear(4, 3)), torch.ones(2000, 600)
        rows[1234] = seeds["table"]
        model = nn.Sequential(frozen, drawn(0, lambda: nn.Linear(4, 3)))
        return train("run", model=model, loss=lambda m, b: F.mse_loss(m(b[0]), teacher(b[0] * rows[0, :4])), steps=1)

    go(10), go(10)
    name = {"frozen": "model.0.weight", "buffer": "model.0.prior", "teacher": "teacher.weight", "table": "loss.rows"}
    with pytest.raises(treadle.Changed, match=name[part]):
        go(11)


def test_a_script_without_a_seed_continues_unless_it_loads_other_weights():
    class Layer(nn.Linear):
        def __init__(self, settings):
            super().__init__(4, 4)
            self.settings, self.first_norm = settings, self.weight.norm().item()

    def go(steps, gain=2.0, temperature=0.5):
        torch.manual_seed(steps + 2**40)
        norm = nn.LayerNorm(4).requires_grad_(False)
        norm.weight.fill_(gain)
        model = nn.Sequential(nn.utils.spectral_norm(Layer({"steps": steps})), norm, nn.Linear(4, 4), nn.Linear(4, 3))
        model[2].requires_grad_(False).register_buffer("temperature", torch.tensor(temperature))
        first, noise, started = model[3].weight.detach().clone(), torch.randn(5, 4), time.time_ns()
        state = {"shift": torch.rand((), dtype=torch.float64).item()}

        def own(model, batch):
            moved, elapsed = (model[3].weight - first).norm().detach(), time.time_ns() - started
            return {"loss": model(batch[0] + state["shift"]).mean(), "moved": moved, "elapsed": elapsed / 1e9}

        keywords = {"valid": table(8), "score": lambda _: model(noise).mean(), "patience": 9, "state": state}
        return train("run", model=model, loss=own, steps=steps, **keywords)[2].step

    assert (go(1), go(2)) == (1, 2)
    with pytest.raises(treadle.Changed, match=r"model.1.weight was 'tensor\(\[2, 2, 2, 2\]\)'"):
        go(3, gain=3.0)
    with pytest.raises(treadle.Changed, match=r"temperature was 'tensor\(\[0.5\]\)' and is now 'tensor\(\[0.07\]\)'"):
        go(3, temperature=0.07)


@pytest.mark.parametrize("frozen", [False, True])
def test_another_pretrained_checkpoint_is_refused_and_a_new_head_is_not(frozen):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1, pad_token_id=0)
    for seed, name in enumerate(["base", "tuned"]):
        drawn(seed, lambda: transformers.GPT2Model(config)).save_pretrained(name)
    shutil.copytree("base", "moved")

    def go(name, steps):
        model = drawn(steps + 2**40, lambda: transformers.GPT2ForSequenceClassification.from_pretrained(name))
        model.transformer.requires_grad_(not frozen)
        data = torch.arange(32).view(8, 4) % 8
        return train("run", data, model=model, loss=lambda m, x: m(x).logits.square().mean(), steps=steps)[2].step

    assert (go("base", 1), go("base", 2), go("moved", 3)) == (1, 2, 3)
    with pytest.raises(treadle.Changed, match=r"model.weights.model.transformer.wte.weight"):
        go("tuned", 4)


@pytest.mark.parametrize(
    "line",
    [
        "model.head.register_forward_hook(lambda module, inputs, out: out * 2)",
        "model.head.weight.register_hook(lambda gradient: gradient * 0)",
        "model.layers[1].forward = torch.tanh",
    ],
)
def test_a_module_hook_is_compared_unless_it_only_watches(line):
    script(FIT)
    watching = "seen = []; model.head.register_forward_hook(lambda module, inputs, out: seen.append(out))"
    assert script(FIT, ('model.label = "first"', watching)).step == 2
    with pytest.raises(treadle.Changed, match=r"model.hooks was \[\]"):
        script(FIT, ('model.label = "first"', line))


def test_bars_meters_and_deadlines_in_a_loop_are_no_change():
    pytest.importorskip("tqdm")
    ending = """
from tqdm import tqdm
class Meter:
    def update(this, value, count):
        this.total = value * count
meter, deadline, every = Meter(), time.time() + 86400, STEPS
with treadle.Loop(DATA, state={"model": model, "optimizer": optimizer}, **keywords) as running:
    bar = tqdm(running, total=STEPS, desc="one", disable=True)
    for step in bar:
        if time.time() > deadline:
            continue
        out = step.update(optimizer, lambda batch: own(model, batch))
        bar.set_postfix(loss=1)
        if step.number % every == 0:
            step.log({"p": model(DATA[0]).detach().clamp_(0, 1).mean()})
"""
    script(ending)
    edits = [("running", "trainer"), ('"one"', '"two"'), ("bar.set_postfix(loss=1)", "meter.update(out['loss'], 8)")]
    edits.append(("        self.pool =", "        size = len(self.layers); print(size)\n        self.pool ="))
    assert script(ending, *edits, steps=3).step == 3
    with pytest.raises(treadle.Changed, match="loop was edited"):
        script(ending, ("batch: own(", "batch: -own("), steps=3)


def test_settings_that_look_harmless_are_compared():
    class Warming(nn.Linear):
        def forward(self, x):
            self.left -= 1
            return super().forward(x)

    def go(rank=1, cfg=(), prompt="a photo, 2020-01-01", left=0):
        model, cfg = Warming(4, 3), {"a": 1, **dict(cfg)}
        model.left = left
        own = lambda m, b: m(b[0])[:, rank].mean() * cfg.get("w", 1) * cfg["a"] * len(prompt)  # noqa: E731
        train("run", model=model, loss=own, steps=1)

    go(), go(cfg={"unread": 1})
    for name, value in {"rank": 2, "cfg": {"w": 2}, "prompt": "a sketch, 2020-01-01", "left": 100}.items():
        with pytest.raises(treadle.Changed, match=name):
            go(**{name: value})


@pytest.mark.parametrize("kind", ["iterable", "global rows", "with_transform", "map"])
def test_what_a_dataset_does_to_its_rows_is_compared(kind):
    def data(factor):
        rows = table(8)[0] * factor

        class Streamed(torch.utils.data.IterableDataset):
            def __iter__(self):
                return ({"x": row * factor} for row in torch.ones(8, 4))

        class Indexed(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                return {"x": rows[index]}

        if kind in ("iterable", "global rows"):
            return Streamed() if kind == "iterable" else Indexed()
        base = pytest.importorskip("datasets").Dataset.from_dict({"x": [[1.0] * 4] * 8})
        scale = lambda row: {"x": torch.tensor(row["x"]) * factor}  # noqa: E731
        return base.with_transform(scale) if kind == "with_transform" else base.to_iterable_dataset().map(scale)

    def go(factor, steps):
        loader = torch.utils.data.DataLoader(data(factor), 4)
        return train("run", loader, loss=lambda m, b: m(b["x"]).mean(), steps=steps)[2].step

    assert (go(1, 1), go(1, 2)) == (1, 2)
    with pytest.raises(treadle.Changed, match=r"data.code.*(factor was 1 and is now 2|rows was)"):
        go(2, 2)
