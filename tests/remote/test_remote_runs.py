"""Runs at file:// and memory:// URLs. Those on an S3 server are in tests/libraries."""

import json
import os
import random
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from harness import (
    Crash,
    assert_identical,
    crash_at,
    exit_code,
    forked,
    interrupted,
    loss,
    net,
    signal_at,
    table,
    train,
    untimed,
)
from torch.testing import assert_close

import treadle
from treadle.cli import main
from treadle.remote import manifest, mirror, reading
from treadle.remote.download import download
from treadle.remote.store import Store
from treadle.remote.upload import Uploader

VALID = {"valid": table(16, seed=1), "validate": 2, "save": 2}


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(mirror, "WATCH_SECONDS", 0.02)
    return f"file://{tmp_path}/bucket/run"


def wipe():
    shutil.rmtree("cache", ignore_errors=True)


def stop(url, step, **keywords):
    with pytest.raises(SystemExit):
        train(url, hooks=[signal_at(step)], **keywords)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def uploaded(url):
    return {name.split("/")[1] for name in manifest.newest(Store(url)).files if name.startswith("checkpoints/")}


def before_put(monkeypatch, action):
    put = LocalFileSystem.put_file
    monkeypatch.setattr(LocalFileSystem, "put_file", lambda *words, **more: action(words[1]) or put(*words, **more))


def down(source):
    raise ConnectionError("the server is down")


@pytest.mark.parametrize("form", [str, Path, "simplecache::{}".format, lambda url: f"memory://{url[8:]}"])
def test_new_machines_continue_a_run(url, form):
    expected = train("local", **VALID)
    found = interrupted(lambda hook: wipe() or train(form(url), hooks=[hook], **VALID), [5, -12])
    assert_identical(found, expected)
    wipe()
    run = treadle.open(form(url))
    assert (run.status, run.checkpoints, run.best) == ("finished", expected[2].checkpoints, expected[2].best)
    assert untimed(run) == untimed(expected[2])
    assert not list(run.path.rglob("*.safetensors"))
    for which in ("last", "best"):
        assert_close(run.weights(which), expected[2].weights(which), rtol=0, atol=0)
    assert not list(run.path.rglob("state.pt")) and (run.checkpoint() / "state.pt").exists()


def test_only_what_the_run_keeps_stays_in_the_bucket(url):
    interrupted(lambda hook: wipe() or train(url, hooks=[hook], save=2), [5, 11])
    needed = {piece.key for pieces in manifest.newest(Store(url)).files.values() for piece in pieces}
    assert {f"files/{name}" for name in os.listdir("bucket/run/files")} == needed
    assert uploaded(url) == {"step-000000018", "step-000000020"}
    assert [len(os.listdir(f"bucket/run/{name}")) for name in ("manifests", "writers")] == [1, 1]


def test_training_does_not_wait_for_an_upload_but_its_end_does(url, monkeypatch):
    trained = threading.Event()
    before_put(monkeypatch, lambda source: not trained.wait(30) and pytest.fail("training waited"))
    train(url, save=1, hooks=[lambda step: step.number == 20 and trained.set()])
    assert uploaded(url) == {"step-000000019", "step-000000020"}


def test_an_outage_that_outlasts_the_run_is_loud_and_the_same_machine_makes_up_for_it(url, monkeypatch, capsys):
    expected = train("local")
    stop(url, 5)
    with monkeypatch.context() as patch:
        patch.setenv("TREADLE_OUTAGE_SECONDS", "0.2")
        before_put(patch, down)
        with pytest.raises(OSError, match=r"has not reached file://.*the server is down"):
            train(url)
    assert "tried again" in capsys.readouterr().err and treadle.open(url).checkpoints == [5]
    train(url, hooks=[lambda step: pytest.fail("it trained again")])
    wipe()
    assert_identical(train(url, hooks=[lambda step: pytest.fail("it trained again")]), expected)


