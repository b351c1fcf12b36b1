import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.recipes.sequence_memory import CONTENDERS, peak_bytes, recall
from bench.recipes.sequence_plain import Plain
from treadle import UsageError
from treadle.recipes.sequence.cells import CELLS
from treadle.recipes.sequence.core import Core, linear
from treadle.recipes.sequence.layout import Layout
from treadle.recipes.sequence.model import Model
from treadle.recipes.sequence.sampling import draw, generate
from treadle.recipes.sequence.scan import Scan


def halves(core):
    for name, parameter in core.double().named_parameters():
        parameter.data.fill_(0.5 if name.endswith("weight") else 0)
    return core


def test_a_new_residual_cells_state_stays_bounded_over_a_long_text():
    torch.manual_seed(0)
    with torch.no_grad():
        outputs, _ = Core(Layout([32], [4], ()), 8, "residual")(torch.randn(1000, 8, 2))
    assert outputs.abs().max() < 5


def column(*values):
    return torch.tensor(values, dtype=torch.float64).view(-1, 1, 1)


def pair(cell="lstm", *, widths=(5,), boundaries=(4,), periods=(), activation="tanh", vskip=False, carry=True, **more):
    torch.manual_seed(0)
    layout = Layout(widths, boundaries, periods, vskip=vskip, carry=carry)
    model = Model(4, layout, cell=cell, activation=activation, **more).double()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    shape = {"cell": cell, "boundaries": boundaries, "periods": periods, "activation": activation}
    return model, Plain(model, vskip=vskip, carry=carry, **shape)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("rnn", [0.635149]), ("lstm", [0.385683, 0.644368]), ("gru", [0.528338]), ("residual", [0.715690])],
)
@pytest.mark.parametrize("vskip", [False, True])
def test_one_update_of_each_cell(cell, expected, vskip):
    state = 0, (tuple(column(0.5, 0.25)[: len(expected)]),)
    _, state = halves(Core(Layout([1], [1], vskip=vskip), 1, cell))(column(1), state)
    assert [part.item() for part in state[1][0]] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("periods", "boundaries", "cuts", "final", "loss", "slope"),
    [
        ([1, 2], [2, 3], [4, 0], [6.69140625, 2.078125], 8.076171875, 22.41796875),
        ([1, 2, 2], [2, 2, 3], [10, 8, 0], None, 38.952297, 127.624535),
    ],
)
def test_wayback_on_a_linear_cell(periods, boundaries, cuts, final, loss, slope):
    layout = Layout([1], boundaries, periods)
    assert layout.cuts == cuts
    core, inputs = halves(Core(layout, 1, "rnn", "identity")), column(*range(1, layout.steps + 1))
    outputs, state = core(inputs[cuts[0] :], None, inputs[: cuts[0]])
    if len(periods) == 3:
        updates = {t: [update[0] for update in tape] for t, tape in outputs.grad_fn.unrolling.tape.items()}
        assert updates == {0: [2], 4: [2], 8: [2, 1], 10: [1, 0], 11: [0]}
    else:
        assert [layer[0].item() for layer in state[1]] == final
    found = outputs.sum(1).mean()
    found.backward()
    assert found.item() == pytest.approx(loss, abs=1e-6)
    assert sum(maps[0].weight.grad.sum() for maps in core.maps).item() == pytest.approx(slope, abs=1e-6)


@st.composite
def shapes(draw):
    depth = draw(st.integers(1, 3))
    shape = {
        "widths": draw(st.lists(st.integers(1, 5), min_size=depth, max_size=depth)),
        "activation": draw(st.sampled_from(["tanh", "elu", "identity"])),
        "vskip": draw(st.booleans()),
        "chunk": draw(st.integers(1, 3)),
        "embedding": draw(st.sampled_from([None, 3, 6])),
        "io_sizes": draw(st.sampled_from([[], [3], [3, 6]])),
        "boundaries": sorted(draw(st.lists(st.integers(1, 3), min_size=depth, max_size=depth))),
    }
    if draw(st.integers(0, 2)):
        periods = draw(st.lists(st.integers(1, 3), min_size=depth - 1, max_size=depth - 1))
        shape |= {"periods": [1, *periods], "carry": draw(st.booleans())}
    return shape


def results(model, forward, segments):
    state, found = None, []
    for segment in segments:
        logits, state = forward(segment, state)
        found.append(logits)
        if torch.is_grad_enabled():
            loss = F.cross_entropy(logits.flatten(0, 1), segment[:, -logits.shape[1] :].flatten())
            found += torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return found


def assert_agree(model, plain):
    segments = torch.randint(4, (2, 3, (model.layout.steps + 1) * model.chunk))
    for training in (True, False):
        with torch.set_grad_enabled(training):
            torch.testing.assert_close(results(model, model, segments), results(model, plain, segments))


