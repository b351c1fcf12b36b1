"""MLflow and Weights & Biases, through their real clients: on a local store, and offline."""

import json
import math
import os
import signal
import struct
import time
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from harness import assert_identical, exit_code, forked, signal_at
from harness import train as train_noisy
from hypothesis import given
from hypothesis import strategies as st
from watch.toys import Crash, column, crash_at, train

import treadle
from treadle.cli import main

PICTURE = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
PACE = {"log": 1, "save": 4}
BLOCK = 32768


def log_everything(sink):
    with treadle.Loop(
        None, state={}, steps=2, log=1, run="run", sinks=sink, config={"net": {"depth": 3}, "sizes": [4, 8]}
    ) as loop:
        for step in loop:
            step.log({"half": step.number / 2, "pair": treadle.Last(torch.tensor([1.0, step.number]))})
            step.log({"picture": treadle.Image(PICTURE), "words": f"é {step.number}", "odd": treadle.Last(math.inf)})
        loop.record({"test/recall@5": 0.75})


def noted(step):
    note = Path("run/mlflow.json")
    return not note.exists() or json.loads(note.read_text())["reached"].get("train/loss") == step


def kill_at(number):
    def hook(step):
        if step.number == number:
            while not (Path("run/checkpoints/step-000000004").exists() and noted(number - 1)):
                time.sleep(0.01)
            os.killpg(0, signal.SIGKILL)  # the group is the forked child's own, with the client's helper process

    return hook


def losses():
    return list(column(treadle.open("run"), "train/loss").items())