def test_a_stale_local_copy_never_wins(url, monkeypatch):
    """Even one that had trained further, in an outage."""
    stop(url, 4)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setenv("TREADLE_OUTAGE_SECONDS", "0.05")
        before_put(patch, down)
        train(url, hooks=[signal_at(15)])
    with monkeypatch.context() as patch:
        patch.setenv("TREADLE_CACHE", "other")
        stop(url, 8)
    steps = []
    assert_identical(train(url, hooks=[lambda step: steps.append(step.number)]), train("local"))
    assert steps[0] == 9
    shutil.rmtree("bucket")
    assert train(url, steps=2)[2].checkpoints == [2]


def test_what_was_never_uploaded_outlives_a_call_that_finds_the_url_empty(url, monkeypatch, capsys):
    """As with the wrong endpoint."""
    stop(url, 4)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setenv("TREADLE_OUTAGE_SECONDS", "0.05")
        before_put(patch, down)
        train(url)
    os.rename("bucket", "right")
    train(url, steps=2)
    assert "lacks checkpoints/step-000000020" in capsys.readouterr().err
    shutil.rmtree("bucket")
    os.rename("right", "bucket")
    assert_identical(train(url, hooks=[lambda step: pytest.fail("it trained again")]), train("local"))
    assert "step-000000020" in uploaded(url)


def test_a_restart_that_was_never_uploaded_is_not_undone(url, monkeypatch):
    train(url)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setenv("TREADLE_OUTAGE_SECONDS", "0.05")
        before_put(patch, down)
        train(url, restart=True, seed=2, steps=5)
    train(url, seed=2, steps=5, hooks=[lambda step: pytest.fail("it trained again")])
    assert uploaded(url) == {"step-000000005"}


def test_the_checkpoints_of_a_run_inside_arrive_whole_though_it_prunes_them(url, monkeypatch):
    outer = train("work/outer")[2].path
    inner = train(outer / "inner")[2].checkpoint()
    expected = {path.name for path in inner.iterdir()}
    before_put(monkeypatch, lambda source: shutil.rmtree(inner, ignore_errors=True))
    Uploader(Store(url), manifest.writer_after(""), outer, {}, threading.Lock()).upload(lambda: None)
    assert {Path(name).name for name in manifest.newest(Store(url)).files if "inner/check" in name} == expected


def test_reports_name_runs_by_their_urls_and_stay(url):
    train(f"{url}/a", steps=1), train(f"{url}/b", steps=1)
    page = treadle.report(f"{url}/a")
    compared = treadle.report(f"{url}/a", f"{url}/b").read_text()
    assert page.exists() and "</svg>a</summary>" in compared and "</svg>b</summary>" in compared
    with pytest.raises(Crash):
        train(url + "2", hooks=[crash_at(1)])
    treadle.report(Store(url + "2").cache("runs") / "run2")
    shutil.rmtree("bucket")
    assert train(url + "2", steps=1)[2].step == 1


def test_a_secret_that_begins_like_a_port_is_still_one():
    assert Store("s3://key:12/ab@bucket/run").url == "s3://bucket/run"
    assert Store("hdfs://host:12/ab@c/run").url == "hdfs://host:12/ab@c/run"


def test_a_second_writer_takes_over_and_the_first_can_do_no_harm(url):
    def first():
        os.environ["TREADLE_CACHE"], mirror.WATCH_SECONDS = "first", 100

        def wait(step):
            if step.number == 7:
                until(lambda: "step-000000006" in uploaded(url))
                Path("waiting").touch()
                until(Path("taken").exists)

        with pytest.raises(OSError, match="was taken over by process"):
            train(url, save=2, hooks=[wait])

    process = forked(first)
    until(Path("waiting").exists)
    with pytest.raises(treadle.Changed):  # which displaces nobody
        train(url, save=2, seed=2)
    assert len(os.listdir("bucket/run/writers")) == 1
    stop(url, 9, save=2)
    before = manifest.newest(Store(url))
    Path("taken").touch()
    assert exit_code(process) == 0
    assert manifest.newest(Store(url)) == before
    wipe()
    assert_identical(train(url, save=2), train("local", save=2))


