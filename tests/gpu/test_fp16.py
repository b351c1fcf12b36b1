"""Loss scaling on the device, against torch's GradScaler."""

import pytest
import torch
from gpu.programs import SGD
from harness import loss, net, table, train
from torch.testing import assert_close

OVERFLOWS = (1, 4, 5)


def fused_with_tensor_lr(parameters):
    return torch.optim.AdamW(parameters, lr=torch.tensor(1e-3, device="cuda"), fused=True)


@pytest.mark.parametrize(
    ("make_optimizer", "steps"),
    [(SGD, 510), (torch.optim.AdamW, 9), (torch.optim.RMSprop, 9), (fused_with_tensor_lr, 9)],
)
def test_weights_and_scales_are_those_of_a_grad_scaler(make_optimizer, steps):
    def overflowing(scales):
        def scaled(model, batch):
            value = loss(model, batch)["loss"].float()
            boosted = value * (1e9 if len(scales) + 1 in OVERFLOWS else 1)
            boosted.register_hook(lambda gradient: scales.append(gradient.item()))
            return boosted

        return scaled

    ours, theirs, data = [], [], table(8)
    keywords = {"precision": "fp16", "shuffle": False, "clip": 0.5, "compile": False, "device": "cuda", "log": steps}
    model, _, run = train(
        False, data, model=net(), loss=overflowing(ours), make_optimizer=make_optimizer, steps=steps, **keywords
    )
    plain = net().cuda()
    optimizer, scaler = make_optimizer(plain.parameters()), torch.amp.GradScaler(init_scale=1024, growth_interval=500)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            value = overflowing(theirs)(plain, [part.cuda() for part in data])
        scaler.scale(value).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert ours == theirs and ours[-1] == (256 if steps > 505 else 128)
    assert run.metrics["train/skipped"] == len(OVERFLOWS)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=5e-3 if steps > 9 else 1e-4)
