"""What `init` holds: its weights, and a checksum, so that other weights under the same name are noticed."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_64

from treadle._torch.eager import uncompiled_key
from treadle.engine.checkpoint.lightning import read_state_dict
from treadle.engine.checkpoint.text import short_hash
from treadle.errors import UsageError
from treadle.remote.reading import RemoteRun
from treadle.remote.reading import open as open_run
from treadle.remote.store import Store
from treadle.runs import checkpoints
from treadle.runs.files import is_url, local_path
from treadle.runs.run import Run
from treadle.runs.subclasses import unwrapped
from treadle.runs.weights import is_sharded


def name_of_init(init: Any) -> str:
    if url := url_of(init):
        return url
    return "a state dict" if isinstance(init, Mapping) else str(getattr(init, "path", init))


def url_of(given: Any) -> str | None:
    """Without credentials."""
    return given.url if isinstance(given, Run) else Store(given).url if is_url(given) else None


def opened(given: Any) -> Any:
    """The run at a URL, or a copy of the checkpoint there. Anything else stays as it is."""
    if not is_url(given):
        return given
    if found := re.fullmatch(rf"(.*)/{checkpoints.FOLDER}/step-(\d+)/?(\?.*)?", os.fspath(given)):
        return RemoteRun(found[1] + (found[3] or "")).fetch_checkpoints(int(found[2]))
    return RemoteRun(given)


def path_of(given: Any) -> Path:
    if isinstance(given := opened(given), Run) and given.path is None:
        raise UsageError("that run has no checkpoint, because it had run=False or dry_run=True")
    return local_path(getattr(given, "path", given))


def initial_weights(init: Any, held: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A state dict for some of the modules. `held` has their own weights, by which shards are read."""
    names, keys = list(held), {name: list(own) for name, own in held.items()}
    sharded = {name: {key: v for key, v in own.items() if is_sharded(v)} for name, own in held.items()}
    only = names[0] if len(names) == 1 else "model"
    init = opened(init)

    def of_checkpoint(place: Path) -> dict[str, dict[str, Any]]:
        if common := [name for name in names if name in checkpoints.manifest(place)["modules"]]:
            return {name: checkpoints.state_dict(place, name, False, sharded[name]) for name in common}
        return for_one(checkpoints.state_dict(place, None, False, sharded.get(only, {})))

    def for_one(weights: dict[str, Any]) -> dict[str, dict[str, Any]]:
        if only not in names:
            raise UsageError(f'init holds one module\'s weights, but the state has {names}: name that module "model"')
        return {only: weights}

    if not isinstance(init, Mapping | Run | str | PathLike):
        raise UsageError(f"init must be a run, a file or a state dict, not a {type(init).__name__}")
    if isinstance(init, Mapping) or not path_of(init).is_dir():
        weights, is_wrapped = _unwrapped(init) if isinstance(init, Mapping) else _read_file(path_of(init))
        return (is_wrapped and _by_attribute(weights, keys, name_of_init(init))) or for_one(weights)
    if ((place := path_of(init)) / checkpoints.MANIFEST).is_file():
        return of_checkpoint(place)
    if not (run := init if isinstance(init, Run) else open_run(place)).checkpoints:
        raise UsageError(f"init needs weights, but {run.path} has no checkpoint")
    return run._read("last", of_checkpoint)


def _unwrapped(stored: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """The weights, and whether they stood under "state_dict", as Lightning's do."""
    is_wrapped = isinstance(stored.get("state_dict"), Mapping)
    return dict(stored["state_dict"] if is_wrapped else stored), is_wrapped


def _read_file(path: Path) -> tuple[dict[str, Any], bool]:
    if not path.exists():
        raise UsageError(f"init cannot read {path}: there is no such file")
    with suppress(Exception):  # it is some other kind of file
        return read_state_dict(path), True
    try:
        stored = checkpoints.load(path)
    except Exception as error:
        raise UsageError(f"init cannot read {path}: it is no file of plain weights") from error
    if not isinstance(stored, dict):
        raise UsageError(f"init needs a state dict, but {path} holds a {type(stored).__name__}")
    return _unwrapped(stored)


def _by_attribute(weights: dict[str, Any], keys: dict[str, list[str]], origin: str) -> dict[str, dict[str, Any]]:
    """A module is the whole LightningModule, its attribute of the same name, or the one attribute with those keys."""
    weights, found = {uncompiled_key(key): value for key, value in weights.items()}, {}
    for name, own in keys.items():
        starts = [key.removesuffix(own[0]) for key in weights if own and f".{key}".endswith(f".{own[0]}")]
        fitting = [start for start in starts if all(start + key in weights for key in own)]
        whole = [start for start in fitting if sum(key.startswith(start) for key in weights) == len(own)]
        if f"{name}." in fitting or (not fitting and not any(key in weights for key in own)):
            fitting = [f"{name}."]
        elif len(keys) > 1 and name != "model":
            continue
        elif len(fitting := whole or fitting) > 1:
            raise UsageError(
                f"{origin} has weights for {name!r} under each of {', '.join(map(repr, fitting))}. Give the whole "
                "LightningModule as the model, or in a Loop's state name the module as its attribute is named"
            )
        for start in fitting:
            found[name] = {key.removeprefix(start): value for key, value in weights.items() if key.startswith(start)}
    return {name: own for name, own in found.items() if own}


def contents_of(init: Any, earlier: str | None) -> str | None:
    """`earlier` stands if they can no longer be read, or if the run that they came from has only trained on."""
    with suppress(Exception):  # a first start loads them, and names the fault then
        if isinstance(init, Mapping):
            return _checksum(_unwrapped(init)[0])
        path = path_of(init)
        if (path / checkpoints.MANIFEST).is_file():
            return f"a checkpoint with checksum {_of_checkpoint(path)}"
        return _of_run(Run(path), earlier) if path.is_dir() else _checksum(_read_file(path)[0])
    return earlier


def _checksum(weights: Mapping[str, Any]) -> str:
    total = xxh3_64()
    for name, tensor in sorted(weights.items()):
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            for inner in unwrapped(tensor):
                total.update(inner.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        total.update(name.removeprefix("_orig_mod.").encode())
    return f"weights with checksum {total.hexdigest()}"


def _of_checkpoint(checkpoint: Path) -> str:
    files = checkpoints.manifest(checkpoint)["files"]
    return short_hash(sorted(str(facts) for name, facts in files.items() if name != checkpoints.STATE))


def _of_run(run: Run, earlier: str | None) -> str:
    """Such as "step 20 of run 0a1b2c3d, with checksum 4e5f6a7b"."""
    assert run.path
    steps, first_row = run.checkpoints, next(run.rows(), {})
    step = int(earlier.split()[1]) if earlier and earlier.startswith("step ") else steps[-1]
    # A run's last row is written again when it is extended.
    scores = {key: value for key, value in first_row.items() if key.startswith("train/") and first_row["step"] < step}
    origin = f"step {step} of run {short_hash([run.settings.get('seed'), scores])}"
    if earlier and step not in steps:
        return earlier if steps[-1] > step and earlier.startswith(origin) else _of_run(run, None)
    checksum = _of_checkpoint(checkpoints.place(run.path, step))
    return earlier if earlier and earlier.endswith(checksum) else f"{origin}, with checksum {checksum}"
