"""A function's source, less what cannot alter training: comments, layout, annotations, printing and raising."""

import ast
import copy
import dis
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from types import CodeType
from typing import Any

from treadle.data.functions import nested
from treadle.engine.checkpoint.text import concealed, concealed_source, short_hash
from treadle.runs.redaction import masked

PYTHON = "python{}.{}".format(*sys.version_info)
NO_SOURCE = "# There is no source. The code uses"
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
REPORTS = {"print", "pprint", "log", "say", "record", "debug", "info", "warn", "warning", "error", "write", "sleep"}
REPORTS |= {"set_postfix", "set_postfix_str", "set_description", "exit", "_exit", "kill", "killpg", "raise_signal"}
APPENDS = {"append", "appendleft", "extend", "update", "setdefault", "pop"}
BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Code:
    text: str
    hashes: tuple[str, ...]
    """Of the bytecode of `text`, which ignores the names of local variables, and of the bytecode that runs."""
    variables: tuple[str, ...]
    """The globals and closed-over variables that it reads."""
    names: tuple[str, ...]
    """The attributes that it reads, and its strings, which may be keys."""
    written: tuple[str, ...]
    """The variables, attributes and keys that it assigns or appends to."""
    imports: tuple[str, ...]

    @property
    def stored(self) -> str:
        return f"code {PYTHON} {' '.join(self.hashes)}\n{self.text}"


@cache
def is_library(module: str | None) -> bool:
    """Whether a module is installed, and so not the user's own."""
    top, file = str(module).partition(".")[0], getattr(sys.modules.get(str(module)), "__file__", None)
    if top in ("treadle", "torch") or (file is None and top in sys.stdlib_module_names):
        return True
    installed = "site-packages" in str(file) or "dist-packages" in str(file) or str(file).startswith(STANDARD_LIBRARY)
    return installed and top != "__main__"


@lru_cache(1024)
def code_of(running: CodeType) -> Code:
    node = definition_of(running)
    return (node and compiled(stripped(node), running)) or _read(running, None, running)


def definition_of(running: CodeType) -> Any:
    """The `def` or `lambda` that a code object came from, or None."""
    line, found = running.co_firstlineno, []
    for node in nodes_at(running.co_filename, line):
        if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == (running.co_name, line):
            return node
        if isinstance(node, ast.Lambda) and (running.co_name, node.lineno) == ("<lambda>", line):
            found.append(node)
    # A line may hold several lambdas, one inside another too.
    starts = [(row, column) for row, _, column, end in running.co_positions() if row and end and column]
    start = min(starts, default=(line, 0))
    bodies = [(node, node.body) for node in reversed(found)]
    return next(
        (node for node, b in bodies if (b.lineno, b.col_offset) <= start < (b.end_lineno, b.end_col_offset)), None
    )


def nodes_at(file: str, line: int) -> Iterator[Any]:
    """The nodes that span a line, outermost first and from the left."""
    linecache.checkcache(file)
    stack = [_parsed("".join(linecache.getlines(file)))]
    while stack:
        node: Any = stack.pop()
        if not hasattr(node, "lineno") or _first_line(node) <= line <= node.end_lineno:
            yield node
            stack += reversed(list(ast.iter_child_nodes(node)))


def _first_line(node: Any) -> int:
    return int(min(each.lineno for each in [node, *getattr(node, "decorator_list", ())]))


@lru_cache(32)
def _parsed(text: str) -> ast.AST:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def called(node: Any) -> str | None:
    """The last name in a call, such as "log" for `step.log(...)`."""
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else None


def is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def pruned(statements: list[Any], keep: Callable[[Any], Any]) -> list[Any]:
    """`keep` gives a statement, or None to drop it. One that has blocks is passed only if they have become empty."""
    kept = []
    for statement in statements:
        blocks = [name for name in BLOCKS if hasattr(statement, name) and not isinstance(statement, DEFINITIONS)]
        statement = copy.copy(statement)
        for name in blocks:
            setattr(statement, name, pruned(getattr(statement, name), keep))
        needed = any(getattr(statement, name) for name in blocks) or not isinstance(statement, ast.stmt)
        if isinstance(statement, ast.Try) and not (statement.handlers or statement.finalbody):
            kept += statement.body
        elif statement := statement if needed else keep(statement):
            if "body" in blocks and getattr(statement, "body", None) == []:
                statement.body = [ast.Pass()]
            kept.append(statement)
    return kept


def stripped(statement: Any) -> Any:
    """None for a statement that only reports or fails."""
    match statement:
        case ast.FunctionDef():
            statement = copy.copy(statement)
            statement.body, statement.returns = pruned(statement.body, stripped) or [ast.Pass()], None
            if statement.name == "__init__":
                statement.body = _without_unread(statement.body) or [ast.Pass()]
            for argument in ast.walk(statement.args):
                vars(argument).pop("annotation", None)
        case ast.Nonlocal():  # so that the function compiles by itself
            return ast.Global(statement.names)
        case ast.Raise() | ast.Assert() | ast.Pass() | ast.Expr(value=ast.Constant()):
            return None
        case ast.If() if not any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement.test)):
            return None
        case ast.Expr() if called(statement.value) in REPORTS:
            return None
    return statement


