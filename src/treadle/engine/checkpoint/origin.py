"""`restart=` and `fork=`: whether a run continues what its folder holds, starts again, or continues another run."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.data.batches import CPU
from treadle.engine.checkpoint.init import contents_of, name_of_init, opened, path_of, url_of
from treadle.engine.options import Options
from treadle.errors import UsageError
from treadle.remote.folder import RemoteFolder
from treadle.remote.reading import RemoteRun
from treadle.runs import checkpoints, history, restart
from treadle.runs.folder import OUTPUTS, Folder
from treadle.runs.plain import decode
from treadle.runs.run import RECORD, read_record


@dataclass
class Origin:
    previous: dict[str, Any]
    last_status: dict[str, Any]
    """The run.json and status.json to go by. A new fork goes by its parent's run.json."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What run.json keeps of it: "parent" and "restarted"."""
    sets_aside: bool = False
    """Whether the folder holds a run that must make room."""
    checkpoint: Path | None = None
    """The parent's, if the fork is yet to be made."""


def find_origin(folder: Folder, options: Options) -> Origin:
    """Rank 0 calls it once it holds the folder."""
    path, previous, status = folder.path, folder.previous, folder.last_status
    if path is None:
        return Origin({}, {})
    if restart.finish_moving(path):
        previous, status = {}, {}
    if options.restart and not restart.is_retry(previous):
        if previous:
            restart.refuse_if_in_use(path)
            if isinstance(folder, RemoteFolder):
                folder.refuse_if_live()
        return _forked(Origin({}, {}, {"restarted": restart.launch()}, bool(previous)), options.fork, path)
    origin = Origin(previous, status, {key: previous[key] for key in ("parent", "restarted") if key in previous})
    if parent := previous.get("parent"):
        if max(checkpoints.steps(path), default=0) < parent["step"] >= status.get("step", 0):
            if options.fork is None:
                raise UsageError(f"{path} was stopped while it was being forked: give fork={parent['path']!r} again")
            return _forked(origin, options.fork, path)
        if options.fork is None or _is_same(options.fork, parent["contents"]):
            return origin
    if previous and options.fork is not None:
        was = f"was forked from step {parent['step']} of {parent['path']}" if parent else "is no fork"
        raise UsageError(
            f"{path} {was}, and does not come from what fork names now, {name_of_init(options.fork)}. To continue it, "
            "leave out fork. To fork anew, give another folder, or restart=True"
        )
    return _forked(origin, options.fork, path)


def _is_same(fork: Any, earlier: str) -> bool:
    """The parent may have trained on, been moved or been deleted."""
    return str(contents_of(fork, earlier)).split()[-1] == earlier.split()[-1]  # the checksums


def _forked(origin: Origin, fork: Any, own: Path) -> Origin:
    if fork is None:
        return origin
    url = url_of(fork)
    if isinstance(fork := opened(fork), RemoteRun):
        fork.fetch_checkpoints()
    checkpoint = _checkpoint_of(given := path_of(fork).resolve())
    parent = run_of(checkpoint)
    if parent == own.resolve():
        raise UsageError(f"a fork needs a folder of its own, but {own} is the run to be forked")
    place = (url and url.partition(f"/{checkpoints.FOLDER}/step-")[0]) or str(parent or checkpoint)
    facts = {"path": place, "step": checkpoints.manifest(checkpoint)["step"], "changes": {}}
    facts["contents"] = contents_of(given, None)
    record = read_record(parent) if parent else _record_in(checkpoint)
    return Origin(record, {}, origin.facts | {"parent": facts}, origin.sets_aside, checkpoint)


def _checkpoint_of(given: Path) -> Path:
    if given.is_file():
        raise UsageError(f"fork takes the folder of a run or of a checkpoint. For weights alone, give {given} as init")
    if (given / checkpoints.MANIFEST).is_file():
        places = [given]
    elif given.parent.name == checkpoints.FOLDER and (run := run_of(given)):
        raise UsageError(f"{run} has no checkpoint {given.name}; it has those of steps {checkpoints.steps(run)}")
    else:
        read_record(given)
        places = [checkpoints.place(given, step) for step in reversed(checkpoints.steps(given))]
    for place in places:
        if not checkpoints.manifest(place).get("partial") and place.name != checkpoints.START:
            return place
    reason = "holds weights alone: give it as init" if places else "has no checkpoint yet"
    raise UsageError(f"{given} cannot be forked, since it {reason}")


def run_of(checkpoint: Path) -> Path | None:
    """None for a checkpoint that was copied out of its run."""
    run = checkpoint.parent.parent
    return run if checkpoint.parent.name == checkpoints.FOLDER and (run / RECORD).is_file() else None


def _record_in(checkpoint: Path) -> dict[str, Any]:
    """As much of run.json as a checkpoint holds."""
    shared = dict(checkpoints.read(checkpoint, [checkpoints.STATE])[checkpoints.STATE]["shared"]["value"])
    settings = {"best": list(checkpoints.manifest(checkpoint)["best"]) or None, "epochs": None, "steps": None}
    return {key: decode(shared[key], CPU) for key in ("identity", "plan", "total")} | {"settings": settings}


def copy_past(checkpoint: Path, path: Path | None, outputs: list[str], best: list[int]) -> list[int]:
    """Give a fork its parent's history, outputs and best checkpoints. Returns the steps of those that it got."""
    if not (path and (parent := run_of(checkpoint))):
        return []
    for name in (history.FILE, *(f"{OUTPUTS}/{name}" for name in outputs if ".." not in Path(name).parts)):
        with suppress(FileNotFoundError):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(parent / name, path / name)
    checkpoints.tidy(path / checkpoints.FOLDER)
    copied = []
    for step in best:
        with suppress(checkpoints.Damaged):  # the parent has since found a better one
            facts = checkpoints.manifest(source := checkpoints.place(parent, step))
            if checkpoints.is_complete(source):
                checkpoints.write(checkpoints.place(path, step), {}, dict.fromkeys(facts["files"], source), facts)
                copied.append(step)
    return copied
