"""A schedule-free optimizer trains in train mode, and its good weights are those of eval mode."""

from functools import partial

import pytest
import schedulefree
from harness import assert_identical, interrupted, loss, net, table, train
from torch.testing import assert_close

KINDS = ["AdamWScheduleFree", "SGDScheduleFree", "RAdamScheduleFree", "AdamWScheduleFreeReference"]


@pytest.fixture(params=KINDS)
def make_optimizer(request):
    return partial(getattr(schedulefree, request.param), lr=0.05, weight_decay=0.01)


def test_it_is_validated_saved_and_left_as_by_hand(make_optimizer):
    twin, valid, scores, weights = net(), table(9), [], []
    optimizer = make_optimizer(twin.parameters())
    for _ in range(3):
        optimizer.train()
        for batch in zip(*(column.split(8) for column in table()), strict=True):
            optimizer.zero_grad()
            loss(twin, batch)["loss"].backward()
            optimizer.step()
        optimizer.eval()
        scores.append(loss(twin, valid)["loss"].item())
        weights.append({name: each.clone() for name, each in twin.state_dict().items()})
    keywords = {"make_optimizer": make_optimizer, "valid": valid, "epochs": 3, "shuffle": False, "keep": "all"}
    model, trained, run = train("run", model=net(), **keywords)
    assert [row["valid/loss"] for row in run.history if "valid/loss" in row] == pytest.approx(scores, rel=1e-5)
    assert_close([run.weights(step) for step in (7, 14, 21)], weights)
    assert_close(model.state_dict(), twin.state_dict())
    trained.train()
    optimizer.train()
    assert_close(model.state_dict(), twin.state_dict())


def test_validating_and_saving_leave_the_training_weights_exactly(make_optimizer):
    often = train("often", make_optimizer=make_optimizer, valid=table(9), validate=1)
    never = train(False, make_optimizer=make_optimizer)
    assert_close(often[0].state_dict(), never[0].state_dict(), rtol=0, atol=0)


def test_a_stopped_run_resumes_bit_for_bit(make_optimizer):
    start = partial(train, make_optimizer=make_optimizer, valid=table(9))
    assert_identical(interrupted(lambda hook: start("run", hooks=hook), [3, -9, 15]), start(False))


def test_a_finished_run_loads_and_extends_bit_for_bit(make_optimizer):
    start = partial(train, make_optimizer=make_optimizer, log=1)
    first, again = start("run", steps=10), start("run", steps=10)
    assert_close(again[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)
    assert_identical(start("run", steps=20), start(False, steps=20))


def test_an_optimizer_that_the_user_has_put_in_train_mode_ends_alike(make_optimizer):
    def switched_on(parameters):
        (optimizer := make_optimizer(parameters)).train()
        return optimizer

    assert_identical(train(False, make_optimizer=switched_on), train(False, make_optimizer=make_optimizer))
