"""What a function's code names, read from its bytecode."""

import dis
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any


def named(function: FunctionType) -> dict[str, Any]:
    """The globals that it reads, and the values that it closes over."""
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


def nested(code: CodeType) -> list[CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in nested(inner))]
