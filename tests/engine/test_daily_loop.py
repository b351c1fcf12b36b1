"""Forks, restarts and dry runs."""

import copy
import enum
import json
import os
import random
import shutil
import tempfile
import threading
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Crash, assert_identical, crash_at, interrupted, loss, net, signal_at, table, train, untimed
from torch.testing import assert_close

import treadle
from treadle.runs import checkpoints

WITH_ALL = {"valid": table(16, 1), "schedule": treadle.Cosine(warmup=3), "average": 0.9, "clip": 1.0}


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def sgd(lr):
    return lambda parameters: torch.optim.SGD(parameters, lr=lr, momentum=0.9)


@pytest.mark.parametrize("step", [4, 7, 20], ids=["within an epoch", "at an epoch's end", "at the run's end"])
def test_an_unchanged_fork_ends_like_its_parent(step):
    parent = train("parent", save=1, keep="all", **WITH_ALL)
    before, start = files("parent"), parent[2].checkpoint(step)
    stops = [-(step + 1), step + 2] * (step < 20)
    fork = interrupted(lambda hook: train("fork", fork=start, hooks=hook, seed=None, **WITH_ALL), stops)
    assert_identical(parent, fork)
    assert_close(fork[2].weights("best"), parent[2].weights("best"), rtol=0, atol=0)
    assert fork[2].status == "finished" and files("parent") == before
    assert [fork[2].parent[key] for key in ("path", "step", "changes")] == [str(parent[2].path), step, {}]


