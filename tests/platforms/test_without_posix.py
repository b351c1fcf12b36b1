"""Treadle in processes that lack what Windows lacks. This is no substitute for a real Windows or macOS machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jobs.launching import TINY, until
from jobs.tiny import train as train_tiny
from platforms import trainer

import treadle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="hides parts of Linux's Python")
HIDING = Path(__file__).with_name("like_windows")


def start(*words):
    path = os.pathsep.join(filter(None, [str(HIDING), os.environ.get("PYTHONPATH")]))
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *words], env=os.environ | {"PYTHONPATH": path}, **output)


def ended(process, status=0):
    try:
        output = process.communicate(timeout=180)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def assert_same_weights(run, reference):
    torch.testing.assert_close(treadle.open(run).weights(), reference.weights(), rtol=0, atol=0)


def test_every_module_imports():
    program = """
import os, pkgutil, signal, treadle
assert not hasattr(os, "fork") and not hasattr(signal, "SIGHUP")
NEED_EXTRAS = ("cluster", "optuna_sweep", "mlflow", "wandb", "tensorboard", "onnx", "junction", "traffic")
for module in pkgutil.walk_packages(treadle.__path__, "treadle."):
    if not module.name.endswith(NEED_EXTRAS):
        __import__(module.name)
"""
    ended(start("-c", program))


def test_a_run_with_spawned_workers_has_one_writer_and_resumes_bit_for_bit():
    output = ended(start(trainer.__file__))
    assert "run  training" in output and "a run has one writer" in output and "stopped at 3" in output
    assert_same_weights("run", trainer.train("reference"))


def test_a_spawned_job_saves_on_a_signal_and_a_validator_scores_it():
    Path("jobs").mkdir()
    Path("jobs/a.json").write_text(json.dumps({"script": "tiny.py", "settings": {"pause": True}}))
    command = start("-m", "treadle", "jobs", "jobs", "--script", TINY)
    until(lambda: Path("jobs/a.pid").exists() or command.poll() is not None)
    command.terminate()
    with pytest.raises(subprocess.TimeoutExpired):  # it waits for the job, and has time to pass the request on
        command.wait(1)
    Path("go").touch()
    ended(command, 143)
    assert (treadle.open("jobs/a").status, treadle.open("jobs/a").checkpoints[-1]) == ("stopped", 5)
    train_tiny("jobs/a")
    assert_same_weights("jobs/a", train_tiny("reference"))
    program = """
import torch, treadle
model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
treadle.follow("jobs/a", model, lambda model, x: model(x).square(), torch.ones(2, 4), batch_size=2)
"""
    assert "valid: step 8" in ended(start("-c", program))


def test_a_recipe_trains_on_two_ranks():
    ended(start("-m", "treadle", "classify", "--ranks=2", "--steps=2", "--width=8", "--device=cpu", "--run=run"))
    assert (treadle.open("run").status, treadle.open("run").plan["ranks"]) == ("finished", 2)


def test_a_rename_and_a_read_outwait_each_other():
    program = """
import sys
from pathlib import Path
from treadle.runs.files import read_json, write_json
busy = {"os.rename": 3, "open": 3}
def refuse(event, arguments):
    if busy.get(event) and "status.json" in map(str, arguments):
        busy[event] -= 1
        raise PermissionError(13, "The file is being used by another process")
sys.addaudithook(refuse)
write_json(Path("status.json"), 7)
print(read_json(Path("status.json")), busy)
"""
    assert ended(start("-c", program)) == "7 {'os.rename': 0, 'open': 0}\n"
