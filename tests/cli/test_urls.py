"""A URL is never taken for a local path. Runs at URLs are in tests/remote."""

import os
from pathlib import Path

import pytest
import torch

import treadle
from treadle.cli import main
from treadle.runs.files import local_path

URL = "memory://bucket/first"
CALLS = {
    "table": lambda place: treadle.table(place),
    "submit": lambda place: treadle.submit(place, "a", "classify", {}),
    "follow": lambda place: treadle.follow(place, None, None, []),
    "export": lambda place: treadle.export(torch.nn.Linear(1, 1), None, f"{place}.safetensors"),
    "section": lambda place: treadle.Section("a").save(place),
    "page": lambda place: treadle.Section("a").write(f"{place}.html"),
    "whole_file": lambda place: treadle.whole_file(place).__enter__(),
    "tensorboard": lambda place: treadle.TensorBoard(place),
}


@pytest.mark.parametrize("place", [URL, Path(URL), f"simplecache::{URL}"], ids=["text", "path", "chain"])
@pytest.mark.parametrize("call", CALLS)
def test_a_function_refuses_a_url(call, place):
    with pytest.raises(treadle.UsageError, match=r"memory://\.\.\. is a URL"):
        CALLS[call](place)
    assert not os.listdir()


@pytest.mark.parametrize(
    "words",
    [
        "widths search --run URL",
        "driving all --run URL",
        "classify --data URL",
        "classify --config URL",
        "report . --out URL.html",
        "validate URL",
        "jobs URL",
        "sweep URL --recipe classify seed=1,2",
        "table . --csv URL",
        "driving collect --out URL",
    ],
)
def test_a_command_refuses_a_url(words, capsys):
    assert main(words.replace("URL", URL).split()) == 2
    assert "memory://... is a URL" in capsys.readouterr().err
    assert not os.listdir()


@pytest.mark.parametrize("name", ["C:/runs/a", "runs/12:30", "lr:0.1/a", "std::vector", "/mnt/s3:/a"])
def test_other_colons_are_left_alone(name):
    assert local_path(name) == Path(name)