@pytest.mark.parametrize("stops", [[], [-8, 10]])
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_fork_with_another_rate_equals_a_plain_loop(stops, scheduled):
    def go(run, lr, **keywords):
        model = net()
        optimizer = sgd(lr)(model.parameters())
        if scheduled:
            keywords["schedule"] = treadle.PerStep(torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5))
        return train(run, model=model, make_optimizer=lambda _: optimizer, shuffle=False, plain=True, **keywords)

    parent = go("parent", 0.1, steps=7)[2]
    forked, _, run = interrupted(lambda hook: go("fork", 0.02, fork=parent, steps=14, hooks=hook), stops)

    model, (x, y) = net(), table()
    optimizer = sgd(0.1)(model.parameters())
    for step, batch in enumerate(2 * list(zip(x.split(8), y.split(8), strict=True))):
        optimizer.param_groups[0]["lr"] = (0.1 if step < 7 else 0.02) * (0.5 ** (step // 3) if scheduled else 1)
        optimizer.zero_grad()
        loss(model, batch)["loss"].backward()
        optimizer.step()
    assert_close(forked.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert json.loads(Path("fork/run.json").read_text())["parent"]["changes"] == {"optimizer.lr": [0.1, 0.02]}
    assert run.status == "finished"


def test_a_fork_outlives_its_parent_and_its_report_draws_both():
    whole = train("whole")
    train("parent", steps=10)
    with pytest.raises(SystemExit):
        train("fork", fork="parent", hooks=signal_at(13))
    train("parent", steps=12)
    with pytest.raises(SystemExit):
        train("fork", fork="parent", hooks=signal_at(15))
    shutil.rmtree("parent")
    assert_identical(whole, train("fork", fork="parent"))
    page = treadle.report("fork").read_text()
    assert "forked from parent at step 10" in page and "train, parent" in page
    assert treadle.table(["whole", "fork"]).by == ["parent.step"]


def test_a_fork_keeps_the_best_checkpoint_that_its_parent_still_has():
    rule = {"valid": table(16, 1), "best": "max:valid/loss", "validate": 2, "make_optimizer": sgd(0.0), "model": net()}
    parent = train("parent", steps=8, **rule)[2]
    best = parent.best["max:valid/loss"]["step"]
    fork = train("fork", fork=parent, **rule)[2]
    assert best == 2 and fork.best == parent.best and fork.checkpoint("best").parent.parent == fork.path
    assert train("of_best", fork=parent.checkpoint("best"), **rule)[2].parent["step"] == 2
    shutil.rmtree(parent.checkpoint(2))
    assert train("late", fork=parent, **rule)[2].checkpoint("best").name == "step-000000010"


def test_a_checkpoint_that_was_copied_out_can_be_forked():
    parent = train("parent", save=6, keep="all")
    shutil.copytree(parent[2].checkpoint(12), "lone")
    fork = interrupted(lambda hook: train("fork", fork="lone", seed=None, hooks=hook), [-16])
    assert_close(fork[0].state_dict(), parent[0].state_dict(), rtol=0, atol=0)
    assert untimed(fork[2]) == [row for row in untimed(parent[2]) if row["step"] > 12]


def test_a_fork_that_was_cut_short_is_made_again(monkeypatch):
    whole, _ = train("whole"), train("parent", steps=10)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoints, "write", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left")))
        train("fork", fork="parent")
    with pytest.raises(treadle.UsageError, match="while it was being forked"):
        train("fork")
    assert_identical(whole, train("fork", fork="parent"))


def test_forks_that_are_refused_change_nothing():
    train("parent", steps=10), train("other", steps=10, seed=2), train("fork", fork="parent")
    before = files(".")
    for run, keywords, fault in [
        ("new", {"fork": "parent", "steps": 10, "clip": 1.0}, r"no step with its changes \(clip\)"),
        ("new", {"fork": "parent", "model": torch.nn.Linear(4, 3)}, "do not fit"),
        ("new", {"fork": "parent", "init": "other"}, "cannot have another init"),
        ("new", {"fork": "missing"}, "does not exist"),
        ("new", {"fork": "parent/checkpoints/step-000000003"}, r"those of steps \[10\]"),
        ("new", {"fork": "parent/run.json"}, "as init"),
        ("parent", {"fork": "parent", "restart": True}, "a folder of its own"),
        ("other", {"fork": "parent"}, "is no fork"),
        ("fork", {"fork": "other"}, "was forked from step 10 of .*parent"),
        ("fork", {"fork": "parent", "clip": 1.0}, r"restart=True.*fork='fork'.*allow=\['clip'\]"),
        (False, {"fork": "parent"}, "run=False"),
    ]:
        with pytest.raises(treadle.UsageError, match=fault):
            train(run, **keywords)
    assert files(".") == before and not Path("new").exists()


def test_restart_deletes_nothing():
    kept = []
    for lr in (0.1, 0.2, 0.3):
        result = train("run", restart=True, make_optimizer=sgd(lr))
        Path("run/notes.txt").write_text(str(lr))
        kept.append({name: data for name, data in files("run").items() if name.parts[0] not in ("earlier", ".lock")})
    assert [files("run/earlier/1"), files("run/earlier/2")] == kept[:2]
    assert treadle.open("run/earlier/1").status == "finished"
    assert_identical(result, train("fresh", make_optimizer=sgd(0.3)))
    assert treadle.table("run").rows[0].runs == ["run"]


def test_restart_leaves_a_live_run_alone():
    def intrude(step):
        if step.number == 5:
            for run, fault in (("outer/inner", "in use by"), ("outer", "another process uses")):
                with pytest.raises(treadle.UsageError, match=fault):
                    train(run, restart=True)

    train("outer")
    assert_identical(train("outer/inner", hooks=intrude), train("alone"))
    assert not list(Path().rglob("earlier"))


def test_a_restart_that_is_refused_moves_nothing():
    train("run"), Path("mine").mkdir(), Path("mine/thesis.txt").touch()
    before = files(".")
    for run, keywords in (("run", {"init": "missing.pt"}), ("mine", {})):
        with pytest.raises(treadle.UsageError):
            train(run, restart=True, **keywords)
    assert files(".") == before


@pytest.mark.parametrize("moves", range(4))
def test_a_restart_that_was_killed_while_moving_loses_nothing(monkeypatch, moves):
    train("run")
    before, left, rename = files("run"), iter(range(moves)), treadle.runs.files.rename
    del before[Path(".lock")]
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(treadle.runs.files, "rename", lambda *paths: (next(left), rename(*paths)))
        train("run", restart=True, clip=1.0)
    assert train("run", restart=True, clip=1.0)[2].status == "finished"
    assert files("run/earlier/1") == before and os.listdir("run/earlier") == ["1"]


def test_a_requeued_job_continues_its_restart(monkeypatch):
    train("run", clip=1.0)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with pytest.raises(SystemExit):
        train("run", restart=True, hooks=signal_at(5))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert train("run", restart=True, hooks=crash_at(1))[2].step == 20
    assert os.listdir("run/earlier") == ["1"]


@pytest.fixture
def no_trace(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    train("run", steps=2)
    before = files("."), sorted(Path().rglob("*"))
    yield
    assert (files("."), sorted(Path().rglob("*"))) == before


class Failing:
    def __init__(self, method):
        setattr(self, method, self._fail)

    def _fail(self, *_):
        raise Crash


def spoil(state):
    return lambda step: state.update(env=threading.Lock())


LATE = {}
FAULTS = {
    "score": ({"score": lambda batch: batch["typo"]}, TypeError),
    "best": ({"best": "max:valid/acuracy"}, treadle.UsageError),
    "after_step": ({"hooks": Failing("after_step")}, Crash),
    "after_validation": ({"hooks": Failing("after_validation")}, Crash),
    "after_save": ({"hooks": Failing("after_save")}, Crash),
    "at an epoch's end": ({"hooks": lambda step: step.ends_epoch and 1 / 0}, ZeroDivisionError),
    "state": ({"state": {"env": threading.Lock()}}, treadle.UsageError),
    "state, after a step": ({"state": LATE, "hooks": spoil(LATE)}, treadle.UsageError),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_dry_run_finds_faults_at_once(no_trace, fault):
    (keywords, error), model, calls = FAULTS[fault], net(noisy=True), []

    def counted(model, batch):
        calls.append(1)
        return loss(model, batch)

    large = table(100_000)
    with pytest.raises(error):
        train("run", large, model=model, loss=counted, valid=large, epochs=1000, dry_run=True, **keywords)
    assert len(calls) < 10 and not LATE
    assert_close(model.state_dict(), net(noisy=True).state_dict(), rtol=0, atol=0)


class Counter:
    def __init__(self):
        self.steps = 0

    def after_step(self, step):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize("run", ["run", "new/run", None])
def test_a_run_after_a_dry_run_is_the_same(no_trace, run):
    def go(dry):
        model, state, counter, rows = net(noisy=True), {"seen": []}, Counter(), []
        optimizer = torch.optim.AdamW(model.parameters())
        dataset = torch.utils.data.TensorDataset(*table())
        data = torch.utils.data.DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(0))
        keywords = WITH_ALL | {"model": model, "make_optimizer": lambda _: optimizer, "state": state, "seed": None}
        keywords |= {"hooks": [counter, lambda step: state["seen"].append(random.random())], "sinks": rows.append}
        if dry:
            tried = train(run, data, dry_run=True, restart=True, **keywords)[2]
            assert (tried.path, tried.step, rows) == (None, 3, []) and "valid/loss" in tried.history[-1]
        return train(False, data, **keywords), copy.deepcopy(state), counter.steps

    first, second = go(False), go(True)
    assert_identical(first[0], second[0])
    assert first[1:] == second[1:]


def test_a_dry_run_puts_back_all_that_a_checkpoint_would_hold(no_trace):
    model, array, rows = net(), np.zeros(2), [np.zeros(2) for _ in range(1000)]
    model.counter, model.queue, model.array, model.seen = Counter(), deque(), np.zeros(2), {"steps": []}
    state, row = {"nested": [array], "rows": rows}, rows[7]

    def edit(step):
        model.counter.after_step(step), model.queue.append(1), model.seen["steps"].append(1)
        for each in (model.array, state["nested"][0], rows[7]):
            each += 1
        state["nested"][0], rows[7] = np.ones(2), np.ones(2)

    train("run", model=model, state=state, hooks=edit, dry_run=True)
    assert (model.counter.steps, model.queue, model.seen) == (0, deque(), {"steps": []})
    assert state["nested"][0] is array and rows[7] is row and not np.any([array, row, model.array])


def test_a_dry_run_puts_back_a_loss_that_is_a_module(no_trace):
    class Annealed(torch.nn.Module):
        calls = 0

        def forward(self, model, batch):
            self.calls += 1
            return loss(model, batch)

    train("run", loss=(annealed := Annealed()), dry_run=True)
    assert annealed.calls == 0


def test_a_dry_run_finds_what_would_not_resume(no_trace):
    class Forgetful(Counter):
        def load_state_dict(self, state):
            self.steps = state["steps"] and state["typo"]

    with pytest.raises(KeyError, match=r"(?s)typo.*in resuming"):
        train("run", hooks=Forgetful(), dry_run=True)
    with pytest.raises(treadle.UsageError, match="define that class at the top"):
        train("run", state={"phase": enum.Enum("Phase", ["FIRST"]).FIRST}, dry_run=True)


def test_a_program_that_loads_its_best_weights_can_be_tried(no_trace):
    model, _, run = train("run", dry_run=True, **WITH_ALL)
    with pytest.warns(UserWarning, match="left as it is"):
        assert_close(run.load(model, "best").state_dict(), net(noisy=True).state_dict(), rtol=0, atol=0)
