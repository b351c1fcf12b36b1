"""An adapter's pretrained base. Tensors that its files on the Hugging Face Hub hold are recorded, and not copied."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.errors import UsageError
from treadle.runs.weights import bits, digest, has_values, is_sharded, marks_of

CACHED = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})")
ADDED_BY_PEFT = re.compile(r"\.(base_layer|original_module)(?=\.)")
PROBE = 4  # leading values by which a tensor is looked up
Place = tuple[str, str]
"""A file of the base, and a key in it."""


class Base:
    """Finds tensors in the files that a model was loaded from. Their bits are compared, since a name proves nothing."""

    def __init__(self, name_or_path: str) -> None:
        self._folders = [folder for folder in _folders(name_or_path) if _files_in(folder)]
        self._marks: dict[str, Any] = {}
        self._found: dict[str, dict[str, Any]] = {}

    @property
    def has_files(self) -> bool:
        return bool(self._folders)

    @property
    def on_hub(self) -> dict[str, str]:
        """Its name and revision. A local folder has none: it may be deleted, and nothing could bring it back."""
        cached = CACHED.fullmatch(self._folders[0].as_posix()) if self._folders else None
        return {"name": cached["name"].replace("--", "/"), "revision": cached["revision"]} if cached else {}

    def find(self, tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
        """How to make each tensor from the files, where that can be done. Only new and changed ones are compared."""
        if not self._folders:
            return {}
        marks = marks_of(tensors)
        if fresh := {key: tensor for key, tensor in tensors.items() if self._marks.get(key) != marks[key]}:
            # A loaded model does not know its revision, so the one that explains most is taken.
            found = {folder: _Files(folder).find(fresh) for folder in self._folders}
            self._folders = [max(found, key=lambda folder: len(found[folder]))]
            self._found = {key: own for key, own in self._found.items() if key not in fresh} | found[self._folders[0]]
        self._marks = marks
        return {key: self._found[key] for key in tensors if key in self._found}


def _folders(name_or_path: str) -> list[Path]:
    """The folder itself, or each cached revision, beginning with the main branch's."""
    if Path(name_or_path).is_dir():
        return [Path(name_or_path).absolute()]
    try:
        from huggingface_hub import constants
    except ImportError:
        return []
    cache, main = Path(constants.HF_HUB_CACHE, "models--" + name_or_path.replace("/", "--")), ""
    with suppress(OSError):
        main = (cache / "refs/main").read_text().strip()
    return sorted(cache.glob("snapshots/*"), key=lambda folder: (folder.name != main, folder.name))


def _files_in(folder: Path) -> list[Path]:
    """A Hub repository may keep its weights in a subfolder. Below a local folder there may be anything."""
    return sorted(folder.glob("**/*.safetensors" if CACHED.fullmatch(folder.as_posix()) else "*.safetensors"))


class _Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_key: dict[str, list[Place]] = {}
        self._by_probe: dict[torch.dtype, dict[str, list[Place]]] = {}

    def find(self, tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
        found = {}
        with suppress(OSError, SafetensorError):  # what is not found is stored
            for place, _ in self._all():
                self._by_key.setdefault(place[1], []).append(place)
            for key, tensor in tensors.items():
                values = tensor.detach().cpu().contiguous().flatten()
                if places := self._by_name(key, values):
                    form = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
                    found[key] = {"from": places, **form, "digest": digest(values)}
        return found

    def _all(self) -> Iterator[tuple[Place, Any]]:
        for path in _files_in(self._folder):
            with safe_open(path, "pt") as file:
                yield from (((path.relative_to(self._folder).as_posix(), key), file) for key in file.keys())  # noqa: SIM118

    def _by_name(self, key: str, values: Tensor) -> list[Place]:
        words = ADDED_BY_PEFT.sub("", key).split(".")
        for start in range(len(words)):
            if places := self._by_key.get(".".join(words[start:])):
                return [place for place in places if self._leading(place, values) == len(values)][:1]
        return self._by_values(values)

    def _by_values(self, values: Tensor) -> list[Place]:
        """Loading may rename a tensor, or join several, as it does a layer's experts."""
        places = []
        while len(values):
            alike = self._probes(values.dtype).get(digest(values[:PROBE]), [])
            lengths = ((place, self._leading(place, values)) for place in alike)
            if (found := next((pair for pair in lengths if pair[1]), None)) is None:
                return []
            places.append(found[0])
            values = values[found[1] :]
        return places

    def _probes(self, dtype: torch.dtype) -> dict[str, list[Place]]:
        if dtype not in self._by_probe:
            probes = self._by_probe[dtype] = {}
            for place, file in self._all():
                probes.setdefault(digest(file.get_tensor(place[1]).flatten()[:PROBE].to(dtype)), []).append(place)
        return self._by_probe[dtype]

    def _leading(self, place: Place, values: Tensor) -> int:
        """The length of the stored tensor if `values` begins with it, and else 0."""
        stored = _read(self._folder / place[0], place[1]).to(values.dtype)
        return len(stored) if torch.equal(bits(values[: len(stored)]), bits(stored)) else 0


def _read(path: Path | str, key: str) -> Tensor:
    with safe_open(path, "pt") as file:  # for each tensor, so that the whole base is never mapped at once
        return file.get_tensor(key).flatten()


def describe(record: Mapping[str, Any]) -> str:
    return f"{record['name']} at revision {record['revision']}"


def differing(record: Mapping[str, Any], held: Mapping[str, Any]) -> list[str]:
    """The keys under which a module holds something other than the recorded base."""
    return [
        key for key, own in record["tensors"].items() if _is_whole(held.get(key)) and digest(held[key]) != own["digest"]
    ]


def base_weights(record: Mapping[str, Any], held: Mapping[str, Any], wrong: list[str]) -> dict[str, Tensor]:
    """The recorded tensors. Those that `held` lacks or has `wrong` come from the Hub's cache, or are downloaded."""
    return {
        key: held[key].detach() if _is_whole(held.get(key)) and key not in wrong else _fetched(record, key)
        for key in record["tensors"]
    }


def _is_whole(value: Any) -> bool:
    return isinstance(value, Tensor) and has_values(value) and not is_sharded(value)


def _fetched(record: Mapping[str, Any], key: str) -> Tensor:
    own, need = record["tensors"][key], f"this run holds an adapter, whose base is {describe(record)}"
    try:
        from huggingface_hub import hf_hub_download

        parts = [
            _read(hf_hub_download(record["name"], file, revision=record["revision"]), k) for file, k in own["from"]
        ]
        tensor = torch.cat([part.to(getattr(torch, own["dtype"])) for part in parts]).view(own["shape"])
    except Exception as error:  # the Hub fails in many ways
        raise UsageError(
            f"{need}, and that cannot be read ({type(error).__name__}). Download it with huggingface-hub, "
            "or give run.load a model that is built on it"
        ) from error
    if digest(tensor) != own["digest"]:
        raise UsageError(f"{need}, but the cached copy of that has another {key}: delete it, and download it again")
    return tensor
