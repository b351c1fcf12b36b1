"""What `init` holds, so that other weights under the same name are noticed."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from xxhash import xxh3_64

from treadle.engine.checkpoint.text import short_hash
from treadle.runs import checkpoints
from treadle.runs.run import Run


def name_of_init(init: Any) -> str:
    return "a state dict" if isinstance(init, Mapping) else str(getattr(init, "path", init))


def contents_of(init: Any, earlier: str | None) -> str | None:
    """`earlier` stands if they can no longer be read, or if the run that they came from has only trained on."""
    with suppress(Exception):  # a first start loads them, and names the fault then
        if isinstance(init, Mapping):
            return _checksum(init)
        path = Path(name_of_init(init)).expanduser()
        if (path / checkpoints.MANIFEST).is_file():
            return f"a checkpoint with checksum {_of_checkpoint(path)}"
        return _of_run(Run(path), earlier) if path.is_dir() else _checksum(checkpoints.load(path))
    return earlier


def _checksum(weights: Mapping[str, Any]) -> str:
    total = xxh3_64()
    for name, tensor in sorted(weights.items()):
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            tensor = getattr(tensor, "to_local", tensor.detach)()
            total.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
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
    scores = {
        name: value for name, value in first_row.items() if name.startswith("train/") and first_row["step"] < step
    }
    origin = f"step {step} of run {short_hash([run.settings.get('seed'), scores])}"
    if earlier and step not in steps:
        return earlier if steps[-1] > step and earlier.startswith(origin) else _of_run(run, None)
    checksum = _of_checkpoint(checkpoints.place(run.path, step))
    return earlier if earlier and earlier.endswith(checksum) else f"{origin}, with checksum {checksum}"
