import pytest
import torch

from treadle.recipes.sequence import soap
from treadle.recipes.sequence.soap import Soap

SETTINGS = {"lr": 0.1, "betas": (0.9, 0.97), "weight_decay": 0.2}


def descend(kind, start, gradients):
    weight = start.clone().requires_grad_()
    optimizer = kind([weight], **SETTINGS)
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape)))


def test_a_vector_moves_as_under_adamw():
    start, gradients = randn(5), randn(25, 5)
    torch.testing.assert_close(descend(Soap, start, gradients), descend(torch.optim.AdamW, start, gradients))


def test_a_matrix_moves_as_under_adamw_in_the_eigenbasis_of_its_gradients():
    start, (left, _, right) = randn(6, 4), torch.linalg.svd(randn(6, 4), full_matrices=False)
    rotated = left * randn(45, 1, 4) * torch.tensor([1, 3, 0.5, 2])  # orthogonal columns, whose order by size changes
    expected = descend(torch.optim.AdamW, start @ right.T, rotated) @ right
    torch.testing.assert_close(descend(Soap, start, rotated @ right), expected)


def test_a_wide_matrix_moves_as_its_blocks_would(monkeypatch):
    start, gradients = randn(9, 7), randn(22, 9, 7)
    expected = [descend(Soap, start[:, part], gradients[..., part]) for part in (slice(4), slice(4, 7))]
    monkeypatch.setattr(soap, "WIDEST", 4)
    torch.testing.assert_close(descend(Soap, start, gradients), torch.cat(expected, dim=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_without_a_gradient_a_matrix_only_decays(dtype):
    start = randn(3, 4).to(dtype)
    torch.testing.assert_close(descend(Soap, start, torch.zeros(3, 3, 4, dtype=dtype)), start * 0.98**3)
