"""Reports in headless Chromium, with no network. tests/libraries/test_report_pages.py has the rest."""

import torch
from watch.browsing import browser, visit  # noqa: F401

import treadle

# ruff: noqa: F811
MARKUP = "</script><b>[red]&amp;%{y}"
RUN_NAME = "<b>[red]"  # a folder's name has no slash, but a path such as "a</script>" does


def full_run(path, rate):
    with treadle.Loop(None, state={}, steps=20, log=1, run=path, config={MARKUP: rate}, quiet=True) as loop:
        for step in loop:
            step.log({"loss": rate / step.number, MARKUP: step.number})
            if step.number % 10 == 0:
                step.log({"picture": treadle.Image(torch.rand(3, 8, 8)), "sample": MARKUP})
    section = treadle.Section(MARKUP).text(MARKUP).table([{MARKUP: MARKUP}]).graph([(MARKUP, "end", MARKUP)])
    section.heatmap([[5, 1], [0, 7]], rows=[MARKUP, "cat"], columns=["dog", "cat"], x=MARKUP)
    section.chart(points={MARKUP: ([1, 2], [3, 4], [MARKUP, "other"])}).images([torch.rand(8, 8)], [MARKUP])
    section.save(loop.run)
    return loop.run


def test_one_run_draws_zooms_and_keeps_markup_as_text(visit):
    page = visit(treadle.report(full_run(RUN_NAME, 1)), 1300)
    assert page.title() == page.inner_text("h1") == RUN_NAME
    for place in ("h2", "h3", "dt", "th", "td", "pre", "figcaption", ".graph text", ".ytick", ".xtitle", ".legend"):
        assert MARKUP in map(str.strip, page.locator(place).all_text_contents()), place
    assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [8, 8, 8]

    loss = page.locator(".plot").first
    assert loss.locator(".point").count() == 20
    box = loss.bounding_box()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 100, steps=3)
    page.mouse.up()
    low, high = loss.evaluate("(plot) => plot.layout.xaxis.range")
    assert 5 < low < high < 15
    page.locator("input").first.check()
    assert loss.evaluate("(plot) => plot.layout.yaxis.type") == "log"


def test_several_runs_fit_a_phone(visit):
    page = visit(treadle.report(full_run("a</script>", 1), full_run(RUN_NAME, 2)), 380)
    assert page.locator(".runs button").all_inner_texts() == ["a</script>", RUN_NAME]
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
