"""The part of the user's `with Loop(...)` block that trains. A finished run never enters it, so it is read on entry."""

import ast
import copy
import inspect
from types import FrameType, FunctionType, MethodType
from typing import Any

from treadle.data.functions import named
from treadle.engine.checkpoint.source import (
    DEFINITIONS,
    Code,
    called,
    compiled,
    definition_of,
    is_in_place,
    is_library,
    nodes_at,
    pruned,
    stripped,
)

HARMLESS_METHODS = ("stop", "train", "eval", "close")
GROUP_SETTINGS = ("lr", "momentum", "betas", "weight_decay")


def callers_frame() -> FrameType | None:
    """The frame that entered the Loop, unless that is a library's."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("treadle.engine", "contextlib")):
        frame = frame.f_back
    return frame if frame and not is_library(frame.f_globals.get("__name__")) else None


class _WithoutBars(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        return self.visit(node.args[0]) if called(node) == "tqdm" and node.args else self.generic_visit(node)


class LoopBody:
    """A program slice: the updates, what edits weights or settings in place, and all that those depend on."""

    def __init__(self, frame: FrameType) -> None:
        self.code: Code | None = None
        """None where the source cannot be had, or shows no training."""
        self.helpers: dict[FunctionType, Code | None] = {}
        """The functions that do some of the training, each cut down in the same way."""
        self.assigned: set[str] = set()
        """These variables hold nothing on entry but what an earlier loop left."""
        running, line = frame.f_code, frame.f_lineno
        blocks = [node for node in nodes_at(running.co_filename, line) if isinstance(node, ast.With)]
        if not blocks or line >= blocks[-1].body[0].lineno:
            return
        body, variables = blocks[-1].body, frame.f_globals | dict(frame.f_locals)
        # `meter.update(value, count)` trains nothing, wherever the meter is made.
        made = [node for node in ast.walk(blocks[-1]) if isinstance(node, ast.Assign) and called(node.value)]
        self._made = {_root(node.targets[0]) for node in made if called(node.value) != "next"}
        loops = (index for index, each in enumerate(body) if _iterates(each) and self._slice([each], variables))
        if not (kept := self._slice(body[: next(loops, len(body)) + 1], variables)):
            return
        nodes = [node for statement in kept for node in ast.walk(statement)]
        augmented = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
        stored = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
        self.assigned = {node.id for node in stored if node not in augmented}
        entered = [name for item in blocks[-1].items[:1] if (name := getattr(item.optional_vars, "id", None))]
        entered = [name for name in entered if called(blocks[-1].items[0].context_expr) == "Loop"]
        function: Any = ast.parse(f"def loop({', '.join(entered)}): pass").body[0]
        outer = sorted({node.id for node in stored} - self.assigned)
        function.body = [ast.Global(outer), *kept] if outer else kept
        self.code = compiled(function, running)

    def _slice(self, statements: list[Any], variables: dict[str, Any], returns: bool = False) -> list[Any]:
        needed: set[str] = set()

        def keep(statement: Any) -> Any:
            is_result = returns and isinstance(statement, ast.Return)
            if is_result or _changed_by(statement) & needed or _edits(statement, variables):
                return stripped(statement) or training(statement)
            return training(statement) or (statement if needed and isinstance(statement, ast.Continue) else None)

        def training(statement: Any) -> Any:
            calls: list[Any] = [node for node in ast.walk(statement) if self._trains(node, variables)]
            if not calls or isinstance(statement, DEFINITIONS):
                return calls and stripped(statement)
            calls = [self._with_used_arguments(call, variables) for call in calls]
            return _statement(calls[0] if len(calls) == 1 else ast.Tuple(calls, ast.Load()), statement)

        while True:
            kept = [_WithoutBars().visit(each) for each in copy.deepcopy(pruned(statements, keep))]
            read = {_root(node) for statement in kept for node in ast.walk(statement)}
            functions = [value for name in read | needed if isinstance(value := variables.get(name), FunctionType)]
            read.update(name for each in functions if not is_library(each.__module__) for name in named(each))
            if not (more := read - needed - {"", "self"}):
                return kept
            needed |= more

    def _trains(self, node: Any, variables: dict[str, Any]) -> bool:
        if (name := called(node)) is None:
            return False
        if helper := _function_at(node.func, variables):
            return self._helper(*helper) is not None
        owner = getattr(node.func, "value", node.func)
        if name in ("update", "gradients") and len(node.args) + len(node.keywords) > 1:
            known = _root(owner) in self._made or type(variables.get(_root(owner))).__name__ not in ("NoneType", "Step")
            return ast.unparse(owner).endswith("step") or (isinstance(owner, ast.Name) and not known)
        while isinstance(owner, ast.Attribute | ast.Subscript) or isinstance(getattr(owner, "func", 0), ast.Attribute):
            owner = getattr(owner, "func", owner).value
        return name in ("backward", "step") or (is_in_place(name) and not isinstance(owner, ast.Call))

    def _helper(self, function: FunctionType, owner: Any) -> Code | None:
        if function not in self.helpers:
            self.helpers[function] = None
            node, variables = copy.copy(definition_of(function.__code__)), named(function) | {"self": owner}
            variables |= dict.fromkeys(function.__code__.co_varnames[: owner is not None], owner)
            if isinstance(node, ast.FunctionDef) and self._slice(node.body, variables):
                body, node = node.body, stripped(node)
                node.body = self._slice(body, variables, returns=True)
                self.helpers[function] = compiled(node, function.__code__)
            elif isinstance(node, ast.Lambda) and self._slice([_statement(node.body, node)], variables):
                self.helpers[function] = compiled(node, function.__code__)
        return self.helpers[function]

    def _with_used_arguments(self, call: Any, variables: dict[str, Any]) -> Any:
        """Such as `train(loop)` for `train(loop, print_every)`."""
        function, owner = _function_at(call.func, variables) or (None, None)
        if not (function and (code := self.helpers[function])) or function.__code__.co_flags & inspect.CO_VARARGS:
            return call
        parameters = list(inspect.signature(function).parameters)[owner is not None :]
        unused = {name for name in parameters if code.text.count(name) < 2}
        call = copy.copy(call)
        call.args = [value for name, value in zip(parameters, call.args, strict=False) if name not in unused]
        call.keywords = [keyword for keyword in call.keywords if keyword.arg not in unused]
        return call


def _statement(expression: ast.expr, at: ast.AST) -> ast.Expr:
    return ast.copy_location(ast.Expr(expression), at)


def _iterates(statement: ast.AST) -> bool:
    return any(isinstance(node, ast.For | ast.While) for node in ast.walk(statement))


def _root(node: Any) -> str:
    """Such as "a" for `a.b[c]`, and "self.a" for `self.a.b`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
            return f"self.{node.attr}"
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _targets(statement: Any) -> list[Any]:
    return [node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]


