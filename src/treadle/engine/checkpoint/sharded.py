"""Ranks that each write and read their own part of a checkpoint."""

import atexit
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from treadle.engine.backend.distributed import Ranks
from treadle.engine.state import State
from treadle.errors import UsageError
from treadle.runs import checkpoints
from treadle.runs.checkpoints import SHARD
from treadle.runs.folder import Folder, Found
from treadle.runs.run import RECORD
from treadle.runs.weights import is_sharded
from treadle.trees import on_tensors

SECONDS_TO_APPEAR = 10  # a mount may remember for a while that a name was absent


def gather_for_thread(ranks: Ranks) -> Callable[[Any], list[Any]]:
    """A gather on a group of its own, which the threads that write may use while training uses the others."""
    return partial(ranks.gather, group=_writers_group(dist.group.WORLD))


@cache
def _writers_group(world: Any) -> Any:
    return dist.new_group(backend="gloo")


atexit.register(_writers_group.cache_clear)  # a group that is still held keeps its threads


def need_shared_folder(ranks: Ranks, run: Path) -> None:
    """Refuse, unless each rank sees a file that rank 0 has just made in the run's folder."""
    if ranks.size == 1:
        return

    def made() -> Path:
        (probe := run / f".{RECORD}.{os.urandom(6).hex()}.draft").write_bytes(b"")  # a name that a run clears away
        return probe

    probe, deadline = ranks.on_rank0(made), time.monotonic() + SECONDS_TO_APPEAR
    while not (seen := os.path.exists(probe)) and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(ranks.gather(seen)) if not sees]
    if ranks.rank == 0:
        with suppress(OSError):
            probe.unlink()
    if blind:
        raise UsageError(
            f"each rank writes and reads its own part of a sharded checkpoint, but rank {blind[0]} does not see "
            f"the folder {run} of rank 0: put the run, or for a URL TREADLE_CACHE, on storage that all hosts mount"
        )


def newest(ranks: Ranks, folder: Folder, state: State, forked: Path | None) -> Found | None:
    """`folder.newest` on every rank. If the checkpoint or the state is sharded, the ranks share its checking."""
    faults: dict[Path, str] = {}
    find = partial(folder.newest, forked, state.is_sharded, faults)
    while (found := ranks.on_rank0(find)) and found.contents is None:
        if not state.is_sharded and folder.run.path:  # else what a rank cannot see would pass for damage
            need_shared_folder(ranks, folder.run.path)
        if not (fault := next(filter(None, ranks.gather(_fault(found.place, ranks))), None)):
            return found._replace(contents=_contents(found.place, state))
        faults[found.place] = fault
    return found


def _fault(checkpoint: Path, ranks: Ranks) -> str | None:
    """A shard is checked by the rank that is likely to read it next, from its host's cache."""
    try:
        for index, name in enumerate(files := checkpoints.manifest(checkpoint)["files"]):
            if (int(shard[1]) if (shard := SHARD.fullmatch(name)) else index) % ranks.size == ranks.rank:
                checkpoints.verify(checkpoint, name, files[name])
    except checkpoints.Damaged as error:
        return str(error)
    return None


def _contents(checkpoint: Path, state: State) -> dict[str, Any]:
    """Formats 1 and 2 hold sharded tensors whole. Those stay mapped, so that only this rank's part is read."""
    shapes = {each.shape for each in state.parameters().values() if is_sharded(each)}

    def loaded(name: str) -> Any:
        content = checkpoints.load(checkpoint / name, mapped=True)
        if not name.endswith(".pt"):
            return content
        return on_tensors(lambda tensor: tensor if tensor.shape in shapes else tensor.clone(), content)

    return {name: loaded(name) for name in checkpoints.manifest(checkpoint)["files"] if not SHARD.fullmatch(name)}
