"""What a run prints when its output is no terminal."""

import re
import threading
import time
from pathlib import Path

from harness import loss, net, table, train

from treadle.display import console
from treadle.engine import status


def test_a_long_step_and_a_long_validation_break_the_silence(monkeypatch, capsys):
    monkeypatch.setattr(console, "LONGEST_SILENCE", 0.05)
    monkeypatch.setattr(status, "LONG_STEP", 0.0)
    model = net()

    def wait_for(text):
        deadline = time.monotonic() + 20
        while text not in Path("run/log.txt").read_text():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def score(batch):
        wait_for("step 4/4  epoch 1  validating for ")
        return loss(model, batch)

    def slow(step):
        if step.number == 3:
            wait_for("working on step ")

    train("run", model=model, steps=4, log=1, valid=table(8), score=score, hooks=slow, quiet=False)
    alive = [line for line in capsys.readouterr().out.splitlines() if re.search("(validating|working on).* for", line)]
    assert len(alive) >= 2 and not any("loss" in line for line in alive)
    assert "treadle-console" not in [thread.name for thread in threading.enumerate()]


def test_no_line_shows_an_old_loss_as_new(monkeypatch, capsys):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LINES", 1000)
    run = train("run", steps=24, log=7, validate=3, valid=table(8), quiet=False)[2]
    logged = [(row["step"], f"{row['train/loss']:.4g}") for row in run.history if "train/loss" in row]
    lines = re.findall(r"^step (\d+).*train/loss (\S+)(?: \(at step (\d+)\))?", capsys.readouterr().out, re.MULTILINE)
    assert [(int(earlier or step), value) for step, value, earlier in lines] == logged
    assert [earlier for _, _, earlier in lines] == ["7", "14", "", ""]
