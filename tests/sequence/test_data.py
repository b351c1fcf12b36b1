import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle import Reading, Segments, UsageError
from treadle.recipes.sequence import Train, audio, corpus, training
from treadle.recipes.sequence.alphabet import Alphabet


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def contents(data, returns=True):
    found = corpus.load(data, 8000, returns=returns)
    return {name: sorted(example.tobytes() for example in found.examples(name)) for name in found.splits}


def tone(hertz, rate, frames):
    return np.sin(2 * np.pi * hertz * np.arange(frames) / rate)


def test_mu_law():
    signal = np.array([-1, -0.5, -0.01, 0, 0.01, 0.1, 0.5, 1])
    assert audio.encode(signal).tolist() == [0, 16, 98, 128, 157, 203, 239, 255]
    codes = np.arange(256, dtype=np.uint8)
    assert audio.decode(codes)[239] == pytest.approx(0.496677, abs=1e-6)
    audio.write(Path("all.wav"), codes, 8000)
    assert audio.encode(audio.decode(codes)).tolist() == audio.read(Path("all.wav"), 8000).tolist() == codes.tolist()


@pytest.mark.parametrize(
    ("name", "rate", "first", "total"),
    [
        ("0_jackson_0.wav", 8000, [91, 88, 86, 84, 83, 83], 639335),
        ("pluck-pcm8.wav", 11025, [166, 240, 232, 5, 27, 240], 424395),
        ("pluck-pcm24.wav", 11025, [167, 240, 232, 5, 27, 240], 424196),
        ("test-44100Hz-le-1ch-4bytes.wav", 44100, [150, 210, 226, 235, 241, 245], 562292),
    ],
)
def test_real_sound_files(shared, monkeypatch, name, rate, first, total):
    monkeypatch.setattr(audio, "BLOCK", 1000)
    codes = audio.read(shared / "sequence" / name, rate)
    assert (codes[:6].tolist(), codes.sum()) == (first, total)
    signal = soundfile.read(shared / "sequence" / name, always_2d=True)[0].mean(1)
    signal = (signal - signal.mean()) / np.abs(signal - signal.mean()).max()
    assert 10 * np.log10(signal.var() / (audio.decode(codes) - signal).var()) == pytest.approx(38, abs=1.5)


@pytest.mark.parametrize(
    ("name", "kind", "subtype"),
    [(f"a.{kind.lower()}", kind, None) for kind in sorted(soundfile.available_formats().keys() - {"RAW"})]
    + [("a.opus", "OGG", "OPUS"), ("a.gsm", "RAW", "GSM610"), ("a.snd", "AU", "ULAW"), ("no suffix", "FLAC", None)],
)
def test_every_format_that_soundfile_reads_is_sound(name, kind, subtype):
    soundfile.write(name, tone(500, 8000, 8000) / 2, 8000, subtype, format=kind)
    found = corpus.load(name, soundfile.info(name).samplerate, whole=True)
    (codes,) = found.examples("train")
    assert found.is_audio
    assert np.abs(np.fft.rfft(audio.decode(codes[:4000]))).argmax() == 250


