"""The table of commands, and how one is found, run and ended."""

import errno
import inspect
import os
import pkgutil
import re
import signal
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import treadle
from treadle import recipes
from treadle.cli.flags import as_flags, read_flags
from treadle.cli.ranks import FAILURE_FILE, launch
from treadle.display.streams import safe_streams
from treadle.display.words import printable
from treadle.errors import Changed, Diverged, UsageError
from treadle.recipes.settings import build, checked, options, suggest
from treadle.recipes.training import Training, forked_settings, saved, stored_settings
from treadle.remote.reading import glance
from treadle.remote.store import RemoteError
from treadle.runs.files import local_path
from treadle.runs.redaction import masked

if TYPE_CHECKING:
    from treadle import Run

COMMANDS = {
    **recipes.COMMANDS,
    "status": ("treadle.cli.watch:status", "List the runs under a folder"),
    "report": ("treadle.cli.watch:report", "Write one offline HTML page about one or several runs"),
    "validate": ("treadle.cli.watch:validate", "Score a run's checkpoints in a process of their own"),
    "export": ("treadle.cli.export:export", "Write a run's model as safetensors, a torch.export program or ONNX"),
    "jobs": ("treadle.cli.batch:jobs", "Work through a folder of jobs"),
    "sweep": ("treadle.cli.batch:sweep", "Search over settings, as jobs"),
    "table": ("treadle.cli.batch:table", "Compare runs in a table"),
}
RESUME = "Continue a run. It takes the flags of the command that made the run"
PRINTING = ("status", "table", "predict", "sequence sample", "cells show", "widths show", "driving drive")
"""What these print is their result, so their exit status says if it was lost."""
LOCAL_RUNS = ("validate", "widths search", "driving all")
"""Other processes write in the folders of their runs, which therefore cannot be URLs."""
BROKEN_PIPE = 141  # 128 + SIGPIPE, which Windows lacks
PATH_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
PATH_ERROR_CODES = (errno.ENAMETOOLONG, errno.ELOOP, errno.EROFS)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and give its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    with safe_streams() as out:
        status = _exit_status(arguments)
        out.flush()
        if status or not out.error or _command_in(arguments) not in PRINTING:
            return status
        if isinstance(out.error, BrokenPipeError):
            return BROKEN_PIPE
        return _fail(f"the output could not be written: {out.error}", 1)


def _exit_status(arguments: list[str]) -> int:
    try:
        _dispatch(arguments)
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        return ending.code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Diverged, RemoteError) as error:
        return _fail(str(error), 1)
    except Changed as error:
        return _fail(_with_flags(str(error)), 2)
    except UsageError as error:
        return _fail(str(error).replace("restart=True", "--restart"), 2)
    except RuntimeError as error:
        error.__notes__ = [*map(_with_flags, getattr(error, "__notes__", ()))]
        raise
    except OSError as error:
        if not isinstance(error, PATH_ERRORS) and error.errno not in PATH_ERROR_CODES:
            raise
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)
    return 0


def recipe_settings(name: str, settings: Mapping[str, Any]) -> Training:
    """The checked settings of a training command, such as "cells search", from JSON values, "preset" among them."""
    cls = _recipe(name)[1]
    values = dict(settings)
    layers = []
    if (preset := values.pop("preset", None)) is not None:
        if preset not in cls.PRESETS:
            raise UsageError(f"{name} has no preset {preset!r}{suggest(str(preset), cls.PRESETS)}")
        layers.append(checked(cls, cls.PRESETS[preset], "preset"))
    layers.append(checked(cls, values, name))
    return _with_local_paths(name, build(cls, forked_settings(cls, *layers), *layers))


def run_recipe(name: str, settings: Mapping[str, Any]) -> "Run":
    """Run a training command from the values that `recipe_settings` takes."""
    chosen = recipe_settings(name, settings)
    if chosen.ranks > 1 and chosen.dry_run:
        raise UsageError("a dry run on several ranks leaves no run to return: use the command line")
    if chosen.ranks > 1 and chosen.run is None:
        raise UsageError("with several ranks, the settings must name a run folder")
    with safe_streams():
        return _execute(name, _load(name)[0], chosen) or treadle.open(typing.cast(Path, chosen.run))


def _with_local_paths(command: str, settings: Any) -> Any:
    """Refuses a URL in any setting that names a file or folder, but for a run."""
    runs = {"status": ["folder"], "report": ["runs"]}.get(command, ["run", "fork", "init"])
    for name in options(settings.__class__).keys() - set(() if command in LOCAL_RUNS else runs):
        value = attrgetter(name)(settings)
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, Path) or (each and name in getattr(settings, "PATHS", ())):
                local_path(each)
    return settings


