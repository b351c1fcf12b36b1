"""What is said before any step is taken."""

import pytest
from harness import loss, table, train

import treadle
from treadle.cli import main


def test_a_command_refuses_the_folder_of_another_in_one_line(capsys):
    for run, notes, maker in (("a", {"recipe": "cells search"}, "treadle cells search"), ("b", None, "a script")):
        with treadle.Loop(state={}, steps=1, run=run, notes=notes, quiet=True) as loop:
            list(loop)
        assert main(["classify", "--run", run]) == 2
        expected = f"treadle: {run} is a run of {maker}, not of treadle classify: give --run another folder\n"
        assert capsys.readouterr().err == expected


def test_a_run_that_patience_finished_goes_on_only_with_more_patience():
    keywords = {"valid": [None], "score": lambda _: {"loss": 1.0}, "validate": 2}
    assert train("run", patience=2, steps=20, **keywords)[2].step == 6
    assert train("run", patience=2, steps=40, **keywords)[2].step == 6
    assert train("run", patience=3, steps=40, allow="patience", **keywords)[2].step == 8


def test_a_score_in_the_form_of_a_loss_is_refused_before_training():
    with pytest.raises(treadle.UsageError, match="partial"):
        train(False, valid=table(), score=loss)
