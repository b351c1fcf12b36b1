import pytest
import torch

import treadle


def count(run, steps, minutes, each=lambda step: None):
    sinks = [treadle.Reporter(minutes)]
    with treadle.Loop(state={"n": torch.zeros(())}, steps=steps, log=1, run=run, sinks=sinks, quiet=True) as loop:
        for step in loop:
            each(step)
            step.log({f"seen{step.number}": 1.0})


def test_a_report_is_refreshed_only_when_it_is_due(tmp_path):
    page, pages = tmp_path / "soon/report.html", []
    count(page.parent, 3, 0, lambda _: pages.append(page.exists() and page.read_text()))
    assert pages[0] is False and "seen1" in pages[1] and "seen2" not in pages[1] and "seen2" in pages[2]

    page, found = tmp_path / "late/report.html", []
    count(page.parent, 3, 60, lambda _: found.append(page.exists()))
    assert not any(found) and "seen3" in page.read_text()


def test_the_last_report_shows_how_the_run_ended(tmp_path):
    def fail(step):
        raise RuntimeError("the disk caught fire")

    with pytest.raises(RuntimeError, match="fire"):
        count(tmp_path / "run", 3, 60, fail)
    assert "the disk caught fire" in (tmp_path / "run/report.html").read_text()


def test_a_run_without_a_folder_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    count(False, 2, 0)
    assert not list(tmp_path.iterdir())
