"""The profile and the note on slow data. They read a clock that only the tests move."""

import gzip
import json
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import Crash, assert_identical, crash_at, interrupted, loss, net, signal_at, table, train
from torch.utils.data import DataLoader

import treadle
from treadle.data import feed
from treadle.data.adapters import as_source
from treadle.data.advice import remedy
from treadle.engine import data_wait, profile, status


@pytest.fixture
def spend(monkeypatch):
    """`spend(seconds, result)` moves the clock."""
    now = [0.0]
    monkeypatch.setattr(profile, "perf_counter", lambda: now[0])
    monkeypatch.setattr(feed, "monotonic", lambda: now[0])
    monkeypatch.setattr(data_wait, "monotonic", lambda: now[0])
    monkeypatch.setattr(status, "time", SimpleNamespace(monotonic=lambda: now[0], time=lambda: now[0]))

    def spend(seconds, result=None):
        now[0] += seconds
        return result

    return spend


class Slow:
    """Six batches, or 48 samples."""

    def __init__(self, wait):
        self.wait, self.x, self.y = wait, *table(48)

    def __len__(self):
        return 48

    def __getitem__(self, row):
        self.wait()
        return self.x[row], self.y[row]

    def batches(self):
        return (self[row : row + 8] for row in list(range(0, 48, 8)) * 100)


def slow_loss(spend, model, batch):
    values = loss(model, batch)
    if torch.is_grad_enabled():
        values["loss"].register_hook(lambda _: spend(0.003))
    return spend(0.002, values)


def slow_sgd(spend):
    class SlowSGD(torch.optim.SGD):
        def step(self):
            return spend(0.005, super().step())

    return SlowSGD


def milliseconds(run="run"):
    found = json.loads(Path(run, "profile.json").read_text())
    each = {name: round(1000 * seconds / found["steps"], 6) for name, seconds in found["seconds"].items()}
    return {name: value for name, value in each.items() if value}


