import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import treadle

resnet = pytest.importorskip("torchvision.models.resnet")


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def hooked(model):
    def zero_some(module, inputs, output):
        output.view(len(output), -1)[:, :3] = 0

    model.layer2[0].conv1.register_forward_hook(zero_some)


def with_dropout(model):
    model.layer3.append(nn.Dropout(0.0))


@pytest.mark.parametrize("block", [resnet.BasicBlock, resnet.Bottleneck])
@pytest.mark.parametrize("edit", [None, hooked, with_dropout])
def test_a_resnet_gets_channels_last_unless_it_was_edited(block, edit):
    torch.manual_seed(0)
    model = resnet.ResNet(block, [1, 1, 1, 1], num_classes=3).cuda()
    batch = torch.randn(4, 3, 64, 64).cuda(), torch.randint(3, (4,)).cuda()
    if edit:
        edit(model)
    expected = loss(copy.deepcopy(model), batch)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run = treadle.fit(model, loss, [batch], optimizer=optimizer, steps=1, precision="tf32", run=False, quiet=True)
    assert run.plan["updates"]["optimizer"]["channels_last"] == (edit is None)
    assert_close(run.metrics["train/loss"], expected.item(), rtol=1e-2, atol=0)
