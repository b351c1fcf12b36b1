"""What people do with a report: by mouse, keyboard and touch, on wide, narrow and dark screens."""

import re
from itertools import pairwise
from pathlib import Path

import PIL.Image
import pytest
import torch
from playwright.sync_api import expect
from watch.browsing import browser, visit  # noqa: F401
from watch.toys import at, distance, train, written_run

import treadle
from treadle.cli import main
from treadle.recipes.cells.drawing import search_section
from treadle.recipes.cells.genotype import SEARCHED

# ruff: noqa: F811
expect.set_options(timeout=60_000)
PHONE = {"width": 390, "has_touch": True, "is_mobile": True}
LONG = "resnet50-imagenet-lr0.1-warmup5-cosine-mixup0.2-cutmix1.0-seed"


def hold_then_fall(progress):
    return min(1, 2 - 2 * progress)


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def x_range(chart):
    return chart.locator(".plot").evaluate("(plot) => plot.layout.xaxis.range")


def drawn(chart):
    """The color and dashes of each series, by name."""
    return chart.locator(".plot").evaluate(
        "(plot) => Object.fromEntries(plot.data.filter((t) => t.name).map((t) => [t.name, t.line.color + t.line.dash]))"
    )


@pytest.fixture
def one():
    """The loss falls from 1 to 0.1. Valid's accuracy is logged before train's, and its loss after."""
    rows = [
        {"step": 649_907 + n, "valid/accuracy": n / 20, "train/loss": 1 / n, "valid/loss": 1 / n + 0.01}
        | {"train/accuracy": n / 10, "train/lr": 0.0003}
        for n in range(1, 11)
    ]
    return treadle.report(written_run("run", rows))


@pytest.fixture
def many():
    """Run 5 is best at its second step, and run 13 at the end."""
    runs = []
    for n in range(14):
        losses = [3, 0.5 if n == 5 else 2, 1.5 - n / 100]
        rows = [{"step": step, "valid/loss": loss, "train/loss": loss + n} for step, loss in enumerate(losses, 1)]
        metrics = {"valid/loss": losses[-1]} | {f"valid/a_long_name_{k}": k for k in range(4)}
        runs.append(written_run(f"{LONG}{n}", rows, {"rate": n}, metrics=metrics))
    return treadle.report(*runs)


@pytest.fixture(scope="module")
def width_search(tmp_path_factory):
    run = tmp_path_factory.mktemp("search")
    flags = "--steps 1 --samples 2 --shared-epochs 1 --train-size 32 --valid-size 20 --calibration 16 --finalists 1"
    assert main(["widths", "search", *flags.split(), "--jobs", "0", "--ratios", "0.25", "1", "--run", str(run)]) == 0
    return treadle.open(run)


def test_axes_and_colors_say_what_the_numbers_are(visit, one):
    page = visit(one)
    loss = card(page, "loss")
    loss.get_by_label("log").check()
    expect(loss.locator(".ytick")).to_have_text(["0.1", "0.2", "0.5", "1"])
    assert "0.0003" in card(page, "lr").locator(".ytick").all_text_contents()
    assert "649,910" in loss.locator(".xtick").all_text_contents()
    loss.locator(".point").nth(9).hover(force=True)
    expect(loss.locator(".hovertext")).to_contain_text("step 649,917: 0.1")
    assert drawn(loss) == drawn(card(page, "accuracy")) and len(set(drawn(loss).values())) == 2

    page.emulate_media(color_scheme="dark")
    expect(loss.locator(".ygrid").first).to_have_css("stroke", "rgb(48, 53, 61)")
    expect(loss.locator(".ytick")).to_have_text(["0.1", "0.2", "0.5", "1"])


def test_a_data_set_keeps_its_color_and_name_in_charts_that_train_is_not_in(visit):
    rows = [
        {"step": n, "train/loss": 1 / n, "train/tokens": 1_234_567 * n}
        | {f"valid/{name}/{score}": n for name in ("day", "night") for score in ("loss", "iou")}
        for n in (1, 2)
    ]
    page = visit(treadle.report(written_run("run", rows)))
    loss, iou = card(page, "loss"), card(page, "iou")
    assert drawn(iou) == {name: drawn(loss)[name] for name in ("valid/day", "valid/night")}
    loss.get_by_role("button", name="valid/day").click()
    expect(iou.locator(".js-line")).to_have_count(1)
    card(page, "tokens").locator(".plot").press("End")
    expect(card(page, "tokens").locator("output")).to_have_text("train, step 2: 2,469,134")


