"""What a function's code names, read from its bytecode."""

import dis
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

UNWATCHED = "treadle_unwatched"
"""The attribute in which a wrapper of ours keeps the user's function."""


def named(function: FunctionType) -> dict[str, Any]:
    """The globals that it reads, and the values that it closes over."""
    function = vars(function).get(UNWATCHED, function)
    space = function.__globals__
    found = {name: space[name] for name in loaded(function.__code__, "LOAD_GLOBAL") if name in space}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell.cell_contents
    return found


@lru_cache(1024)
def loaded(code: CodeType, *kinds: str) -> tuple[str, ...]:
    """The names that the instructions of these kinds load."""
    instructions = [each for inner in nested(code) for each in dis.get_instructions(inner)]
    operands = [each.argval for each in instructions if each.opname.startswith(kinds)]
    return tuple(dict.fromkeys(name for each in operands for name in (each if isinstance(each, tuple) else [each])))


@lru_cache(1024)
def filled(code: CodeType) -> set[str]:
    """The attributes that it assigns an item of, as in `self.loaded[index] = sample`."""
    steps = list(dis.get_instructions(code))
    triples = zip(steps, steps[1:], steps[2:], strict=False)
    return {held.argval for held, _, store in triples if (held.opname, store.opname) == ("LOAD_ATTR", "STORE_SUBSCR")}


def nested(code: CodeType) -> list[CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in nested(inner))]