def trace(run="run"):
    return [
        event.get("name", "")
        for event in json.loads(gzip.decompress(Path(run, "trace.json.gz").read_bytes()))["traceEvents"]
    ]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_each_part_gets_its_own_time(spend, capsys, accumulate):
    class SlowToSave:
        def __call__(self, step):
            spend(0.007)

        def state_dict(self):
            spend(0.1)

        def load_state_dict(self, state):
            pass

    model, data = net(), Slow(partial(spend, 0.000125))
    optimizer = slow_sgd(spend)(model.parameters())
    keywords = {"steps": 21, "batch_size": 8, "accumulate": accumulate, "validate": 7, "save": 7, "log": 1}
    keywords |= {"hooks": SlowToSave(), "sinks": lambda _: spend(0.011), "valid": table(8), "device": "cpu"}
    function, state = partial(slow_loss, spend, model), {"model": model, "optimizer": optimizer}
    with treadle.Loop(data, state=state, score=function, run="run", profile=True, **keywords) as loop:
        for step in loop:
            spend(0.013)
            step.log(step.update(optimizer, function))
    expected = {"data": 1 * accumulate, "forward": 2 * accumulate, "backward": 3 * accumulate, "optimizer": 5}
    # The first step's hook and row come after its body, so they count.
    expected |= {"your code": 13, "hooks": 7 * 21 / 20, "logging": 11 * 21 / 20}
    assert milliseconds() == pytest.approx(expected | {"validation": 3 * 2 / 20, "saving": 3 * 100 / 20})
    assert ["your", "code", "13"] in [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    page = treadle.report("run").read_text()
    assert "Where the time goes" in page and "your code" in page and "steps 4 to 7, open trace.json.gz" in page
    assert {"step 4", "step 7", "data", "backward", "aten::addmm"} <= set(trace()) and "validation" not in trace()


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_hand_written_step_on_a_stream(spend, scheduled):
    model = net()
    optimizer = slow_sgd(spend)(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    state |= {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5)} if scheduled else {}
    own_step, data = vars(optimizer).get("step"), Slow(partial(spend, 0.001)).batches()
    with treadle.Loop(data, state=state, steps=41, run="run", profile=True, quiet=True, device="cpu") as loop:
        for step in loop:
            values = slow_loss(spend, model, step.batch)
            step.log(values)
            values["loss"].backward()
            optimizer.step()
            spend(0.013)
    assert milliseconds() == {"data": 1.025, "forward": 2, "backward": 3, "optimizer": 5, "your code": 13}
    assert sum(name.startswith("step ") for name in trace()) == profile.TRACED_STEPS
    assert vars(optimizer).get("step") is own_step


@pytest.mark.parametrize(("accumulate", "part"), [(1, "compiled update"), (2, "compiled gradients")])
def test_a_graph_is_one_part_and_compiling_is_counted_apart(spend, accumulate, part):
    @torch.library.custom_op("treadle_tests::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        return spend(0.004, x.clone())

    slow.register_fake(torch.empty_like)

    def slowed(model, batch):
        return loss(model, (slow(batch[0]), batch[1]))

    go = partial(train, data=table(48), loss=slowed, compile=True, steps=9, accumulate=accumulate)
    with torch._inductor.config.patch(post_grad_custom_pre_pass=lambda graph: spend(5)):
        profiled = go("run", profile=True)
        assert milliseconds() == {part: 4 * accumulate}
        # The graph's check, which runs it eagerly and compiled, is part of compiling.
        assert json.loads(Path("run/profile.json").read_text())["compiling"] == pytest.approx(5.008)
    assert_identical(profiled, go("plain"))


def test_a_profile_changes_nothing_and_may_come_and_go():
    go = partial(train, valid=table(9), clip=0.5, average=0.9, schedule=treadle.Cosine(3), save=4)
    flags = iter([True, False, True, True])
    stopped = interrupted(lambda hook: go("run", hooks=hook, profile=next(flags)), [6, 9, -15])
    assert_identical(go("plain"), stopped)
    assert not torch.autograd._profiler_enabled() and not torch.overrides.has_torch_function([torch.ones(1)])
    assert not {"profile.json", "trace.json.gz"} & set(os.listdir("plain"))
    written = Path("run/profile.json").read_bytes()
    go("run", profile=True)  # it has finished
    assert Path("run/profile.json").read_bytes() == written


@pytest.mark.parametrize(("hook", "error"), [(signal_at(6), SystemExit), (crash_at(6), Crash)])
def test_a_run_that_ends_early_has_its_profile(hook, error):
    with pytest.raises(error):
        train("run", hooks=hook, profile=True)
    assert "step 6" in trace() and milliseconds()["backward"] > 0


def test_a_profile_inside_another_takes_no_trace(capsys):
    train("run", steps=6, profile=True, hooks=lambda step: step.number == 5 and train("inner", steps=6, profile=True))
    assert "step 6" in trace() and milliseconds("inner") and not Path("inner/trace.json.gz").exists()
    train(False, steps=6, profile=True, quiet=False)
    assert "backward" in (said := capsys.readouterr().out) and "Perfetto" not in said


@pytest.mark.parametrize("content", ["", "[]", '{"seconds": {}, "steps": 0}', '{"seconds": 3}'])
def test_a_damaged_profile_is_passed_over(content):
    train("run", steps=1)
    Path("run/profile.json").write_text(content)
    assert "profile.json is damaged" in treadle.report("run").read_text()


@pytest.mark.parametrize(("stream", "words"), [(False, "set workers to"), (True, "An iterable is read between steps")])
@pytest.mark.parametrize("seconds", [0.3, 0.08])
def test_a_run_that_mostly_waits_for_data_says_so_once(spend, stream, words, seconds):
    data = Slow(partial(spend, seconds / (1 if stream else 8)))
    train("run", data.batches() if stream else data, steps=60, hooks=lambda _: spend(0.1))
    notes = [line for line in Path("run/log.txt").read_text().splitlines() if "waits for data" in line]
    assert [("75% of the time" in line, words in line) for line in notes] == [(True, True)] * (seconds > 0.1)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_remedy_fits_the_data(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    dataset, mapped = Slow(None), np.memmap("rows", np.float32, "w+", shape=(9, 4))
    for data, workers, words in (
        (dataset, 0, "set workers to 4"),
        (dataset, 8, "make the samples cheaper"),
        (DataLoader(dataset, 8, num_workers=3), 0, "set the loader's num_workers to 6"),
        ((mapped, torch.zeros(9)), 0, "memory map"),
        (treadle.Zip(table(), dataset), 0, "set workers to 4"),
        (treadle.Segments([np.zeros(99, np.uint8)], 8), 0, "Segments.read"),
    ):
        assert words in remedy(as_source(data), treadle.Reading(workers=workers))
