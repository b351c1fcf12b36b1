from pathlib import Path

import pytest

import treadle


def test_a_file_is_whole_or_as_it_was():
    with treadle.whole_file("notes.txt", "w", encoding="utf-8") as file:
        file.write("first")
        file.flush()
        assert not Path("notes.txt").exists()
    with pytest.raises(KeyError), treadle.whole_file("notes.txt") as file:
        file.write(b"second")
        raise KeyError
    for mode in ("a", "r+"):
        with pytest.raises(treadle.UsageError, match="afresh"), treadle.whole_file("notes.txt", mode):
            pass
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"notes.txt": "first"}
