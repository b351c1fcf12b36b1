"""Whatever goes wrong between steps, the steps that were taken are kept."""

import ctypes
import os
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import Crash, assert_identical, exit_code, forked, loss, net, signal_at, table, train
from torch.testing import assert_close

import treadle


def send(number):
    os.kill(os.getpid(), number)


class Faults:
    """An outage, which is no part of the experiment."""

    def __init__(self, *steps):
        self.steps, self.now = steps, 0

    def __call__(self, step):
        self.now = step.number

    def check(self, *_):
        if self.now in self.steps:
            raise Crash


@pytest.mark.parametrize("at", [7, 14, 20], ids=["first", "later", "only the end's"])
@pytest.mark.parametrize("where", ["validation", "sink"])
def test_an_error_between_steps_saves_first_and_the_resume_makes_up_for_it(where, at):
    def go(run, faults):
        model = net(noisy=True)
        model.register_forward_hook(lambda *_: None if model.training or where == "sink" else faults.check())
        keywords = {"valid": table(9), "schedule": treadle.Plateau(patience=0), "average": 0.5, "save": None, "log": 2}
        keywords |= {"hooks": [faults, treadle.Monitor(["loss"], 7, prefix="own")]}
        return train(run, model=model, sinks=[faults.check] * (where == "sink"), **keywords)

    with pytest.raises(Crash):
        go("run", Faults(at))
    assert treadle.open("run").checkpoints[-1] == at and treadle.open("run").status == "failed"
    straight, resumed = go("straight", Faults()), go("run", Faults())
    assert_identical(straight, resumed)
    assert_close(resumed[2].weights("best"), straight[2].weights("best"), rtol=0, atol=0)


@pytest.mark.parametrize("early", [True, False], ids=["pending", "while it hangs"])
def test_a_sink_that_hangs_does_not_hold_up_the_save_after_a_signal(early):
    saved = []

    def sink(row):
        if row["step"] == 6:
            early or send(signal.SIGUSR1)
            deadline = time.monotonic() + 30
            while not treadle.open("run").checkpoints and time.monotonic() < deadline:
                time.sleep(0.01)
            saved.extend(treadle.open("run").checkpoints)

    with pytest.raises(SystemExit):
        train("run", sinks=sink, hooks=signal_at(6 * early))
    assert saved == [6]
    assert_identical(train("straight"), train("run"))


def test_a_signal_cuts_a_long_validation_short_and_the_resume_repeats_it():
    def go(run, slow):
        model, batches = net(), []

        def wait(*_):
            if slow and not model.training:
                batches.append(send(signal.SIGUSR1) if not batches else time.sleep(0.5))

        model.register_forward_hook(wait)
        try:
            return train(run, model=model, valid=table(400))
        finally:
            assert len(batches) < 10

    with pytest.raises(SystemExit):
        go("run", True)
    assert (treadle.open("run").status, treadle.open("run").checkpoints) == ("stopped", [7])
    assert_identical(go("straight", False), go("run", False))


@pytest.mark.parametrize(
    "numbers", [[signal.SIGHUP], [signal.SIGHUP] * 2, [signal.SIGUSR1, signal.SIGTERM], [signal.SIGTERM, signal.SIGHUP]]
)
def test_a_hangup_saves_and_signals_that_come_together_are_one_request(numbers):
    def stop(step):
        for number in numbers * (step.number == 5):
            send(number)
            time.sleep(0.06)

    def work():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        train("run", hooks=stop)

    assert exit_code(forked(work)) == 128 + numbers[0]
    assert treadle.open("run").checkpoints == [5]


def test_under_nohup_a_hangup_is_ignored():
    def work():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        train("run", hooks=signal_at(5, number=signal.SIGHUP))

    assert exit_code(forked(work)) == 0 and treadle.open("run").status == "finished"


def test_a_second_signal_ends_a_process_that_is_stuck_outside_python():
    def stuck(step):
        Path("stuck").touch()
        mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
        for _ in range(2):  # no signal interrupts the second, as none does a collective
            libc.pthread_mutex_lock(mutex)

    process = forked(partial(train, "run", hooks=stuck))
    while not Path("stuck").exists() and process.is_alive():
        time.sleep(0.05)
    for _ in range(2):
        time.sleep(0.3)
        os.kill(process.pid, signal.SIGTERM)
    assert exit_code(process, 30) == 128 + signal.SIGTERM


@pytest.mark.parametrize("before_the_update", [False, True])
@pytest.mark.parametrize("average", [None, 0.5])
def test_after_a_break_the_last_weights_are_the_models(before_the_update, average):
    def go(run, last):
        optimizer = torch.optim.AdamW((model := net()).parameters())
        keywords = {"batch_size": 8, "steps": 9, "seed": 0, "average": average, "device": "cpu", "quiet": True}
        with treadle.Loop(table(), state={"model": model, "optimizer": optimizer}, run=run, **keywords) as loop:
            for step in loop:
                if before_the_update and step.number == last + 1:
                    break
                step.log(step.update(optimizer, partial(loss, model)))
                if not before_the_update and step.number == last:
                    break
        return model, optimizer, loop.run

    for last in (6, 4):
        model, _, run = go("run", last)
        assert_close(run.weights(), model.state_dict(), rtol=0, atol=0)
        assert (run.step, run.checkpoints) == (last, [last])
    assert_identical(go("straight", 99), go("run", 99))


def test_a_process_whose_folder_was_replaced_stops_writing():
    def replace(step):
        if step.number == 5:
            for thread in threading.enumerate():
                thread.name == "treadle-save" and thread.join()
            shutil.rmtree("run")
            train("run", model=net(seed=5), steps=3)
            before.update({path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()})

    before = {}
    with pytest.raises(OSError, match="stops writing"):
        train("run", hooks=replace, save=1)
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_a_resumed_run_lets_go_of_its_checkpoints_files():
    train("run", steps=2, average=0.5)
    maps = []
    train("run", steps=3, average=0.5, hooks=lambda _: maps.append(Path("/proc/self/maps").read_text()))
    assert str(Path("run").absolute()) not in maps[0]


def test_validation_may_give_text_alone():
    run = train("run", valid=[None], score=lambda _: {"sample": "hello"})[2]
    assert run.history[-1]["valid/sample"] == "hello"


def test_a_url_does_not_become_a_folder():
    with pytest.raises(treadle.UsageError, match="Protocol not known: unheard"):
        train("unheard://bucket/run")
    assert not os.listdir()


def test_a_lone_sample_in_batchnorm_names_drop_last():
    with pytest.raises(ValueError, match="drop_last=True"):
        train(False, table(9))
    assert train(False, table(9), drop_last=True)[2].status == "finished"
