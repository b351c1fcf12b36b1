"""`driving all`, with networks too small to drive and routes too few to rank them."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from driving.recorded import refusal

import treadle
from treadle.cli import main
from treadle.cli.commands import recipe_settings
from treadle.cli.config import read_config

pytest.importorskip("highway_env")

from treadle.recipes.driving.pipeline import stages, summary
from treadle.recipes.driving.pipeline.settings import Pipeline
from treadle.recipes.driving.sim.scoring import Score

ALL = (
    "driving all --models straight mimic untaught baseline --episodes 2 --teacher-steps 4 --steps 6 --save 2 "
    "--routes 3 --looks seen --densities empty --batch-size 4 --conv.channels 4 4 4 4 --oracle --device cpu --quiet"
)
NETWORKS = ("teacher", "mimic", "untaught", "baseline")


@pytest.fixture(scope="module")
def whole(tmp_path_factory, own_cache):
    run = tmp_path_factory.mktemp("all")
    assert main([*ALL.split(), "--run", str(run)]) == 0
    return run


def scores(run):
    return list(csv.DictReader(Path(run, "outputs/scores.csv").read_text().splitlines()))


def test_it_ends_in_scores_and_one_report(whole, capsys):
    rows = scores(whole)
    assert list(rows[0]) == ["model", "look", "density", "routes", "nocrash", "traffic_school"]
    assert [row["model"] for row in rows] == ["straight", "mimic", "untaught", "baseline"]
    assert list(rows[0].values())[1:] == ["seen", "empty", "3", str(1 / 3), str(1 / 3)]
    assert treadle.open(whole).metrics["test/mimic/seen/nocrash"] == float(rows[1]["nocrash"])
    (whole / "report.html").unlink()
    assert main(["report", str(whole)]) == main(["status", str(whole)]) == 0
    assert "finished" in capsys.readouterr().out
    page = (whole / "report.html").read_text()
    assert "33% (6%-79%)" in page and "data:image/gif" in page and "not CARLA figures" in page
    assert "With --oracle" in page and '<a href="stages/mimic/report.html">' in page


def test_a_total_waits_for_all_of_its_densities():
    settings = Pipeline(models=["straight", "expert"], looks=["seen"], densities=["empty", "dense"])
    driven = [("straight", "empty", 0), ("straight", "dense", 2), ("expert", "empty", 0)]
    found = [Score(model, "seen", density, 4, *[1 - bad / 4] * 6, bad, 0, 0) for model, density, bad in driven]
    Path("outputs").mkdir()
    summary.write(Path(), settings, found)
    (file,) = Path("outputs/sections").glob("on-the-road*")
    _, note, totals, _ = json.loads(file.read_text())["panels"]
    assert "3 of 4" in note["text"] and [(row[0], row[4][:3]) for row in totals["rows"]] == [("straight", "75%")]


def test_the_students_differ_in_nothing_but_their_net_and_loss(whole):
    teacher, *students = (treadle.open(whole / "stages" / name) for name in NETWORKS)
    assert (teacher.config["model"], teacher.step) == ("squeeze", 4)
    assert ["train/mimic" in run.metrics for run in students] == [True, False, False]
    settings = [run.notes["settings"] for run in students]
    differing = {name for own in settings for name in own if own[name] != settings[0][name]}
    assert differing == {"model", "teacher", "mimic_weight"}
    assert students[0].weights().keys() == students[1].weights().keys() != students[2].weights().keys()


def test_killed_stopped_and_moved_it_ends_the_same(whole, monkeypatch, capsys):
    with subprocess.Popen([sys.executable, "-m", "treadle", *ALL.split(), "--run", "first"]) as process:
        while not Path("first/data/episode_00000").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert "noise was 0.5 and is now 0.1" in refusal(capsys, "resume first --noise 0.1")

    def interrupt_once(module, name, call):
        original, calls = getattr(module, name), iter(range(1, 1000))

        def interrupted(*arguments):
            if next(calls) == call:
                os.kill(os.getpid(), signal.SIGINT)
            return original(*arguments)

        monkeypatch.setattr(module, name, interrupted)

    interrupt_once(stages.training, "losses", 7)
    interrupt_once(stages, "attempts", 2)
    assert main(["resume", "first"]) == 130
    assert treadle.open("first").status == "stopped" and 0 < treadle.open("first/stages/mimic").step < 6
    shutil.move("first", "moved")
    for name in ("data", "stages/teacher"):
        shutil.move(f"moved/{name}", "aside")
        assert f"{name} is gone" in refusal(capsys, "resume moved")
        shutil.move("aside", f"moved/{name}")
    assert main(["resume", "moved"]) == 130 and len(scores("moved")) == 2
    assert main([*ALL.split(), "--run", "moved"]) == 0
    assert scores("moved") == scores(whole)
    for name in NETWORKS:
        ours, theirs = (treadle.open(Path(run, "stages", name)).weights() for run in ("moved", whole))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_finished_run_does_nothing_again_and_refuses_changes(whole, monkeypatch, capsys):
    monkeypatch.setattr(stages, "attempts", None)
    before = scores(whole)
    (whole / "outputs/scores.csv").unlink()
    assert main(["resume", str(whole), "--quiet", "false"]) == 0
    assert "33% (6%-79%)" in capsys.readouterr().out
    for flags, cause in {"--steps 9": "steps was 6", "--routes 6": "routes was 3", "--models mimic": "models"}.items():
        message = refusal(capsys, f"resume {whole} {flags}")
        assert cause in message and "allow" not in message
    assert "stages/mimic" in refusal(capsys, f"driving drive {whole}")
    assert scores(whole) == before and treadle.open(whole).status == "finished"


@pytest.mark.parametrize("how", ["resume", "the same command"])
def test_a_run_that_was_stored_before_the_defaults_left_the_paper_keeps_its_method(monkeypatch, how):
    later = ("lapses", "random_looks", "random_speeds", "traffic", "every", "rows", "map_weight", "withhold")
    saved = Pipeline.saved
    flags = ALL.replace("straight mimic untaught baseline", "baseline").replace("--episodes 2", "--episodes 1").split()
    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "saved", lambda self: {k: v for k, v in saved(self).items() if k not in later})
        patch.setattr(stages.collecting, "collect", lambda *arguments: Path("absent").read_text())
        assert main([*flags, "--run", "run", "--jitter", "0.5", "--split", "null"]) != 0
    assert recipe_settings("driving all", {}).rows == 60 and read_config(Pipeline, Path("run"))["rows"] == 88
    assert main(["resume", "run"] if how == "resume" else [*flags, "--run", "run"]) == 0
    recorded = json.loads(Path("run/data/metadata.json").read_text())["treadle"]
    assert (recorded["every"], recorded["lapses"], recorded["random_looks"], recorded["random_speeds"]) == (1, 0, 0, 0)
    assert treadle.open("run/stages/baseline").notes["settings"]["rows"] == 88


def test_own_episodes_are_not_collected_again_and_a_student_drives_with_its_last_weights(whole, monkeypatch):
    loaded, load = set(), treadle.Run.load
    monkeypatch.setattr(stages.training, "write_predictions", lambda *arguments: None)
    monkeypatch.setattr(
        treadle.Run, "load", lambda run, model, which, raw: (loaded.add(which), load(run, model, which, raw=raw))
    )
    flags = ALL.replace("straight mimic untaught baseline", "baseline").split()
    assert main([*flags, "--data", str(whole / "data"), "--run", "run"]) == 0
    assert not Path("run/data").exists() and os.listdir("run/stages") == ["baseline"]
    assert scores("run") == scores(whole)[-1:] and loaded == {"last"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--routes 10", "multiple of 3"),
        ("--episodes 0", "--episodes must be"),
        ("--mimic-weight 0", "--models untaught"),
        ("--intention-size 7", "the teacher's"),
        ("--pretrained imagenet", "needs --trunk"),
        ("--conv.strides 9 9 9 9", "leave nothing"),
        ("--data nowhere", "no folder nowhere"),
        ("--valid nowhere", "no folder nowhere"),
        ("--model mimic", "does not take"),
        ("--ranks 2", "does not take"),
    ],
)
def test_a_mistake_is_named_before_any_stage(flags, cause, capsys):
    assert cause in refusal(capsys, f"driving all {flags}")
    assert not list(Path().iterdir())


def test_a_restart_keeps_the_earlier_run_whole(whole, capsys):
    shutil.copytree(whole, "run")
    words = [*ALL.split(), "--run", "run", "--models", "straight", "--seed", "1"]
    words = words[:2] + words[7:]  # no networks
    assert main(words) == 2 and "Use --restart" in capsys.readouterr().err
    assert main([*words, "--restart"]) == main(words) == 0
    assert [row["model"] for row in scores("run")] == ["straight"] and scores("run/earlier/1") == scores(whole)
    assert os.listdir("run/earlier") == ["1"] and not Path("run/stages").exists()
