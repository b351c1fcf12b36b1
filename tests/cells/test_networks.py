import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bench.recipes import cells_reference as reference
from bench.recipes.cells_weights import copy_weights, counterparts
from treadle import UsageError
from treadle.recipes.cells import norm
from treadle.recipes.cells.architect import weights_of
from treadle.recipes.cells.depthwise import Depthwise
from treadle.recipes.cells.network import AuxiliaryHead, Network
from treadle.recipes.cells.parsing import read_genotype
from treadle.recipes.cells.size import measure
from treadle.recipes.cells.supernet import Supernet

V2 = read_genotype("DARTS_V2")
EVERYTHING = read_genotype("""Genotype(
    normal=[('conv_7x1_1x7', 0), ('dil_conv_5x5', 0), ('sep_conv_7x7', 2), ('none', 1), ('avg_pool_3x3', 3),
            ('avg_pool_3x3', 3), ('skip_connect', 1), ('skip_connect', 4)], normal_concat=[0, 2, 5],
    reduce=[('conv_7x1_1x7', 0), ('skip_connect', 1), ('sep_conv_7x7', 1), ('none', 0), ('dil_conv_3x3', 1),
            ('skip_connect', 2), ('avg_pool_3x3', 0), ('sep_conv_5x5', 3)], reduce_concat=[4, 5])""")


@pytest.fixture(autouse=True)
def fold_small_maps_too(monkeypatch):
    monkeypatch.setattr(norm, "FEWEST_ELEMENTS", 0)


def assert_same_gradients_and_statistics(ours, plain):
    for tensor, parts in counterparts(ours, plain):
        if tensor.requires_grad:
            assert_close(tensor.grad, torch.cat([part.grad for part in parts]))
        else:
            assert_close(tensor, torch.cat(parts))


@pytest.mark.parametrize(
    ("name", "channels", "layers", "shape", "counts"),
    [
        ("DARTS_V1", 36, 20, (3, 32, 32), (3_169_414, 3_645_840)),
        ("DARTS_V2", 36, 20, (3, 32, 32), (3_349_342, 3_825_768)),
        ("DARTS_V1", 16, 8, (1, 28, 28), (232_026, 667_492)),
        ("DARTS_V2", 16, 8, (1, 28, 28), (245_242, 680_708)),
    ],
)
def test_published_parameter_counts(name, channels, layers, shape, counts):
    assert measure(read_genotype(name), channels, layers, shape, 10)[:2] == counts


def test_the_search_network_has_the_published_size():
    network = Supernet(16, 8, 3, 10)
    assert sum(weight.numel() for weight in weights_of(network).values()) == 1_930_618
    assert network.alphas.shape == (2, 14, 8) and 5e-4 < network.alphas.std() < 2e-3


def test_macs_are_those_of_the_plain_network():
    plain, macs = reference.Network(EVERYTHING, 4, 4, classes=7).eval(), []
    for module in plain.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.register_forward_hook(lambda layer, _, y: macs.append(y.numel() * layer.weight[0].numel()))
    plain(torch.zeros(1, 3, 12, 16))
    assert measure(EVERYTHING, 4, 4, (3, 12, 16), 7).macs == sum(macs)


