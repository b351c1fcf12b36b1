"""A run takes the device memory of a plain loop, and fits into less with micro-batches."""

import signal
import time
from functools import partial

import pytest
import torch
from gpu.devices import memory_limit, peak_memory, python
from gpu.programs import MIB, SGD, editing, heavy, hungry, plain_loop
from harness import assert_identical, interrupted, loss, net, signal_at, table, train, untimed
from torch.testing import assert_close

import treadle

LIMIT = 120 * MIB  # room for 6 hungry samples and the allocator's own needs, but not for 8


@pytest.fixture(autouse=True)
def warm():
    """cuBLAS takes a workspace for each thread and type at its first use."""
    train(False, device="cuda", steps=2, valid=table(9))


@pytest.mark.parametrize("average", [None, 0.9])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, SGD], ids=["AdamW", "SGD"])
@pytest.mark.parametrize("more", [{}, {"valid": table(9), "validate": 1, "save": 1, "clip": 1.0}], ids=["", "saves"])
def test_the_peak_is_a_plain_loops_also_after_a_resume(optimizer, average, more):
    plain = peak_memory(lambda: plain_loop(heavy(), optimizer, average))
    keywords = {"make_optimizer": optimizer, "average": average, "device": "cuda", "compile": False} | more
    for steps in (3, 5):
        assert 0.7 * plain < peak_memory(lambda: train("run", model=heavy(), steps=steps, **keywords)) < 1.1 * plain  # noqa: B023


def fitted(run, hook=(), noisy=True, appetites=(16 * MIB, 0), **keywords):
    defaults = {"loss": editing, "batch_size": 20, "steps": 8, "micro_batch_size": "auto", "valid": table(30, 1)}
    keywords = defaults | {"make_optimizer": SGD, "device": "cuda", "compile": False, "hooks": hook} | keywords
    return train(run, table(60), model=hungry(noisy, *appetites), **keywords)


def assert_follows(result, expected):
    assert_close(result[0].state_dict(), expected[0].state_dict())
    assert untimed(result[2]) == [pytest.approx(row, rel=1e-5) for row in untimed(expected[2])]


def test_auto_ends_with_the_weights_of_whole_batches():
    whole = fitted("whole", noisy=False, appetites=(0, 0), micro_batch_size=None)
    with memory_limit(LIMIT):
        assert_follows(halved := fitted("halved", noisy=False), whole)
    assert halved[2].plan["micro_batches"] == [[1, 10], [1, 5]]


def test_a_failed_pass_leaves_no_trace_in_buffers_draws_or_the_batch():
    with memory_limit(LIMIT):
        assert_identical(fitted("auto"), fitted("fixed", micro_batch_size=5))


def test_without_auto_the_error_names_it():
    with memory_limit(LIMIT), pytest.raises(torch.OutOfMemoryError) as caught:
        fitted("run", micro_batch_size=None)
    assert 'micro_batch_size="auto"' in caught.value.__notes__[0]


def test_one_sample_that_does_not_fit_is_an_error():
    with memory_limit(LIMIT), pytest.raises(torch.OutOfMemoryError) as caught:
        fitted("run", noisy=False, appetites=(2 * LIMIT, 0))
    assert "cannot help" in caught.value.__notes__[0]


def test_validation_halves_by_itself():
    go = partial(fitted, noisy=False)
    whole = go("whole", appetites=(0, 0), micro_batch_size=None)
    with memory_limit(LIMIT):
        assert_follows(halved := go("halved", appetites=(0, 16 * MIB)), whole)
    assert (halved[2].plan["micro_batches"], halved[2].plan["valid_micro_batches"]) == ([], [[3, 10], [3, 5]])


@pytest.mark.parametrize("appetites", [(16 * MIB, 0), (0, 16 * MIB)], ids=["training", "validation"])
def test_auto_resumes_bit_for_bit_even_with_more_memory(appetites):
    go = partial(fitted, appetites=appetites, save=2)
    with memory_limit(LIMIT):
        straight = go("straight")
        with pytest.raises(SystemExit):
            go("stopped", signal_at(4))
    assert_identical(straight, interrupted(partial(go, "stopped"), [-7]))


