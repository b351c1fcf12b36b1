"""Settings dataclasses to and from plain values. Flags, config files, jobs and saved runs all pass through here."""

import dataclasses
import difflib
import os
import reprlib
import types
import typing
from argparse import ArgumentError
from collections.abc import Iterable, Mapping
from copy import copy
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

from treadle import UsageError

T = TypeVar("T")
_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    Path: "a path",
    types.NoneType: "null",
}
_MOST_AT_ONCE = 100  # jsonargparse's time grows with the square of a list's length
_SYNONYMS = dict.fromkeys(("lr", "learning_rate", "learning-rate"), "rate")


@dataclasses.dataclass(frozen=True)
class Option:
    """One field. Inside a nested dataclass, its name is dotted."""

    name: str
    kind: Any
    default: Any
    metadata: Mapping[str, Any]
    """May hold "positional": True, or "const": what the flag means when no value follows it."""
    owner: type

    @property
    def positional(self) -> bool:
        return bool(self.metadata.get("positional"))

    @property
    def flag(self) -> str:
        return self.name.upper() if self.positional else "--" + self.name.replace("_", "-")

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def kinds(self) -> tuple[Any, ...]:
        return _alternatives(self.kind)

    @property
    def many(self) -> bool:
        return any(typing.get_origin(kind) in (list, tuple) for kind in self.kinds)

    @cached_property
    def _parser(self) -> Any:
        import jsonargparse

        parser = jsonargparse.ArgumentParser(exit_on_error=False)
        parser.add_argument("--value", type=self.kind)
        return parser

    def convert(self, value: Any, place: str) -> Any:
        """The value in the field's own type. Text is read as that type, so `1e-4` is a number where one is due."""
        if value in (None, "null") and types.NoneType in self.kinds:
            return None
        if isinstance(value, str) and set(self.kinds) - {types.NoneType} in ({str}, {Path}):
            return value if str in self.kinds else Path(os.path.expanduser(value))  # text is never read as YAML
        if self.many and isinstance(value, str) and not value.startswith("["):
            value = [value]
        if self.many and isinstance(value, list) and len(value) > _MOST_AT_ONCE:
            starts = range(0, len(value), _MOST_AT_ONCE)
            parts = [self.convert(value[start : start + _MOST_AT_ONCE], place) for start in starts]
            return type(parts[0])(item for part in parts for item in part)
        try:
            converted = self._parser.parse_object({"value": value}).value
        except (ArgumentError, RecursionError):
            converted = None
        if converted is None or (isinstance(converted, int | float) and ":" in str(value)):  # YAML takes 1:30 for 90
            given = "empty" if value is None else reprlib.repr(value)
            raise UsageError(f"{place} must be {describe(self.kind)}, not {given}")
        return converted


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def describe(kind: Any) -> str:
    """A type in words."""
    if len(_alternatives(kind)) > 1:
        return " or ".join(map(describe, _alternatives(kind)))
    if typing.get_origin(kind) is Literal:
        return " or ".join(map(str, typing.get_args(kind)))
    if typing.get_origin(kind) in (list, tuple):
        return f"a list, each item {describe(typing.get_args(kind)[0])}"
    return _WORDS.get(kind, str(kind))


@cache
def options(cls: type) -> dict[str, Option]:
    hints, found = typing.get_type_hints(cls), {}
    for field in dataclasses.fields(cls):
        kind = hints[field.name]
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            for inner in options(kind).values():
                name = f"{field.name}.{inner.name}"
                given = inner.default if default is dataclasses.MISSING else _reach(default, inner.name)
                found[name] = dataclasses.replace(inner, name=name, default=given)
        elif field.init:
            found[field.name] = Option(field.name, kind, default, field.metadata, cls)
    return found


def _reach(settings: Any, name: str) -> Any:
    for part in name.split("."):
        settings = getattr(settings, part)
    return settings


def is_section(cls: type, name: str) -> bool:
    return any(known.startswith(f"{name}.") for known in options(cls))


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the same name in another section, else the nearest."""
    bare = {other.lstrip("-"): other for other in known}  # dashes would make any two short flags look alike
    name = name.lstrip("-").lower()
    word = name.rpartition(".")[2]
    moved = [other for other in bare if other.rpartition(".")[2] in (word, _SYNONYMS.get(word))]
    near = [bare[other] for other in moved or difflib.get_close_matches(name, bare, n=1)]
    return f"; did you mean {' or '.join(near)}?" if near else ""


def find(cls: type, name: str, place: str) -> Option:
    if name not in options(cls):
        raise UsageError(f"{place}: there is no setting {name!r}{suggest(name, options(cls))}")
    return options(cls)[name]


def checked(cls: type, values: Mapping[str, Any], place: str, prefix: str = "") -> dict[str, Any]:
    """Typed values by dotted name, from plain values that may be nested."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = prefix + key.replace("-", "_")
        if isinstance(value, Mapping) and is_section(cls, name):
            flat |= checked(cls, value, place, f"{name}.")
        else:
            flat[name] = find(cls, name, place).convert(value, f"{place}: {name}")
    return flat


def build(cls: type[T], *layers: Mapping[str, Any]) -> T:
    """Settings from layers of typed values. A later layer wins."""
    known = options(typing.cast(type, cls))
    if (small := getattr(cls, "without_data", None)) and not any(layer.get("data") for layer in layers):
        layers = (checked(cls, small(), "defaults"), *layers)  # the small default of a recipe
    values = {name: option.default for name, option in known.items()}
    for layer in layers:
        if {"epochs", "steps"} <= known.keys() and (layer.get("epochs") or layer.get("steps")):
            values |= {"epochs": None, "steps": None}  # a new limit replaces the old, whichever its unit
        values |= layer
    if missing := [known[name].flag for name, value in values.items() if value is dataclasses.MISSING]:
        raise UsageError(f"{' and '.join(missing)} must be given")
    return _assemble(cls, values)


def _assemble(cls: type[T], values: Mapping[str, Any]) -> T:
    fields = {name: copy(value) for name, value in values.items() if "." not in name}
    for section in {name.partition(".")[0] for name in values if "." in name}:
        inner = {name.partition(".")[2]: value for name, value in values.items() if name.startswith(f"{section}.")}
        fields[section] = _assemble(typing.get_type_hints(cls)[section], inner)
    return cls(**fields)


def plain(value: Any) -> Any:
    """JSON values, with paths made absolute so that they hold in any working directory."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return value.as_posix() if is_url(value) else str(value.resolve())
    return value


def is_url(path: Path) -> bool:
    """Path keeps a scheme, such as s3:, as its first part."""
    return not path.anchor and len(path.parts) > 1 and path.parts[0].endswith(":")
