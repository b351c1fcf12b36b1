"""A command's flags and help, from its settings dataclass."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from treadle.errors import UsageError
from treadle.nested import flattened
from treadle.recipes.settings import Option, checked, describe, options, plain, suggest
from treadle.recipes.training import Training


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def read_flags(command: str, summary: str, cls: type, arguments: Sequence[str]) -> list[dict[str, Any]]:
    """Layers of typed values, weakest first: the preset, each config file, then the flags."""
    parser = _Parser(f"treadle {command}", description=summary, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    known, presets = options(cls), getattr(cls, "PRESETS", {})
    parser.usage = " ".join(["%(prog)s", *(o.flag + "..." * o.many for o in known.values() if o.positional), "[flags]"])
    parser.add_argument(
        "--config", action="append", type=Path, metavar="FILE", help="Settings from a YAML file or an earlier run."
    )
    if presets:
        parser.add_argument("--preset", choices=list(presets), help="A named set of settings to start from.")
    shared = parser.add_argument_group("training")
    helps = _helps(cls) if {"-h", "--help"} & set(arguments) else {}
    for option in known.values():
        is_shared = issubclass(cls, Training) and option.name in options(Training).keys() - {"data", "run"}
        _add(shared if is_shared else parser, option, helps.get(option.name, ""))

    namespace, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        name = unknown[0].partition("=")[0]
        hint = suggest(name, (option.flag for option in known.values())) or f"; see treadle {command} --help"
        raise UsageError(f"{command} does not take {name!r}{hint}")
    given = vars(namespace)
    layers = [checked(cls, presets[given.pop("preset")], "--preset")] if "preset" in given else []
    for path in given.pop("config", []):
        from treadle.cli.config import read_config  # PyYAML is slow to import

        layers.append(read_config(cls, path))
    return [*layers, {name: _typed(known[name], value) for name, value in given.items() if value != []}]


def _add(group: Any, option: Option, help: str) -> None:
    if option.positional:
        nargs = "*" if option.many else "?"  # what is missing is found once the config files are read too
        group.add_argument(option.name, nargs=nargs, metavar=option.flag, help=help)
    elif bool in option.kinds:
        group.add_argument(option.flag, dest=option.name, nargs="?", const="true", metavar="BOOL", help=help)
    elif "const" in option.metadata:
        group.add_argument(
            option.flag, dest=option.name, nargs="?", const=option.metadata["const"], metavar="X", help=help
        )
    elif option.many:
        group.add_argument(option.flag, dest=option.name, nargs="+", action="extend", metavar="X", help=help)
    else:
        group.add_argument(option.flag, dest=option.name, metavar="X", help=help)


def _typed(option: Option, value: str | list[str]) -> Any:
    if isinstance(value, list) and len(value) == 1 and not option.positional:
        value = value[0]  # which may be a whole list, such as [1,2]
    return option.convert(value, option.flag)


def _helps(cls: type) -> dict[str, str]:
    from docstring_parser import parse_from_object

    owners = {option.owner for option in options(cls).values()}
    docstrings = {
        owner: {
            parameter.arg_name: parameter.description
            for base in reversed(owner.__mro__[:-1])
            for parameter in parse_from_object(base).params
            if parameter.description
        }
        for owner in owners
    }
    helps = {}
    for name, option in options(cls).items():
        words = docstrings[option.owner].get(name.rpartition(".")[2], "")
        facts = [describe(option.kind)] if "Literal" in repr(option.kind) else []
        if not option.required and option.default not in (None, []):
            facts.append(
                f"default: {_word(option.default if isinstance(option.default, Path) else plain(option.default))}"
            )
        helps[name] = (f"{words} ({'; '.join(facts)})" if facts else words).replace("%", "%%")
    return helps


def _word(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else json.dumps(value)


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """Flags that `read_flags` turns back into these plain values."""
    return [f"--{name.replace('_', '-')}={_word(value)}" for name, value in flattened(values).items()]
