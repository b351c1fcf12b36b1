import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.vision import ResNet20, crop, cutout, flip, normalise

shapes = st.tuples(st.integers(1, 4), st.sampled_from([1, 3]), st.integers(1, 6), st.integers(1, 6))


def noise(shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def offsets(image, cropped, padding):
    padded = np.pad(image.numpy(), ((0, 0), (padding, padding), (padding, padding)))
    _, height, width = image.shape
    corners = itertools.product(range(2 * padding + 1), repeat=2)
    return [(y, x) for y, x in corners if np.array_equal(padded[:, y : y + height, x : x + width], cropped.numpy())]


@given(shapes, st.integers(0, 3), st.sampled_from([torch.contiguous_format, torch.channels_last]))
def test_a_crop_is_a_window_of_the_padded_image(shape, padding, layout):
    images = noise(shape).contiguous(memory_format=layout)
    assert all(offsets(*pair, padding) for pair in zip(images, crop(images, padding), strict=True))


def test_one_batch_holds_every_offset_and_both_flips():
    torch.manual_seed(0)
    images = noise((200, 3, 4, 5))
    found = {offsets(*pair, 1)[0] for pair in zip(images, crop(images, 1), strict=True)}
    assert found == set(itertools.product(range(3), repeat=2))
    flipped = flip(images).numpy()
    kept, mirrored = ((flipped == x).all((1, 2, 3)) for x in (images.numpy(), images.numpy()[..., ::-1]))
    assert (kept ^ mirrored).all() and 70 < kept.sum() < 130


def test_cutout_at_a_corner_is_clipped():
    result = cutout(torch.ones(1, 3, 32, 32), 16, torch.tensor([[3, 30]]))
    assert (result == 0).sum((2, 3)).tolist() == [[110] * 3]


@given(shapes, st.integers(0, 7), st.integers(0, 99))
def test_cutout_matches_slicing(shape, size, seed):
    images = noise(shape)
    centres = np.random.default_rng(seed).integers(shape[2:], size=(shape[0], 2))
    expected = images.clone()
    for image, (top, left) in zip(expected, centres - size // 2, strict=True):
        image[:, max(top, 0) : top + size, max(left, 0) : left + size] = 0
    assert torch.equal(cutout(images, size, torch.tensor(centres)), expected)


def test_cutout_reaches_every_pixel():
    torch.manual_seed(0)
    holes = cutout(torch.ones(200, 1, 3, 5), 1) == 0
    assert (holes.sum((1, 2, 3)) == 1).all() and holes.any(0).all()


def test_normalise():
    images = torch.tensor([0, 51, 255], dtype=torch.uint8).view(1, 3, 1, 1)
    assert normalise(images, [0.5, 0.1, 0.5], [0.25, 0.1, 0.5]).flatten().tolist() == pytest.approx([-2, 1, 1])


def test_resnet20_has_the_papers_size_and_takes_odd_shapes():
    model = ResNet20(3, 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == 269_722
    model(torch.randn(2, 3, 7, 10)).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