def test_every_axis_of_a_phone_has_two_ticks_that_do_not_touch(visit):
    section = treadle.Section("Costs")
    for low, high in (0.3, 3.6), (1.2, 8.8), (5.5, 12), (20.5, 38):
        section.chart(lines={"a": ([low * 1e6, high * 1e6], [0, 1])})
    for chart in visit(section.write("page.html"), **PHONE).locator(".chart").all():
        boxes = [tick.bounding_box() for tick in chart.locator(".xtick").all()]
        assert len(boxes) > 1 and all(a["x"] + a["width"] < b["x"] for a, b in pairwise(boxes))


def test_settings_are_words(visit):
    config = {"loss": torch.nn.functional.gelu, "act": torch.nn.ReLU, "score": distance, "ones": torch.ones}
    config |= {"on": torch.device("cuda", 1), "sets": ["day", "night"], "sizes": [[1, 2], [3]], "tag": "<unk>"}
    page = visit(treadle.report(train(config=config, schedule=hold_then_fall, log=3)))
    shown = dict(zip(*(card(page, "Settings").locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert "; ".join(shown[name] for name in config) == (
        "gelu; ReLU; distance; ones; cuda:1; day, night; (1, 2), (3); <unk>"
    )
    assert (shown["schedule.optimizer"], shown["log"]) == ("the function hold_then_fall", "every 3 steps")


def test_the_mouse_zooms_goes_back_and_saves(visit, one):
    page = visit(one)
    loss = card(page, "loss")
    whole, box = x_range(loss), loss.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 100, steps=3)
    page.mouse.up()
    expect(loss.locator(".xtick")).to_have_text(["649,912", "649,913", "649,914"])
    page.wait_for_timeout(400)  # or the drag's click would count towards a double one
    page.mouse.dblclick(box["x"] + 50, box["y"] + 100)
    expect(loss.locator(".xtick").first).not_to_have_text("649,912")
    assert x_range(loss) == whole
    with page.expect_download() as saved:
        loss.get_by_label("Save as a picture").click()
    assert PIL.Image.open(saved.value.path()).size == (1000, 600)


def test_the_keyboard_reads_zooms_and_hides_with_one_stop_a_chart(visit, one):
    page = visit(one)
    loss, accuracy, keys = card(page, "loss"), card(page, "accuracy"), page.keyboard
    loss.locator(".plot").focus()
    whole = x_range(loss)
    for key, reading in [
        ("ArrowLeft", "train, step 649,917: 0.1"),
        ("ArrowLeft", "train, step 649,916: 0.111111"),
        ("Home", "train, step 649,908: 1"),
        ("ArrowDown", "valid, step 649,908: 1.01"),
    ]:
        keys.press(key)
        expect(loss.locator("output")).to_have_text(reading)
    keys.press("+")
    low, high = x_range(loss)
    assert low < 649_908 and high - low == pytest.approx((whole[1] - whole[0]) / 2)
    keys.press("End")
    assert x_range(loss)[0] < 649_917 < x_range(loss)[1]
    keys.press("0")
    assert x_range(loss) == whole
    keys.press("l")
    expect(loss.get_by_label("log")).to_be_checked()
    for key, lines in (("h", 1), ("a", 2)):
        keys.press(key)
        expect(accuracy.locator(".js-line")).to_have_count(lines)
    for title in ("accuracy", "lr"):
        keys.press("Tab")
        expect(card(page, title).locator(".plot")).to_be_focused()


def test_compared_runs_are_told_apart_hidden_everywhere_and_ranked(visit, many):
    page = visit(many)
    charts, legend = [card(page, "valid/loss"), card(page, "train/loss")], page.locator(".legend button")
    assert [name.strip() for name in legend.all_text_contents()] == [f"{LONG}{n}" for n in range(14)]
    assert drawn(charts[0]) == drawn(charts[1]) and len({look[:7] for look in drawn(charts[0]).values()}) == 14
    legend.nth(3).click()
    legend.nth(12).press("Enter")
    for chart in charts:
        expect(chart.locator(".js-line")).to_have_count(12)
        assert not {f"{LONG}3", f"{LONG}12"} & drawn(chart).keys()
    winner = card(page, "Results").locator("tr", has=page.get_by_label("the best"))
    assert winner.inner_text().split()[:4] == [f"{LONG}5", "0.5", "★", "2"]
    assert page.inner_text(".tiles").split("\n") == ["best valid/loss", "0.5", f"{LONG}5"]


def swipe(page, start, across, down):
    touch = page.context.new_cdp_session(page)
    for n, kind in enumerate(["touchStart", *["touchMove"] * 6]):
        point = {"x": start[0] + across * n / 6, "y": start[1] + down * n / 6}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_a_finger_reads_zooms_pans_and_scrolls_the_page(visit, one):
    page = visit(one, **PHONE)
    loss = card(page, "loss")
    whole, box = x_range(loss), loss.locator(".nsewdrag").bounding_box()
    tools, legend = (loss.locator(part).bounding_box() for part in (".tools", ".legend"))
    assert tools["y"] + tools["height"] <= legend["y"] and legend["y"] + legend["height"] <= box["y"]
    page.touchscreen.tap(box["x"] + box["width"] - 5, box["y"] + box["height"] - 2)
    expect(loss.locator("output")).to_have_text("train, step 649,917: 0.1")
    loss.get_by_label("Zoom in").tap()
    zoomed, middle = x_range(loss), (box["x"] + 100, box["y"] + 200)
    swipe(page, middle, 120, 0)
    page.wait_for_function("(low) => document.querySelector('.plot').layout.xaxis.range[0] < low", arg=zoomed[0])
    panned = x_range(loss)
    assert whole[0] < zoomed[0] and panned[1] - panned[0] == pytest.approx(zoomed[1] - zoomed[0])
    swipe(page, middle, 0, -180)
    page.wait_for_function("() => scrollY > 100")
    assert x_range(loss) == panned


def test_long_names_leave_a_phone_its_plots_and_stay_in_tables(visit, many):
    page = visit(many, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    box = card(page, "valid/loss").locator(".nsewdrag").bounding_box()
    assert box["width"] > 250 and box["height"] > 200
    results = card(page, "Results")
    before = results.locator("td").first.bounding_box()
    assert results.locator(".scroll").evaluate("(table) => (table.scrollLeft = 9999, table.scrollLeft)") > 200
    assert results.locator("td").first.bounding_box() == before and before["width"] < 195


def test_a_finger_scrolls_a_wide_heat_map_and_reads_its_last_cell(visit):
    section = treadle.Section("Wide").heatmap([[n / 7 for n in range(12)]], rows=["only"], columns="abcdefghijkl")
    page = visit(section.write("page.html"), **PHONE)
    box = page.locator(".nsewdrag").bounding_box()
    swipe(page, (340, box["y"] + box["height"] / 2), -300, 0)
    at_the_end = "(frame) => frame.scrollLeft > 0 && frame.scrollLeft + frame.clientWidth >= frame.scrollWidth - 1"
    page.wait_for_function(at_the_end, arg=page.locator(".frame").element_handle())
    box = page.locator(".nsewdrag").bounding_box()
    page.touchscreen.tap(box["x"] + box["width"] - 5, box["y"] + 5)
    expect(page.locator("output")).to_have_text("only, l: 1.57143")


def test_an_unfinished_driving_run_gives_no_total_of_some_densities(visit):
    pytest.importorskip("highway_env")
    from treadle.recipes.driving.pipeline import settings, summary
    from treadle.recipes.driving.sim.scoring import Score

    planned = settings.Pipeline(models=["straight", "expert"], looks=["seen"], densities=["empty", "dense"])
    driven = [("straight", "empty", 0), ("straight", "dense", 2), ("expert", "empty", 0)]
    (run := written_run("run", status="stopped")).joinpath("outputs").mkdir()
    scores = [Score(model, "seen", density, 4, *[1 - bad / 4] * 6, bad, 0, 0) for model, density, bad in driven]
    summary.write(run, planned, scores)
    page = visit(treadle.report(run))
    expect(page.get_by_text("Unfinished: 3 of 4 scores")).to_be_visible()
    _, total = card(page, "Over all densities").locator("tr").all_inner_texts()
    assert "straight" in total and "75%" in total


@pytest.mark.parametrize("width", [1300, 390])
def test_a_width_search_opens_with_the_found_widths_and_their_cost(visit, width_search, width):
    page, found = visit(treadle.report(width_search), width), width_search.metrics
    row = page.locator("main > :first-child tr").nth(1)
    for text in found["search/found"], f"{found['search/found_macs']:,.0f}":
        box = row.get_by_role("cell", name=re.compile(f"^{text.replace(',', ', ?')}$")).bounding_box()
        assert box["x"] + box["width"] <= width and box["y"] + box["height"] < 450
    assert not re.search(r"\d{6}", card(page, "Settings").inner_text())


@pytest.mark.parametrize("width", [1300, 390])
def test_a_cell_searchs_heat_map_has_every_label_and_its_winners(visit, width):
    alphas = torch.randn(2, 14, 8, generator=torch.Generator().manual_seed(0)) / 100
    alphas[0, 0, :2] = torch.tensor([0.06, 0.05])
    page = visit(search_section([], alphas).write("page.html"), width)
    heat = page.locator(".heatmap").first
    assert heat.locator(".xtick").all_text_contents() == list(SEARCHED) and heat.locator(".ytick").count() == 14
    for ticks, start, size in ((".xtick", "x", "width"), (".ytick", "y", "height")):
        boxes = sorted((tick.bounding_box() for tick in heat.locator(ticks).all()), key=lambda box: box[start])
        assert all(0 < a[size] <= b[start] - a[start] for a, b in pairwise(boxes))
    cells = [float(text) for text in heat.locator(".heatmap-label").all_text_contents()]
    assert sorted(cells) == pytest.approx(sorted(alphas[0].softmax(-1).flatten().tolist()), abs=5e-4)
    assert len(set(cells)) > 5
    assert heat.locator(".shapelayer path").count() == 14
    for _ in range(2):
        heat.locator(".plot").press("ArrowRight")
    expect(heat.locator("output")).to_have_text(re.compile(r"c\[k-2\] to node 0, max_pool_3x3: 0.1\d+ \(outlined\)"))


def test_a_test_score_names_its_weights_and_stands_at_their_step(visit):
    run = train(valid=at(0), best="max:valid/loss", log=1, notes={"test_weights": "best"})
    with (run.path / "history.jsonl").open("a") as history:
        history.write('{"step": 6, "test/loss": 7}\n')
    status = (run.path / "status.json").read_text().replace('"metrics": {', '"metrics": {"test/loss": 7,')
    (run.path / "status.json").write_text(status)
    page = visit(treadle.report(run))
    assert page.locator(".tiles .card").first.inner_text().split("\n") == ["test/loss", "7", "best weights, of step 2"]
    assert card(page, "loss").locator(".plot").evaluate("(plot) => plot.data.find((t) => t.name == 'test').x") == [2]


def test_an_animation_pauses_where_it_is_and_a_leading_section_links_to_a_stage(visit):
    frames = [PIL.Image.new("RGB", (8, 8), (40 * n, 0, 0)) for n in range(6)]
    frames[0].save("drive.gif", save_all=True, append_images=frames[1:], duration=[50, 50, 600, 50, 50, 50], loop=0)
    run = written_run("run", [{"step": 1, "loss": 1}, {"step": 2, "loss": 0}], metrics={"loss": 0})
    stage = treadle.report(written_run("run/stages/a #1"))
    section = treadle.Section("Road", order=-1).animation("drive.gif", alt="A car turns left")
    section.table([{"page": "stages/a #1/report.html"}, {"page": "../outside.html"}]).save(run)
    Path("outside.html").touch()
    page = visit(treadle.report(run, out="elsewhere/page.html"))
    assert page.locator("main > *").first.locator("h2").inner_text() == "Road"
    assert page.locator("td a").evaluate_all("(all) => all.map((a) => a.href)") == [stage.resolve().as_uri()]
    expect(page.get_by_alt_text("A car turns left")).to_be_visible()

    red = "document.querySelector('canvas').getContext('2d').getImageData(0, 0, 1, 1).data[0]"
    page.wait_for_function(f"() => {red} == 80 && !document.querySelector('figure button').click()")
    page.wait_for_timeout(900)
    assert page.evaluate(red) == 80
    page.get_by_role("button", name="Play").press("Space")
    page.wait_for_function(f"() => {red} != 80")
