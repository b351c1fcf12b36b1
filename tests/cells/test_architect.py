import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from bench.recipes import cells_reference as reference
from bench.recipes.cells_weights import copy_weights
from treadle.recipes.cells.architect import beta_penalty, first_order_loss, second_order_loss, weights_of
from treadle.recipes.cells.supernet import Supernet


class Pair(nn.Module):
    def __init__(self, w, alphas):
        super().__init__()
        self.w, self.alphas = nn.Parameter(w.double()), nn.Parameter(alphas.double())

    def forward(self, formula):
        return formula(self.w, self.alphas)


def apply(model, formula):
    return model(formula)


def gradient(loss, model):
    return torch.autograd.grad(loss, model.alphas)[0]


def test_the_scalar_example():
    model = Pair(torch.tensor(-2), torch.tensor(2))
    train, valid = (lambda w, a: (w - a) ** 2), (lambda w, a: a * w - 2 * a + 1)
    assert gradient(first_order_loss(model, apply, valid), model) == -4
    loss = second_order_loss(model, apply, train, valid, torch.optim.SGD([model.w], lr=0.1))
    assert loss.item() == pytest.approx(valid(-1.2, 2))
    assert gradient(loss, model).item() == pytest.approx(-2.8)


def test_there_is_no_correction_where_the_weights_do_not_matter():
    model = Pair(torch.tensor(-2), torch.tensor(2)).float()
    sgd = torch.optim.SGD([model.w], lr=0.1)
    assert gradient(second_order_loss(model, apply, lambda w, a: (w - a) ** 2, lambda w, a: 3 * a, sgd), model) == 3


def test_second_order_is_differentiation_through_one_inner_step():
    torch.manual_seed(0)
    model = Pair(torch.randn(5), torch.randn(3))

    def problem():
        x, y = torch.randn(3, 20, 5).double(), torch.randn(20).double()
        return lambda w, a: (a.softmax(0) @ (x @ w).tanh() - y).square().mean()

    train, valid = problem(), problem()
    sgd = torch.optim.SGD([model.w], lr=2.0, momentum=0.9, weight_decay=0.05)
    model(train).backward()
    sgd.step()
    w, alphas = model.w.detach().clone(), model.alphas.detach().clone()

    (inner,) = torch.autograd.grad(model(train), model.w, create_graph=True)
    ahead = model.w - 2.0 * (0.9 * sgd.state[model.w]["momentum_buffer"] + inner + 0.05 * model.w)
    exact, direct = (gradient(valid(at, model.alphas), model) for at in (ahead, ahead.detach()))
    found = gradient(second_order_loss(model, apply, train, valid, sgd), model)
    first = gradient(first_order_loss(model, apply, valid), model)
    assert (found - exact).norm() < 1e-3 * exact.norm()
    assert min((other - exact).norm() for other in (first, direct)) > 0.1 * exact.norm()
    assert torch.equal(model.w, w) and torch.equal(model.alphas, alphas)


@pytest.mark.parametrize("second_order", [False, True])
def test_a_network_gets_the_plain_gradient_and_is_left_as_it_was(second_order):
    torch.manual_seed(0)
    ours, plain = Supernet(2, 3, 1, 4, 2).double(), reference.SearchNetwork(2, 3, 1, 4, 2).double()
    copy_weights(ours, plain)
    train, valid = ((torch.randn(4, 1, 8, 8).double(), torch.arange(4)) for _ in range(2))
    alphas, before = nn.Parameter(ours.alphas.detach().clone()), copy.deepcopy(ours.state_dict())
    sgds = [torch.optim.SGD(w, lr=0.5, weight_decay=0.1) for w in (weights_of(ours).values(), plain.parameters())]
    adam, expected = torch.optim.Adam([alphas]), []
    adam.register_step_pre_hook(lambda *_: expected.append(alphas.grad.clone()))
    reference.search_step(plain, alphas, sgds[1], adam, train, valid, second_order)

    def criterion(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    if second_order:
        second_order_loss(ours, criterion, train, valid, sgds[0]).backward()
    else:
        first_order_loss(ours, criterion, valid).backward()
    assert_close(ours.alphas.grad, expected[0])
    assert_close(ours.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in weights_of(ours).values())
    ours(train[0])
    assert not torch.equal(ours.stem[1].running_mean, before["stem.1.running_mean"])  # tracking is back on


def test_second_order_ignores_autocast():
    torch.manual_seed(0)
    model, x, found = Supernet(2, 3, 1, 4, 1), torch.randn(4, 1, 8, 8), []
    sgd = torch.optim.SGD(weights_of(model).values(), lr=0.1)
    for half in (False, True):
        with torch.autocast("cpu", enabled=half):
            loss = second_order_loss(model, lambda call, batch: call(batch).square().mean(), x, -x, sgd)
        found.append(gradient(loss, model))
    assert torch.equal(*found)


def test_the_beta_penalty_pulls_hardest_on_the_likeliest_operation():
    alphas = torch.randn(2, 14, 8, requires_grad=True)
    assert_close(torch.autograd.grad(beta_penalty(alphas), alphas)[0], alphas.softmax(-1) / 28)
