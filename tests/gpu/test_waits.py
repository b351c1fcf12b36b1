"""Between rows the host never waits for the device, and sums need no float64 there."""

import pytest
import torch
from gpu.devices import simulated_only, waits_forbidden
from gpu.programs import FEATURES, padded, with_feature
from harness import assert_identical, interrupted, net, table, train, untimed

import treadle


@pytest.mark.parametrize("feature", FEATURES)
def test_no_step_waits(feature):
    with waits_forbidden(3, 19) as hook:
        with_feature(feature, hook)


@pytest.mark.parametrize("feature", ["plain", "padded labels with accumulation", "monitors"])
def test_folding_a_long_window_does_not_wait(feature):
    with waits_forbidden(3, 140) as hook:
        with_feature(feature, hook, steps=141)


def test_a_hand_written_step_does_not_wait():
    model = net()
    state = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters()))}
    keywords = {"batch_size": 8, "steps": 20, "log": 20, "clip": 1.0, "run": False, "quiet": True}
    with waits_forbidden(2, 19) as hook, treadle.Loop(table(), state=state, hooks=hook, **keywords) as loop:
        for step in loop:
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(step.batch[0]), step.batch[1])).backward()
            optimizer.step()
            step.log({"loss": loss})


def test_a_transformers_model_waits_no_more_than_by_itself():
    from transformers import BertConfig, BertForTokenClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForTokenClassification(BertConfig(vocab_size=9, num_labels=9, **sizes))

    def loss(model, batch):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("default")  # the library looks at its attention mask
        model.classifier.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode(mode))
        return model(**batch).loss

    with waits_forbidden(2, 7) as hook:
        keywords = {"device": "cuda", "accumulate": 2, "steps": 8, "log": 8, "compile": False, "hooks": hook}
        train(False, padded(), model=model, loss=loss, **keywords)


@pytest.mark.parametrize("feature", ["micro-batches", "padded labels with accumulation", "monitors"])
def test_values_are_those_of_the_cpu(feature):
    gpu, cpu = (with_feature(feature, device=device) for device in ("cuda", "cpu"))
    assert_same_metrics(gpu[2], cpu[2], rel=1e-3)


def assert_same_metrics(run, expected, rel):
    assert run.metrics == {name: pytest.approx(value, rel=rel) for name, value in expected.metrics.items()}


def test_stall_cuts_one_step_later_than_on_the_cpu_and_resumes():
    def go(run, hook=(), device="cuda"):
        def rising(model, batch):
            return model(batch[0]).sum() * 0 + batch[1].float().mean()

        data, stall = (table()[0], torch.arange(50)), treadle.Stall(window=5)
        keywords = {"shuffle": False, "batch_size": 2, "steps": 12, "log": 1, "schedule": stall, "hooks": hook}
        return train(run, data, loss=rising, device=device, **keywords)

    def first_cut(result):
        return next(row["step"] for row in result[2].history if row["train/lr"] < 9e-4)

    straight = go("straight")
    assert (first_cut(go("cpu", device="cpu")), first_cut(straight)) == (6, 7)
    assert_identical(straight, interrupted(lambda hook: go("stopped", hook), [3, 5, 6]))


@pytest.fixture
def without_float64(monkeypatch):
    """Any float64 operand on the device then raises."""
    return lambda: monkeypatch.setattr(torch.cuda.get_device_properties(), "has_fp64", False)


@simulated_only
@pytest.mark.parametrize("feature", FEATURES)
def test_a_device_without_float64_gives_the_same_values_and_does_not_wait(feature, without_float64):
    keywords = {"steps": 10, "valid": FEATURES[feature]().get("data", table(9)), "validate": 10}
    expected = with_feature(feature, **keywords)[2]
    without_float64()
    with waits_forbidden(3, 6) as hook:
        assert_same_metrics(with_feature(feature, hook, **keywords)[2], expected, rel=1e-6)


@simulated_only
def test_sums_are_exact_without_float64_and_resume(without_float64):
    def go(run, hook=()):
        def counted(model, batch):
            large = torch.full((), 2.0**24, device="cuda")
            return {
                "loss": model(batch[0]).square().mean(),
                "sum": treadle.Sum(batch[1].sum() * large + batch[2].sum()),
            }

        data = table(80)[0], (torch.arange(80) == 0).float(), (torch.arange(80) > 0).float()
        return train(run, data, loss=counted, model=net(), device="cuda", batch_size=1, steps=80, log=80, hooks=hook)

    without_float64()
    straight = go("straight")
    assert untimed(straight[2])[-1]["train/sum"] == 2**24 + 79
    assert_identical(straight, interrupted(lambda hook: go("stopped", hook), [70]))