@pytest.mark.parametrize("name", ["a.txt", "a.voc", "a.au", "a.raw", "a.gsm"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_is_not_sound_whatever_its_name(name, encoding):
    Path(name).write_text("naïve café\n" * 999, encoding)
    assert not corpus.load(name, 8000).is_audio


def test_downsampling_removes_what_would_alias(monkeypatch):
    monkeypatch.setattr(audio, "BLOCK", 4000)
    soundfile.write("two.wav", (tone(500, 48000, 48000) + tone(7000, 48000, 48000)) / 2, 48000)
    spectrum = np.abs(np.fft.rfft(audio.decode(codes := audio.read(Path("two.wav"), 8000))))
    assert len(codes) == 8000
    assert spectrum[1000] < 0.01 * spectrum[500]


@pytest.mark.parametrize("level", [0.0, 0.3])
def test_silence_stays_silent(level):
    soundfile.write("quiet.wav", np.full((999, 3), level), 8000, subtype="DOUBLE")
    assert audio.read(Path("quiet.wav"), 8000).tolist() == [128] * 999


@pytest.mark.parametrize(("signal", "message"), [([], "is empty"), ([0, np.nan], "not finite")])
def test_useless_sound_is_refused(signal, message):
    soundfile.write("bad.WAV", np.array(signal), 8000, subtype="FLOAT")
    with pytest.raises(UsageError, match=message):
        contents("bad.WAV")


def test_tiny_shakespeare(shared):
    found = corpus.load(str(shared / "sequence" / "input.txt"), 1)
    alphabet, (train,), (valid,), (test,) = found.alphabet(None), *map(found.examples, ("train", "valid", "test"))
    assert len(alphabet) == 65
    assert alphabet.encode(torch.tensor(train[:5])).tolist() == [18, 47, 56, 57, 58]
    assert (len(train) + len(valid), len(test)) == (1_003_854, 111_540)
    before, after = (alphabet.encode(torch.tensor(part)) for part in (np.concatenate([train, valid]), test))
    pairs = (before[:-1] * 65 + before[1:]).bincount(minlength=65 * 65).view(65, 65) + 1
    assert -(pairs / pairs.sum(1, keepdim=True))[after[:-1], after[1:]].log2().mean() == pytest.approx(3.581, abs=1e-3)


@given(text=st.binary(min_size=1), known=st.binary())
def test_alphabet_round_trip(text, known):
    elements = np.frombuffer(text, np.uint8)
    assert Alphabet(known).unknown(elements) == bytes(sorted(set(text) - set(known)))
    alphabet = Alphabet(text + known)
    assert alphabet.decode(alphabet.encode(torch.tensor(elements))).tobytes() == text


def test_chosen_alphabets():
    write({"a.txt": b"abc" * 50 + b"\xff"})
    found = corpus.load("a.txt", 1)
    assert (found.alphabet(None).symbols, len(found.alphabet("bytes"))) == (b"abc\xff", 256)
    with pytest.raises(UsageError, match=r"a.txt has unknown symbols: '\\xff'"):
        found.alphabet("abcd")


def test_text_as_people_save_it():
    text = "café\n" * 50
    write({name: text.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16")})
    write({"packed": gzip.compress(text.encode())})
    assert contents("utf-8-sig") == contents("utf-8")
    for name in ("utf-16", "packed"):
        with pytest.raises(UsageError, match=f"{name} holds zero bytes"):
            corpus.load(name, 1).alphabet(None)
        assert len(corpus.load(name, 1).alphabet("bytes")) == 256
    plain = corpus.load("utf-8", 1)
    assert plain.summary(plain.alphabet(None)) == "Bytes of text: 264 train, 6 valid, 30 test. 6 symbols."


@pytest.mark.parametrize("mapped_from", [1, 2**24])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_any_line_end_reads_as_a_line_feed(end, mapped_from, monkeypatch):
    monkeypatch.setattr(corpus, "MAPPED_FROM", mapped_from)
    text = "café \x85\x0c\n" * 30_000  # long enough for a pair to straddle two buffers
    other = text.replace("\n", end).encode("utf-8-sig")
    write({"plain": text.encode(), "other": other})
    assert contents("other", returns=False) == contents("plain")
    assert corpus.load("other", 1, whole=True, returns=True).examples("train")[0].tobytes() == other[3:]


@given(
    sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=9),
    rows=st.integers(1, 8),
    shortest=st.integers(1, 200),
    overlap=st.integers(1, 3),
)
def test_pieces_keep_each_target_and_its_context(sizes, rows, shortest, overlap):
    examples = [10_000 * index + np.arange(size) for index, size in enumerate(sizes)]
    found = corpus.pieces(examples, rows, shortest, overlap)
    assert [x for piece in found for x in piece[overlap:]] == [x for each in examples for x in each[overlap:]]
    assert all((np.diff(piece) == 1).all() for piece in found)
    assert all(len(piece) - overlap >= shortest or len(piece) in sizes for piece in found)


@pytest.mark.parametrize("sizes", [[20_000] * 3, [100_000] + [700] * 39])
def test_files_of_any_number_and_length_fill_the_batches(sizes):
    source = training.training_data(Train(batch_size=32, boundaries=[32]), [np.zeros(n, np.uint8) for n in sizes])
    counts = [count for _, count in source.read(Reading(batch_size=32, training=True, shuffle=True), 0, 0)]
    assert sum(counts) == sum(sizes) - len(sizes)
    assert np.mean(counts) > 0.6 * 32 * 32


def test_a_lone_file_holds_out_its_end():
    write({"a.txt": bytes(range(200))})
    assert contents("a.txt") == {
        "train": [bytes(range(176))],
        "valid": [bytes(range(176, 180))],
        "test": [bytes(range(180, 200))],
    }


def test_a_folder_without_splits_is_divided_once():
    files = {f"d/{index % 3}/{index}.txt": bytes([index]) * 10 for index in range(50)}
    write(files | dict.fromkeys(["d/.DS_Store", "d/Thumbs.db", "d/.git/x", "d/runs/a/run.json"], b"clutter"))
    splits = contents("d")
    assert {name: len(found) for name, found in splits.items()} == {"train": 44, "valid": 1, "test": 5}
    assert sorted(example for found in splits.values() for example in found) == sorted(files.values())


def test_given_splits_are_kept():
    write({"d/Train/a": b"a" * 100, "d/val/b": b"bb", "d/val/c": b"cc", "d/README": b"about"})
    assert contents("d") == {"train": [b"a" * 90], "valid": [b"bb", b"cc"], "test": [b"a" * 10]}
    write({"e/train.txt": b"aa", "e/valid.txt": b"bb", "e/test.txt": b"cc"})
    assert contents("e") == {"train": [b"aa"], "valid": [b"bb"], "test": [b"cc"]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no file or folder d"),
        ({"d": b""}, "d is empty"),
        ({"d/.hidden": b"x"}, "holds no files"),
        ({"d/test/a": b"x"}, "has test but no train"),
        ({"d/train/a": b"x", "d/val/a": b"x", "d/valid/a": b"x"}, "both the valid set"),
        ({"d/a.wav": b"x", "d/b.txt": b"x"}, "mixes sound"),
        ({"d/a.wav": b"not sound"}, "a.wav cannot be read as sound"),
    ],
)
def test_bad_data_is_named(files, message):
    write(files)
    with pytest.raises(UsageError, match=message):
        contents("d")


def test_a_large_text_is_never_copied():
    write({"big.txt": b"some words\n" * 3_000_000 + b"!"})
    tracemalloc.start()
    found = corpus.load("big.txt", 1)
    symbols, source = found.alphabet(None).symbols, Segments(found.examples("train"), 33)
    source.describe()
    batch, _ = next(source.read(Reading(batch_size=32, training=True), 0, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (symbols, batch.data.shape) == (b"\n !demorsw", (32, 33))
    assert peak < 16_000_000
