"""The cache under kills, rivals and a full disk."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import treadle
from treadle.recipes.driving import cache
from treadle.recipes.driving.cache import DAY, Mapped, digest, place
from treadle.recipes.driving.rows import BLOCK, spilled

ROWS = np.arange(4000, dtype=np.uint32).reshape(4, 1000)
# Writes half of the rows, and the rest when a line comes.
WRITER = """
import numpy as np
from treadle.recipes.driving.cache import Mapped, place

def make():
    yield np.arange(2000)
    input("half\\n")
    yield np.arange(2000, 4000)

Mapped(place("rgb", "theirs"), (4, 1000), np.uint32, make)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_DATA", str(tmp_path))
    monkeypatch.setattr(cache, "LARGE", 0)
    return tmp_path / "driving"


@pytest.fixture
def writer():
    with subprocess.Popen([sys.executable, "-c", WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"half\n"
        yield process
        process.kill()


def cached(key, make=lambda: ROWS, kind="rgb"):
    return Mapped(place(kind, key), ROWS.shape, ROWS.dtype, make)


def last_used(mapped, days_ago):
    os.utime(mapped.path, (time.time() - days_ago * DAY,) * 2)


def test_a_second_process_waits_and_reads_what_the_first_wrote(writer, capsys, monkeypatch):
    monkeypatch.setattr(cache, "NOTICE_SECONDS", 0)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(cached, "theirs", make=None)
        while "Waiting for another process" not in capsys.readouterr().err and not second.done():
            time.sleep(0.01)
        writer.communicate(b"\n")
        assert (second.result()[:] == ROWS).all() and writer.returncode == 0


@pytest.mark.parametrize(("kind", "key"), [("rgb", "theirs"), ("mask", "other")])
def test_a_draft_stays_while_its_writer_lives_and_goes_after_a_kill(writer, folder, kind, key):
    cached("meanwhile")
    assert len(list(folder.glob("*/*.draft"))) == 1
    writer.kill()
    writer.wait()
    assert not place("rgb", "theirs").exists()
    assert (cached(key, kind=kind)[:] == ROWS).all()
    assert not list(folder.glob("*/*.draft"))


def test_files_go_a_month_after_their_last_use():
    files = {key: cached(key) for key in ("stale", "used again", "recent")}
    for mapped, days in zip(files.values(), (31, 31, 29), strict=True):
        last_used(mapped, days)
    cached("used again", make=None)
    cached("new", kind="mask")
    assert [key for key, mapped in files.items() if mapped.path.exists()] == ["used again", "recent"]
    assert (files["stale"].gather(np.array([3, 0, 3])) == ROWS[[3, 0, 3]]).all()


def test_a_file_cut_short_is_refused_in_use_and_then_made_again():
    mapped = cached("short")
    os.truncate(mapped.path, ROWS.nbytes)
    with pytest.raises(treadle.UsageError, match="cut short"):
        mapped.gather(np.array([3]))
    assert (cached("short")[:] == ROWS).all()


def test_a_full_disk_gives_up_the_longest_unused_and_then_refuses(folder, monkeypatch):
    files = [cached(days).path for days in (2, 9, 0)]
    for days in (2, 9):
        last_used(cached(days), days)

    def usage(_):
        return SimpleNamespace(free=3 * files[2].stat().st_size - sum(f.stat().st_size for f in folder.glob("*/*.npy")))

    monkeypatch.setattr(cache.shutil, "disk_usage", usage)
    cached("new")
    assert [file.exists() for file in files] == [True, False, True]
    with pytest.raises(treadle.UsageError, match="TREADLE_DATA"):
        Mapped(place("rgb", "twice the size"), (8, 1000), ROWS.dtype, None)
    assert files[0].exists()


@pytest.mark.parametrize("length", [1, BLOCK, 2 * BLOCK + 1])
def test_rows_on_disk_are_the_rows_in_memory(length):
    random = np.random.default_rng(length)
    table = np.frombuffer(random.bytes(12 * length), [("a", "i4"), ("b", "u8")])
    rows, some = spilled(np.array_split(table, 5), table.dtype), random.integers(length, size=9)
    assert (rows[some] == table[some]).all() and (rows["b"][some] == table["b"][some]).all()
    assert list(rows["a"]) == list(table["a"])
    assert digest(rows["b"], rows) == digest(table["b"], table)
