"""Signals, breaks and errors each leave a true status, no stray process and no held lock."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Crash, assert_identical, crash_at, exit_code, forked, loss, net, signal_at, table, train
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import treadle
from treadle.runs import checkpoints
from treadle.runs.lock import is_held


class Rows(torch.utils.data.Dataset):
    def __init__(self, on_row=None):
        (self.x, self.y), self.on_row = table(), on_row

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        if self.on_row:
            self.on_row(row)
        return self.x[row], self.y[row]


def send(number=signal.SIGUSR1):
    os.kill(os.getpid(), number)


@pytest.mark.parametrize("moment", ["backward", "validation", "save"])
def test_a_signal_at_any_moment_gives_one_whole_checkpoint(moment, monkeypatch):
    armed = []

    class Arm:
        def before_step(self, step):
            armed[:] = [moment] * (step.number == 6)

    def fire(at):
        if at in armed:
            armed.clear()
            send()

    def watched(model, batch):
        values = loss(model, batch)
        values["loss"].register_hook(lambda _: fire("backward")) if model.training else fire("validation")
        return values

    class Saved:
        def state_dict(self):
            fire("save")

        def load_state_dict(self, state):
            pass

    def go(run, hooks=()):
        return train(run, loss=watched, valid=table(9), validate=6, keep="all", state={"saved": Saved()}, hooks=hooks)

    with pytest.raises(SystemExit) as caught:
        go("stopped", Arm())
    run = treadle.open("stopped")
    assert (caught.value.code, run.status, run.step, run.checkpoints) == (128 + signal.SIGUSR1, "stopped", 6, [6])
    assert_identical(go("straight"), go("stopped"))


def test_ctrl_c_is_a_keyboard_interrupt_even_at_the_last_step():
    with pytest.raises(KeyboardInterrupt):
        train("run", hooks=signal_at(5, number=signal.SIGINT))
    assert treadle.open("run").checkpoints == [5]
    with pytest.raises(KeyboardInterrupt):
        train("run", hooks=signal_at(20, number=signal.SIGINT))
    assert treadle.open("run").status == "finished"


@pytest.mark.parametrize("loading", [False, True])
def test_a_second_signal_ends_the_process_at_once(loading):
    def twice(_):
        send(signal.SIGTERM)
        time.sleep(0.1)
        send(signal.SIGTERM)
        time.sleep(600)

    keywords = {"data": map(twice, [0])} if loading else {"hooks": twice}
    assert exit_code(forked(partial(train, "run", **keywords))) == -signal.SIGTERM


def group_is_gone(group):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        stats = [path.read_text() for path in Path("/proc").glob("[0-9]*/stat") if path.exists()]
        if not any(
            fields[2] == str(group) and fields[0] != "Z" for fields in (s.rpartition(")")[2].split() for s in stats)
        ):
            return True
        time.sleep(0.05)
    return False


def signal_group_at(at, number):
    """From another process, as a scheduler does: torch's workers take their parent's SIGTERM for an order."""

    def hook(step):
        if step.number == at:
            subprocess.run(["sh", "-c", f"kill -{int(number)} 0"], check=False)
            time.sleep(0.2)

    return hook


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_group_spares_the_workers_until_the_run_is_saved(number):
    process = forked(partial(train, "run", Rows(), workers=2, hooks=signal_group_at(3, number)))
    assert exit_code(process) == 128 + number
    assert group_is_gone(process.pid)
    assert treadle.open("run").checkpoints == [3]
    assert_identical(train("straight", Rows()), train("run", Rows()))


def cycle(context=None):
    loader = DataLoader(TensorDataset(*table(16)), 8, num_workers=1, multiprocessing_context=context)
    while True:
        yield from loader


@pytest.mark.parametrize("place", ["wrapped", "in a hook", "spawned"])
def test_any_loader_is_spared_and_ends_with_the_program(place):
    batches, at = cycle("spawn" if place == "spawned" else None), 1 if place == "spawned" else 3
    data, hooks = (table(), [lambda step: next(batches)]) if place == "in a hook" else (batches, [])
    process = forked(partial(train, "run", data, hooks=[*hooks, signal_group_at(at, signal.SIGTERM)]))
    assert exit_code(process, 60) == 128 + signal.SIGTERM
    assert group_is_gone(process.pid)
    assert (treadle.open("run").status, treadle.open("run").checkpoints) == ("stopped", [at])


@pytest.mark.parametrize("workers", [0, 1])
def test_an_iterable_can_end_a_program_that_it_started(workers):
    class Decoded(IterableDataset):
        def __iter__(self):
            decoder = subprocess.Popen(["sleep", "30"])
            yield table(8)
            decoder.terminate()
            assert decoder.wait() == -signal.SIGTERM

    assert train(False, DataLoader(Decoded(), None, num_workers=workers), steps=2)[2].status == "finished"
    assert not multiprocessing.active_children()


def test_the_users_own_handler_is_called_once_the_run_is_saved():
    found = []
    before = signal.signal(signal.SIGUSR1, lambda *_: found.append((treadle.open("run").checkpoints, is_held(lock))))
    lock = Path("run/.lock")
    try:
        with pytest.raises(SystemExit):
            train("run", hooks=signal_at(3))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert found == [([3], False)]


def test_orphaned_workers_do_not_hold_the_lock():
    process = forked(partial(train, "run", Rows(), workers=2, hooks=signal_at(3, number=signal.SIGKILL)))
    while process.exitcode is None:  # joining would wait for the orphans too
        time.sleep(0.01)
    try:
        assert train("run", Rows())[2].status == "finished"
    finally:
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [(lambda row: {}[f"row {row}"], KeyError, "row"), (lambda row: send(signal.SIGKILL), RuntimeError, "worker")],
)
def test_a_raising_or_dead_worker_is_an_error(fault, kind, words):
    with pytest.raises(kind, match=words):
        train("run", Rows(fault), workers=1)
    assert treadle.open("run").status == "failed"
    assert not multiprocessing.active_children()


def test_a_break_keeps_its_weights_and_continues_from_a_whole_step():
    def go(run, last):
        model = net()
        optimizer = torch.optim.AdamW(model.parameters())
        keywords = {"batch_size": 8, "steps": 9, "save": 4, "seed": 0, "log": 1, "device": "cpu"}
        with treadle.Loop(table(), state={"model": model, "optimizer": optimizer}, run=run, **keywords) as loop:
            for step in loop:
                step.log(step.update(optimizer, partial(loss, model)))
                if step.number == last:
                    break
        return model, optimizer, loop.run

    model, _, run = go("run", 7)
    torch.testing.assert_close(run.weights(), model.state_dict(), rtol=0, atol=0)
    assert (run.status, run.step, run.checkpoints, is_held(run.path / ".lock")) == ("stopped", 7, [4, 7], False)
    assert_identical(go("straight", 0), go("run", 0))
    assert run.checkpoints == [8, 9]


def test_an_error_keeps_its_traceback_and_every_setting_is_restored():
    model = nn.Sequential(net(), nn.BatchNorm1d(3)).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

    def settings():
        flags = (
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.deterministic,
            torch.get_num_threads(),
        )
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        modes = [part.training for part in model.modules()]
        return (
            flags,
            handlers,
            DataLoader._get_iterator,
            modes,
            optimizer.param_groups[0]["lr"],
            np.random.get_state()[1].tolist(),
            threading.active_count(),
        )

    before, modes = settings(), []
    hooks = [lambda step: modes.append(model.training), crash_at(5)]
    with pytest.raises(Crash) as caught:
        train("run", model=model, make_optimizer=lambda _: optimizer, schedule=treadle.Cosine(), save=2, hooks=hooks)
    assert caught.traceback[-1].name == "hook"
    assert settings() == before and all(modes)
    assert (treadle.open("run").status, treadle.open("run").error) == ("failed", "Crash: ")
    assert "Traceback" in Path("run/log.txt").read_text()


def test_parts_left_in_eval_mode_or_frozen_stay_so():
    model = net(noisy=True)
    model[1].eval()
    model[0].requires_grad_(False)
    train(False, model=model, valid=table(9), validate=2)
    assert model[1].num_batches_tracked == 0 and not model[1].training and model[2].training
    assert torch.equal(model[0].weight, net()[0].weight)


def test_runs_in_a_row_get_other_seeds_and_the_same_seed_repeats_them():
    def seeds():
        model = net()
        return [train(False, model=model, seed=None, steps=1)[2].settings["seed"] for _ in range(2)]

    assert seeds() == seeds() and len(set(seeds())) == 2


def test_a_loop_may_nest_and_may_run_in_a_thread():
    nested = train("run", hooks=lambda step: train(False, model=nn.Linear(4, 3), steps=2))
    results = []
    thread = threading.Thread(target=lambda: results.append(train("threaded")))
    thread.start()
    thread.join()
    assert_identical(nested, results[0])


def test_in_a_notebook_kernel():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])})

    def cell(code):
        said = []

        def listen(message):
            said.append(message["content"].get("text", ""))
            if "at five" in said[-1]:
                manager.interrupt_kernel()

        return client.execute_interactive(code, output_hook=listen, timeout=120)["content"], "".join(said)

    try:
        cell(
            "from harness import *\nimport time\nmodel = net()\n"
            "go = lambda hook: train('run', model=model, quiet=False, hooks=hook)"
        )
        wait = "while step.number == 5 and not signal.getsignal(2).number: time.sleep(0.01)"
        reply, first = cell(
            f"def pause(step):\n  step.number == 5 and print('at five', flush=True)\n  {wait}\ngo(pause)"
        )
        assert reply["ename"] == "KeyboardInterrupt"
        assert "accuracy" in cell("print(treadle.evaluate(model, loss, table()))")[1]
        reply, second = cell("assert_identical(go(()), train('straight', model=net()))")
        assert reply["status"] == "ok"
        assert [(first + second).count(line) for line in ("Starting", "Continuing", "Finished")] == [1, 1, 1]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert checkpoints.steps(Path("run")) == [5, 20]
