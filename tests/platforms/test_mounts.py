"""Runs on mocks of network and bucket mounts, each of which lacks something that a local disk has."""

import errno
import fcntl
import itertools
import os
import signal
import socket
import stat
import time
from pathlib import Path

import pytest
from harness import assert_identical, exit_code, forked, interrupted, signal_at, train

import treadle
from treadle.runs import lease


def fail(patch, owner, name, code, when=lambda *_: True):
    real = getattr(owner, name)

    def failing(*arguments, **keywords):
        if when(*arguments):
            raise OSError(code, os.strerror(code))
        return real(*arguments, **keywords)

    patch.setattr(owner, name, failing)


def bare(patch):
    for name in ("link", "symlink", "chmod", "utime"):
        fail(patch, os, name, errno.EPERM)
    fail(patch, os, "fsync", errno.EINVAL, lambda descriptor: stat.S_ISDIR(os.fstat(descriptor).st_mode))
    fail(patch, fcntl, "flock", errno.ENOSYS)


def bucket(patch):
    bare(patch)
    fail(patch, os, "replace", errno.ENOTSUP, lambda source, _: os.path.isdir(source))


def open_files_stay(patch):
    fail(patch, os, "unlink", errno.EBUSY, lambda path: str(path).endswith(".safetensors"))


def open_files_stay_in_a_bucket(patch):
    bucket(patch)
    open_files_stay(patch)


def flaky(patch):
    turns = {name: itertools.cycle([True, False]) for name in ("read", "replace")}
    fail(patch, Path, "read_bytes", errno.ESTALE, lambda path: path.suffix == ".json" and next(turns["read"]))
    fail(patch, os, "replace", errno.EBUSY, lambda *_: next(turns["replace"]))


@pytest.mark.parametrize("mount", [bare, bucket, open_files_stay, open_files_stay_in_a_bucket, flaky])
def test_a_run_is_stopped_and_continued(mount, monkeypatch):
    expected = train("local", save=2)
    mount(monkeypatch)
    found = interrupted(lambda hook: train("mounted", save=2, hooks=[hook]), [5, -12])
    assert_identical(found, expected)
    if mount is not open_files_stay_in_a_bucket:
        assert found[2].checkpoints == [18, 20]
    monkeypatch.undo()
    train(found[2].path, save=2, steps=24)
    assert sorted(os.listdir(found[2].path / "checkpoints")) == ["step-000000022", "step-000000024"]


@pytest.mark.parametrize("folders_move", [True, False])
def test_a_restart_moves_the_users_files_and_links_and_no_leftover_of_the_mount(folders_move, monkeypatch):
    train("run", steps=1)
    Path("data").mkdir()
    Path("run/outputs/data").symlink_to(Path("data").absolute())
    leftovers = [".nfs00000000012a", ".fuse_hidden0000000a", ".__smb0001"]
    for name in ("data/rows", "run/.nfs-notes", "run/outputs/.nfs-notes", *(f"run/{name}" for name in leftovers)):
        Path(name).touch()
    fail(monkeypatch, os, "replace", errno.EPERM, lambda source, _: os.path.basename(source) in leftovers)
    if not folders_move:
        fail(monkeypatch, os, "replace", errno.ENOTSUP, lambda path, _: stat.S_ISDIR(os.lstat(path).st_mode))
    train("run", steps=1, restart=True)
    kept = Path("run/earlier/1")
    assert (kept / ".nfs-notes").exists() and (kept / "outputs/.nfs-notes").exists()
    assert (kept / "outputs/data").is_symlink() and os.listdir("data") == ["rows"]


@pytest.mark.parametrize("moved", range(1, 7))
def test_a_kill_while_a_folder_moves_file_by_file_loses_nothing(moved, monkeypatch):
    """Finishing at a step that has a checkpoint replaces it, and here it is the only one."""
    expected = train("local", steps=6, keep=1)
    bucket(monkeypatch)
    with pytest.raises(SystemExit):
        train("run", keep=1, hooks=[signal_at(6)])

    def killed():
        moves = itertools.count(1)

        def kill(source, target):
            if "step-" in str(target) and os.path.isfile(source) and next(moves) == moved:
                os.kill(os.getpid(), signal.SIGKILL)

        fail(monkeypatch, os, "replace", 0, kill)
        train("run", steps=6, keep=1)

    assert exit_code(forked(killed)) == -signal.SIGKILL
    assert_identical(train("run", steps=6, keep=1), expected)


@pytest.mark.parametrize(("flock", "host"), [("missing", "this"), ("missing", "other"), ("without effect", "other")])
def test_without_flock_a_second_writer_is_refused_and_a_killed_run_continues(flock, host, monkeypatch):
    expected = train("local", save=4)
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "LAPSE_SECONDS", 1.5)
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    fail(monkeypatch, fcntl, "flock", errno.ENOLCK, lambda *_: flock == "missing")

    def wait(step):
        if step.number == 10:
            Path("waiting").touch()
            time.sleep(60)

    def first():
        if host == "other":
            monkeypatch.setattr(socket, "gethostname", lambda: host)
        train("run", save=4, hooks=[wait])

    process = forked(first)
    try:
        while process.is_alive() and not Path("waiting").exists():
            time.sleep(0.01)
        assert treadle.open("run").status == "training"
        with pytest.raises(treadle.UsageError, match="one writer"):
            train("run", save=4)
    finally:
        process.kill()
        process.join()
    assert_identical(train("run", save=4), expected)
    assert not Path("run/.lock.holder").exists()


def test_a_writer_whose_lease_was_taken_stops(monkeypatch):
    fail(monkeypatch, fcntl, "flock", errno.ENOLCK)
    with pytest.raises(OSError, match="stops writing"):
        train("run", hooks=[lambda step: step.number == 5 and Path("run/.lock.holder").write_text("{}")])
    assert treadle.open("run").checkpoints == []