def test_a_displaced_writer_stops_without_another_save(url):
    def take(step):
        if step.number == 3:
            manifest.sign(Store(url), manifest.writer_after(manifest.last_writer(Store(url))))
        time.sleep(0.05)

    with pytest.raises(OSError, match="taken over"):
        train(url, steps=500, save=1000, hooks=[take])


def test_outputs_follow_the_checkpoint(url):
    def go(hook):
        wipe()
        model = net()
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        with treadle.Loop(table(), state=state, run=url, steps=8, batch_size=8, save=4, quiet=True) as loop:
            for step in loop:
                step.update(state["optimizer"], lambda batch: loss(model, batch))
                (loop.outputs / f"[{step.number}] *?.txt").open("x").close()
                hook(step)
            (loop.outputs / "end").write_text("done")

    interrupted(go, [-6])
    outputs = treadle.open(url).path / "outputs"
    assert sorted(os.listdir(outputs)) == [*(f"[{step}] *?.txt" for step in range(1, 9)), "end"]


def test_a_damaged_object_is_passed_over_and_never_used_again(url, capsys):
    expected = train("local", save=4)
    stop(url, 8, save=4)
    (weights,) = Path("bucket/run/files").glob("*step-000000008-model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    wipe()
    stop(url, 8, save=4)
    assert "is damaged" in capsys.readouterr().err
    wipe()
    assert_identical(train(url, save=4), expected)
    assert "is damaged" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../../../escaped", "{}/escaped", "outputs/../../escaped", "", "run.json/x"])
def test_a_manifest_cannot_name_a_file_outside_the_run(url, name, tmp_path):
    stop(url, 1)
    (file,) = Path("bucket/run/manifests").iterdir()
    document = json.loads(file.read_text())
    document["files"][name.format(tmp_path)] = document["files"]["run.json"]
    file.write_text(json.dumps(document))
    for call in (treadle.open, train):
        with pytest.raises(treadle.UsageError, match="not the name of a file inside a run"):
            call(url)
    assert not list(tmp_path.rglob("escaped"))


def test_other_content_is_refused_and_a_copied_folder_continues(url, tmp_path):
    Path("bucket/run").mkdir(parents=True)
    Path("bucket/run/thesis.tex").touch()
    with pytest.raises(treadle.UsageError, match=r"not empty \(it holds thesis.tex"):
        train(url)
    with pytest.raises(treadle.UsageError, match="it is a file"):
        train(f"{url}/thesis.tex")
    stop("local", 5)
    system, copy = pytest.importorskip("fsspec").filesystem("memory"), f"memory:/{tmp_path}"
    system.put("local", str(tmp_path), recursive=True)
    assert treadle.open(copy).checkpoints == [5]
    assert_identical(train(copy), train("local"))
    assert treadle.open(copy).status == "finished"


def test_uploads_grow_with_the_history_and_not_with_its_square(url, monkeypatch):
    folder, sent, draws = train("local", steps=1)[2].path, [], random.Random(0)
    before_put(monkeypatch, lambda source: sent.append(os.path.getsize(source)))
    store, file = Store(url), folder / "history.jsonl"
    uploader = Uploader(store, manifest.writer_after(""), folder, {}, threading.Lock())
    uploader.upload(lambda: None)
    sent.clear()
    for turn in range(200):
        with file.open("ab") as rows:
            if turn % 23 == 22:  # as a resume does
                rows.truncate(rows.tell() - draws.randrange(300))
            rows.write(draws.randbytes(draws.randrange(200)))
        uploader.upload(lambda: None)
        uploader.prune(at_once=True)
        if turn % 10 == 9:
            found, damaged = download(store, Path("copy/run"), manifest.newest(store), "history.jsonl".__eq__)
            assert not damaged and Path("copy/run/history.jsonl").read_bytes() == file.read_bytes()
            assert len(found.files["history.jsonl"]) < 12
    assert sum(sent) < 10 * file.stat().st_size  # sending it whole each time would make that 100


def test_a_silent_writer_is_shown_as_dead(url, monkeypatch):
    monkeypatch.setattr(reading, "FRESH_SECONDS", 0)

    def look(step):
        if step.number == 5:
            until(lambda: "step-000000004" in uploaded(url))
            run = treadle.open(url)
            assert run.status == "training"
            monkeypatch.setattr(reading, "SILENT_SECONDS", -1)
            assert (run.status, run.error) == ("failed", "its process died")

    train(url, save=4, hooks=[look])


def test_restart_fork_init_and_dry_run(url):
    train(url, dry_run=True)
    assert not Path("bucket").exists()
    train(url, steps=3, seed=5)
    wipe()
    stop(url, 11, restart=True, **VALID)
    wipe()
    expected = train("local", **VALID)
    assert_identical(train(f"{url}-fork", fork=url, **VALID), expected)
    wipe()
    assert_close(treadle.open(f"{url}-fork").weights("best"), expected[2].weights("best"), rtol=0, atol=0)
    continued = train(url, **VALID)
    assert_identical(continued, expected)
    assert treadle.open(continued[2].path / "earlier" / "1").checkpoints == [3]
    assert_identical(train("from-url", init=url, steps=2), train("from-folder", init="local", steps=2))


def test_a_fork_begins_at_an_earlier_checkpoint_of_a_url(url):
    expected, checkpoint = train(url, keep="all", **VALID), f"{url}/checkpoints/step-000000010"
    for _ in range(2):
        assert_identical(found := train("fork", fork=checkpoint, keep="all", **VALID), expected)
    assert (found[2].parent["path"], found[2].parent["step"]) == (url, 10)
    weights = train("init", init=checkpoint, steps=1, make_optimizer=lambda p: torch.optim.SGD(p, 0))[0].parameters()
    assert_close(list(weights), list(expected[2].load(net(noisy=True), 10).parameters()))


def test_a_restart_displaces_no_live_writer(url, monkeypatch):
    def intrude(step):
        if step.number == 5:
            until(lambda: uploaded(url))
            with monkeypatch.context() as patch, pytest.raises(treadle.UsageError, match="another process trains it"):
                patch.setenv("TREADLE_CACHE", "elsewhere")
                train(url, restart=True)

    train(url, hooks=[intrude], config={"out": url})
    assert treadle.open(url).status == "finished"
    assert json.loads((treadle.open(url).path / "run.json").read_text())["repeats"] == {"out": "run"}


def test_the_commands_take_a_url(url, capsys):
    assert main(["classify", "--run", url, "--steps", "1", "--batch-size", "4", "--quiet"]) == 0
    wipe()
    assert main(["resume", url, "--steps", "2", "--allow", "steps"]) == 0
    wipe()
    assert main(["status", url.removesuffix("/run"), "--json"]) == 0
    (entry,) = json.loads(capsys.readouterr().out)
    assert (entry["run"], entry["path"], entry["status"], entry["step"]) == ("run", url, "finished", 2)
    assert main(["report", url, "--out", "page.html"]) == main(["export", url]) == 0
    assert main(["cells", "search", "--run", url]) == main(["export", f"{url}-2"]) == 2
    assert f"{url} is a run of treadle classify" in capsys.readouterr().err
    assert main(["classify", "--fork", url, "--run", f"{url}-2", "--steps", "3"]) == 0
    assert treadle.open(f"{url}-2").settings["batch_size"] == 4
    assert sorted(os.listdir()) == ["bucket", "cache", "page.html", "run.safetensors"]
