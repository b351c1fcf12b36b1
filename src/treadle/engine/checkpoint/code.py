"""How code is stored, and whether two stored forms are of the same code.

A form is a line such as "code python3.11 HASH HASH", and then the source. Runs of identity version 1 hold a summary.
"""

import difflib
import inspect
from functools import partial
from numbers import Number
from types import FunctionType
from typing import Any

from treadle.data.functions import named
from treadle.engine.checkpoint.reach import Reach
from treadle.engine.checkpoint.source import NO_SOURCE, PYTHON, bytecode_hash, is_library
from treadle.engine.checkpoint.text import short_hash

VALUES = "(values)"
MOST_LINES = 40


def digest(function: Any) -> str:
    """A function, its helpers and the values that they read, as one text."""
    facts = {key.removeprefix("function."): value for key, value in _reach(function).facts.items()}
    sources = [value.partition("\n")[2] for value in facts.values() if is_code(value)]
    values = [f"# {key} = {value!r}" for key, value in facts.items() if not is_code(value)]
    hashes = [value.split()[2] if is_code(value) else value for value in facts.values()]
    return "\n".join([f"{summary(function, outside=True)} ={short_hash(hashes)}", *sources, *values])


def summary(function: Any, outside: bool = False) -> str:
    """Such as "code python3.11 OWN ALL Focal.forward:HASH (values):HASH", which `treadle.table` groups runs by.

    These are of its own bytecode; of that with the helpers in its module; of each other function that it reaches;
    and of plain defaults and a partial's arguments. With `outside`, globals and closed-over values count too.
    """
    given: list[Any] = []
    inner = function
    while isinstance(inner, partial):
        given += [*inner.args, *(part for pair in sorted(inner.keywords.items()) for part in pair)]
        inner = inner.func
    if (first := function_in(inner)) is None:
        return f"code {PYTHON} {getattr(function, '__name__', type(function).__name__)} -"
    helpers = [first, *filter(None, (function_in(each) for each in given if isinstance(each, FunctionType)))]
    for each in helpers:
        reached = [value for value in named(each).values() if isinstance(value, FunctionType)]
        helpers += dict.fromkeys(
            value for value in reached if value.__module__ == each.__module__ and value not in helpers
        )
        given += [*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values()]
        given += named(each).values() if outside else []
    hashes = [bytecode_hash(each.__code__) for each in helpers]
    others = [each for each in _reach(function).functions if not each.__name__.startswith(("<", "__init"))]
    words = [f"{each.__qualname__}:{bytecode_hash(each.__code__)}" for each in others if each not in helpers]
    if values := [value for value in given if _is_constant(value)]:
        words.append(f"{VALUES}:{short_hash(values)}")
    return " ".join(["code", PYTHON, hashes[0], short_hash(hashes), *words])


def _reach(function: Any) -> Reach:
    reach = Reach()
    reach.add("function", function)
    return reach


def function_in(value: Any) -> FunctionType | None:
    while isinstance(value, partial):
        value = value.func
    if not inspect.isroutine(value):
        value = getattr(type(value), "forward", type(value).__call__)
    value = inspect.unwrap(getattr(value, "__func__", value))
    return value if isinstance(value, FunctionType) else None


def is_own(function: Any) -> bool:
    return (first := function_in(function)) is not None and not is_library(first.__module__)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    is_device = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda")
    return isinstance(value, Number | str | None) and not is_device


def is_code(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("code python")


def first_lines(value: Any) -> Any:
    """A fact without the source in it."""
    if isinstance(value, list):
        return list(map(first_lines, value))
    return value.partition("\n")[0].partition(" =")[0] if is_code(value) else value


def same(old: str, new: str) -> bool:
    (old_head, _, old_text), (new_head, _, new_text) = old.partition("\n"), new.partition("\n")
    (_, old_python, *was), (_, new_python, *now) = old_head.split(), new_head.split()
    has_source = bool(old_text and new_text) and NO_SOURCE not in old_text + new_text
    if has_source and old_text == new_text:
        return True
    if old_python != new_python:  # bytecode differs between versions
        return not has_source
    if old_text and new_text:
        place = -1 if (NO_SOURCE in old_text) != (NO_SOURCE in new_text) or now[-1].startswith("=") else 0
        return was[place] == now[place]
    now = first_lines(new).split()[2:]
    # The old values include those of methods, which are no longer collected.
    if any(VALUES not in word for word in was[2:]):
        return was[:2] == now[:2] and not has_edited_method(was, now)
    return was == [word for word in now if word in now[:2] or VALUES in word]


def has_edited_method(old: list[str], new: list[str]) -> bool:
    """By the words of summaries."""
    names = {word.partition(":")[0] for word in old if ":" in word} - {VALUES}
    return any(word not in old and word.partition(":")[0] in names for word in new)


def diff(old: str, new: str) -> str:
    old_lines, new_lines = old.splitlines()[1:], new.splitlines()[1:]
    lines = list(difflib.unified_diff(old_lines, new_lines, lineterm="", n=2))[2:]
    if not (old_lines and lines):
        lines = ["The earlier source is not known." + " It is now:" * bool(new_lines), *new_lines]
    shown = [line for line in lines[:MOST_LINES] if not line.startswith("@@")] + ["..."] * (len(lines) > MOST_LINES)
    return "".join(f"\n    {line}" for line in shown)
