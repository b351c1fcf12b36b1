"""Whatever happens to a save or to the files, a whole checkpoint is left."""

import errno
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import safetensors.torch
import torch
from harness import Crash, assert_identical, crash_at, exit_code, forked, net, signal_at, train
from torch.testing import assert_close

import treadle
from treadle.engine.checkpoint.save import Saver
from treadle.runs import checkpoints

OPERATIONS = [(os, name) for name in ("fsync", "replace", "mkdir", "link", "chmod", "unlink", "rmdir")]
OPERATIONS += [(torch, "save"), (safetensors.torch, "save_file"), (Path, "write_text")]


def go(run, **keywords):
    model = net(noisy=True)
    model.register_parameter("table", torch.nn.Parameter(torch.ones(1 << 20), requires_grad=False))
    return train(run, model=model, **{"save": 4, "keep": 1, "steps": 14} | keywords)


def sabotage(patch, index, fail):
    """Fail the given file operation of those that the thread of the third save makes. Returns what was hit."""
    made, hit, steps = count(), [], []

    def wrap(original, name):
        def operation(*args, **keywords):
            saving = threading.current_thread().name == "treadle-save" and steps == [12]
            if saving and not hit and next(made) == index:
                hit.append(name)
                fail()
            return original(*args, **keywords)

        return operation

    def write(self, run, target, files, linked, facts, original=Saver._write):
        steps[:] = [facts["step"]]
        original(self, run, target, files, linked, facts)

    patch.setattr(Saver, "_write", write)
    for owner, name in OPERATIONS:
        patch.setattr(owner, name, wrap(getattr(owner, name), name))
    return hit


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("how", ["error", "kill"])
def test_each_file_operation_of_a_save_may_fail(how):
    straight, kinds = go("straight"), set()

    def killed(index, run):
        sabotage(pytest.MonkeyPatch(), index, lambda: os.kill(os.getpid(), signal.SIGKILL))
        go(run)

    for index in count():
        run = f"run{index}"
        if how == "kill":
            hit = [index] * (exit_code(forked(partial(killed, index, run))) == -signal.SIGKILL)
        else:
            with pytest.MonkeyPatch.context() as patch:
                hit = sabotage(patch, index, no_space)
                try:
                    go(run)
                except OSError as error:
                    assert "No space left" in str(error) and "step-000000012" in str(error)
                    assert treadle.open(run).status == "failed"
        if not hit:
            break
        kinds.update(hit)
        steps = treadle.open(run).checkpoints
        assert max(steps) >= 8
        for step in steps:
            assert "state.pt" in checkpoints.read(checkpoints.place(Path(run), step))
        assert_identical(straight, go(run))
        assert not list(Path(run, "checkpoints").glob(".*"))
        shutil.rmtree(run)
    assert index > 15
    assert how == "kill" or kinds == {name for _, name in OPERATIONS}


def test_a_checkpoint_is_durable_before_it_is_named_and_before_an_old_one_goes(monkeypatch):
    events, fsync, rename = [], os.fsync, os.replace
    monkeypatch.setattr(
        os, "fsync", lambda file: events.append(Path(f"/proc/self/fd/{file}").resolve().name) or fsync(file)
    )
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(f"to {Path(new).stem}") or rename(old, new))
    train("run", steps=8, save=4, keep=1)
    last = events[events.index("to step-000000004") :]
    last = last[last.index("history.jsonl") :]
    for name in ("model.safetensors", "state.pt", "manifest.json"):
        order = [name, ".draft", "to step-000000008", "checkpoints", "to .removed"]
        assert [event for event in last if event in order] == order


def test_a_write_that_really_runs_out_of_room():
    def shrink(step):
        if step.number == 11:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    assert exit_code(forked(partial(train, "run", save=4, hooks=shrink))) == 1
    assert "could not save" in treadle.open("run").error and max(treadle.open("run").checkpoints) in (4, 8)
    assert_identical(train("straight", save=4), train("run", save=4))


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["model.safetensors", "state.pt", "manifest.json"])
@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: os.truncate(path, 40)])
def test_a_damaged_checkpoint_is_passed_over_by_name(name, damage, capsys):
    with pytest.raises(SystemExit):
        train("run", save=4, hooks=signal_at(10))
    damage(Path("run/checkpoints/step-000000010", name))
    if name != "state.pt":
        with pytest.warns(UserWarning, match="step-000000010"):
            assert_close(treadle.open("run").weights(), treadle.open("run").weights(8))
    assert_identical(train("straight", save=4), train("run", save=4, quiet=False))
    said = capsys.readouterr().out
    assert f"step-000000010 is damaged: {name}" in said and "from step 8" in said