@pytest.mark.parametrize("cell", CELLS)
@settings(max_examples=30)
@given(shape=shapes())
def test_outputs_and_gradients_match_plain_autograd(cell, shape):
    assert_agree(*pair(cell, **shape))


def test_a_fused_stack_of_lstms_matches_too():
    model, plain = pair(widths=[3, 5], io_sizes=[6])
    assert model.core.fusable
    assert_agree(model, plain)


@pytest.mark.parametrize("steps", [1, 2, 7, 12])
def test_a_scanned_stack_of_mingrus_matches_too(steps):
    model, plain = pair("mingru", widths=[3, 5], boundaries=[steps], io_sizes=[6])
    assert model.core.scannable
    assert_agree(model, plain)


def test_a_scan_stays_accurate_over_a_long_segment_with_saturated_gates():
    torch.manual_seed(0)
    z = (torch.randn(3001, 4) * torch.tensor([1, 200, 1, 1]) + torch.tensor([0, 0, -8, -200])).sigmoid()
    a, b, start = (1 - z).requires_grad_(), (z * torch.randn(3001, 4)).requires_grad_(), torch.randn(4)
    states = [start.double()]
    for kept, added in zip(a.double(), b.double(), strict=True):
        states.append(kept * states[-1] + added)
    found, expected, slopes = Scan.apply(a, b, start), torch.stack(states[1:]).float(), torch.randn(3001, 4) / 50
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(h, (a, b), slopes) for h in (found, expected)))


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("periods", [(), (1, 2)])
@pytest.mark.parametrize("cell", CELLS)
def test_bf16_stays_close(cell, periods, device):
    model, plain = pair(cell, widths=[8, 8], boundaries=[2, 2], periods=periods, io_sizes=[6])
    segments = torch.randint(4, (2, 8, model.layout.steps + 1), device=device)
    exact = results(model.to(device), plain, segments)
    with torch.autocast(device, torch.bfloat16):
        rounded = results(model.float(), model, segments)
    for got, wanted in zip(rounded, exact, strict=True):
        assert (got - wanted).norm() < 0.06 * wanted.norm()


def test_memory_follows_the_boundaries_and_not_the_segment():
    def peak(period, boundary):
        model = Model(4, Layout([32], [boundary] * 2, [1, period]))
        segment = torch.randint(4, (32, model.layout.steps + 1))
        return peak_bytes(lambda: model(segment)[0].sum().backward())

    short = peak(4, 8)
    assert peak(32, 8) < 1.05 * short
    assert peak(4, 32) > 3 * short


def test_wayback_recalls_a_key_from_beyond_its_bottom_layers_reach():
    assert recall(next(iter(CONTENDERS.values())), seed=1) > 0.95


def test_first_weights():
    torch.manual_seed(0)
    layer = linear(300, 100)
    assert not layer.bias.any()
    assert 0.19 < layer.weight.abs().max() <= 0.2
    assert layer.weight.std().item() == pytest.approx(0.1 * 0.8796, rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([4], [8, 2], [1, 2]), r"reach back \[8, 4\]"),
        (([4], [2, 2], [2, 2]), "must begin with 1"),
        (([4], [2], [1, 2]), "as many --boundaries"),
        (([4, 4, 4], [2, 2], [1, 2]), "as many --widths"),
        (([4], [0]), "--boundaries must be"),
        (([], [1]), "--widths must be"),
    ],
)
def test_impossible_layouts_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        Layout(*arguments)


def test_a_primer_must_fill_a_chunk():
    with pytest.raises(UsageError, match="needs at least 3"):
        generate(pair(chunk=3)[0], torch.tensor([0, 1]), 1, 1.0, torch.Generator())


def test_temperature():
    logits, generator = torch.tensor([1.0, 2, 3]), torch.Generator().manual_seed(0)
    shares = draw(logits.expand(200_000, 3), 0.5, generator).bincount() / 200_000
    assert shares.tolist() == pytest.approx([0.0159, 0.1173, 0.8668], abs=0.002)
    assert draw(logits, 0, generator) == draw(logits, 1e-320, generator) == 2


@given(shape=shapes(), cell=st.sampled_from(list(CELLS)), tail=st.integers(0, 7), length=st.integers(0, 9))
def test_sampling_draws_from_what_the_whole_past_predicts(shape, cell, tail, length):
    model, plain = pair(cell, **shape)
    primer = torch.randint(4, (model.chunk + tail,))
    drawn = generate(model, primer, length, 0.3, torch.Generator().manual_seed(1))
    with torch.no_grad():
        logits = plain(F.pad(drawn, (0, model.chunk + -len(drawn) % model.chunk))[None])[0][0]
    again = torch.Generator().manual_seed(1)
    assert drawn.tolist() == primer.tolist() + [draw(row, 0.3, again) for row in logits[tail : tail + length]]
