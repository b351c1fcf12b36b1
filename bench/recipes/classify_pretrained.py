"""`treadle classify --pretrained` on few images: python -m bench.recipes.classify_pretrained --photos A --cifar B

A has train and val, as PyTorch's ants and bees do. B holds CIFAR-10 as folders of images under train and test.
Each seed draws its own training images from B, and its own test images to be scored on.
Each run is a new process, timed from its start to its exit, after the download. Other flags go to the command.
"""

import argparse
import random
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from bench.recipes.classify import Result, classify
from bench.timing import show
from treadle import vision
from treadle.recipes.classify.settings import BACKBONE


def draw(source: Path, out: Path, count: int, seed: int) -> None:
    for folder in sorted(source.iterdir()):
        (out / folder.name).mkdir(parents=True)
        for file in random.Random(seed).sample(vision.image_files(folder), count):
            shutil.copy(file, out / folder.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--cifar", type=Path)
    parser.add_argument("--pretrained", default=BACKBONE)
    parser.add_argument("--shots", type=int, default=10, help="training images of each class of CIFAR-10")
    parser.add_argument("--scored", type=int, default=40, help="test images of each class of CIFAR-10")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--device", default="cpu")
    chosen, extra = parser.parse_known_args()
    if not Path(chosen.pretrained).is_dir():
        snapshot_download(chosen.pretrained, allow_patterns=["*.json", "*.safetensors"])
    flags = [f"--pretrained={chosen.pretrained}", f"--device={chosen.device}", *extra]
    results = []
    for seed in chosen.seeds:
        if chosen.photos:
            results.append(classify("photos", seed, [f"--data={chosen.photos}", *flags]))
        if chosen.cifar:
            with tempfile.TemporaryDirectory() as data:
                draw(chosen.cifar / "train", Path(data, "train"), chosen.shots, seed)
                draw(chosen.cifar / "test", Path(data, "val"), chosen.scored, seed)  # a head alone is not chosen on it
                results.append(classify(f"CIFAR-10, {chosen.shots} a class", seed, [f"--data={data}", *flags]))
    show(f"treadle classify --pretrained {chosen.pretrained}", Result._fields, sorted(results), chosen.device)


if __name__ == "__main__":
    main()
