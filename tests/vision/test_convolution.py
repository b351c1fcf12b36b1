import os
import subprocess
import sys

PROGRAM = """
import torch
from treadle.vision.convolution import conv2d
for channels, size, side in [(1, 1, 8), (4, 1, 7), (7, 1, 14), (8, 1, 8), (4, 3, 8)] * 10:
    x = torch.randn(16, channels, side, side).to(memory_format=torch.channels_last).requires_grad_()
    weight = torch.randn(16, channels, size, size, requires_grad=True)
    outputs = conv2d(x, weight, 2), torch.conv2d(x.double(), weight.double(), None, 2, size // 2).float()
    found, expected = ((y, torch.autograd.grad(y.square().mean(), (x, weight))) for y in outputs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
"""


def test_narrow_strided_convolutions_train_with_avx2():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True, timeout=60)
