import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from jobs.launching import until

import treadle


@pytest.mark.parametrize(
    ("prefix", "numbers", "statuses"),
    [
        pytest.param([], [signal.SIGHUP], [129], id="a hangup"),
        pytest.param(["nohup"], [signal.SIGUSR1, signal.SIGTERM], [138, 143], id="two together, after a hangup"),
    ],
)
def test_a_signal_to_the_launcher_saves(prefix, numbers, statuses):
    words = "-m treadle classify --ranks 2 --width 8 --steps 100000 --log 1 --compile false --device cpu --run run"
    command = subprocess.Popen([*prefix, sys.executable, *words.split()], stdout=subprocess.DEVNULL)
    try:
        until(lambda: command.poll() is not None or (Path("run/run.json").exists() and treadle.open("run").step))
        if prefix:
            command.send_signal(signal.SIGHUP)
            time.sleep(1)
            assert treadle.open("run").status == "training"
        for number in numbers:
            command.send_signal(number)
            time.sleep(0.005)
        assert command.wait(60) in statuses
    finally:
        command.terminate()
    run = treadle.open("run")
    assert (run.status, run.checkpoints[-1]) == ("stopped", run.step)
