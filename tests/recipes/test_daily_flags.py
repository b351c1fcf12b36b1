"""--restart, --fork and --dry-run in each recipe."""

import os
import shlex
from pathlib import Path

import pytest
import torch
from harness import untimed
from stored import programs
from stored.folders import unpack

import treadle
from treadle.cli import main

SMALL = "--valid-size 16 --batch-size 8 --train-size 16 --epochs 2"
WIDTHS = f"--blocks 1 --ratios 0.5 1 --calibration 8 {SMALL}"
SEARCH = f"widths search {WIDTHS} --shared-epochs 1 --samples 2 --jobs 1 --search-batch 8 --finalists 2"
RECIPES = [
    "classify --width 4 --valid-size 16 --batch-size 16 --steps 4",
    "sequence train --data text.txt --widths 8 --io-sizes 8 --boundaries 8 --batch-size 4 --steps 4",
    f"cells train --channels 2 --layers 3 {SMALL}",
    f"cells search --channels 2 --layers 3 --nodes 1 {SMALL} --train-size 32 --finalists 2",
    f"widths train {WIDTHS}",
]


def command(words):
    return main(shlex.split(f"{words} --device cpu --precision fp32 --compile false --quiet"))


@pytest.mark.parametrize("words", RECIPES, ids=lambda words: words.partition(" --")[0])
def test_a_fork_takes_its_parents_settings_and_ends_like_it(words):
    Path("text.txt").write_text("".join(f"{number * number} " for number in range(300)))
    assert command(f"{words} --run a --dry-run") == 0 and os.listdir() == ["text.txt"]
    assert command(f"{words} --run a --save 2 --keep all") == 0
    fork = f"{words.partition(' --')[0]} --fork a/checkpoints/step-000000002 --run b"
    assert command(fork) == 0
    parent, child = treadle.open("a"), treadle.open("b")
    torch.testing.assert_close(child.weights(), parent.weights(), rtol=0, atol=0)
    assert untimed(child) == untimed(parent) and child.parent["changes"] == {}
    Path("a").rename("moved")
    assert command(fork) == 0


def test_a_refusal_offers_three_flags_that_work(capsys):
    assert command(f"{RECIPES[0]} --run a") == 0
    assert command("resume a --steps 6 --rate 0.01") == 2
    assert "--restart" in (said := capsys.readouterr().err) and "--fork '" in said and "--allow " in said
    assert command("classify --fork a --run b --steps 6 --rate 0.01") == 0
    assert treadle.open("b").parent["changes"]["config.rate"][1] == 0.01
    assert command("resume a --steps 6 --rate 0.01 --restart") == command("resume a") == 0
    assert os.listdir("a/earlier") == ["1"] and treadle.open("a/earlier/1").step == 4


def test_commands_with_several_stages(capsys):
    assert command(f"{SEARCH} --run a --dry-run") == 0 and os.listdir() == []
    assert command(f"{SEARCH} --run a --restart") == command(f"{SEARCH} --run a") == 0
    assert command(f"{SEARCH} --run a --restart --epochs 1") == 0
    assert [path.parent for path in Path("a").rglob("earlier")] == [Path("a")]
    assert treadle.open("a/earlier/1/shared").status == treadle.open("a/shared").status == "finished"
    for words in ("widths search --fork a", "driving all --fork missing", "driving all --dry-run"):
        assert command(f"{words} --run b") == 2
        assert "fork" in capsys.readouterr().err and not Path("b").exists()


@pytest.mark.parametrize("name", ["format_1", "fp16", "stateful_stream", "torch_scheduler", "driving"])
def test_a_fork_of_a_stored_run_ends_as_that_run_does(name, monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_DATA", str(tmp_path / "cache"))
    unpack(name)
    programs.PROGRAMS[name](first=False)
    Path("run").rename("continued")
    unpack(name)
    Path("run").rename("parent")
    enter = treadle.Loop.__init__
    monkeypatch.setattr(treadle.Loop, "__init__", lambda *given, **more: enter(*given, **more, fork="parent"))
    programs.PROGRAMS[name](first=False)
    fork, continued = treadle.open("run"), treadle.open("continued")
    torch.testing.assert_close(fork.weights(), continued.weights(), rtol=0, atol=0)
    assert untimed(fork) == untimed(continued) and fork.parent["changes"] == {}
