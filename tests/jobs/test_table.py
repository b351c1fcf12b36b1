import csv
import io
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.catalog.table import Row, Summary, Table
from treadle.cli import main


def scored(run, score, seed=0, lr=0.1, stop=False, outputs=1, **config):
    model = torch.nn.Linear(1, outputs)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=lr)}
    data = torch.randn(4 + config.get("fold", 0), 1)
    with treadle.Loop(data, state=state, batch_size=2, steps=1, seed=seed, run=run, config=config, quiet=True) as loop:
        for _ in loop:
            if stop:
                break
        else:
            loop.record({"test/score": score})
    return loop.run


def test_seeds_share_a_row_and_unfinished_runs_are_named():
    scores = {"small": [0.5, 0.75, 0.25], "large": [0.875]}
    for size, values in scores.items():
        for seed, score in enumerate(values):
            scored(f"runs/{size}/{seed}", score, seed, size=size)
    scored("runs/large/1", 0.0, 1, stop=True, size="large")
    table = treadle.table("runs", sort="min:test/score")
    assert (table.by, table.metrics) == (["size"], ["test/score"])
    small, large = table.rows
    assert small.metrics["test/score"] == pytest.approx((0.5, np.std(scores["small"], ddof=1), 3))
    assert large.metrics["test/score"] == (0.875, None, 1)
    assert table.unfinished == {"large/1": "stopped"}
    assert "0.5 ± 0.25" in str(table) and "large/1 (stopped)" in str(table)
    assert treadle.table("runs", sort="max:test/score").rows == [large, small]
    assert [len(row.runs) for row in treadle.table(["runs", "runs/small/0"], by="seed").rows] == [2, 1, 1]


def test_folds_share_a_row_but_learning_rates_do_not():
    runs = [scored(f"{lr}-{fold}", fold, lr=lr, fold=fold) for lr in (0.2, 0.1) for fold in (0, 1)]
    for table in (treadle.table(runs), treadle.table(runs, by="lr")):
        assert [(*row.settings.values(), row.metrics["test/score"].mean) for row in table.rows] == [
            (0.1, 0.5),
            (0.2, 0.5),
        ]


def test_different_models_are_not_averaged_and_get_one_column():
    table = treadle.table(
        [scored(f"{seed}-{outputs}", 0, seed, outputs=outputs) for seed in (0, 1) for outputs in (1, 2)]
    )
    assert (len(table.by), [len(row.runs) for row in table.rows]) == (1, [2, 2])


def test_jobs_that_never_started_and_damaged_runs_are_named():
    treadle.submit("jobs", "waiting", "classify", {"lr": 1})
    scored(treadle.submit("jobs", "done", "classify", {"lr": 1.0}), 3)
    shutil.copytree("jobs/done", treadle.submit("jobs", "torn", "classify", {"lr": 1}))
    Path("jobs/torn/run.json").write_text("{")
    Path("jobs/results.json").write_text("[]")
    Path("jobs/done.log").touch()
    for places in ("jobs", list(Path("jobs").glob("[!.]*"))):
        (row,) = treadle.table(places).rows
        assert (row.runs, row.unfinished) == (["done"], {"torn": "unreadable", "waiting": "not started"})


def test_a_wrong_name_lists_the_right_ones():
    scored("run", 1, width=3)
    for keywords, words in [({"by": "widht"}, "width"), ({"metrics": "x"}, "test/score"), ({"sort": "x"}, "min:")]:
        with pytest.raises(treadle.UsageError, match=words):
            treadle.table("run", **keywords)
    with pytest.raises(treadle.UsageError, match="no runs"):
        treadle.table(["run", "absent"])


def test_a_result_that_is_not_finite_spoils_the_mean():
    assert math.isnan(Summary.of([1.0, math.nan]).mean)


def test_the_command_writes_numbers_as_numbers_and_text_as_text():
    scored("runs/a", -1 / 3, name="=1+1", shift=-2)
    scored("runs/b", 2, name="007", shift=1)
    assert main(["table", "runs", "--csv", "out.csv"]) == 0
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert [(row["name"], row["shift"], row["test/score mean"]) for row in rows] == [
        ("007", 1, 2),
        ("'=1+1", -2, -1 / 3),
    ]


@given(st.text("=+-@<>&\"',;\t\r\n\x1b a1é"))
def test_any_text_stays_text(text):
    table = Table([text], [], [Row({text: text}, unfinished={text: "failed"})])
    header, line = csv.reader(io.StringIO(table.csv(), newline=""))
    assert line[0] in (text, f"'{text}")
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in header + line)
    assert "\x1b" not in str(table) and str(table).count("\n") == 2
    assert table._repr_html_().count("<") == 16
