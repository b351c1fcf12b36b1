import json
import math
import statistics
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs.launching import TINY
from jobs.tiny import train

import treadle
from treadle.cli import main
from treadle.jobs.folder import Record
from treadle.jobs.space import Choices, Range, parse_space
from treadle.jobs.sweep import Sweep, draws


def written(folder="sweep"):
    return {path.stem: json.loads(path.read_text())["settings"] for path in sorted(Path(folder).glob("*.json"))}


def write_only(*words):
    return main(["sweep", "sweep", "--script", TINY, *words, "--write-only"])


def test_values_read_as_people_write_them():
    words = ["a=1e-4,.5,2", "b=true,null,sgd,../data", 'c=[1,2],"x,y"', "d=2..6", "e=log:1e-4..0.1", "f=007"]
    assert parse_space(words) == {
        "a": Choices([0.0001, 0.5, 2]),
        "b": Choices([True, None, "sgd", "../data"]),
        "c": Choices([[1, 2], "x,y"]),
        "d": Range(2, 6, log=False),
        "e": Range(0.0001, 0.1, log=True),
        "f": Choices(["007"]),
    }


@given(st.lists(st.recursive(st.integers() | st.booleans() | st.text(), st.lists, max_leaves=4), min_size=1))
def test_any_json_values_can_be_choices(values):
    assert parse_space(["x=" + ",".join(map(json.dumps, values))]) == {"x": Choices(values)}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("lr", "NAME=VALUES"),
        ("", "name the settings"),
        ("a=1 --ray lr=1", "put --ray last"),
        ("lr=1 lr=2", "twice"),
        ("lr=1,,2", "cannot read"),
        ("lr=[1,2", "cannot read"),
        ("lr=3..1", "low to high"),
        ("lr=log:0..1", "above 0"),
        ("lr=0.1..0.2", "a grid cannot"),
        ("a=1..200 b=1..200", "limit"),
        ("a=1..99999999999999999999", "limit"),
        ("run=a,b", "leave out"),
        ("seed=1 --seeds 2", "not both"),
        ("lr=1 --method random", "--trials"),
        ("lr=1 --goal loss", "min:METRIC"),
        ("lr=1 --workers 0", "at least 1"),
    ],
)
def test_a_bad_sweep_writes_no_job(words, cause, capsys):
    assert write_only(*words.split()) == 2
    assert cause in capsys.readouterr().err
    assert not written()


def test_a_recipes_misspelt_value_is_found_before_any_job_is_written(capsys):
    assert main(["sweep", "sweep", "--recipe", "classify", "steps=1,2", "precision=fp32,fp23"]) == 2
    assert "fp23" in capsys.readouterr().err
    assert not written()


def test_a_wider_grid_keeps_the_jobs_it_had():
    assert write_only("lr=0.1,0.2", "depth=1..2") == 0
    before = written()
    assert [(each["lr"], each["depth"]) for each in before.values()] == [(0.1, 1), (0.1, 2), (0.2, 1), (0.2, 2)]
    assert write_only("depth=1..3", "lr=0.2,0.1") == 0
    assert written() == before | {"0005": {"depth": 3, "lr": 0.2}, "0006": {"depth": 3, "lr": 0.1}}


@given(st.integers(0, 1000), st.integers(1, 20))
def test_more_random_trials_keep_the_first(seed, count):
    space = parse_space(["lr=log:1e-4..1", "depth=2..6", "kind=a,b"])
    points = list(draws(space, seed, count + 5))
    assert points[:count] == list(draws(space, seed, count))
    assert all(1e-4 <= point["lr"] <= 1 and point["depth"] in range(2, 7) for point in points)


def test_draws_are_even_and_never_repeat():
    points = list(draws(parse_space(["lr=log:1e-4..1", "depth=1..4"]), 0, 2000))
    for shares in (Counter(math.floor(math.log10(p["lr"])) for p in points), Counter(p["depth"] for p in points)):
        assert len(shares) == 4 and all(430 < count < 570 for count in shares.values())
    assert sorted(point["x"] for point in draws(parse_space(["x=1..3"]), 0, 10)) == [1, 2, 3]


def test_a_sweep_ends_with_its_table(start):
    output = start("sweep", "sweep", "--script", TINY, "lr=0.001,0.1,1e30", "--seeds", 2, "--workers", 2).ends_with(1)
    losses = [train(f"reference-{seed}", 0.1, seed).metrics["valid/loss"] for seed in range(2)]
    best = output.partition("valid/loss\n")[2].splitlines()[0].split()
    assert best[:2] == ["0.1", "2"] and float(best[2]) == pytest.approx(statistics.mean(losses), rel=1e-4)
    assert "0005 (failed); 0006 (failed)" in output
    assert Path("sweep/0005.log").read_text().count("--- started") == 1


def test_an_optuna_sweep_extends_without_repeating_a_job(start):
    pytest.importorskip("optuna")
    words = ["sweep", "sweep", "--script", TINY, "lr=log:1e-3..0.1", "--method", "optuna", "--workers", 2]
    start(*words, "--trials", 2).ends_with(0)
    assert "3 of 3" in start(*words, "--trials", 3).ends_with(0)
    assert [len(path.read_text().split()) for path in Path("sweep").glob("*.steps")] == [8] * 3
    assert len(treadle.table("sweep").rows) == 3
    assert "has only" in start(*words, "--trials", 4, "--goal", "max:valid/accuracy").ends_with(2)


@pytest.mark.parametrize(("goal", "sign"), [("min:x", 1), ("max:x", -1)])
def test_optuna_closes_in_on_the_best_point(monkeypatch, goal, sign):
    optuna_sweep = pytest.importorskip("treadle.jobs.optuna_sweep", exc_type=ImportError)
    monkeypatch.setattr(optuna_sweep, "open_run", lambda path: written()[path.name])
    monkeypatch.setattr(optuna_sweep, "results", lambda settings: {"x": sign * abs(settings["x"] - 20)})
    sweep = Sweep(Path("sweep"), "classify", None, None, check=lambda job: None)
    source = optuna_sweep.OptunaSweep(sweep, parse_space(["x=0.0..100"]), 30, goal, seed=0)
    while source.grow():
        job = sweep.existing()[-1]
        job.run.mkdir()
        Record(job.digest, "finished").write(job)
    distances = [abs(settings["x"] - 20) for settings in written().values()]
    assert len(distances) == 30
    assert statistics.median(distances[15:]) < 12  # 30 for random points