class Store:
    def __init__(self, mlflow):
        self.mlflow, self.client = mlflow, mlflow.MlflowClient()

    def runs(self):
        experiment = self.client.get_experiment_by_name("trial")
        return self.client.search_runs([experiment.experiment_id], order_by=["start_time"])

    @property
    def run(self):
        (run,) = self.runs()
        return run

    def points(self, key="train/loss"):
        return [(each.step, each.value) for each in self.client.get_metric_history(self.run.info.run_id, key)]


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A store of files keeps every point that is sent twice, so none can hide."""
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow.set_tracking_uri((tmp_path / "store").as_uri())
    yield Store(mlflow)
    mlflow.set_tracking_uri(None)


def to_mlflow(**keywords):
    return train(sinks=[treadle.MLflow("trial")], **PACE | keywords)


def test_mlflow_gets_numbers_images_text_settings_and_the_status(store):
    log_everything(treadle.MLflow("trial", tags={"team": "a"}))
    run = store.run
    assert (run.info.run_name, run.info.status, run.data.tags["team"]) == ("run", "FINISHED", "a")
    assert (run.data.params["net.depth"], run.data.params["steps"]) == ("3", "2")
    assert store.points("train/half") == [(1, 0.5), (2, 1)] and store.points("train/pair/1") == [(1, 1), (2, 2)]
    assert math.isnan(run.data.metrics["train/odd"])
    assert [store.points(key) for key in run.data.metrics if key.startswith("test/recall_5-")] == [[(2, 0.75)]]
    files = Path(store.client.download_artifacts(run.info.run_id, ""))
    assert (files / "texts/train/words/step-000000002.txt").read_text("utf-8") == "é 2"
    assert [np.array_equal(PIL.Image.open(file), PICTURE) for file in files.glob("images/*.png")] == [True, True]
    assert store.mlflow.active_run() is None


def test_mlflow_has_each_step_once_after_a_kill_a_crash_a_stop_and_an_extension(store):
    assert exit_code(forked(lambda: to_mlflow(steps=12, hooks=kill_at(7)))) == -signal.SIGKILL
    assert (store.run.info.status, len(store.points())) == ("RUNNING", 6)
    note = json.loads(Path("run/mlflow.json").read_text())  # as if the kill had come between sending and noting
    Path("run/mlflow.json").write_text(json.dumps(note | {"reached": dict.fromkeys(note["reached"], 5)}))
    for hook, error, status in ((crash_at(8), Crash, "FAILED"), (signal_at(10), SystemExit, "KILLED")):
        with pytest.raises(error):
            to_mlflow(steps=12, hooks=hook)
        assert store.run.info.status == status
    for steps in (12, 12, 14):
        to_mlflow(steps=steps)
        assert store.points() == losses() and len(losses()) == steps and store.run.info.status == "FINISHED"
    assert (store.run.data.params["steps"], store.run.data.tags["changed.steps"]) == ("12", "14")


def test_a_store_of_files_takes_a_name_and_one_below_it(store):
    for steps in (2, 3):
        with treadle.Loop(None, state={}, steps=steps, run="run", sinks=treadle.MLflow("trial")) as loop:
            for step in loop:
                loop.record({"a": step.number, "a/b": -step.number})
    assert store.points("a") == [(1, 1), (2, 2), (3, 3)] and store.points("a.b_") == [(1, -1), (2, -2), (3, -3)]


def test_a_users_mlflow_run_gets_the_whole_history_and_stays_open(store):
    train(steps=3, **PACE)
    store.mlflow.set_experiment("trial")
    with store.mlflow.start_run(run_name="mine"):
        store.mlflow.log_param("seed", "my own")
        to_mlflow()
        assert (store.run.info.status, store.mlflow.active_run().info.run_name) == ("RUNNING", "mine")
    assert store.points() == losses() and store.run.data.params["seed"] == "my own"


def test_a_run_that_starts_afresh_is_a_new_remote_run(store):
    with pytest.raises(treadle.Diverged):
        to_mlflow(loss=lambda model, batch: (1.5 - model.weight.sum()).sqrt() * 4)
    to_mlflow()
    assert [run.info.status for run in store.runs()] == ["FAILED", "FINISHED"]


@pytest.mark.parametrize("returns", [True, False])
def test_a_store_that_fails_loses_neither_the_training_nor_a_point(store, returns):
    def outage(step):
        if step.number == 7:
            while not noted(max(column(treadle.open("run"), "train/loss"))):
                time.sleep(0.01)
            Path("store").rename("away")
        if step.number in range(8, 15):
            time.sleep(0.05)  # for the sink's thread to meet the outage
        if step.number == 15 and returns:
            Path("away").rename("store")

    with pytest.warns(UserWarning, match="mlflow failed, which does not stop the training") as caught:
        tracked = train_noisy("run", sinks=treadle.MLflow("trial"), hooks=outage)
    assert len([each for each in caught if "mlflow failed" in str(each.message)]) == (1 if returns else 2)
    assert_identical(tracked, train_noisy("plain"))
    if not returns:
        os.replace("away", "store")
        train_noisy("run", sinks=treadle.MLflow("trial"))
    assert store.points() == losses() and store.run.info.status == "FINISHED"


@given(st.lists(st.text("a./ @é\n_", max_size=5) | st.just("x" * 300), min_size=2, max_size=2, unique=True))
def test_any_name_becomes_a_distinct_one_that_mlflow_takes(names):
    from mlflow.utils.validation import _validate_metric_name

    from treadle.display.mlflow import _key

    for name in names:
        _validate_metric_name(_key(name))
    assert _key(names[0]) != _key(names[1])


def records(kind):
    """From each offline run's file, oldest first. It is a LevelDB log of protocol buffers, after 7 bytes of header."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        content, place, pending = file.read_bytes(), 7, b""
        while place + 7 <= len(content):
            _, length, part = struct.unpack_from("<IHB", content, place)
            pending, place = pending + content[place + 7 : place + 7 + length], place + 7 + length
            if part in (1, 4) and place <= len(content):  # whole, or the last piece
                record, pending = Record.FromString(pending), b""
                if record.HasField(kind):
                    yield getattr(record, kind)
            place += -place % BLOCK if -place % BLOCK < 7 else 0


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def charted(name="train/loss"):
    rows = [as_dict(record.item) for record in records("history")]
    return [(row["treadle/step"], row[name]) for row in rows if name in row]


