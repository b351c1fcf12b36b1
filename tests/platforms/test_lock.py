import shutil
import subprocess
import sys

import pytest

from treadle.runs.lock import Lock

HOLDER = """
import sys
from pathlib import Path
if sys.argv[1] == "hidden":
    sys.modules["fcntl"] = None
from treadle.runs.lock import Lock, is_held
path = Path(sys.argv[2])
lock = Lock(path)
print(is_held(path), lock.acquire(wait=0.05), is_held(path), lock.is_intact(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("fcntl", ["present", "hidden"])
def test_a_lock_has_one_holder_and_ends_with_its_process(tmp_path, fcntl):
    folder = tmp_path / "odd ?#% name"
    folder.mkdir()
    command = [sys.executable, "-c", HOLDER, fcntl, folder / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "False True True True\n"
        assert subprocess.check_output(command, input="", text=True) == "True False True False\n"
        first.kill()
    assert subprocess.check_output(command, input="", text=True) == "False True True True\n"
    assert [(file.name, file.stat().st_size) for file in folder.iterdir()] == [("lock", 0)]


def test_a_lock_knows_that_its_folder_was_deleted_or_replaced(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    first, second = Lock(folder / "lock"), Lock(folder / "lock")
    assert not first.is_intact()
    with first:
        assert first.is_intact()
        shutil.rmtree(folder)
        assert not first.is_intact()
        folder.mkdir()
        with second:
            assert second.is_intact() and not first.is_intact()
    assert not second.is_intact()
