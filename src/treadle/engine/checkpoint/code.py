"""A digest of what a function does. Comments, layout and the names of its variables do not count."""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from functools import lru_cache, partial
from hashlib import blake2b
from itertools import product
from numbers import Number
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

from treadle.data.functions import loaded, named, nested

PYTHON = "python{}.{}".format(*sys.version_info)
MOST_HELPERS = 200
VALUES = "(values)"
VARIABLES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
DEVICE = re.compile(r"(cpu|cuda)(:\d+)?")


def digest(function: Any, outside: bool = False) -> str:
    """Such as "code python3.11 OWN ALL Focal.forward:MARK (values):MARK".

    These are of its own code; of that with the helpers it names in its module; of each method it reaches there; and of
    their plain defaults and a partial's arguments. With `outside`, the globals and closed-over values count too.
    """
    first = _function_in(function)
    if first is None:
        return f"code {PYTHON} {getattr(function, '__name__', type(function).__name__)} -"
    start = _start(function)
    function, given = _unpacked(function)
    owner = getattr(function, "__self__", None) if inspect.isroutine(function) else function
    helpers, everything = _reached(start, None), _reached(start, [type(owner), *_kinds(given, first.__module__)])
    marks = [_mark(each.__code__) for each in helpers]
    more = [f"{each.__qualname__}:{_mark(each.__code__)}" for each in everything if each not in helpers]
    for each in everything:
        given += [*(each.__defaults__ or ()), *(each.__kwdefaults__ or {}).values()]
        given += named(each).values() if outside else []
    if values := [value for value in given if _is_plain(value)]:
        more.append(f"{VALUES}:{_hash(values)}")
    return " ".join(["code", PYTHON, marks[0], _hash(marks), *more])


def comparable(old: Any, new: Any) -> bool:
    """Bytecode differs between versions of Python."""
    return not ("code python" in str(old) and "code python" in str(new)) or PYTHON in str(old)


def contradicts(known: list[str], loss: Any) -> bool:
    """Whether the caller's loss is an edit of one that the run has used, or has taken the place of them all.

    A program may move on to another loss or criterion, and may pass other values at each step.
    """
    earlier, (own, whole, *methods) = [each.split()[2:] for each in known], digest(loss).split()[2:]
    seen = {method for parts in earlier for method in parts[2:]}
    names = {method.partition(":")[0] for method in seen} - {VALUES}
    if any(method not in seen and method.partition(":")[0] in names for method in methods):
        return True
    if [own, whole] in [parts[:2] for parts in earlier]:
        return False
    owns = {parts[0] for parts in earlier}
    if own in owns:
        return {parts[1] for parts in earlier}.isdisjoint(_with_another_helper(loss))
    return owns.isdisjoint(_mark(code) for frame in _callers() for code in _within_reach(frame))


def _with_another_helper(loss: Any) -> Iterator[str]:
    """The marks that it would have with one helper replaced by a function that the caller names."""
    start = _start(loss)
    others = {function for frame in _callers() for function in _functions_named(frame)}
    for helper, other in product(_reached(start, None)[1:], others):
        if other.__module__ == helper.__module__:  # those of other modules leave no mark, so any would match
            yield _hash([_mark(each.__code__) for each in _reached(start, None, (helper, other))])


def _unpacked(function: Any) -> tuple[Any, list[Any]]:
    """What a partial calls, and its arguments."""
    given: list[Any] = []
    while isinstance(function, partial):
        given += [*function.args, *(part for pair in sorted(function.keywords.items()) for part in pair)]
        function = function.func
    return function, given


def _start(function: Any) -> list[FunctionType]:
    passed = [each for each in _unpacked(function)[1] if isinstance(each, FunctionType)]
    return list(filter(None, map(_function_in, [function, *passed])))


