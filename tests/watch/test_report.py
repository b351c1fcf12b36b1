import json
import math
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from watch.toys import Crash, at, column, counter, crash_at, distance, train, written_run

import treadle
from treadle.cli import main
from treadle.display import columns
from treadle.display.curves import Curve
from treadle.display.graphs import layout


def charts(page):
    found = re.findall(r'<script type="application/json">(.*?)</script>', Path(page).read_text())
    return {panel["title"]: panel for panel in map(json.loads, found)}


def body(page):
    """The page's own part, without the scripts at its end."""
    return Path(page).read_text().partition("<footer>")[0]


def lines(chart):
    return {series["name"]: dict(zip(series["x"], series["y"], strict=True)) for series in chart["series"]}


def test_a_quantity_has_one_chart_for_all_its_data_sets():
    run = train(valid=treadle.Sets(day=at(0), night=at(1)), log=1, keep="all", best="min:valid/day/loss")
    treadle.follow(run, counter(), distance, at(4), batch_size=2, name="far")
    page = treadle.report(run)
    assert page == run.path / "report.html"
    assert lines(charts(page)["loss"]) == {
        "train": column(run, "train/loss"),
        "valid/day": {2: -2, 4: -4, 6: -6},
        "valid/night": {2: -2, 4: -4, 6: -6},
        "validator/far": {2: 2, 4: 0, 6: 2},
    }
    assert "last, best valid/day/loss" in body(page)
    assert "best validator/far/loss" in body(page)


def test_several_runs_are_overlaid_with_the_settings_that_differ(capsys):
    for name, rate in (("one/run", 0.125), ("two/run", 0.375)):
        written_run(name, [{"step": 1, "loss": rate}, {"step": 2, "loss": 0}], {"rate": rate, "depth": 7})
    assert main(["report", ".", "one/run"]) == 0
    assert capsys.readouterr().out == "comparison.html\n"
    assert lines(charts("comparison.html")["loss"]) == {"one/run": {1: 0.125, 2: 0}, "two/run": {1: 0.375, 2: 0}}
    differing = re.search("Settings that differ.*?</table>", body("comparison.html"), re.DOTALL)[0]
    assert re.sub("<.*?>", " ", differing).split()[3:] == ["run", "rate", "one/run", "0.125", "two/run", "0.375"]
    assert "Over seeds" not in body("comparison.html")


def test_compared_vectors_have_a_chart_for_each_element():
    runs = [written_run(str(n), [{"step": 1, "v": [n, 0]}, {"step": 2, "v": [n, 5 * n]}]) for n in (1, 2)]
    assert lines(charts(treadle.report(*runs))["v[1]"]) == {"1": {1: 0, 2: 5}, "2": {1: 0, 2: 10}}


def test_runs_that_differ_only_in_their_seed_are_averaged():
    for seed, loss in enumerate([1, 2, 6]):
        rows = [{"step": 1, "valid/loss": loss}]
        written_run(f"a{seed}", rows, {"rate": 1, "seed": seed}, metrics={"valid/loss": loss})
    written_run("b0", config={"rate": 2, "seed": 0}, metrics={"valid/loss": 5})
    written_run("b1", config={"rate": 2, "seed": 1}, metrics={"valid/loss": 99}, status="stopped")
    assert main(["report", "."]) == 0
    section = re.search("standard deviation(.*?)</section>", body("comparison.html"), re.DOTALL)[1]
    words = " ".join(re.sub("<.*?>", " ", section).split())
    assert words == "rate runs valid/loss 1 3 3 ± 2.6 ★ 2 1 5 Not finished, so not counted b1 stopped"


@pytest.mark.parametrize(
    ("names", "winner"),
    [
        (["train/loss", "valid/f1"], "best valid/f1 4 b"),
        (["valid/perplexity"], "best valid/perplexity 1 a"),
        (["train/loss", "valid/odd"], "best train/loss 1 a"),
    ],
)
def test_runs_with_no_rule_are_ranked_by_the_usual_scores(names, winner):
    for run, values in {"a": [1, 3], "b": [4, 2]}.items():
        written_run(run, [{"step": step} | dict.fromkeys(names, value) for step, value in enumerate(values)])
    tiles = re.search('class="tiles">(.*?)<section', body(treadle.report("a", "b")), re.DOTALL)[1]
    assert re.sub("<.*?>", " ", tiles.replace("<wbr>", "")).split() == winner.split()