def _without_unread(body: list[Any]) -> list[Any]:
    """Less the local variables that were only there to be printed."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    kept = [
        s for s in body if not (isinstance(s, ast.Assign) and getattr(s.targets[-1], "id", None) not in {None, *read})
    ]
    return _without_unread(kept) if len(kept) < len(body) else body


def returns_a_value(function: CodeType) -> bool:
    """False for one that only stores or prints what it is given."""
    node = definition_of(function)
    if isinstance(node, ast.Lambda):
        return called(node.body) not in {*REPORTS, *APPENDS, "__setitem__", "setattr"}
    return node is None or any(isinstance(each, ast.Return) and each.value for each in ast.walk(node))


def compiled(node: Any, running: CodeType) -> Code | None:
    """None if the file has been edited since `running` was compiled from it. Nothing is executed."""
    node = copy.copy(node)
    node.decorator_list = []
    module = ast.Module([ast.Expr(node) if isinstance(node, ast.Lambda) else node], [])
    try:
        constants = compile(ast.fix_missing_locations(module), "", "exec", dont_inherit=True).co_consts
    except SyntaxError:
        return None
    code = [each for each in constants if isinstance(each, CodeType)][-1]
    return _read(code, concealed_source(node), running) if _operands(code) <= _operands(running) else None


@lru_cache(1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("NOP", "EXTENDED_ARG", "PUSH_NULL")]


def _operands(code: CodeType) -> set[tuple[Any, Any]]:
    """The names, numbers and operators on each line."""
    found = set()
    for inner in nested(code):
        for each in _instructions(inner):
            if each.opname.startswith(("LOAD_", "BINARY_OP", "COMPARE_OP")) and "CLOSURE" not in each.opname:
                values = each.argval if "FAST" in each.opname and type(each.argval) is tuple else [each.argval]
                line = each.positions and each.positions.lineno
                # A private name has its class's in front.
                plain = [value for value in values if type(value) in (int, float, str)]
                found |= {(line, str(value).rpartition("__")[2]) for value in plain if value != "super"}
    return found


def _read(code: CodeType, text: str | None, running: CodeType) -> Code:
    instructions = [each for inner in nested(code) for each in _instructions(inner)]

    def operands(*kinds: str) -> list[Any]:
        values = [each.argval for each in instructions if each.opname.startswith(kinds)]
        return [part for value in values for part in (value if type(value) is tuple else [value])]

    variables = [*operands("LOAD_GLOBAL", "LOAD_NAME"), *code.co_freevars]
    names = operands("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "LOAD_CONST")
    names += [name for name in running.co_names if name.startswith("_") and "__" in name[1:-2]]  # private ones
    written = [*operands("STORE_GLOBAL", "STORE_ATTR"), *_filled(instructions)]
    written += set(operands("STORE_DEREF")) & set(code.co_freevars)
    if text is None:
        constants = [each for each in operands("LOAD_CONST") if not isinstance(each, CodeType | frozenset | None)]
        shown = [str(each) if isinstance(each, int | float) else concealed(masked(str(each))) for each in constants]
        text = "\n# ".join([NO_SOURCE, *dict.fromkeys([*variables, *operands("LOAD_ATTR", "LOAD_METHOD"), *shown])])
    return Code(
        text=text,
        hashes=(short_hash([bytecode_hash(code), code.co_freevars]), bytecode_hash(running)),
        variables=tuple(dict.fromkeys(variables)),
        names=tuple(dict.fromkeys(name for name in names if isinstance(name, str))),
        written=tuple(written),
        imports=tuple(operands("IMPORT_NAME")),
    )


def _filled(instructions: list[dis.Instruction]) -> Iterator[str]:
    """The containers in `a[key] = ...`, `a.append(...)` and `a.mul_(...)`."""
    for index, each in enumerate(instructions):
        name = each.argval if each.opname in ("LOAD_METHOD", "LOAD_ATTR") else ""
        if (name in APPENDS or is_in_place(name) or each.opname == "STORE_SUBSCR") and (whole := each.positions):
            inside = [
                part
                for part in instructions[max(0, index - 64) : index]
                if part.positions and (part.positions.lineno, part.positions.col_offset) == whole[::2]
            ]
            loads = [part for part in inside if part.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")]
            yield from [part.argval for part in loads if part.argval != "data"][-1:]


@lru_cache(1024)
def bytecode_hash(code: CodeType) -> str:
    """Stored runs hold these, so the recipe must stay."""
    instructions = _instructions(code)
    places = {each.offset: index for index, each in enumerate(instructions)}

    def operand(instruction: dis.Instruction) -> Any:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            return places.get(value)
        if instruction.opcode in dis.haslocal or instruction.opcode in dis.hasfree:
            return instruction.arg
        if instruction.opname == "KW_NAMES":
            return code.co_consts[instruction.arg or 0]
        if isinstance(value, CodeType):
            return bytecode_hash(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    # In a notebook, `F.relu(x)` is a method call or not depending on whether the import is in the same cell.
    return short_hash([(each.opname.replace("METHOD", "ATTR"), operand(each)) for each in instructions])