def _changed_by(statement: Any) -> set[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Global(names=names) | ast.Nonlocal(names=names):
            return set(names)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=method))):
            return set() if method in HARMLESS_METHODS else {_root(owner)}
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign():
            return set(map(_root, _targets(statement)))
    return set()


def _edits(statement: Any, variables: dict[str, Any]) -> bool:
    """Such as `layer.p = ...`, `group["lr"] = ...` and `weight -= rate * weight.grad`."""
    if not isinstance(statement, ast.Assign | ast.AugAssign):
        return False
    owner = variables.get("self")
    for target in _targets(statement):
        is_own = _root(target).startswith("self.") or (owner is not None and variables.get(_root(target)) is owner)
        if isinstance(target, ast.Attribute) and not is_own:
            return True
        if isinstance(target, ast.Subscript) and getattr(target.slice, "value", None) in GROUP_SETTINGS:
            return True
    return isinstance(statement, ast.AugAssign) and ".grad" in ast.unparse(statement.value)


def _value_at(node: Any, variables: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value_at(node.value, variables), node.attr, None)
    return variables.get(node.id) if isinstance(node, ast.Name) else None


def _function_at(node: Any, variables: dict[str, Any]) -> tuple[FunctionType, Any] | None:
    """The user's function that an expression names, and the object that it is a method of."""
    value, owner = _value_at(node, variables), None
    if isinstance(value, MethodType):
        owner, value = value.__self__, value.__func__
    elif isinstance(node, ast.Attribute):
        holder = _value_at(node.value, variables)
        owner = holder if value is inspect.getattr_static(type(holder), node.attr, None) else None
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else value
    return (value, owner) if isinstance(value, FunctionType) and not is_library(value.__module__) else None
