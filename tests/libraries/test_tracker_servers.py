"""Trackers whose server is down, that several jobs share, or that have one run inside another. All on loopback."""

import json
import random
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlflow
import pytest
from harness import exit_code, forked
from watch.test_trackers import charted, losses, records, store, with_wandb  # noqa: F401
from watch.toys import train

import treadle

INFO = {"run_id": "a" * 32, "experiment_id": "0", "lifecycle_stage": "active", "artifact_uri": "unused"}


class Server(BaseHTTPRequestHandler):
    """As much of MLflow's REST API as one run needs."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        time.sleep(self.server.seconds.get(self.path.rpartition("/")[2], 0))
        if is_up := self.server.is_up:
            self.server.metrics += body.get("metrics", [])
            self.server.status = body.get("status", self.server.status)
        latest = list({each["key"]: each for each in self.server.metrics}.values())
        self.send_response(200 if is_up else 503)
        self.end_headers()
        self.wfile.write(json.dumps({"run": {"info": INFO, "data": {"metrics": latest}}, "run_info": INFO}).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.is_up, server.metrics, server.status, server.seconds = True, [], None, {}
        server.points = lambda: [(int(m["step"]), m["value"]) for m in server.metrics if m["key"] == "train/loss"]
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def test_training_goes_on_through_an_outage_and_the_rows_follow_while_it_runs(server):
    def outage(step):
        server.is_up = step.number not in range(3, 9)
        if step.number == 8:
            assert len(server.points()) <= 2
            before = random.getstate()
            time.sleep(0.5)
            assert random.getstate() == before  # the client's retries draw nothing
        deadline = time.monotonic() + 60
        while step.number == 10 and len(server.points()) < 9:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    train(steps=12, log=1, sinks=treadle.MLflow(), hooks=outage)
    assert server.points() == losses() and len(losses()) == 12 and server.status == "FINISHED"


def test_the_users_calls_find_a_run_that_is_slow_to_start(server):
    server.seconds["create"], found = 3, []
    train(steps=1, sinks=treadle.MLflow(), hooks=lambda step: found.append(mlflow.active_run().info.run_id))
    assert found == [INFO["run_id"]] and mlflow.active_run() is None


SCRIPT = """
import time, torch, treadle
model, sink = torch.nn.Linear(2, 1), treadle.{}()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
began = time.time()
treadle.fit(model, lambda m, x: m(x).square(), torch.ones(8, 2), optimizer=optimizer, batch_size=8, steps=12, log=1,
            run="run", sinks=sink, quiet=True, seed=0)
print("began", began)
"""


def script(sink):
    """The seconds from the start of the training to the process's end, and its warnings."""
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(sink)], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return time.time() - float(done.stdout.partition("began")[2].split()[0]), done.stderr


@pytest.mark.parametrize("sink", ["MLflow", "WandB"])
def test_a_silent_server_does_not_hold_up_the_exit(sink, server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        for name in ("MLFLOW_TRACKING_URI", "WANDB_BASE_URL"):
            patch.setenv(name, f"http://127.0.0.1:{silent.getsockname()[1]}")
        patch.setenv("WANDB_MODE", "online")
        patch.setenv("WANDB_API_KEY", "0" * 40)
        seconds, warned = script(sink)
    assert seconds < 60 and "sent when the run is next started" in warned  # the clients alone wait for minutes
    assert treadle.open("run").status == "finished"
    script(sink)
    assert (server.points() if sink == "MLflow" else charted()) == losses() and len(losses()) == 12


def test_parallel_jobs_share_a_new_database(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "new")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
    jobs = [forked(lambda n=n: train(run=f"run{n}", steps=5, log=1, sinks=treadle.MLflow())) for n in range(4)]
    assert [exit_code(job, 240) for job in jobs] == [0] * 4
    with closing(sqlite3.connect("mlflow.db")) as database:
        found = database.execute(
            "select runs.name, status, experiments.name, count(*) from runs join experiments using (experiment_id) "
            "join metrics using (run_uuid) where key = 'train/loss' group by 1"
        )
        assert found.fetchall() == [(f"run{n}", "FINISHED", "new", 5) for n in range(4)]


def nested(sink):
    def inner(step):
        if step.number == 2:
            train(run=Path("inner"), steps=5, log=1, sinks=sink())

    train(steps=3, log=1, sinks=sink(), hooks=inner)


def test_a_run_inside_another_is_a_child_in_mlflow_and_the_users_calls_find_the_active_one(store):  # noqa: F811
    def sink():
        return [treadle.MLflow("trial"), lambda row: mlflow.set_tag("last", row["step"])]

    nested(sink)
    outer, inner = store.runs()
    assert [(run.info.run_name, run.data.tags["last"]) for run in (outer, inner)] == [("run", "3"), ("run/inner", "5")]
    assert inner.data.tags["mlflow.parentRunId"] == outer.info.run_id == mlflow.last_active_run().info.run_id
    assert [len(store.client.get_metric_history(run.info.run_id, "train/loss")) for run in (outer, inner)] == [3, 5]


def test_a_run_inside_another_is_its_own_in_wandb(monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    assert with_wandb(lambda wandb: nested(treadle.WandB)) == 0
    assert len({run.run_id for run in records("run")}) == 2
    assert sorted(step for step, _ in charted()) == [1, 1, 2, 2, 3, 3, 4, 5]