def test_with_no_whole_checkpoint_nothing_is_overwritten():
    run = train("run", save=10)[2]
    for path in Path("run/checkpoints").glob("*/state.pt"):
        flip(path)
    with pytest.raises(treadle.UsageError, match="no checkpoint is whole"):
        train("run", save=10)
    assert (run.status, run.checkpoints, len(run.history)) == ("finished", [10, 20], 7)


@pytest.mark.parametrize("ending", [lambda step: None, signal_at(10), crash_at(10)], ids=["end", "signal", "crash"])
def test_a_run_whose_checkpoints_were_deleted_keeps_its_history(ending):
    with suppress(SystemExit, Crash):
        train("run", save=4, hooks=ending)
    history = treadle.open("run").history
    shutil.rmtree("run/checkpoints")
    with pytest.raises(treadle.UsageError, match="checkpoints are gone"):
        train("run", save=4)
    assert history and treadle.open("run").history == history


def test_a_second_writer_is_refused():
    def intrude(step):
        with pytest.raises(treadle.UsageError, match=f"in use by process {os.getpid()}"):
            train("run")
        assert treadle.open("run").status == "training"

    assert train("run", steps=1, hooks=intrude)[2].status == "finished"


@pytest.mark.parametrize(
    ("name", "content"), [("thesis.tex", "mine"), ("run.json", "{}"), ("run.json", '{"format": 4}')]
)
def test_a_folder_that_is_not_a_run_of_this_format_is_left_alone(name, content):
    Path("folder").mkdir()
    Path("folder", name).write_text(content)
    for use in (train, treadle.open):
        with pytest.raises(treadle.UsageError, match="format 4" if "4" in content else "not a run"):
            use("folder")
    assert [(path.name, path.read_text()) for path in Path("folder").iterdir()] == [(name, content)]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_reading_runs_no_code():
    train("run", steps=2)
    place = checkpoints.place(Path("run"), 2)
    checkpoints.write(place, {"state.pt": Payload()}, {}, {"step": 2})
    with pytest.raises(pickle.UnpicklingError):
        train("run", steps=4)
    with pytest.raises(treadle.UsageError, match="init"):
        train("other", init=place / "state.pt")
    assert not Path("ran").exists()


def test_what_cannot_be_saved_is_refused_before_training():
    with pytest.raises(treadle.UsageError, match=r"journal.*cannot be saved"):
        train("run", state={"journal": threading.Lock()}, hooks=lambda step: 1 / 0)


def test_keep_spares_the_best_and_run_false_writes_nothing():
    scores = iter([5, 1, 4, 3, 2])
    run = train("run", valid=[None], score=lambda _: {"loss": next(scores)}, validate=4)[2]
    assert (run.checkpoints, run.best) == ([8, 16, 20], {"min:valid/loss": {"step": 8, "value": 1}})
    assert_close(run.weights("best"), run.weights(8))
    assert len(train(False)[2].history) == 7
    assert os.listdir() == ["run"]
    assert train(None)[2].path.parent == Path("runs").absolute()


def test_imports_are_lazy():
    train("run", steps=1)
    probe = "import sys, json, treadle; treadle.open('run').metrics; first = list(sys.modules); treadle.fit; "
    done = subprocess.run(
        [sys.executable, "-c", probe + "print(json.dumps([first, list(sys.modules)]))"], capture_output=True, check=True
    )
    opening, fitting = json.loads(done.stdout)
    assert not {"torch", "numpy"} & set(opening)
    assert not {"treadle.recipes", "treadle.cli", "plotly", "rich", "PIL", "jinja2", "torch._dynamo"} & set(fitting)