def _callers() -> Iterator[FrameType]:
    """The user's frames, out to the one that holds the loop."""
    frame = inspect.currentframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("treadle.engine"):
            yield frame
            if any(type(value).__module__ == "treadle.engine.loop" for value in frame.f_locals.values()):
                return
        frame = frame.f_back


def _within_reach(frame: FrameType) -> list[CodeType]:
    """The code that a frame names or holds, and so could call."""
    names = {"<lambda>", *loaded(frame.f_code, *VARIABLES)}
    inner = [code for code in nested(frame.f_code) if code.co_name in names]
    return [function.__code__ for function in _functions_named(frame)] + inner


def _functions_named(frame: FrameType) -> list[FunctionType]:
    values = [frame.f_locals.get(name, frame.f_globals.get(name)) for name in loaded(frame.f_code, *VARIABLES)]
    values += [inspect.getattr_static(value, name, None) for value in values for name in frame.f_code.co_names]
    values += [item for value in values if isinstance(value, list | tuple) for item in value[:MOST_HELPERS]]
    values += [item for value in values if type(value) is dict and len(value) < MOST_HELPERS for item in value.values()]
    return [function for value in values if callable(value) and (function := _function_in(value))]


def _function_in(value: Any) -> FunctionType | None:
    while isinstance(value, partial):
        value = value.func
    if not inspect.isroutine(value):
        value = getattr(type(value), "forward", type(value).__call__)
    value = inspect.unwrap(getattr(value, "__func__", value))
    return value if isinstance(value, FunctionType) else None


def _reached(start: list[FunctionType], kinds: list[type] | None, swap: tuple[Any, Any] = (None, None)) -> list[Any]:
    """With `kinds`, the methods of those classes and of the objects that are met are followed too."""

    def swapped(values: list[Any]) -> list[Any]:
        return [swap[1] if value is swap[0] else value for value in values]

    found = swapped(start)
    for each in found:
        reached = swapped([*named(each).values()])
        if kinds is not None:
            kinds = list(dict.fromkeys(kinds + _kinds(reached, each.__module__)))
            names = [*loaded(each.__code__, "LOAD_ATTR", "LOAD_METHOD"), "forward", "__call__"]
            methods = [inspect.getattr_static(kind, name, None) for kind in kinds for name in names]
            reached += [getattr(method, "__func__", method) for method in methods]
        for helper in reached:
            own = isinstance(helper, FunctionType) and helper.__module__ == each.__module__
            if own and helper not in found and len(found) < MOST_HELPERS:
                found.append(helper)
    return found


def _kinds(values: list[Any], module: str) -> list[type]:
    """The classes of a module that these are, or are of. What has parameters is a model, and is not compared."""
    values = [value for value in values if not (isinstance(value, nn.Module) and list(value.parameters()))]
    kinds = [value if isinstance(value, type) else type(value) for value in values]
    return [kind for kind in kinds if kind.__module__ == module]


def _is_plain(value: Any) -> bool:
    """A device's name is left out, since a run may move."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return not DEVICE.fullmatch(value) if isinstance(value, str) else isinstance(value, Number | None)


@lru_cache(1024)
def _mark(code: CodeType) -> str:
    def operand(instruction: dis.Instruction) -> Any:
        value = instruction.argval
        if instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree:
            return instruction.arg
        if instruction.opname == "KW_NAMES":
            return code.co_consts[instruction.arg or 0]
        if isinstance(value, CodeType):
            return _mark(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    jumps = set(dis.hasjrel)
    instructions = [
        each for each in dis.get_instructions(code) if each.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL")
    ]
    places = {each.offset: index for index, each in enumerate(instructions)}
    # In a notebook, `F.relu(x)` is a method call or not depending on whether the import is in the same cell.
    return _hash(
        [
            (each.opname.replace("METHOD", "ATTR"), places.get(each.argval) if each.opcode in jumps else operand(each))
            for each in instructions
        ]
    )


def _hash(value: Any) -> str:
    return blake2b(repr(value).encode(), digest_size=4).hexdigest()
