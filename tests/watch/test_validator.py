import json
import math
import multiprocessing
import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from watch.toys import Crash, at, counter, crash_at, distance, train

import treadle
from treadle.cli import main
from treadle.runs import holds


def follow(target=4, loss=distance, run="run", **keywords):
    return treadle.follow(run, counter(), loss, at(target), batch_size=2, **keywords)


def losses(scores):
    return {step: metrics["loss"] for step, metrics in scores.items()}


def summary(name="valid"):
    return json.loads(Path("run/validation", name, "status.json").read_text())


def files(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start():
    """Runs a function in a process of its own, with its output added to a file."""
    started = []

    def child(log, function, keywords):
        with open(log, "a", buffering=1) as sys.stdout:
            function(**keywords)

    def begin(log, function, **keywords):
        started.append(multiprocessing.get_context("fork").Process(target=child, args=(log, function, keywords)))
        started[-1].start()
        return started[-1]

    yield begin
    for process in started:
        kill(process)


def kill(process):
    process.kill()
    process.join()


def pause(name):
    Path(f"{name}.reached").touch()
    until(Path(f"{name}.go").exists)


def test_trainer_and_two_validators_each_killed_once(start):
    def gates(step):
        if step.number in (9, 19):
            pause(step.number)
        time.sleep(0.01)

    def stuck_at_six(model, targets):
        if model.weight.item() == 6:
            pause("six")
        return distance(model, targets)

    def trainer():
        return start("trainer.log", train, steps=math.inf, save=2, keep=1, hooks=[gates])

    def validators():
        near = start("near.log", follow, name="near", target=14, patience=4, linger=2)
        return near, start("far.log", follow, name="far", target=10_000, loss=stuck_at_six, linger=2)

    near, far = validators()
    until(lambda: len(holds.validator_folders(Path("run"))) == 2)
    first = trainer()
    until(
        lambda: Path("9.reached").exists() and Path("six.reached").exists() and "step 8" in Path("near.log").read_text()
    )
    for process in (first, near, far):
        kill(process)
    assert {validator.summary()["status"] for validator in holds.validator_folders(Path("run")).values()} == {"died"}
    Path("9.go").touch()
    Path("six.go").touch()
    second = trainer()
    until(Path("19.reached").exists)  # five more checkpoints, with keep=1 and no validator alive
    processes = [second, *validators()]
    Path("19.go").touch()
    for process in processes:
        process.join(30)
        assert process.exitcode == 0

    run = treadle.open("run")
    assert run.status == "finished"
    assert run.step >= 22
    assert "near/loss has had no new best for 4 checkpoints" in Path("run/log.txt").read_text()
    saved = sorted({*range(2, run.step, 2), run.step})
    for name, target in (("near", 14), ("far", 10_000)):
        assert list(map(int, re.findall(r": step (\d+)", Path(f"{name}.log").read_text()))) == saved
        records = [json.loads(file.read_text()) for file in sorted(Path("run/validation", name).glob("step-*"))]
        assert [(r["step"], r["metrics"]["loss"]) for r in records] == [(step, abs(step - target)) for step in saved]
    assert summary("near")["best"] == {"metric": "loss", "step": 14, "value": 0}
    assert run.load(counter(), 14).weight.item() == 14


def test_after_training_it_scores_once_and_writes_only_its_own_folder():
    train(save=2, keep="all")
    before = files("run")
    assert losses(follow()) == {2: 2, 4: 0, 6: 2}
    written = files("run")
    assert {path.parent for path, _ in written.items() - before.items()} == {Path("run/validation/valid")}
    assert losses(follow(loss=lambda model, batch: pytest.fail("scored again"), best="max:weight")) == {
        2: 2,
        4: 0,
        6: 2,
    }
    assert summary()["best"] == {"metric": "weight", "step": 6, "value": 6}


def test_it_ends_when_the_trainer_has_died(start):
    trainer = start("log", train, save=2, hooks=[lambda step: step.number == 5 and pause("five")])
    until(lambda: Path("five.reached").exists() and treadle.open("run").checkpoints == [2, 4])
    validator = start("log", follow)
    until(Path("run/validation/valid/step-000000004.json").exists)
    assert summary()["status"] == "running"
    kill(trainer)
    validator.join(30)
    assert (validator.exitcode, summary()["status"]) == (0, "finished")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_a_signal_stops_a_validator(start, number):
    validator = start("validator.log", follow)
    until(lambda: Path("validator.log").exists() and "waiting" in Path("validator.log").read_text())
    os.kill(validator.pid, number)
    validator.join(30)
    assert (validator.exitcode, summary()["status"]) == (128 + number, "stopped")


def test_under_nohup_a_validator_outlives_a_hangup(start):
    def under_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        follow(loss=lambda model, targets: os.kill(os.getpid(), signal.SIGHUP) or distance(model, targets))

    train(steps=4)
    start("validator.log", under_nohup).join(30)
    assert (summary()["status"], summary()["step"]) == ("finished", 4)


def test_a_second_validator_of_one_name_is_refused(start):
    start("log", follow)
    until(Path("run/validation/valid/status.json").exists)
    with pytest.raises(treadle.UsageError, match="already following"):
        follow()


@pytest.mark.parametrize(
    ("minutes", "most", "kept"), [(59, 100, [2, 3, 4, 5, 6, 7, 8]), (61, 100, [2, 8]), (0, 3, [2, 6, 7, 8])]
)
def test_an_absent_validator_holds_for_a_time_and_up_to_a_count(monkeypatch, minutes, most, kept):
    monkeypatch.setattr(holds, "MOST_HELD", most)
    train(steps=2, save=1, keep=1)
    follow(target=2)
    os.utime("run/validation/valid/lock", (0, time.time() - 60 * minutes))
    assert train(steps=8, save=1, keep=1).checkpoints == kept


@pytest.mark.parametrize(("rule", "reason"), [({"patience": 3}, "no new best"), ({"stall": 4}, "not improved")])
def test_a_stalled_score_finishes_a_resumed_run_but_not_an_extended_one(rule, reason):
    with pytest.raises(Crash):
        train(steps=50, save=1, keep="all", hooks=[crash_at(7)])
    follow(target=100, name="falling", **rule)
    assert summary("falling")["request"] is None
    follow(target=3, **rule)
    assert reason in summary()["request"]
    run = train(steps=50, save=1, keep="all")
    assert (run.status, run.step < 50) == ("finished", True)
    assert train(steps=60, save=1, keep="all").step == 60


def test_a_request_lapses_with_its_rule():
    train(save=1, keep="all")
    follow(target=1, patience=2)
    assert summary()["request"]
    follow(target=1)
    assert summary()["request"] is None


def test_damage_is_passed_over_or_scored_again(capsys):
    train(save=2, keep="all")
    weights = Path("run/checkpoints/step-000000004/model.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1])
    assert list(follow()) == [2, 6]
    assert capsys.readouterr().out.count("passed over step 4") == 1
    weights.write_bytes(whole)
    Path("run/validation/valid/step-000000002.json").write_text("{")
    assert losses(follow()) == {2: 2, 4: 0, 6: 2}


@pytest.mark.parametrize(
    "damage", [{"best": "good"}, {"best": {"step": 1}}, {"hold": None}, {"metrics": 3}, {"error": 3}]
)
def test_a_misshapen_summary_stops_nothing(damage):
    train(steps=2, save=1, keep=1)
    follow()
    Path("run/validation/valid/status.json").write_text(json.dumps(summary() | damage))
    assert train(steps=4, save=1, keep=1).checkpoints == [4]
    assert main(["status", "run"]) == main(["report", "run"]) == 0
    assert losses(follow()) == {2: 2, 4: 0}


def test_a_score_that_is_not_finite_is_never_best():
    train(save=2, keep="all")
    scores = follow(loss=lambda model, batch: (model.weight.sum() - 3).log())
    assert losses(scores) == {2: None, 4: 0, 6: pytest.approx(math.log(3))}
    assert summary()["best"]["step"] == 4


def test_averaged_and_raw_weights_and_several_sets():
    run = train(average=0.5)
    sets = treadle.Sets(low=at(0), high=at(10))
    raw = treadle.follow(run, counter(), distance, sets, batch_size=2, name="raw", raw=True, best="min:low/loss")
    assert (raw[6]["low/loss"], raw[6]["high/loss"]) == (6, 4)
    assert follow()[6]["weight"] == run.load(counter()).weight.item() < 6


def test_scores_of_other_data_are_not_mixed_in():
    train()
    follow(target=4)
    with pytest.raises(treadle.UsageError, match="another name"):
        follow(target=5)
    assert losses(follow(target=4)) == {6: 2}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"name": "../out"}, "name"),
        ({"best": "loss"}, "min:METRIC"),
        ({"best": "max:acuracy"}, "loss, weight"),
        ({"patience": 0}, "at least 1"),
        ({"stall": 2}, "at least 3"),
        ({"pateince": 2}, "pateince"),
        ({"module": "critic"}, "critic"),
        ({"run": "."}, "not a run"),
    ],
)
def test_mistakes_are_named_and_spoil_nothing(keywords, cause):
    train()
    with pytest.raises(treadle.UsageError, match=cause):
        follow(**keywords)
    assert not Path("validation").exists()
    assert losses(follow()) == {6: 2}