@given(st.integers(0, 1000), st.integers(1, 3000), st.integers(8, 200), st.booleans())
def test_thinning_keeps_true_points_the_ends_and_the_extremes(seed, length, most, gaps):
    values = np.random.default_rng(seed).standard_cauchy(length)
    if gaps and length > 2:
        values[length // 2] = math.nan
    thin = Curve(np.arange(length), values).thinned(most)
    assert len(thin.steps) <= most
    assert np.array_equal(thin.values, values[thin.steps], equal_nan=True)
    assert {0, length - 1, np.nanargmax(values), np.nanargmin(values), *np.flatnonzero(np.isnan(values))} <= set(
        thin.steps
    )


CELLS = st.none() | st.floats() | st.integers(-9, 9) | st.booleans() | st.just("1.5")


@given(st.lists(st.dictionaries(st.sampled_from("abc"), CELLS), max_size=20), st.integers(1, 30))
def test_columns_hold_each_rows_numbers_in_order(rows, block):
    rows = [row | {"step": 100 - n // 2} for n, row in enumerate(rows)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(columns, "BLOCK", block)
        logged = columns.read(columns.parse(json.dumps(row).encode()) for row in rows)
    for name in "abc":
        cells = [(row["step"], row[name]) for row in rows if name in row]
        numbers = [(step, v) for step, v in cells if isinstance(v, int | float) and math.isfinite(v)]
        points = [point for line in logged.numbers.get(name, []) for point in zip(line.steps, line.values, strict=True)]
        assert [point for point in points if not math.isnan(point[1])] == numbers
        assert (name in logged.texts) == any(value == "1.5" for _, value in cells)


def test_settings_are_in_words_and_functions_that_differ_are_told_apart():
    when = {"save": treadle.At(2, 4) | treadle.Every(epochs=1, minutes=5), "log": 3, "config": {"net": repr(object())}}
    train("a", schedule=lambda progress: 1.0, **when)
    train("b", schedule=lambda progress: 0.5, **when)
    train("c", schedule=treadle.Linear(warmup=2), **when)
    for page in (treadle.report("a"), treadle.report("a", "b", "c")):
        words = re.sub("<.*?>", "", body(page).partition("<main>")[2])
        assert "at step 2, 4 or every epoch or every 5 minutes" in words and "every 3 steps" in words
        assert not re.search(r"code python|Every\(|0x[0-9a-f]", words)
    differing = re.search("Settings that differ.*?</table>", body(page), re.DOTALL)[0]
    cells = [re.sub("<.*?>", "", cell) for cell in re.findall("<td.*?>(.*?)</td>", differing)][1::2]
    assert len(set(cells)) == 3 and cells[2] == "Linear: warmup 2, floor 0.0"


def test_a_long_history_of_many_names_stays_small_and_keeps_its_spikes():
    values = np.random.default_rng(0).random((10_000, 60))
    values[[1234, 7001], 5], values[4321, 5] = 50, -50
    rows = [
        {"step": step, **{f"v{n}": value for n, value in enumerate(row)}} for step, row in enumerate(values.tolist())
    ]
    page = treadle.report(written_run("run", rows))
    (line,) = lines(charts(page)["v5"]).values()
    assert len(line) < 2500
    assert (line[1234], line[7001], line[4321]) == (50, 50, -50)
    assert page.stat().st_size < 10e6


def test_odd_and_damaged_content_is_shown_or_passed_over():
    PIL.Image.new("RGB", (4, 4)).save("private.png")
    first = {"step": 1, "gap": None, "mixed": "text", "ragged": [1], "cube": [[[1]]], "square": [[1, 2], [3, 4]]}
    images = {"outside": {"image": "../private.png"}, "lost": {"image": "absent.png"}, "wrong": {"image": "run.json"}}
    run = written_run("run", [first | images, {"step": 2, "gap": 1, "mixed": 2, "ragged": [1, 2]}])
    with (run / "history.jsonl").open("a") as history:
        history.write('{"step": 3, "ga')
    treadle.Section("Broken").text("x").save(run)
    next((run / "outputs/sections").iterdir()).write_text("[]")
    page = treadle.report(run)
    assert lines(charts(page)["gap"]) == {"gap": {1: None, 2: 1}}
    assert charts(page)["square, step 1"]["values"] == [[1, 2], [3, 4]]
    assert body(page).count("No image could be read") == 3
    assert "is damaged" in body(page)
    assert "shape (1, 1, 1)" in body(page)


def test_a_failed_run_shows_its_error_but_no_uncommitted_code():
    with pytest.raises(Crash):
        train(hooks=[crash_at(1)])
    record = json.loads(Path("run/run.json").read_text())
    record["provenance"]["git"] = {"commit": "abc123", "diff": "+password"}
    Path("run/run.json").write_text(json.dumps(record))
    text = body(treadle.report("run"))
    assert "Crash: at step 1" in text
    assert "abc123 with uncommitted changes" in text
    assert "password" not in text


def test_a_run_with_no_folder(tmp_path):
    run = train(False, log=1)
    treadle.Section("Nowhere").text("x").save(run)
    assert treadle.report(run) is None
    assert not list(tmp_path.iterdir())
    assert lines(charts(treadle.report(run, out="out/page.html"))["loss"]) == {"train": column(run, "train/loss")}


def test_a_run_shows_itself_in_a_notebook():
    html = train("<b>run", valid=at(0))._repr_html_()
    assert "&lt;b&gt;run" in html
    assert "-6 at step 6" in html
    assert 'points="0.0,0.0 80.0,14.0 160.0,28.0"' in html
    assert "<script" not in html


def test_sections_replace_their_namesakes_and_keep_their_order():
    run = written_run("run")
    for title, order, text in [("B", 0, "stale"), ("A", 1, "third"), ("B", 0, "first"), ("b", 0, "second")]:
        treadle.Section(title, order=order).text(text).save(run)
    assert re.findall('class="prose">(.*?)<', body(treadle.report(run))) == ["first", "second", "third"]


def test_a_section_alone_is_a_small_page():
    page = treadle.Section("Cell").graph([("in", "out", "conv")]).write("cell.html")
    assert re.findall("<text .*?>(.*?)<", page.read_text()) == ["in", "out", "conv"]
    assert page.stat().st_size < 20_000


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 4)), min_size=1, max_size=15))
def test_a_graphs_edges_run_rightwards_and_its_boxes_do_not_overlap(links):
    edges = [(str(source), str(source + reach), "label") for source, reach in links]
    drawn = layout(edges)
    nodes = {node["text"]: node for node in drawn["nodes"]}
    assert all(nodes[source]["x"] + nodes[source]["width"] < nodes[target]["x"] for source, target, _ in edges)
    boxes = drawn["nodes"] + drawn["labels"]
    assert len({(box["x"], box["y"]) for box in boxes}) == len(nodes) + len(edges)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: treadle.report(), "1 to 100 runs"),
        (lambda: treadle.report("absent"), "not a run"),
        (lambda: treadle.report("run", "./run"), "twice"),
        (lambda: treadle.report("run", out="run/history.jsonl"), r"\.html"),
        (lambda: treadle.Section("").heatmap([[1], [1, 2]]), "equal length"),
        (lambda: treadle.Section("").heatmap([[1]], rows="ab"), "1 row labels"),
        (lambda: treadle.Section("").heatmap([[1]], marks=[(0, 1)]), "1 by 1"),
        (lambda: treadle.Section("").chart(lines={"a": ([1], [1, 2])}), "one length"),
        (lambda: treadle.Section("").images([np.zeros((2, 2, 2))]), "channels"),
        (lambda: treadle.Section("").graph(["ab", "ba"]), "cycle"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    written_run("run")
    with pytest.raises(treadle.UsageError, match=cause):
        mistake()


@given(st.text(st.sampled_from([*'\\ud80\ud800\udcff😀é"'])))
def test_no_text_costs_the_report_a_row(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert columns.parse(json.dumps({"text": text}).encode()) == {"text": expected}
