"""`treadle.hf.loss` on a GPU, with models just large enough for it to skip work there."""

import pytest
import torch
from gpu.devices import Waits
from hf_models import outcome, own_loss, padded, tiny

import treadle
from treadle.hf.families import IS_KNOWN_VERSION

pytestmark = pytest.mark.skipif(not IS_KNOWN_VERSION, reason="this Transformers takes the plain way")
WIDE = {"hidden_size": 1536, "num_hidden_layers": 1}


def on_gpu(model, batch):
    return model.cuda(), {key: value.cuda() for key, value in batch.items()}


@pytest.mark.parametrize(
    ("family", "task", "settings", "most"),
    [
        ("llama", "causal", WIDE, 0.7),
        ("bert", "sequence", WIDE, 0.4),
        ("t5", "seq2seq", WIDE, 1.01),
        ("gemma2", "causal", {"hidden_size": 8, "vocab_size": 2**17}, 0.4),
    ],
)
def test_the_gradients_are_the_padded_batchs(family, task, settings, most):
    model, batch = on_gpu(tiny(family, task, **settings), padded(task))
    ours, own = outcome(treadle.hf.loss, model, batch), outcome(own_loss, model, batch)
    largest = max(gradient.abs().max().item() for gradient in own[1].values())
    torch.testing.assert_close(ours[:2], own[:2], rtol=1e-3, atol=1e-3 * largest)
    assert ours[2] < most * own[2]


def test_it_waits_once_for_the_lengths():
    model, batch = on_gpu(tiny("llama", **WIDE), padded())
    with Waits() as waits:
        treadle.hf.loss(model, batch).backward()
    assert waits.count == 1


def test_a_small_batch_is_left_to_the_model():
    model, batch = on_gpu(tiny("llama"), padded())
    assert outcome(treadle.hf.loss, model, batch)[2] == outcome(own_loss, model, batch)[2]