def _with_flags(advice: str) -> str:
    """The engine's advice, with its keywords spelt as flags."""
    keyword = r'\b(batch_size|micro_batch_size|accumulate|channels_last)="?(\d+|auto|False)"?'
    advice = re.sub(keyword, lambda found: f"--{found[1].replace('_', '-')} {found[2].lower()}", advice)
    advice = re.sub(r"\bfork=('.*?')", r"--fork \1", advice).replace("restart=True", "--restart")
    return re.sub(r"allow=\[(.*)\]", lambda names: " ".join(["--allow", *re.findall("'(.*?)'", names[1])]), advice)


def _fail(message: str, status: int) -> int:
    message = "\n".join(map(printable, masked(message).split("\n")))
    if FAILURE_FILE in os.environ:
        Path(os.environ[FAILURE_FILE]).with_suffix(f".{status}").write_text(message, "utf-8")
    else:
        print(f"treadle: {message}", file=sys.stderr)
    return status


def _command_in(arguments: list[str]) -> str | None:
    return next((name for name in COMMANDS if name.split() == arguments[: len(name.split())]), None)


def _dispatch(arguments: list[str]) -> None:
    if name := _command_in(arguments):
        function, cls = _load(name)
        layers = read_flags(name, COMMANDS[name][1], cls, arguments[len(name.split()) :])
        _execute(name, function, _with_local_paths(name, build(cls, forked_settings(cls, *layers), *layers)))
    elif arguments[:1] == ["resume"]:
        _resume(arguments[1:])
    elif arguments == ["--version"]:
        print(treadle.__version__)
    else:
        _list_commands(" ".join(word for word in arguments[:2] if word not in ("-h", "--help", "help")))


def _list_commands(start: str) -> None:
    summaries = {name: summary for name, (_, summary) in COMMANDS.items()} | {"resume": RESUME}
    names = [name for name in summaries if start in ("", name.split()[0])]
    if not names:
        raise UsageError(f"there is no command {start!r}{suggest(start, summaries) or '; see treadle --help'}")
    print("usage: treadle COMMAND [flags]\n")
    for name in names:
        print(f"  {name:<17}{summaries[name]}")
    print("\n`treadle COMMAND --help` lists a command's flags.")


def _load(name: str) -> tuple[Callable[[Any], Any], Any]:
    """A command's function, and the class of its one argument."""
    function = pkgutil.resolve_name(COMMANDS[name][0])
    annotation = next(iter(inspect.signature(function).parameters.values())).annotation
    return function, function.__globals__[annotation] if isinstance(annotation, str) else annotation


def _recipe(name: str) -> tuple[Callable[[Any], Any], type[Training]]:
    if name in COMMANDS:
        function, cls = _load(name)
        if issubclass(cls, Training):
            return function, cls
    raise UsageError(f"{name!r} is not a training command{suggest(name, recipes.COMMANDS.keys() - {name})}")


def _execute(name: str, function: Callable[[Any], Any], settings: Any) -> Any:
    if isinstance(settings, Training):
        _refuse_other_command(name, settings.continued())
        if settings.ranks > 1 and "LOCAL_RANK" not in os.environ:
            values = settings.values()
            kind: type = type(settings)
            words = [values.pop(each.name) for each in options(kind).values() if each.positional]
            return launch(settings.ranks, [*name.split(), *words, *as_flags(values)])
    return function(settings)


def _refuse_other_command(name: str, folder: Path | None) -> None:
    if folder and (maker := (run := glance(folder)).notes.get("recipe")) != name:
        made_by, place = f"treadle {maker}" if maker else "a script", run.url or folder
        raise UsageError(f"{place} is a run of {made_by}, not of treadle {name}: give --run another folder")


def _resume(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"usage: treadle resume RUN [flags]\n\n{RESUME}:\n`treadle resume RUN --help` lists them.")
        return
    if not arguments or arguments[0].startswith("-"):
        raise UsageError("name the run first: treadle resume RUN [flags]")
    run = glance(arguments[0])
    name = saved(run)[0]
    function, cls = _recipe(name)
    layers = read_flags("resume RUN", RESUME, cls, arguments[1:])
    if "run" in layers[-1]:
        raise UsageError("resume continues a run in its own folder. To start a new one like it, use --config RUN")
    before = stored_settings(cls, run)
    place = {"run": Path(arguments[0]) if run.url else run.path}
    _execute(name, function, _with_local_paths(name, build(cls, before, *layers, place)))
