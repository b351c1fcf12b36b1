"""Hooks for validations and saves, and methods that only look like a hook's."""

import threading
from types import SimpleNamespace

import pytest
import torch
from harness import Crash, assert_identical, interrupted, net, table, train

import treadle

VALID = {"valid": table(16, 1), "validate": 6}


def test_hooks_hear_of_each_validation_and_each_whole_checkpoint():
    model, heard = net(noisy=True), []

    class Listener:
        def after_validation(self, step, scores):
            heard.append((step.number, scores["valid/loss"]))
            step.log({"sample": f"at {step.number}"})
            torch.rand(3)

        def after_save(self, step, folder):
            assert threading.current_thread() is threading.main_thread()
            assert treadle.open("run").checkpoint(step.number) == folder
            torch.testing.assert_close(treadle.open("run").weights(step.number), model.state_dict(), rtol=0, atol=0)
            heard.append((step.number, "saved"))

    run = train("run", model=model, hooks=Listener(), keep=1, **VALID)[2]
    rows = [row for row in run.history if "valid/loss" in row]
    assert [row["train/sample"] for row in rows] == ["at 6", "at 12", "at 18", "at 20"]
    assert heard == [(row["step"], what) for row in rows for what in (row["valid/loss"], "saved")]
    torch.testing.assert_close(model.state_dict(), train(False, **VALID)[0].state_dict(), rtol=0, atol=0)


class StopAtThird:
    def __init__(self):
        self.count = 0

    def after_validation(self, step, scores):
        self.count += 1
        if self.count == 3:
            step.stop()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_a_hook_that_counts_validations_is_exact_over_stops_and_extensions():
    whole = train("whole", hooks=StopAtThird(), **VALID)
    train("run", steps=8, hooks=StopAtThird(), **VALID)
    again = interrupted(lambda hook: train("run", hooks=[StopAtThird(), hook], **VALID), [12, -14])
    assert whole[2].step == again[2].step == 18
    torch.testing.assert_close(whole[0].state_dict(), again[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["after_validation", "after_save"])
def test_a_hook_that_fails_costs_no_step(method):
    def fail(step, _):
        if step.number == 12:
            raise Crash

    with pytest.raises(Crash):
        train("run", hooks=SimpleNamespace(**{method: fail}), **VALID)
    assert treadle.open("run").checkpoints[-1] == 12
    assert_identical(train("run", **VALID), train("whole", **VALID))


def hook_with(*names):
    return type("Mine", (), {name: lambda self, step: None for name in names})()


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("after_stpe", "did you mean after_step"),
        ("afterStep", "did you mean after_step"),
        ("after_validate", "did you mean after_validation"),
        ("after_epoch", "step.ends_epoch"),
        ("on_train_batch_end", r"use `after_step"),
        ("on_evaluate", r"use `after_validation"),
        ("on_save", r"use `after_save"),
        *((name, "a hook's are") for name in ("before_validation", "on_test_end", "on_init_end", "post_step")),
        *((name, "name it _") for name in ("after_backward", "validation_epoch_end", "on_exception", "after_eval")),
    ],
)
@pytest.mark.parametrize("beside", [[], ["before_step"], ["__call__"]])
def test_a_method_that_would_never_be_called_is_refused(name, advice, beside):
    with pytest.raises(treadle.UsageError, match=f"Mine.{name} looks like.*{advice}"):
        train(False, hooks=hook_with(name, *beside))


def test_helpers_are_not_taken_for_hooks():
    names = ("save", "validate", "step", "on_device", "preprocess_batch", "log_step", "_on_epoch_end", "last_step")
    hook = hook_with("after_step", *names)
    hook.on_epoch_end = print
    assert train(False, steps=1, hooks=hook)[2].step == 1


@pytest.mark.parametrize(
    ("hook", "fault"),
    [
        (StopAtThird, "not its class"),
        (hook_with("after_validation"), r"must take \(step, scores\)"),
        (hook_with("after_step", "state_dict"), "needs load_state_dict"),
    ],
)
def test_a_hook_that_would_fail_later_is_refused(hook, fault):
    with pytest.raises(treadle.UsageError, match=fault):
        train(False, hooks=hook)
