"""Tensor subclasses from torchao are saved, and continue bit for bit."""

import sys
from unittest.mock import patch

import pytest
import torch
from harness import interrupted, train, untimed
from torch import nn
from torchao import optim, quantization
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import quantize_, to_nf4

import treadle


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 128), nn.Linear(128, 128, bias=False), nn.Tanh(), nn.Linear(128, 3))


def frozen(quantize):
    def make(seed=0):
        model = net(seed)
        model[0].requires_grad_(False)
        quantize(model[1].requires_grad_(False))
        return model

    return make


def nf4(layer):
    layer.weight = nn.Parameter(to_nf4(layer.weight), requires_grad=False)


def trained_in_int8(seed=0):
    quantize_((model := net(seed))[1], int8_weight_only_quantized_training())
    return model


int8 = frozen(lambda layer: quantize_(layer, quantization.Int8WeightOnlyConfig()))
CASES = {
    "int8": (int8, torch.optim.AdamW),
    "intx": (frozen(lambda layer: quantize_(layer, quantization.IntxWeightOnlyConfig(torch.int4))), torch.optim.AdamW),
    "float8": (frozen(lambda layer: quantize_(layer, quantization.Float8WeightOnlyConfig())), torch.optim.AdamW),
    "nf4": (frozen(nf4), torch.optim.AdamW),
    "trained in int8": (trained_in_int8, optim._AdamW),
    "8-bit state": (net, optim.AdamW8bit),
    "4-bit state": (net, optim.AdamW4bit),
    "fp8 state": (net, optim.AdamWFp8),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_continues_bit_for_bit(case):
    (make, optimizer), inputs = CASES[case], torch.randn(5, 4)

    average = None if make is trained_in_int8 else 0.5

    def go(run, hook=()):
        keywords = {
            "steps": 6,
            "log": 1,
            "average": average,
            "precision": "fp32",
            "valid": (inputs, torch.ones(5).long()),
        }
        with torch.compiler.set_stance("force_eager"):  # its optimizers compile their step
            return train(run, model=make(), make_optimizer=optimizer, hooks=hook, validate=2, **keywords)

    whole, resumed = go(False), interrupted(lambda hook: go("run", hook), [3])
    assert untimed(whole[2]) == untimed(resumed[2])
    for model in (resumed[0], resumed[2].load(make(seed=1))):
        assert type(model[1].weight) is type(whole[0][1].weight)
        assert torch.equal(model(inputs), whole[0](inputs))
    kinds = [[type(each) for own in run[1].state.values() for each in own.values()] for run in (whole, resumed)]
    assert kinds[0] == kinds[1]


def test_quantized_weights_take_no_average():
    with pytest.raises(treadle.UsageError, match="leave out average"):
        train(False, model=trained_in_int8(), average=0.5)


def test_a_class_that_is_not_imported_is_named():
    model, _, run = train("run", model=int8(), steps=1, precision="fp32")
    with patch.dict(sys.modules), pytest.raises(treadle.UsageError, match="import torchao"):
        del sys.modules[type(model[1].weight).__module__]
        run.weights()