def test_what_cannot_be_followed_is_refused():
    with pytest.raises(treadle.UsageError, match="run=False"):
        follow(run=train(run=False))
    with pytest.raises(treadle.UsageError, match="iterator"):
        treadle.follow(train(), counter(), distance, iter([torch.zeros(1)]))
    assert not Path("run/validation").exists()


def test_the_command_refuses_a_run_of_no_recipe(capsys):
    train()
    train("foreign", notes={"recipe": "os:system", "settings": {}})
    assert main(["validate", "run"]) == main(["validate", "foreign"]) == 2
    assert re.search("not made by a treadle command.*\n.*not a recipe", capsys.readouterr().err)
    assert not list(Path().glob("*/validation"))


def test_the_command_follows_a_recipe_from_before_its_start(start):
    validator = start("log", main, argv=["validate", "run", "--best", "max:accuracy"])
    until(Path("run/validation/valid/status.json").exists)
    flags = "--data digits --steps 6 --validate 2 --keep 1 --precision fp32 --quiet"
    assert main(["classify", "--run", "run", *flags.split()]) == 0
    validator.join(30)
    scored = holds.validator_folders(Path("run"))["valid"].scores()
    rows = {row["step"]: row for row in treadle.open("run").history}
    assert list(scored) == [2, 4, 6]
    for step, record in scored.items():
        assert record["metrics"]["loss"] == pytest.approx(rows[step]["valid/loss"], rel=1e-4)
