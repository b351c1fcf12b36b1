"""Unusual state comes back as it was, and a continued run destroys nothing."""

import math
import os
import shutil
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum, Flag
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Crash, assert_identical, crash_at, interrupted, loss, net, signal_at, table, train, untimed
from torch import nn
from torch.optim import SGD, Adam
from torch.testing import assert_close

import treadle
from treadle.engine.state_io import to_device_of


def said():
    return Path("run/log.txt").read_text()


def by_hand(model, optimizer, steps, after=lambda number: None):
    """A plain loop on the whole table."""
    for number in range(1, steps + 1):
        model.zero_grad()
        loss(model, table())["loss"].backward()
        optimizer.step()
        after(number)
    return model


def whole(run, model, optimizer, **keywords):
    return train(run, model=model, make_optimizer=lambda _: optimizer, batch_size=50, shuffle=False, **keywords)


def test_keep_is_remembered():
    train("run", save=2, keep="all", steps=8)
    assert train("run", save=2, steps=10)[2].checkpoints == [2, 4, 6, 8, 10]
    assert train("run", save=2, keep=1, steps=12)[2].checkpoints == [12]


def test_a_finished_run_pruned_to_an_earlier_checkpoint_is_not_trained_again():
    history = train("run", save=4, steps=8)[2].history
    shutil.rmtree("run/checkpoints/step-000000008")
    with pytest.raises(treadle.UsageError, match="finished at step 8, but that checkpoint is gone"):
        train("run", save=4, steps=8)
    assert treadle.open("run").history == history


def test_a_damaged_checkpoint_is_logged_though_the_first_attempt_was_refused():
    train("run", save=4, steps=8)
    os.truncate("run/checkpoints/step-000000008/state.pt", 9)
    with pytest.raises(treadle.Changed):
        train("run", batch_size=4)
    assert train("run", steps=8)[2].status == "finished"
    assert "kept as damaged-step-000000008" in said()


def test_files_that_are_cut_back_are_kept_aside():
    train("run", steps=4)
    Path("run/outputs/figure.txt").write_text("mine")
    interrupted(lambda hook: train("run", steps=8, hooks=hook), [-6])
    assert Path("run/outputs-cut/figure.txt").read_text() == "mine" and "outputs-cut" in said()


def test_ending_where_the_run_was_stopped_gives_that_step_one_row():
    with pytest.raises(SystemExit):
        train("run", valid=table(9), hooks=signal_at(6))
    for steps in (6, 6, 9):
        ended = train("run", valid=table(9), steps=steps, allow=["steps"])[2]
        assert untimed(ended) == untimed(train(False, valid=table(9), steps=steps)[2])


def test_mended_first_weights_are_used_after_an_early_divergence():
    bad = net(noisy=True)
    bad[0].weight.data.fill_(math.inf)
    with pytest.raises(treadle.Diverged):
        train("run", model=bad, steps=4)
    assert_identical(train("run", steps=4), train(False, steps=4))


@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_says_when_its_own_first_weights_replace_the_given_ones(seed):
    with pytest.raises(Crash):
        train("run", hooks=crash_at(1))
    train("run", model=net(noisy=True, seed=seed), steps=2)
    assert ("are replaced" in said()) == bool(seed)


@pytest.mark.parametrize("same_objects", [False, True])
@pytest.mark.parametrize("stops", [[3], [5, 6]])
def test_a_group_added_during_the_run_is_scheduled_averaged_and_resumed(stops, same_objects):
    def build():
        model = net()
        optimizer = Adam(model[2].parameters(), lr=0.1)
        model[0].requires_grad_(False)

        def unfreeze(number):
            if number == 3:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.05})

        return model, optimizer, unfreeze

    def go(hook):
        model, optimizer, unfreeze = kept if same_objects else build()
        hooks = [lambda step: unfreeze(step.number), hook]
        return whole("run", model, optimizer, steps=8, schedule=treadle.Linear(), average=0.5, hooks=hooks)

    def after(number):
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            averages[parameter] = (averages.get(parameter, parameter) + parameter).detach() / 2
        unfreeze(number)
        for group, base in zip(optimizer.param_groups, (0.1, 0.05), strict=False):
            group["lr"] = base * (1 - number / 8)

    kept, averages, (model, optimizer, unfreeze) = build(), {}, build()
    by_hand(model, optimizer, 8, after)
    ours = interrupted(go, stops)
    assert_close(list(ours[0].parameters()), [averages[parameter] for parameter in model.parameters()])
    assert [group["lr"] for group in ours[1].param_groups] == [0.1, 0.05]