@given(st.sampled_from([3, 5, 7]), st.integers(1, 2), st.integers(1, 2), st.integers(1, 9), st.integers(1, 9))
def test_depthwise_gradients_are_torchs_own(size, stride, dilation, height, width):
    torch.manual_seed(0)
    layer = Depthwise(5, size, stride, dilation)
    x = torch.randn(2, 5, height, width).to(memory_format=torch.channels_last).requires_grad_()
    ours = layer(x)
    plain = F.conv2d(x.double(), layer.weight.double(), None, stride, dilation * (size // 2), dilation, 5).float()
    outer = torch.randn_like(plain)
    found, expected = ((y, *torch.autograd.grad(y, (x, layer.weight), outer)) for y in (ours, plain))
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@given(
    st.integers(1, 15), st.booleans(), st.sampled_from([torch.contiguous_format, torch.channels_last]), st.booleans()
)
def test_folded_normalisation_is_torchs_own(channels, affine, layout, half):
    torch.manual_seed(0)
    ours, plain = norm.Norm(channels, affine), torch.nn.BatchNorm2d(channels, affine=affine)
    for parameter in ours.parameters():
        torch.nn.init.normal_(parameter)
    plain.load_state_dict(ours.state_dict())
    x, outer = (torch.randn(2, 4, channels, 6, 2) + torch.arange(6)[:, None]).to(
        torch.bfloat16 if half else torch.float
    )
    x, results = x.to(memory_format=layout).requires_grad_(), []
    for layer, y in ((ours, ours(x)), (plain, plain(x.float()))):
        assert ("Folded" in y.grad_fn.name()) == (layer is ours)
        results.append([y, *torch.autograd.grad(y, (x, *layer.parameters()), outer)])
    tolerance = 0.03 if half else 1e-4
    assert_close(*results, atol=tolerance, rtol=tolerance, check_dtype=False)
    assert_close((ours.running_mean, ours.running_var), (plain.running_mean, plain.running_var))


@pytest.mark.parametrize(("genotype", "drop"), [(V2, 0.3), (EVERYTHING, 0.3), (V2, 0.0)], ids=["v2", "all", "whole"])
def test_the_network_equals_the_plain_one(genotype, drop):
    torch.manual_seed(0)
    ours, plain = Network(genotype, 2, 4, 3, 10, auxiliary=True).double(), reference.Network(genotype, 2, 4).double()
    copy_weights(ours, plain)
    x, outputs = torch.randn(4, 3, 32, 32, dtype=torch.float64), []
    for forward in (lambda: ours.with_auxiliary(x, x.new_tensor([drop])), lambda: plain(x, drop)):
        torch.manual_seed(1)
        outputs.append(forward())
        sum(logits.sin().sum() for logits in outputs[-1]).backward()
    assert_close(*outputs)
    assert_same_gradients_and_statistics(ours, plain)
    assert_close(ours.eval()(x), plain.eval()(x, drop)[0])


@pytest.mark.parametrize(("nodes", "inputs"), [(4, 3), (1, 1)])
def test_the_search_network_equals_the_plain_one(nodes, inputs):
    torch.manual_seed(0)
    ours = Supernet(2, 4, inputs, 10, nodes).double()
    plain = reference.SearchNetwork(2, 4, inputs, nodes=nodes).double()
    copy_weights(ours, plain)
    alphas = torch.nn.init.normal_(ours.alphas).detach().clone().requires_grad_()
    x = torch.randn(3, inputs, 12, 8, dtype=torch.float64)
    outputs = ours(x), plain(x, *alphas)
    sum(logits.sin().sum() for logits in outputs).backward()
    assert_close(*outputs)
    assert_close(ours.alphas.grad, alphas.grad)
    assert_same_gradients_and_statistics(ours, plain)
    assert_close(ours.eval()(x), plain.eval()(x, *alphas))


def test_half_precision_follows_full_precision():
    torch.manual_seed(0)
    network, x, results = Supernet(4, 3, 1, 10, 2), torch.randn(16, 1, 12, 12), []
    for half in (False, True):
        with torch.autocast("cpu", enabled=half):
            logits = network(x)
        gradients = torch.autograd.grad(F.cross_entropy(logits.float(), torch.arange(16) % 10), network.parameters())
        results.append([gradients[0].flatten(), torch.cat([gradient.flatten() for gradient in gradients])])
    assert logits.dtype == torch.bfloat16
    assert all(F.cosine_similarity(a, b, 0) > 0.95 for a, b in zip(*results, strict=True))


@pytest.mark.parametrize("sides", [(2, 2), (3, 6), (7, 7), (8, 8), (9, 16)])
def test_the_auxiliary_head_pools_any_map_to_2x2(sides):
    head, x, seen = AuxiliaryHead(3, 10), torch.randn(2, 3, *sides), []
    head[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    head(x)
    stride = {(7, 7): 2, (8, 8): 3}.get(sides)
    assert_close(seen[0], F.avg_pool2d(x.relu(), 5, stride) if stride else F.adaptive_avg_pool2d(x.relu(), 2))


def test_sides_must_halve_twice():
    with pytest.raises(UsageError, match=r"30x32.*multiple of 4"):
        Network(V2, 2, 3, 1, 10)(torch.zeros(2, 1, 30, 32))