def squeezed(run, *hooks):
    """Memory gets scarce after step 4, a step after the only checkpoint."""
    ballast = []

    def squeeze(step):
        if step.number == 4:
            torch.cuda.empty_cache()
            ballast.append(torch.empty(240 * MIB, dtype=torch.uint8, device="cuda"))

    with memory_limit(LIMIT + 240 * MIB):
        return fitted(run, [squeeze, *hooks], save=lambda step: step.number == 3)


def test_a_halving_outlives_a_kill_before_the_next_checkpoint():
    assert python("gpu.test_memory").returncode == -signal.SIGKILL
    assert treadle.open("killed").checkpoints == [3]
    straight = squeezed("straight")
    assert straight[2].plan["micro_batches"] == [[5, 10], [5, 5]]
    assert_identical(straight, fitted("killed", save=lambda step: step.number == 3))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_fixed_size_bounds_every_pass_and_keeps_the_weights(device):
    def watched(model, batch):
        sizes.append(len(batch[0]))
        return loss(model, batch)

    sizes, go = [], partial(train, make_optimizer=SGD, device=device, valid=table(9), clip=0.5, loss=watched)
    split = go("split", model=net(), micro_batch_size=3)
    assert max(sizes) == 3
    assert_follows(split, go("whole", model=net()))


def test_a_halving_in_a_steps_second_update_resumes_bit_for_bit():
    def go(run, hook=()):
        first, second = net(noisy=True), hungry()
        one, other = SGD(first.parameters()), SGD(second.parameters())
        state = {"first": first, "second": second, "one": one, "other": other}
        keywords = {"batch_size": 20, "steps": 5, "save": 2, "seed": 0, "device": "cuda", "compile": False}
        with treadle.Loop(table(60), state=state, run=run, micro_batch_size="auto", hooks=hook, **keywords) as loop:
            for step in loop:
                step.update(one, partial(loss, first))
                if step.number == 3:
                    step.update(other, partial(loss, second))
        return first.state_dict()

    with memory_limit(LIMIT):
        assert_close(interrupted(partial(go, "stopped"), [-4]), go("straight"), rtol=0, atol=0)


def test_a_failed_pass_leaves_no_trace_in_what_is_edited_in_place():
    def counting(model, batch):
        for tensor in (model.seen, model.frozen.data, model.by_name["seen"][0], state["seen"]):
            tensor.add_(len(batch[0]))
        model.sizes.append(len(batch[0]))
        return loss(model, batch)

    model, state = hungry(), {"seen": torch.zeros(())}
    model.seen, model.sizes, model.by_name = torch.zeros(()), [], {"seen": [torch.zeros(())]}
    model.frozen = torch.nn.Parameter(torch.zeros(()), requires_grad=False)
    keywords = {"batch_size": 20, "steps": 2, "micro_batch_size": "auto", "device": "cuda", "compile": False}
    with memory_limit(LIMIT):
        train(False, table(60), model=model, loss=counting, state=state, **keywords)
    assert model.sizes == [5] * 8
    assert [each.item() for each in (model.seen, model.frozen, model.by_name["seen"][0], state["seen"])] == [40] * 4


@pytest.mark.parametrize("size", [None, 4])
def test_fit_holds_one_batch_at_a_time(size):
    data, model = (torch.randn(64, 2**15), table(64)[1]), torch.nn.Linear(2**15, 3)
    go = partial(train, False, data, model=model, batch_size=64, micro_batch_size=size, device="cuda", compile=False)
    assert peak_memory(lambda: go(steps=3, make_optimizer=SGD)) < 1.5 * data[0].nbytes


def test_with_a_fixed_size_the_error_says_to_lower_it():
    with memory_limit(LIMIT), pytest.raises(torch.OutOfMemoryError) as caught:
        fitted("run", micro_batch_size=10)
    assert "Lower micro_batch_size" in caught.value.__notes__[0]


def wait_for_checkpoint(step):
    while step.number == 5 and not treadle.open("killed").checkpoints:
        time.sleep(0.05)


if __name__ == "__main__":
    train(False, device="cuda", steps=2, valid=table(9))
    squeezed("killed", wait_for_checkpoint, signal_at(6, number=signal.SIGKILL))
