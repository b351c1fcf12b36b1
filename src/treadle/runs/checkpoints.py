"""Checkpoint folders. One gets its name only when it is whole and durable, and loses its name before its files."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from xxhash import xxh128

from treadle.errors import UsageError
from treadle.runs.files import move_folder, read_json, retried, sync

FOLDER, MANIFEST, STATE = "checkpoints", "manifest.json", "state.pt"
START = ".start"
"""The state before the first step. It stays until there is a checkpoint."""
WEIGHTS, FROZEN, EXTRA, RAW = ".safetensors", ".frozen.safetensors", ".extra.pt", ".raw.safetensors"
RAW_EXTRA = ".raw.extra.pt"
TRAINED = ".trained.safetensors"
"""WEIGHTS beside FROZEN in a Transformers model, whose `from_pretrained` would take model.safetensors for the whole."""
ADAPTER, BASE, ALIASES = "adapter_model.safetensors", ".base.json", ".aliases.json"
SHARD = re.compile(r".*\.shard-([0-9]+)\.(safetensors|pt)")
DRAFT, REPLACED, REMOVED = ".draft", ".replaced-", ".removed"


class Damaged(UsageError):
    """A checkpoint's files are not those that were written."""


def steps(run: Path) -> list[int]:
    names = os.listdir(run / FOLDER) if (run / FOLDER).is_dir() else []
    return sorted(int(name[5:]) for name in names if re.fullmatch("step-[0-9]{9,}", name))


def place(run: Path, step: int) -> Path:
    return run / FOLDER / f"step-{step:09d}"


def file_name(module: str, suffix: str) -> str:
    return quote(module, safe="").replace(".", "%2E") + suffix


def shard_name(stem: str, rank: int, suffix: str) -> str:
    return f"{stem}.shard-{rank:05d}{suffix}"


def write(
    target: Path,
    files: Mapping[str, Any],
    linked: Mapping[str, Path],
    facts: dict[str, Any],
    check: Callable[[], None] = lambda: None,
    on_each: Callable[[Callable[[], Any]], list[Any]] | None = None,
    rank: int = 0,
) -> None:
    """`linked` names the files that are unchanged, each with the checkpoint that has it.

    `check` raises if the folder is no longer this process's to write. If several ranks bring files, they all call
    this, and `on_each` does some work and returns each rank's result.
    """
    # Another host may take a name that was used before for the folder which had it then, and is now a checkpoint.
    name = f"{DRAFT}-{os.urandom(6).hex()}" if on_each else DRAFT
    on_each = on_each or (lambda work: [work()])
    draft = on_each(lambda: None if rank else _begin(target.with_name(name), check))[0]
    try:
        listed = {name: each for own in on_each(lambda: _fill(draft, files, linked)) for name, each in own.items()}
        on_each(lambda: None if rank else _commit(draft, target, facts | {"files": listed}, check))
    finally:
        if not rank:
            check()
            tidy(target.parent)


def _begin(draft: Path, check: Callable[[], None]) -> Path:
    check()
    if draft.exists():
        remove(draft)
    draft.mkdir(parents=True, exist_ok=True)
    return draft


def _fill(draft: Path, files: Mapping[str, Any], linked: Mapping[str, Path]) -> dict[str, Any]:
    listed = {name: _store(draft / name, content) for name, content in files.items()}
    for name, source in linked.items():
        listed[name] = manifest(source)["files"][name]
        try:
            os.link(source / name, draft / name)
        except OSError:  # some file systems have no hard links
            sync(shutil.copyfile(source / name, draft / name))
    return listed


def _commit(draft: Path, target: Path, facts: dict[str, Any], check: Callable[[], None]) -> None:
    (draft / MANIFEST).write_text(json.dumps(facts | {"sha256": _seal(facts)}, indent=1))
    sync(draft / MANIFEST)
    sync(draft)
    check()
    if target.exists():
        remove(target.with_name(REPLACED + target.name))
        move_folder(target, target.with_name(REPLACED + target.name), MANIFEST)
    move_folder(draft, target, MANIFEST)
    sync(target.parent)
    if has_shards(target) and not is_complete(target):  # a mount may not list what other hosts have written
        remove(target)
        raise OSError("the files of other ranks did not appear on this host")


def tidy(folder: Path) -> None:
    """Clear up after a save that was cut short."""
    for replaced in folder.glob(REPLACED + "*"):
        original = folder / replaced.name.removeprefix(REPLACED)
        if not is_complete(original):  # where a folder moves file by file, each of the two may hold a part
            if is_complete(replaced):
                remove(original)
            move_folder(replaced, original, MANIFEST)
        remove(replaced)
    for leftover in [*folder.glob(DRAFT + "*"), *folder.glob(REMOVED + "*")]:
        shutil.rmtree(leftover, ignore_errors=True)


def remove(checkpoint: Path) -> None:
    """It never fails. What cannot go yet, as a file on NFS that someone has open, is tried again after each save."""
    try:
        checkpoint = checkpoint.replace(checkpoint.with_name(f"{REMOVED}.{os.urandom(6).hex()}"))
    except OSError:
        with suppress(OSError):
            (checkpoint / MANIFEST).unlink()
    shutil.rmtree(checkpoint, ignore_errors=True)


def is_complete(checkpoint: Path) -> bool:
    """Whether all its files are there. They are not read."""
    try:
        return all((checkpoint / name).exists() for name in manifest(checkpoint)["files"])
    except Damaged:
        return False


def manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        facts = read_json(checkpoint / MANIFEST)
    except (FileNotFoundError, UsageError):
        raise Damaged(f"{checkpoint} is damaged: {MANIFEST} is missing or cut short") from None
    if not isinstance(facts, dict) or facts.pop("sha256", None) != _seal(facts):
        raise Damaged(f"{checkpoint} is damaged: {MANIFEST} was altered")
    return facts


def has_shards(checkpoint: Path) -> bool:
    return any(map(SHARD.fullmatch, manifest(checkpoint)["files"]))


def read(checkpoint: Path, names: Iterable[str] | None = None, only_check: bool = False) -> dict[str, Any]:
    """The contents of those of the named files that the checkpoint has, each checked against the manifest."""
    listed = manifest(checkpoint)["files"]
    contents = {}
    for name in listed if names is None else [name for name in names if name in listed]:
        verify(checkpoint, name, listed[name])
        try:
            if not (only_check or SHARD.fullmatch(name)):
                contents[name] = load(checkpoint / name)
        except FileNotFoundError:  # the trainer has just removed it
            raise Damaged(f"{checkpoint} is damaged: {name} is missing") from None
    return contents


def verify(checkpoint: Path, name: str, listed: dict[str, Any]) -> None:
    try:
        if Path(name).name != name or _measure(checkpoint / name) != listed:
            raise Damaged(f"{checkpoint} is damaged: {name} does not match its checksum")
    except FileNotFoundError:
        raise Damaged(f"{checkpoint} is damaged: {name} is missing") from None


def with_shards(checkpoint: Path, encoded: Any, held: Mapping[str, Any] | None, checked: bool = False) -> Any:
    """A file's contents with its sharded tensors: each whole, or this rank's part if its like in `held` is sharded."""
    from treadle.runs.shards import Reader

    listed = manifest(checkpoint)["files"]

    @cache
    def file_of(stem: str, rank: int, suffix: str) -> Path | None:
        if (name := shard_name(stem, rank, suffix)) not in listed:
            return None
        if not checked:
            verify(checkpoint, name, listed[name])
        return checkpoint / name

    try:
        return Reader(file_of, held).filled(encoded) if any(map(SHARD.fullmatch, listed)) else encoded
    except FileNotFoundError:
        raise Damaged(f"{checkpoint} was removed while it was read") from None


def weights(contents: Mapping[str, Any], module: str, raw: bool) -> dict[str, Any]:
    """A module's state dict, from the contents of its files. What its pretrained base holds is not among them."""
    import torch

    from treadle._torch.eager import uncompiled_key
    from treadle.runs.plain import decode

    aliases = contents.get(file_name(module, ALIASES), {})
    found = {key: contents[ADAPTER][other] for key, other in aliases.get("adapter", {}).items()}
    for suffix in suffixes(raw):
        if content := contents.get(file_name(module, suffix)):
            found |= content if suffix.endswith(WEIGHTS) else decode(content, torch.device("cpu"))
    found |= {key: found[other].clone() for key, other in aliases.get("tied", {}).items()}
    return {uncompiled_key(key): value for key, value in found.items()}


def state_dict(checkpoint: Path, module: str | None, raw: bool, held: Mapping[str, Any]) -> dict[str, Any]:
    """A module's whole state dict. If the tensors in `held` are its pretrained base, that need not be fetched."""
    from treadle.runs.base import base_weights, differing

    modules = manifest(checkpoint)["modules"]
    name = module or (modules[0] if len(modules) == 1 else "model")
    if name not in modules:
        others = f"name one of {', '.join(modules)}" if modules else "its state holds none"
        raise UsageError(f"the run has no module {name!r}; {others}")
    contents = read(checkpoint, [ADAPTER, *(file_name(name, each) for each in [*suffixes(raw), BASE, ALIASES])])
    for file in contents.keys() & {file_name(name, EXTRA), file_name(name, RAW_EXTRA)}:
        contents[file] = with_shards(checkpoint, contents[file], held)
    base = contents.get(file_name(name, BASE))
    return (base_weights(base, held, differing(base, held)) if base else {}) | weights(contents, name, raw)


def averaged(contents: Mapping[str, Any], module: str) -> dict[str, Any]:
    """Those of a module's weights that are not the ones that were trained."""
    raw = {name: contents[name] for suffix in (RAW, RAW_EXTRA) if (name := file_name(module, suffix)) in contents}
    every = weights(contents, module, raw=False) if raw else {}
    return {key: every[key] for key in weights(raw, module, raw=True)}


def suffixes(raw: bool) -> list[str]:
    """Of the files that make up a module's weights. A later one's entries replace an earlier one's."""
    return [FROZEN, WEIGHTS, TRAINED, EXTRA] + [RAW, RAW_EXTRA] * raw


def load(path: Path, mapped: bool = False) -> Any:
    import safetensors.torch
    import torch

    if path.suffix.lower() == WEIGHTS:
        return safetensors.torch.load_file(path)
    if path.suffix == ".json":
        return read_json(path)
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)


def _store(path: Path, content: Any) -> dict[str, Any]:
    import safetensors.torch
    import torch
    from torch.utils.serialization import config

    if path.suffix == WEIGHTS:
        safetensors.torch.save_file(content, path, {"format": "pt"})
        with suppress(OSError):  # some mounts have no modes
            path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    elif path.suffix == ".json":
        path.write_text(json.dumps(content, indent=1))
    else:
        # The manifest has a checksum already. The setting holds in this thread alone.
        with path.open("wb") as file, config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
            torch.save(content, file)
    sync(path)
    return _measure(path)


def _measure(path: Path) -> dict[str, Any]:
    with retried(lambda: path.open("rb")) as file:
        return {"xxh128": hashlib.file_digest(file, xxh128).hexdigest(), "bytes": file.tell()}


def _seal(facts: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
