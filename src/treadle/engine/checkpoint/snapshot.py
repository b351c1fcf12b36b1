"""A checkpoint's contents, copied to the host so that training can go on while they are written."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from torch.nn.parameter import Parameter

from treadle.data.feed import Feed
from treadle.engine.checkpoint.copies import SAFE_TYPES, Copies, is_safe
from treadle.engine.checkpoint.finite import count_non_finite
from treadle.engine.checkpoint.pretrained import Pretrained
from treadle.engine.checkpoint.record import Record
from treadle.engine.context import Context, Stateful
from treadle.engine.ema import EMA
from treadle.engine.state_io import unsavable_named
from treadle.errors import Diverged
from treadle.runs.checkpoints import EXTRA, FROZEN, RAW, RAW_EXTRA, TRAINED, WEIGHTS, file_name, shard_name
from treadle.runs.plain import KIND, encode
from treadle.runs.weights import has_values, is_sharded, local, marks_of, named_weights

SHARED, PER_RANK = "shared", "ranks"
LARGE_FROZEN = 4 << 20


class Snapshot:
    def __init__(
        self, context: Context, ema: EMA, parts: Mapping[tuple[str, str], Stateful], feed: Feed, record: Record
    ) -> None:
        self._ranks, self._say, self._ema, self._parts, self._feed = context.ranks, context.say, ema, parts, feed
        self._record, self._state, self._progress = record, record.experiment.state, record.experiment.progress
        self._frozen: dict[str, Any] = {}  # marks of the frozen files in the newest checkpoint
        self._pretrained: dict[str, Pretrained] = {}
        self._frozen_shards: dict[str, tuple[dict[str, Any], list[str]]] = {}  # their markers, and this rank's files
        self.copies, self.is_sharded = Copies(self._ranks.rank, self._ranks.size), self._state.is_sharded
        self._masks, self._finite_at = count_non_finite(self._state), 0  # a mask may hold infinities from the start

    def check_finite(self) -> None:
        step, first = self._progress.step, self._finite_at + 1
        self._finite_at = step
        gained = [name for name, count in count_non_finite(self._state).items() if count > self._masks.get(name, 0)]
        for names in filter(None, self._ranks.gather(gained)):
            when = f"between steps {first} and {step}" if first < step else f"at step {step}"
            raise Diverged(f"{names[0]} stopped being finite {when}", step)

    def state(self, notes: dict[str, Any]) -> dict[str, Any]:
        """All but the weights."""
        shared = self._progress.state_dict() | notes | {"plan": self._record.experiment.plan}
        shared |= {"identity": self._record.identity(), "record": self._record.state_dict()}
        own = {"feed": self._feed.state_dict()}
        for (scope, name), part in self._parts.items():
            (shared if scope == SHARED else own)[name] = part.state_dict()
        likes = {_cut(each): name for name, each in self._state.parameters().items() if is_sharded(each)}

        def copy(whole: Any, path: str, tensor: Tensor) -> Any:
            like = is_sharded(tensor) and likes.get(_cut(tensor))
            return self.copies.sharded("state", path, tensor, like) if like else whole(path, tensor)

        with unsavable_named(self._state.values, own["hooks"], own["feed"]):
            own = encode(own, "state", partial(copy, self.copies.own))
        return {SHARED: encode(shared, "shared", partial(copy, self.copies.shared)), PER_RANK: self._ranks.gather(own)}

    def continue_from(self, checkpoint: Path | None) -> None:
        self._finite_at, averages = self._progress.step, self._ema.averages()
        for name in self._state.modules if checkpoint else ():
            frozen = {key: each for key, each in self._split(name, averages)[1].items() if not is_sharded(each)}
            if frozen and checkpoint and _same_keys(checkpoint / file_name(name, FROZEN), frozen):
                self._frozen[name] = marks_of(frozen)

    def weights(self, newest: Path | None) -> tuple[dict[str, Any], dict[str, Path], list[str]]:
        """The modules' files, those that are the same as in the `newest` checkpoint, and the modules' names."""
        files: dict[str, Any] = {}
        same: list[str] = []
        places: dict[str, dict[str, str]] = {}
        averages = self._ema.averages()
        self.copies.begin()
        with self._ema.optimizers_in_eval() as switched:
            trained = {tensor: tensor for tensor in averages} | switched
            for name in self._state.modules:
                entries, frozen = self._split(name, trained)
                tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
                shown = entries | {key: averages[value] for key, value in tensors.items() if value in averages}
                raw = {key: trained[value] for key, value in tensors.items() if value in trained}
                whole = {key: value for key, value in frozen.items() if not is_sharded(value)}
                marks = marks_of(whole)
                if whole and newest and self._frozen.get(name) == marks:
                    same.append(file_name(name, FROZEN))
                elif whole:
                    files[file_name(name, FROZEN)] = {key: self.copies.shared("", v, True) for key, v in whole.items()}
                self._frozen[name] = marks
                markers = self._frozen_markers(name, {key: frozen[key] for key in frozen if key not in whole}, same)
                markers |= self._markers(name, ".weights", shown)
                places[name] = dict.fromkeys(whole, file_name(name, FROZEN)) | _whole_places(markers)
                files |= self._files(name, shown, markers, WEIGHTS, EXTRA)
                files |= self._files(name, raw, self._markers(name, ".raw", raw), RAW, RAW_EXTRA)
        for name in self._state.modules:
            self._pretrained[name].complete(files, places[name], partial(self._ema.applied, borrows=False))
            if any(map(is_sharded, self._state.modules[name].parameters())) and file_name(name, WEIGHTS) in files:
                files[file_name(name, TRAINED)] = files.pop(file_name(name, WEIGHTS))  # it is not the whole
        return files, dict.fromkeys(same, newest) if newest else {}, list(self._state.modules)

    def _split(self, name: str, trained: dict[Tensor, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Of the entries that are stored, those that each checkpoint writes, and those that are written once."""
        entries = {key: value for key, value in named_weights(self._state.modules[name]).items() if has_values(value)}
        fixed = {
            key: value
            for key, value in entries.items()
            if isinstance(value, Tensor) and not (value.requires_grad or value in trained)
        }
        if name not in self._pretrained:
            self._pretrained[name] = Pretrained(name, self._state.modules, self._ranks.rank == 0, self._say)
        entries, whole = self._pretrained[name].stored(entries, {key: v for key, v in fixed.items() if is_safe(v)})
        sharded = {key: value for key, value in fixed.items() if key in entries and self._in_shards(name, key, value)}
        frozen = _if_large(whole) | _if_large(sharded)
        return {key: value for key, value in entries.items() if key not in frozen}, frozen

    def _in_shards(self, name: str, key: str, value: Any) -> bool:
        return self.is_sharded and is_sharded(value) and not self._pretrained[name].is_of_adapter(key)

    def _markers(self, name: str, kind: str, entries: dict[str, Any], once: bool = False) -> dict[str, Any]:
        """Of the entries that go in the ranks' own files. `from_pretrained` needs each weight whole in one of them."""
        stem, whole = file_name(name, kind), kind != ".raw" and self._pretrained[name].needs_whole_weights
        return {
            key: self.copies.sharded(stem, key, value, key, whole and value.dtype in SAFE_TYPES, once)
            for key, value in entries.items()
            if self._in_shards(name, key, value)
        }

    def _frozen_markers(self, name: str, frozen: dict[str, Tensor], same: list[str]) -> dict[str, Any]:
        """If no rank's part has changed, this rank's files are added to those that are the `same`."""
        if not self.is_sharded:
            return {}
        stem, marks, earlier = file_name(name, ".frozen"), marks_of(frozen), set(self.copies.shard_files)
        changed = any(self._ranks.gather(self._frozen.get(stem) != marks))
        if changed:
            markers = self._markers(name, ".frozen", frozen, once=True)
            self._frozen_shards[stem] = markers, [*self.copies.shard_files.keys() - earlier]
        else:
            same += self._frozen_shards[stem][1]
        self._frozen[stem] = marks
        return dict(self._frozen_shards[stem][0])

    def _files(
        self, name: str, entries: dict[str, Any], markers: dict[str, Any], suffix: str, extra_suffix: str
    ) -> dict[str, Any]:
        """What safetensors cannot hold goes in a second file, with the markers of what is sharded."""
        entries = {key: value for key, value in entries.items() if key not in markers}
        safe = {
            key: self.copies.shared(f"{name}{suffix}/{key}", value, True)
            for key, value in entries.items()
            if is_safe(local(value))
        }
        files = {file_name(name, suffix): safe} if safe or suffix == WEIGHTS else {}
        if (extra := {key: value for key, value in entries.items() if key not in safe}) or markers:
            items = [(key, encode(v, f"{name}{extra_suffix}.{key}", self.copies.shared)) for key, v in extra.items()]
            files[file_name(name, extra_suffix)] = {KIND: "dict", "value": [*items, *markers.items()]}
        return files


def _if_large(fixed: dict[str, Tensor]) -> dict[str, Tensor]:
    frozen: dict[str, Tensor] = {key: value for key, value in fixed.items() if isinstance(value, Parameter)}
    return frozen if sum(value.numel() * value.itemsize for value in frozen.values()) >= LARGE_FROZEN else {}


def _cut(tensor: Any) -> tuple[Any, ...]:
    return tensor.device_mesh, tensor.placements


def _whole_places(markers: dict[str, Any]) -> dict[str, str]:
    """The file of each tensor that one rank stores whole."""
    return {
        key: shard_name(marker["stem"], marker["layout"][1][0], WEIGHTS)
        for key, marker in markers.items()
        if len(marker["layout"][1]) == 1
    }


def _same_keys(file: Path, frozen: dict[str, Tensor]) -> bool:
    if not file.exists():
        return False
    with safe_open(file, "pt") as stored:
        return set(stored.keys()) == frozen.keys()
