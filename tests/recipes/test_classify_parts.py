"""The fast net, its optimizer and the report's section."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from treadle import vision
from treadle.recipes.classify import Classify, linear, mirrors
from treadle.recipes.classify.fast import Whitening
from treadle.recipes.classify.model import Classifier, new_net
from treadle.recipes.classify.muon import Muon, orthogonalise
from treadle.recipes.classify.sections import mistakes
from treadle.recipes.classify.settings import LEAST_SIDE

sides = st.integers(LEAST_SIDE, 70)


def untrained(shape, classes, **given):
    settings = Classify(**given).fitted_to(shape, 100, 100)
    return Classifier(settings, shape, new_net(settings, shape, classes))


def test_whitened_patches_are_uncorrelated():
    images = vision.load_images("digits")
    x = vision.normalise(images.train[0], images.mean, images.std)
    stem = Whitening(1)
    stem.fit(x)
    positive, negative = stem(x).chunk(2, dim=1)
    features = (positive - negative).transpose(0, 1).flatten(1)
    torch.testing.assert_close(features @ features.T / features.shape[1], torch.eye(len(features)), atol=0.05, rtol=0)


@given(st.sampled_from(["fast", "photo", "resnet20"]), st.sampled_from([1, 3]), sides, sides, st.integers(1, 9))
def test_a_lone_image_of_any_shape_trains(name, channels, height, breadth, width):
    model = untrained((channels, height, breadth), 3, model=name, width=width, flip=False)
    assert model(torch.zeros(1, channels, height, breadth, dtype=torch.uint8)).shape == (1, 3)


def test_with_flip_an_image_and_its_mirror_get_one_answer():
    images = vision.load_images("digits")
    x = images.test[0][:8]
    for flip in (True, False):
        model = untrained(images.shape, 10, flip=flip).eval()
        model.measure(images)
        assert torch.equal(model(x), model(x.flip(3))) == flip


@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_orthogonalise_applies_its_polynomial_to_the_singular_values(rows, columns, seed):
    matrix = torch.randn(rows, columns, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm()
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalise(matrix), left @ values.diag() @ right, atol=1e-4, rtol=0)


def descend(weight, optimizer, steps=3):
    for step in range(steps):
        weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_moves_as_under_torchs_muon(layout):
    start = F.normalize(torch.randn(8, 36, generator=torch.Generator().manual_seed(9)))
    ours = start.view(8, 4, 3, 3).clone(memory_format=layout).requires_grad_()
    theirs = start.clone().requires_grad_()
    optimizer = torch.optim.Muon([theirs], lr=0.01, momentum=0.8, weight_decay=0, ns_steps=3)

    @optimizer.register_step_pre_hook
    def keep_the_norm(*_):
        theirs.data *= 8**0.5 / theirs.data.norm()

    moved = descend(ours, Muon([ours], lr=0.01, momentum=0.8)).flatten(1) - start
    expected = descend(theirs, optimizer) - start
    assert (moved - expected).norm() < 0.03 * expected.norm()  # torch's iteration runs in bfloat16


def test_other_weights_move_as_under_nesterov_sgd():
    ours, theirs = torch.ones(3, 5, requires_grad=True), torch.ones(3, 5, requires_grad=True)
    expected = descend(theirs, torch.optim.SGD([theirs], lr=0.1, momentum=0.8, nesterov=True))
    torch.testing.assert_close(descend(ours, Muon([ours], lr=0.5, momentum=0.8)), expected)


def test_mistakes_are_counted_by_truth_and_shown_worst_first():
    logits = torch.tensor([[0.8, 0.2], [0.4, 0.6], [0.1, 0.9], [0.3, 0.7]]).log()
    read = torch.zeros(4, 1, 5, 5, dtype=torch.uint8).__getitem__
    text, matrix, worst = mistakes("test images", read, torch.tensor([0, 0, 0, 1]), logits, ["cat", "dog"]).panels
    assert text["text"] == "Wrong answers: 2 of 4 test images."
    assert matrix["values"] == [[1, 2], [0, 1]]
    assert worst["captions"] == ["cat, taken for dog (90%)", "cat, taken for dog (60%)"]


def test_the_head_is_scikit_learns_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(90) % 3
    x = torch.randn(90, 6, generator=generator) + torch.randn(3, 6, generator=generator)[labels]
    x = (x - x.mean(0)) / x.std(0, correction=0)
    scaled = x / 1.1 / 6**0.5
    expected = LogisticRegression(C=1 / (0.01 * 90), tol=1e-8).fit(scaled, labels).predict_proba(scaled)
    head = linear.fit(3 * x + 50, labels, 3, 0.01)
    torch.testing.assert_close(head(3 * x + 50).softmax(1), torch.tensor(expected).float(), atol=2e-3, rtol=0)


def test_cross_validation_is_not_fooled_by_features_that_can_be_learnt_by_heart():
    x, labels = torch.randn(60, 200, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 2
    head, accuracy = linear.best_fit(x, labels, 2)
    assert (head(x).argmax(1) == labels).all() and accuracy < 0.7


STROKES = {"-": [[0, 0, 0], [1, 1, 1], [0, 0, 0]], "/": [[0, 0, 1], [0, 1, 0], [1, 0, 0]]}
STROKES |= {"|": np.transpose(STROKES["-"]), "\\": np.fliplr(STROKES["/"]), " ": np.zeros((3, 3))}
STROKES |= {"+": np.maximum(STROKES["-"], STROKES["|"]), "x": np.maximum(STROKES["/"], STROKES["\\"])}


@pytest.mark.parametrize(("signs", "safe"), [("-|+x", True), ("/\\", False), ("-|+x -|+x/\\", False), ("  ", False)])
def test_flips_need_evidence_that_a_mirror_keeps_every_class(signs, safe):
    """With both slashes, the set as a whole looks the same in a mirror. Blank images are evidence of nothing."""
    noise = np.random.default_rng(0)
    labels = np.arange(30 * len(signs)) % len(signs)
    x = noise.integers(60, size=(len(labels), 14, 14), dtype=np.uint8)
    for image, label, (top, left) in zip(x, labels, noise.integers(1, 5, (len(x), 2)), strict=True):
        image[top : top + 9, left : left + 9] += np.kron(STROKES[signs[label]], np.full((3, 3), 190)).astype(np.uint8)
    np.savez("d.npz", x=x, y=labels if signs.isspace() else np.array(list(signs))[labels])
    assert mirrors.keep_class(vision.load_images("d.npz", valid=1, test=False)) == safe
