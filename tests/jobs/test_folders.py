import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jobs.launching import STUB, TINY, until
from jobs.tiny import train

import treadle
from treadle.catalog.jobfile import read_job
from treadle.jobs import local
from treadle.jobs.attempt import MAX_DEATHS
from treadle.jobs.folder import JobFolder
from treadle.jobs.scheduler import Scheduler


def write(name, script="stub.py", **settings):
    Path("jobs").mkdir(exist_ok=True)
    Path(f"jobs/{name}.json").write_text(json.dumps({"script": script, "settings": settings}))


def starts(name):
    path = Path(f"jobs/{name}/starts")
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def paused(name):
    """The job's process, and its worker."""
    until(Path(f"jobs/{name}.pid").exists)
    return map(int, Path(f"jobs/{name}.pid").read_text().split())


def steps(name):
    return [int(line) for line in Path(f"jobs/{name}.steps").read_text().split()]


def assert_undisturbed(name, **settings):
    run, reference = treadle.open(f"jobs/{name}"), train(f"reference-{name}", **settings)
    assert run.status == "finished"
    torch.testing.assert_close(run.weights("last"), reference.weights("last"), rtol=0, atol=0)
    assert run.metrics["valid/loss"] == reference.metrics["valid/loss"]


def test_commands_that_share_a_folder_run_each_job_once(start):
    for number in range(12):
        write(number, needs="go")
    commands = [start("jobs", "jobs", "--script", STUB, "--workers", 2) for _ in range(2)]
    until(lambda: len(list(Path("jobs").glob("*/starts"))) == 4)
    write("late")
    Path("go").touch()
    for command in commands:
        assert "13 of 13" in command.ends_with(0)
    start("jobs", "jobs", "--script", STUB).ends_with(0)
    assert [len(starts(name)) for name in [*range(12), "late"]] == [1] * 13


def test_a_job_gets_its_settings_as_text_and_nothing_from_the_job_before(start):
    text = "-$(touch made); é \"'"
    write("a", text=text, flip=False)
    write("b", text=[1, 2], flip=True)
    start("jobs", "jobs", "--script", STUB).ends_with(0)
    seen = [(each["text"], each["flip"], each["leak"]) for each in starts("a") + starts("b")]
    assert seen == [(text, False, False), ("[1, 2]", True, False)]
    assert not Path("made").exists()


def test_failures_are_bounded_kept_and_harm_no_other_job(start):
    write("flaky", raises=2)
    write("broken", raises=4)
    write("killed", dies=99)
    write("misspelt", nonsense=1)
    write("foreign", script="other.py")
    Path("jobs/torn.json").write_text("{")
    for _ in range(2):
        output = start("jobs", "jobs", "--script", STUB).ends_with(1)
        assert [len(starts(name)) for name in ("flaky", "broken", "killed")] == [3, 3, MAX_DEATHS]
        for words in ("1 of 6", "OSError: start 3 went wrong", "died", "refused its flags", "other.py", "valid JSON"):
            assert words in output
    assert "Traceback" in Path("jobs/broken.log").read_text()
    assert Path("jobs/misspelt.log").read_text().count("--- started") == 1

    write("killed")
    assert "3 of 6" in start("jobs", "jobs", "--script", STUB, "--retry").ends_with(1)
    assert [len(starts(name)) for name in ("flaky", "broken", "killed")] == [3, 5, MAX_DEATHS + 1]


def test_a_failed_rank_counts_as_an_error_and_not_as_a_death():
    treadle.submit("jobs", "a", "classify", {})
    scheduler = Scheduler(JobFolder(Path("jobs").resolve()), lambda job: lambda: sys.exit(1), print, tries=2)
    scheduler.work(local.Local(1, 1))
    assert Path("jobs/a.log").read_text().count("--- started") == 2
    assert "SystemExit: 1" in scheduler.failed.popitem()[1]


def test_deleting_a_run_runs_its_job_again(start):
    write("a")
    start("jobs", "jobs", "--script", STUB).ends_with(0)
    shutil.rmtree("jobs/a")
    start("jobs", "jobs", "--script", STUB).ends_with(0)
    assert len(starts("a")) == 1


def test_a_dead_commands_job_is_continued_by_another(start):
    write("a", "tiny.py", pause=True)
    first = start("jobs", "jobs", "--script", TINY)
    paused("a")
    until(lambda: treadle.open("jobs/a").checkpoints)
    assert "0 of 1" in start("jobs", "jobs", "--script", TINY, "--wait=false").ends_with(0)
    second = start("jobs", "jobs", "--script", TINY)
    first.process.kill()
    second.ends_with(0)
    assert steps("a") == [1, 2, 3, 4, 5, 5, 6, 7, 8]
    assert_undisturbed("a")