@pytest.mark.parametrize("name", ["optimizer", "second"])
def test_an_optimizer_made_during_the_run_is_refused(name):
    model = net()
    state = {"model": model, "optimizer": SGD(model.parameters())}
    with (
        pytest.raises(treadle.UsageError, match="during the run"),
        treadle.Loop(table(), state=state, batch_size=8, steps=2, device="cpu") as loop,
    ):
        for step in loop:
            state[name] = Adam(model.parameters())
            step.update(state[name], partial(loss, model))


class Counting(torch.optim.Optimizer):
    """Keeps its running state in its groups."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "k": 0, "norms": [], "recent": torch.zeros(2)})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            group["norms"].append(float(group["params"][0].grad.norm()))
            group["recent"] = group["recent"].roll(1) + torch.tensor([group["norms"][-1], 0])
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad / (group["k"] * sum(group["norms"]) + group["recent"].sum())


@pytest.mark.parametrize("same_objects", [False, True])
def test_running_state_in_groups_is_resumed_and_outlives_the_run(same_objects):
    def build():
        model = net()
        return model, Counting(model.parameters())

    kept = build()
    ours = interrupted(lambda hook: whole("run", *(kept if same_objects else build()), steps=6, hooks=hook), [2, -4])
    whole(False, *ours[:2], steps=2)
    assert_close(ours[0].state_dict(), by_hand(*build(), 8).state_dict())
    assert ours[1].param_groups[0]["k"] == 8


def test_the_state_of_a_scalar_parameter_moves_with_it():
    own = to_device_of(torch.zeros((), device="meta"), {"step": torch.ones(()), "exp_avg": torch.ones(())})
    assert (own["step"].device.type, own["exp_avg"].device.type) == ("cpu", "meta")


class Remembering(nn.Linear):
    def __init__(self, first):
        super().__init__(4, 3)
        self.register_buffer("seen", first)
        self.register_buffer("mask", None, persistent=False)

    def forward(self, x):
        if self.mask is None:
            self.mask = nn.Transformer.generate_square_subsequent_mask(4)
        self.seen = x[:1] if self.seen is None else torch.cat([self.seen, x[:1]])
        return super().forward((x - self.seen.mean(0)) @ self.mask.softmax(1))


@pytest.mark.parametrize("first", [None, torch.empty(0), torch.ones(2, 4)])
def test_buffers_may_appear_and_grow(first):
    def go(run, hook=()):
        torch.manual_seed(0)
        return train(run, model=Remembering(first), steps=6, hooks=hook)

    straight = go(False)
    assert_identical(straight, interrupted(partial(go, "run"), [2, 4]))
    assert torch.equal(treadle.open("run").load(Remembering(first)).seen, straight[0].seen)


def test_a_buffer_that_the_user_resized_is_not_overwritten():
    def go(size, steps, **keywords):
        model = net()
        model.register_buffer("queue", torch.zeros(size))
        train("run", model=model, steps=steps, **keywords)

    go(4, 2)
    with pytest.raises(treadle.Changed, match="queue"):
        go(8, 4)
    with pytest.raises(treadle.UsageError, match=r"queue is \[4\] there and \[8\] here"):
        go(8, 4, allow=["model"])


class Holder:
    def __init__(self):
        self.value = torch.zeros(2)

    def state_dict(self):
        return {"value": self.value}


@pytest.mark.parametrize("name", ["array", "holder.value"])
def test_nan_in_any_state_is_named_with_the_steps_between_checks(name):
    state = {"array": np.zeros(2), "holder": Holder()}

    def spoil(step):
        (state["array"] if name == "array" else state["holder"].value)[0] = math.nan if step.number > 5 else math.inf

    with pytest.raises(treadle.Diverged, match=f"{name} stopped being finite between steps 5 and 8"):
        train("run", state=state, save=4, hooks=spoil)
    assert treadle.open("run").checkpoints == [4]


def test_a_callable_object_needs_a_state_dict_and_a_name_may_not_clash():
    class Stopper:
        def __call__(self): ...

    with pytest.raises(treadle.UsageError, match="Stopper, which cannot be saved"):
        train("run", state={"stopper": Stopper()}, hooks=crash_at(1))
    with pytest.raises(treadle.UsageError, match="another name"):
        train("run", state={"model": net()})
    code = [loss, partial(loss), Stopper, torch.tanh, np.exp, net().forward]
    assert interrupted(lambda hook: train("other", state={"code": code}, steps=2, hooks=hook), [1])[2].step == 2


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_default_dicts_and_sparse_tensors_come_back():
    def go(run, hook=()):
        state = {"nested": defaultdict(lambda: defaultdict(lambda: [0])), "graph": torch.eye(2).to_sparse_csr()}
        graph = state["graph"]

        def note(step):
            state["nested"]["train"][step.number // 2].append(step.number)
            state.setdefault("late", defaultdict(list))[step.number].append(1)
            graph.values().add_(1)

        train(run, state=state, steps=6, hooks=[note, hook or print])
        return state["nested"], state["late"], graph.to_dense().tolist()

    assert go(False) == interrupted(partial(go, "run"), [3])


def test_validation_starts_from_the_first_carried_value_when_the_same_state_is_used_again():
    def program():
        state = {"memory": None}

        def remembering(model, batch):
            out = model(batch[0]) + (0 if state["memory"] is None else state["memory"])
            return {"loss": out.square().mean(), "memory": treadle.Carry(out.mean(0))}

        return lambda run, hook=(): train(run, loss=remembering, state=state, valid=table(8), steps=8, hooks=hook)

    assert_identical(program()(False), interrupted(partial(program(), "run"), [3, 5]))


def test_the_best_may_be_a_recorded_value_and_a_rule_without_values_is_named():
    rules = ["max:test/score", "min:train/los"]
    with treadle.Loop(None, state={}, steps=6, log=1, run="run", best=rules, keep=1, quiet=True) as loop:
        for step in loop:
            step.log({"loss": 1.0})
            if step.number % 2 == 0:
                loop.record({"test/score": {2: 5, 4: 7, 6: 3}[step.number]})
    assert (loop.run.best, loop.run.checkpoints) == ({"max:test/score": {"step": 4, "value": 7}}, [4, 6])
    assert said().count("there is no train/los so far") == 1
    train("sets", valid=treadle.Sets(a=table(9)), steps=1)
    assert "there is no valid/loss" in Path("sets/log.txt").read_text()


def test_a_long_container_is_loaded_as_torch_loads_it():
    def model(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(101)))
        return nn.Sequential(nn.Linear(4, 3), layers)

    trained, _, run = train("run", model=model(0), steps=1, compile=False)
    torch.testing.assert_close(run.load(model(1)).state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_validating_an_average_in_the_checkpoints_buffers_changes_nothing():
    def go(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200), nn.Linear(200, 3))
        return train(run, model=model, steps=4, average=0.5, valid=table(9), validate=1, save=1, keep="all")

    assert_identical(saved := go("run"), go(False))
    torch.testing.assert_close(saved[2].weights(), saved[0].state_dict(), rtol=0, atol=0)


Phase, Parts = Enum("Phase", ["WARM", "MAIN"]), Flag("Parts", ["HEAD", "BODY"])


@dataclass(frozen=True)
class Level:
    value: int = 0


@dataclass(slots=True)
class Tally:
    value: int = 0


GROUND = Level()


@pytest.mark.parametrize("same_objects", [False, True])
@pytest.mark.parametrize("stops", [[2, 4], [-3], [1, -5]])
def test_a_module_may_hold_dataclasses_enums_and_nested_containers(stops, same_objects):
    def build():
        model = net()
        model.phase, model.level, model.tally, model.late = Phase.WARM, GROUND, Tally(), None
        model.inside = {"tallies": [Tally()], "steps": [], "sum": torch.zeros(())}
        model.counts = defaultdict(lambda: 10)
        return model

    def go(hook):
        def edit(step):
            if step.number == 2:
                model.phase, model.late = Phase.MAIN, Level(7)
            model.level = replace(model.level, value=model.level.value + 1)
            model.tally.value += 1
            model.inside["tallies"][0].value += 1
            model.inside["steps"].append(step.number)
            model.inside["sum"] += 1
            model.counts[step.number // 3] += 1

        model = kept if same_objects else build()
        return train("run", model=model, steps=6, hooks=[edit, hook])[0]

    kept = build()
    model = interrupted(go, stops)
    assert (model.phase, model.level, model.tally, model.late) == (Phase.MAIN, Level(6), Tally(6), Level(7))
    assert model.inside == {"tallies": [Tally(6)], "steps": [1, 2, 3, 4, 5, 6], "sum": 6}
    assert model.counts == {0: 12, 1: 13, 2: 11}
    assert (Phase.WARM.name, GROUND) == ("WARM", Level(0))


def test_flags_and_dataclasses_with_slots_come_back():
    def go(hook):
        def count(step):
            tally.value += 1

        state = {"tally": (tally := Tally()), "parts": [Parts(0), Parts.HEAD, Parts.HEAD | Parts.BODY]}
        train("run", state=state, steps=4, hooks=[count, hook])
        return tally, state["parts"]

    assert interrupted(go, [2]) == (Tally(4), [Parts(0), Parts(1), Parts(3)])
