import treadle
from treadle.cli import main


def test_a_command_refuses_the_folder_of_another_in_one_line(capsys):
    for run, notes, maker in (("a", {"recipe": "cells search"}, "treadle cells search"), ("b", None, "a script")):
        with treadle.Loop(state={}, steps=1, run=run, notes=notes, quiet=True) as loop:
            list(loop)
        assert main(["classify", "--run", run]) == 2
        expected = f"treadle: {run} is a run of {maker}, not of treadle classify: give --run another folder\n"
        assert capsys.readouterr().err == expected