@pytest.mark.parametrize(
    ("everyone", "numbers"),
    [
        pytest.param(False, [signal.SIGUSR1], id="to the command"),
        pytest.param(True, [signal.SIGUSR1], id="to every process"),
        pytest.param(True, [signal.SIGHUP], id="a hangup"),
        pytest.param(False, [signal.SIGUSR1, signal.SIGTERM], id="two together"),
    ],
)
def test_a_signal_saves_the_running_jobs(start, everyone, numbers):
    write("a", "tiny.py", pause=True)
    write("b", "tiny.py")
    command = start("jobs", "jobs", "--script", TINY)
    job, worker = paused("a")
    for process in [job, worker] if everyone else [worker]:
        for number in numbers:
            os.kill(process, number)
    command.process.join(1)  # time for a second signal to do its harm
    Path("go").touch()
    command.ends_with(128 + numbers[0])
    assert treadle.open("jobs/a").status == "stopped"
    assert not Path("jobs/b").exists()
    start("jobs", "jobs", "--script", TINY).ends_with(0)
    assert steps("a") == list(range(1, 9))
    assert_undisturbed("a")


def test_under_nohup_a_hangup_stops_nothing():
    write("a", "tiny.py", pause=True)
    words = ["nohup", sys.executable, "-m", "treadle", "jobs", "jobs", "--script", TINY]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as command:
        paused("a")
        os.killpg(command.pid, signal.SIGHUP)
        Path("go").touch()
        assert command.communicate()[0].decode().splitlines() == ["a: finished", "1 of 1 jobs have finished"]
    assert Path("jobs/a.log").read_text().count("--- started") == 1


def listening(root):
    """The addresses that a process and its descendants listen on, as /proc/net spells them."""
    sockets, parents = set(), {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            parents[int(process.name)] = int((process / "stat").read_text().rpartition(")")[2].split()[1])
    family = [root]
    for process in family:
        family += [child for child, parent in parents.items() if parent == process]
        for descriptor in Path(f"/proc/{process}/fd").glob("*"):
            with contextlib.suppress(OSError):
                sockets.add(os.readlink(descriptor))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_private_ray_keeps_to_loopback_and_outlives_a_worker(start):
    pytest.importorskip("ray")
    write("a", "tiny.py", pause=True)
    write("b", "tiny.py", lr=0.05)
    command = start("jobs", "jobs", "--script", TINY, "--workers", 1, "--ray")
    _, worker = paused("a")
    addresses = listening(command.process.pid)
    os.kill(worker, signal.SIGKILL)
    command.ends_with(0)
    assert addresses and addresses <= {"0100007F", "0000000000000000FFFF00000100007F"}
    assert_undisturbed("a")
    assert_undisturbed("b", lr=0.05)
    assert steps("b") == list(range(1, 9))


def test_a_recipe_is_a_job(start):
    run = treadle.submit("jobs", "digits", "classify", {"steps": 2, "batch_size": 16, "compile": False})
    treadle.submit("jobs", "misspelt", "classify", {"stepz": 2})
    assert "did you mean steps" in start("jobs", "jobs").ends_with(1)
    assert (treadle.open(run).status, treadle.open(run).step) == ("finished", 2)


def test_jobs_go_to_the_least_busy_gpu(monkeypatch):
    given = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(local.Attempt, "start", lambda task, threads, gpu: given.append(gpu) or object())
    assert local.Local(None, None).workers == 2
    executor = local.Local(4, None)
    for _ in range(4):
        executor.start(None)
    assert given == ["3", "5", "3", "5"]


def test_submit_repeats_harmlessly_and_overwrites_nothing():
    for _ in range(2):
        assert treadle.submit("jobs", "v1.2", "classify", {"data": Path("x")}) == Path("jobs/v1.2")
    with pytest.raises(treadle.UsageError, match="different job"):
        treadle.submit("jobs", "v1.2", "classify", {"data": "y"})
    assert read_job(Path("jobs/v1.2.json")).settings == {"data": "x"}
    for name, settings in [("../out", {}), (".hidden", {}), ("", {}), ("a", {"model": object()})]:
        with pytest.raises(treadle.UsageError):
            treadle.submit("jobs", name, "classify", settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_job_files_read_as_editors_save_them(encoding):
    Path("a.JSON").write_bytes('{"recipe": "classify",\r\n"settings": {"data": "é"}}\r\n'.encode(encoding))
    assert read_job(Path("a.JSON")).settings == {"data": "é"}


BAD_FILES = {
    "must hold an object": "[]",
    "either": "{}",
    "'setings'": '{"recipe": "a", "setings": {}}',
    "twice": '{"recipe": "a", "settings": {"lr": 1, "lr": 2}}',
    "leave out": '{"recipe": "a", "settings": {"run": "elsewhere"}}',
    "not the name": '{"recipe": "a", "settings": {"--x y": 1}}',
    "nest": '{"recipe": "a", "settings": {"x": ' + "[" * 20 + "]" * 20 + "}}",
    "not valid JSON": "[" * 100_000,
    "too large": " " * 1_000_001,
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_job_file_is_refused_with_its_cause(cause):
    Path("a.json").write_text(BAD_FILES[cause])
    with pytest.raises(treadle.UsageError, match=cause):
        read_job(Path("a.json"))
