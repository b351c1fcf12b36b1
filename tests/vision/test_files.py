"""Image folders and .npz files."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from treadle import UsageError
from treadle.vision import load_images, read_pictures

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5


def save(path, picture=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (picture or Image.fromarray(GREY)).save(path, **options)
    return Path(path)


def folder(root="data", classes=("a", "b"), count=5):
    for name in classes:
        for index in range(count):
            save(f"{root}/{name}/{index}.png")
    return root


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("alpha.PNG", Image.fromarray(GREY).convert("RGBA")),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA")),
        ("cmyk.tiff", Image.fromarray(GREY).convert("CMYK")),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("deep.pgm", Image.fromarray(GREY.astype(np.int32) * 257)),
        ("写真.Bmp", Image.fromarray(GREY).convert("RGB")),
    ],
)
def test_every_mode_gives_the_same_pixels(name, picture):
    assert (read_pictures([save(name, picture)]) == GREY).all()


def test_transparent_pixels_are_white():
    assert (read_pictures([save("a.png", Image.new("RGBA", (2, 2), (9, 0, 0, 0)))]) == 255).all()
    deep = save("b.png", Image.fromarray(GREY.astype(np.uint16) * 257), transparency=5 * 257)
    assert (read_pictures([deep]) == np.where(GREY == 5, 255, GREY)).all()


@pytest.mark.parametrize(("suffix", "options"), [("JPG", {"quality": 100}), ("png", {}), ("tif", {})])
def test_a_photo_is_stood_up_however_it_was_taken(suffix, options):
    stored = [GREY, GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1], GREY.T, np.rot90(GREY), GREY[::-1, ::-1].T]
    for orientation, pixels in enumerate([*stored, np.rot90(GREY, -1)], 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        path = save(f"photo.{suffix}", Image.fromarray(pixels), exif=exif, **options)
        assert np.abs(read_pictures([path], grey=True)[0, 0] - GREY.astype(int)).max() <= 2


def test_a_tag_of_the_wrong_type_does_not_spoil_a_photo():
    sideways, resolution_as_text = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + sideways + resolution_as_text + bytes(4)
    assert read_pictures([save("a.jpg", Image.fromarray(np.rot90(GREY)), exif=exif)]).shape == (1, 3, 6, 8)


@pytest.mark.parametrize("kind", [np.float32, np.int32])
def test_pixels_with_no_fixed_range_are_refused(kind):
    with pytest.raises(UsageError, match=r"a\.tif.*no fixed range"):
        read_pictures([save("a.tif", Image.fromarray(GREY.astype(kind)))])


def test_small_values_in_16_bits_are_not_trained_on_as_black():
    for name in "ab":
        save(f"data/{name}/0.png", Image.fromarray(GREY.astype(np.uint16)))
    with pytest.raises(UsageError, match="every image in data is black"):
        load_images("data")


def test_mixed_sizes_are_cut_about_the_centre():
    wide = Image.new("RGB", (300, 100), "red")
    wide.paste("blue", (90, 0, 210, 100))
    images = read_pictures([save("wide.png", wide), save("small.png")])
    assert images.shape == (2, 3, 64, 64) and (images[0].T == [0, 0, 255]).all()


def test_a_huge_picture_is_refused_from_its_header():
    content = bytearray(save("huge.png").read_bytes())
    content[16:24] = struct.pack(">II", 10_000, 10_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(UsageError, match=r"huge\.png has more than 80,000,000 pixels"):
        read_pictures([Path("huge.png")])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "tif", "webp", "avif"])
def test_a_damaged_picture_is_read_or_refused_by_name(suffix):
    if f".{suffix}" not in Image.registered_extensions():
        pytest.skip(f"this Pillow has no {suffix}")
    path = save(f"a.{suffix}")
    whole, refused = path.read_bytes(), 0
    for place in range(0, min(len(whole), 300), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x21]) + whole[place + 1 :])
        try:
            assert read_pictures([path], (6, 8)).shape == (1, 3, 6, 8)
        except UsageError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused


def test_a_class_may_be_named_train_or_runs():
    assert load_images(folder(classes=("car", "runs", "train"))).classes == ["car", "runs", "train"]


def test_a_folder_keeps_its_own_split():
    folder("data/Train", count=3), folder("data/val", count=1)
    save("data/test/b/deeper/red.jpeg", Image.new("RGB", (8, 6), "red"))
    data = load_images("data", size=4)
    assert data.shape == (3, 4, 4)
    assert [part[1].tolist() for part in (data.train, data.valid, data.test)] == [[0, 0, 0, 1, 1, 1], [0, 1], [1]]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: Path("data/train/a/1.png").write_bytes(save("x.png").read_bytes()[:50]), "cannot read .*a/1.png"),
        (lambda: Path("data/train/b/photo.HEIC").write_text("?"), "cannot read .*photo.HEIC"),
        (lambda: Path("data/train/c").mkdir(), "train/c holds no images"),
        (lambda: save("data/test/z/0.png"), "class 'z'"),
        (lambda: save("data/test/0.png"), "test needs a folder of images for each class"),
        (lambda: save("data/extra/a/0.png"), "holds extra, train"),
    ],
)
def test_a_fault_in_a_folder_is_named(damage, words):
    folder("data/train")
    damage()
    with pytest.raises(UsageError, match=words):
        load_images("data")


def test_parts_are_never_taken_for_classes():
    folder("long/training"), folder("long/testing", count=1)
    assert str(load_images("long")) == "9 training, 1 validation and 2 test images, 8x6 grey, in 2 classes (a, b)"
    with pytest.raises(UsageError, match="needs a folder of images for each class"):
        load_images(folder("flat", classes=("train", "test")))


def test_linked_folders_are_read_once():
    folder(), save("more/0.png")
    Path("data/a/more").symlink_to(Path("more").resolve())
    Path("data/a/again").symlink_to(".")
    data = load_images("data")
    assert torch.cat([data.train[1], data.valid[1], data.test[1]]).bincount().tolist() == [6, 5]


def test_too_little_data():
    with pytest.raises(UsageError, match="at least two"):
        load_images(folder("one", classes=["a"]))
    with pytest.raises(UsageError, match="too few images"):
        load_images(folder("few", count=1))
    with pytest.raises(UsageError, match=r"does not exist.*fashion-mnist"):
        load_images("fashion")


PIXELS = np.random.default_rng(0).integers(256, size=(12, 3, 4, 5), dtype=np.uint8)
LABELS = np.arange(12) % 2


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": LABELS, "test_images": PIXELS[:3], "test_labels": LABELS[:3]},
        {"X_train": PIXELS / 255, "y_train": LABELS + 1.0, "X_test": PIXELS[:3] / 255, "y_test": [1, 2, 1]},
        {"x": PIXELS.astype(int), "y": LABELS[:, None], "x_test": PIXELS[:3], "y_test": [0, 1, 0], "classes": [*"pq"]},
        {"x": np.moveaxis(PIXELS, 1, 3), "y": [*"pq"] * 6, "x_test": PIXELS[:3], "y_test": [*"pqp"]},
    ],
)
def test_npz_in_its_usual_spellings(arrays):
    np.savez("data.npz", **arrays)
    data = load_images("data.npz")
    assert np.array_equal(data.test[0], PIXELS[:3]) and data.test[1].tolist() == [0, 1, 0]
    assert data.mean == pytest.approx((data.train[0] / 255).mean((0, 2, 3)).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"pictures": PIXELS}, "needs arrays named images and labels"),
        ({"x": PIXELS}, "no 'y'"),
        ({"x": PIXELS, "y": LABELS[:5]}, "one label for each of 12"),
        ({"x": PIXELS, "y": LABELS / 3}, "whole numbers"),
        ({"x": PIXELS - 128.0, "y": LABELS}, "from 0 to 255"),
        ({"x": PIXELS.reshape(12, -1), "y": LABELS}, r"shape \(12, 60\)"),
        ({"x": PIXELS, "y": LABELS, "classes": [*"pqr"]}, "class 'r' of data.npz has no training images"),
        ({"x": PIXELS, "y": LABELS, "x_test": PIXELS, "y_test": LABELS + 1}, "test label 2"),
        ({"x": PIXELS, "y": LABELS, "classes": ["é".encode()] * 2}, "holds 'é' more than once"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "plain arrays"),
    ],
)
def test_a_fault_in_an_npz_is_named(arrays, words):
    np.savez("data.npz", **arrays)
    with pytest.raises(UsageError, match=words):
        load_images("data.npz")


def test_arrays_are_resized_as_files_are():
    np.savez("data.npz", x=np.stack([GREY] * 12), y=LABELS)
    assert np.array_equal(load_images("data.npz", size=5).test[0][:1], read_pictures([save("a.png")], (5, 5), True))


@given(st.lists(st.integers(3, 60), min_size=2, max_size=4))
def test_every_image_is_in_one_part_and_every_class_trains(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    np.savez("data.npz", x=np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1), y=labels)
    data = load_images("data.npz")
    numbers, given_labels = (torch.cat(column) for column in zip(data.train, data.valid, data.test, strict=True))
    assert sorted(numbers.flatten().tolist()) == list(range(len(labels)))
    assert np.array_equal(labels[numbers.flatten().numpy()], given_labels)
    assert data.train[1].bincount(minlength=len(sizes)).all()
    assert np.abs(np.bincount(data.test[1], minlength=len(sizes)) - np.array(sizes) / 5).max() < 3