def with_wandb(work):
    """In a process of its own, since the client keeps a thread and a helper process."""

    def child():
        import wandb

        try:
            work(wandb)
        finally:
            wandb.teardown()

    return exit_code(forked(child))


def to_wandb(**keywords):
    return train(sinks=[treadle.WandB(project="trial")], **PACE | keywords)


def test_wandb_gets_numbers_images_text_settings_and_the_status():
    assert with_wandb(lambda wandb: log_everything(treadle.WandB(project="trial"))) == 0
    assert {(run.project, run.display_name) for run in records("run")} == {("trial", "run")}
    assert charted("train/half") == [(1, 0.5), (2, 1)] and charted("test/recall@5") == [(2, 0.75)]
    assert charted("train/words") == [(1, "é 1"), (2, "é 2")] and math.isnan(charted("train/odd")[0][1])
    assert ("train/half", "treadle/step") in [(each.name, each.step_metric) for each in records("metric")]
    (files,) = Path("wandb").glob("offline-run-*/files")
    assert [np.array_equal(PIL.Image.open(files / path), PICTURE) for _, path in charted("train/picture.path")] == [
        1,
        1,
    ]
    assert any(as_dict(each.update).get("net.depth") == 3 for each in records("config"))
    assert any(as_dict(each.update).get("sizes") == [4, 8] for each in records("config"))
    assert [each.exit_code for each in records("exit")] == [0]


def test_wandb_has_each_step_once_after_a_kill_a_crash_and_a_stop():
    def go_on(wandb):
        for hook, error in ((crash_at(8), Crash), (signal_at(10), SystemExit)):
            with pytest.raises(error):
                to_wandb(steps=12, hooks=hook)
        to_wandb(steps=12)

    assert with_wandb(lambda wandb: to_wandb(steps=12, hooks=kill_at(7))) == -signal.SIGKILL
    (killed,) = Path("wandb").glob("offline-run-*")
    killed.rename("not-synced")  # it has lost its last rows, so the next start sends them all again
    assert with_wandb(go_on) == 0
    assert {run.run_id for run in records("run")} == {killed.name.rpartition("-")[2]}
    assert charted() == losses() and len(losses()) == 12
    assert [each.exit_code for each in records("exit")] == [1, 255, 0]


def test_a_users_wandb_run_is_used_and_stays_open():
    def own(wandb):
        with wandb.init() as mine:
            mine.log({"mine": 1}, step=100)
            to_wandb(steps=3)
            to_wandb(steps=6)
            assert wandb.run is mine
            mine.log({"mine": 2})

    assert with_wandb(own) == 0
    assert len(list(records("exit"))) == 1 and charted() == losses()


def test_online_the_summary_and_not_the_note_says_what_wandb_has():
    def own(wandb):
        with wandb.init() as mine:
            to_wandb(steps=3)
            Path("run/wandb.json").write_text(json.dumps({"id": mine.id, "reached": {}}))  # as a kill leaves it
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(wandb.Run, "offline", False)  # the client's settings stay offline
                to_wandb(steps=6)

    assert with_wandb(own) == 0 and charted() == losses()


def test_a_recipes_run_takes_up_both_by_their_flags(store):
    def resume(wandb):
        os.environ["WANDB_PROJECT"] = "trial"
        assert main(["resume", "run", "--mlflow", "--wandb"]) == 0

    store.mlflow.set_experiment("trial")
    assert main("classify --run run --width 4 --steps 2 --log 1 --precision fp32 --quiet".split()) == 0  # noqa: SIM905
    assert with_wandb(resume) == 0
    assert store.points() == charted() == losses() and len(losses()) == 2
    assert store.run.data.params["width"] == "4" and {run.project for run in records("run")} == {"trial"}


def test_a_client_that_cannot_start_does_not_stop_the_training():
    def refused(wandb):
        with pytest.warns(UserWarning, match="wandb failed.*project name"):
            train(sinks=treadle.WandB(project="a/b"))

    assert with_wandb(refused) == 0 and treadle.open("run").status == "finished"
