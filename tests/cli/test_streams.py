"""Whatever stdout and stderr are, work goes on."""

import io
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import treadle
from treadle.cli import main

FULL, NO_SPACE = "/dev/full", "[Errno 28] No space left on device"
needs_full_disk = pytest.mark.skipif(not os.path.exists(FULL), reason=f"needs {FULL}")


def train(**keywords):
    model = torch.nn.Linear(2, 1)
    data, optimizer = torch.ones(4, 2), torch.optim.SGD(model.parameters(), 0.1)

    def loss(model, x):
        return {"loss": model(x).square(), "größe": x.sum(1)}

    keywords |= {"optimizer": optimizer, "batch_size": 4, "steps": 3, "log": 1, "run": "läuft", "valid": data}
    return treadle.fit(model, loss, data, **keywords)


class OnlyWrites:
    text = ""

    def write(self, text):
        self.text += text


class Tee:
    def __init__(self, file):
        self.write, self.flush = file.write, file.flush


def closed():
    stream = io.StringIO()
    stream.close()
    return stream


def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "w")


def ascii_file():
    return io.TextIOWrapper(io.BytesIO(), "ascii")


@pytest.mark.parametrize("make", [lambda: None, closed, broken_pipe, io.BytesIO, OnlyWrites, ascii_file])
def test_a_run_finishes_on_any_stream(monkeypatch, make):
    monkeypatch.setattr(sys, "stdout", make())
    monkeypatch.setattr(sys, "stderr", make())
    assert train().status == "finished"
    assert "größe" in Path("läuft/log.txt").read_text("utf-8")
    assert main(["report", "läuft"]) == 0
    assert main(["report", "absent"]) == 2


def test_what_an_encoding_lacks_is_spelt_out(monkeypatch):
    file = ascii_file()
    monkeypatch.setattr(sys, "stdout", Tee(file))
    train()
    assert rb"gr\xf6\xdfe" in file.buffer.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_terminal_may_hang_up_under_the_progress_bar(monkeypatch, encoding):
    other_end, descriptor = pty.openpty()
    shown = []

    def hang_up(step):
        if step.number == 2:
            shown.append(os.read(other_end, 65536))
            os.close(other_end)

    monkeypatch.setenv("TERM", "xterm")
    with open(descriptor, "w", encoding=encoding) as terminal:  # closing it fails if text is left in its buffer
        monkeypatch.setattr(sys, "stdout", terminal)
        assert train(hooks=[hang_up]).status == "finished"
        assert sys.stdout is terminal
    assert b"\x1b[" in shown[0]


@needs_full_disk
def test_a_full_disk_keeps_no_text_that_would_fail_at_exit(monkeypatch):
    with open(FULL, "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert train().status == "finished"
        with pytest.raises(OSError):  # it is still the same file
            os.write(full.fileno(), b"x")


@needs_full_disk
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (f"--help >{FULL}", 0, ""),
        ("status . >&- 2>&-", 0, ""),
        (f"status absent 2>{FULL}", 2, ""),
        (
            f"status . --watch >{FULL}",
            1,
            f"treadle: the output could not be written: {NO_SPACE}",
        ),
    ],
)
def test_only_a_lost_result_changes_the_exit_status(words, status, message):
    done = subprocess.run(["sh", "-c", f'exec "$0" -m treadle {words}', sys.executable], capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (status, message)


def test_a_reader_that_leaves_ends_a_watch_quietly(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdout", broken_pipe())
    assert main(["status", ".", "--watch"]) == 141
    assert capsys.readouterr().err == ""
