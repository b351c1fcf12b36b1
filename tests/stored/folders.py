"""Copying a stored run, and reading what a run ended with."""

import hashlib
import json
import shutil
from pathlib import Path

import torch
from harness import untimed
from xxhash import xxh128

import treadle

RUNS = Path(__file__).with_name("runs")
HERE = "<here>"
"""Stands for the working directory in stored runs, since recipes keep their data's absolute path."""
MOST_KEPT = 128


def unpack(name):
    """Copy a stored run to "run"."""
    shutil.copytree(RUNS / name, "run")
    relocate(HERE, str(Path.cwd()))


def relocate(old, new):
    def moved(value):
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(moved, value))
        return value.replace(old, new) if isinstance(value, str) else value

    record = Path("run/run.json")
    if old in record.read_text():
        record.write_text(record.read_text().replace(old, new))
        rewrite_states(moved)


def rewrite_states(change):
    """Pass each checkpoint's state.pt through `change`, and give its manifest the new checksums."""
    for path in Path("run/checkpoints").glob("step-*/state.pt"):
        torch.save(change(torch.load(path, weights_only=True)), path)
        manifest = json.loads(path.with_name("manifest.json").read_text())
        del manifest["sha256"]
        manifest["files"][path.name] = {"xxh128": xxh128(path.read_bytes()).hexdigest(), "bytes": path.stat().st_size}
        manifest["sha256"] = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
        path.with_name("manifest.json").write_text(json.dumps(manifest, indent=1))


def ending(objects):
    """The history, and every tensor by name: of the last checkpoint, and of the objects that were trained."""
    run, tensors = treadle.open("run"), {}
    assert run.status == "finished"
    manifest = json.loads(max(Path("run/checkpoints").glob("step-*/manifest.json")).read_text())
    for name in manifest["modules"]:
        tensors |= {f"saved/{name}.{key}": value for key, value in run.weights(name=name).items()}
        tensors |= {f"raw/{name}.{key}": value for key, value in run.weights(name=name, raw=True).items()}
    for name, each in objects.items():
        if isinstance(each, torch.optim.Optimizer):
            for index, state in each.state_dict()["state"].items():
                tensors |= {f"state/{name}.{index}.{key}": value for key, value in state.items()}
        else:
            tensors |= {f"left/{name}.{key}": value for key, value in each.state_dict().items()}
    return untimed(run), {name: thinned(tensor) for name, tensor in tensors.items()}


def thinned(tensor):
    """Evenly spaced elements, which keeps the stored endings small."""
    return tensor.flatten()[:: tensor.numel() // MOST_KEPT + 1].clone()
