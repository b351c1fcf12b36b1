"""A hook that would never be called, or would fail at its first call, is refused before any work."""

import difflib
import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from treadle.engine import foreign
from treadle.engine.checkpoint.source import is_library
from treadle.errors import UsageError

METHODS = {
    "before_step": ("step",),
    "after_step": ("step",),
    "after_validation": ("step", "scores"),
    "after_save": ("step", "folder"),
}
SIGNATURES = ", ".join(f"{name}({', '.join(arguments)})" for name, arguments in METHODS.items())
_EVENT = "(step|batch|epoch|iteration|train|fit|run|val|eval|test|predict|save|checkpoint|log|backward|optim|update)"
_LOOKS_LIKE_ONE = re.compile(
    rf"(before|after|pre|post)_?{_EVENT}|(on|before|after)_(\w*_)?({_EVENT}|(start|begin|end|finish|exception)$)"
    rf"|(\w*_)?{_EVENT}(ing|idation)?_(start|begin|end)$"
)


def check_hook(hook: Any) -> None:
    has_methods = any(hasattr(hook, name) for name in METHODS) or "__call__" in dir(hook)
    if isinstance(hook, type) and has_methods:  # any other class is a function of the step
        raise UsageError(f"a hook is an object, not its class: give {hook.__name__}()")
    owner, methods = type(hook).__name__, [name for name in METHODS if hasattr(hook, name)]
    works = bool(methods) or callable(hook)
    for name in _never_called(hook, inherited=not works):
        raise UsageError(f"{owner}.{name} looks like a hook's method, but would never be called; {_advice(name)}")
    if not works:
        raise UsageError(f"a hook is a function of the step, or has any of {SIGNATURES}, but {hook!r} is not")
    for name in methods:
        try:
            with suppress(ValueError):  # a builtin may have no signature
                inspect.signature(getattr(hook, name), follow_wrapped=False).bind(*METHODS[name])
        except TypeError:
            raise UsageError(f"{owner}.{name} must take ({', '.join(METHODS[name])})") from None
    if hasattr(hook, "state_dict") and not hasattr(hook, "load_state_dict"):
        raise UsageError(f"{owner} has state_dict, so it needs load_state_dict for the run to continue")


def _never_called(hook: Any, inherited: bool) -> Iterator[str]:
    """Names that look like one of `METHODS`, of what the user wrote, and if `inherited` of what a library did."""
    classes = [each for each in type(hook).__mro__ if inherited or not is_library(each.__module__)]
    for name in (name for each in classes for name in vars(each) if name not in METHODS and not name.startswith("_")):
        snake_case = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
        if inspect.isroutine(getattr(type(hook), name, None)) and (_LOOKS_LIKE_ONE.match(snake_case) or _meant(name)):
            yield name
    for name in getattr(hook, "__dict__", ()):  # a stored function, such as self.on_epoch_end, is called by its holder
        if name not in METHODS and _meant(name) and not hasattr(hook, _meant(name)) and callable(vars(hook)[name]):
            yield name


def _meant(name: str) -> str:
    return "".join(difflib.get_close_matches(name.lower(), METHODS, n=1, cutoff=0.8))


def _advice(name: str) -> str:
    if ours := foreign.ours(name, foreign.HOOKS):
        advice = f"in Treadle, use {ours}"
    else:
        advice = f"a hook's are {SIGNATURES}"
        advice = f"did you mean {_meant(name)}? If not, {advice}" if _meant(name) else advice
    return f"{advice}. If it is a helper, name it _{name}"
