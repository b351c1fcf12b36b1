"""Which Python value made Dynamo trace again, in the words of the user's program."""

import re
from types import CodeType

from torch._dynamo import utils

FIRST = r"(?:G\[[^\]]+\]|\b(?:loss|function|batch)\b)"
VALUE = re.compile(FIRST + r"(?:\.\w+|\[[^\[\]]+\])*")
SPELLINGS = {
    r"^G\['__import_\w+'\]\.": "",
    r"^(?:G|.*\.__globals__)\['(\w+)'\]": r"\1",
    r"^.*\.__self__": "self",
    r"^(?:loss|function)\.args\[0\]": "model",
    r"\._modules\['(\d+)'\]": r"[\1]",
    r"\.(?:_modules|__dict__)\['(\w+)'\]": r".\1",
}


def failures(code: CodeType) -> list[str]:
    """Dynamo's own list, to which each trace adds why the earlier graphs did not serve, the latest graph first."""
    return getattr(utils, "guard_failures", {}).setdefault(code, [])


def value_in(failure: str) -> str:
    """Such as `model.temperature (train.py, line 12)`. Empty where this torch words it otherwise."""
    line = failure.partition("\n")[0]
    if not (found := VALUE.search(line.partition("  #")[0])):
        return ""
    name, place = found[0], re.search(r"([^\s/\\]+):(\d+) in \S", line)
    if ".cell_contents" in name:  # a variable of an enclosing function
        hint = re.search(r'guard on "(\w+)"', line)
        name = (hint[1] if hint else "<a variable>") + name.rpartition(".cell_contents")[2]
    for theirs, ours in SPELLINGS.items():
        name = re.sub(theirs, ours, name)
    return f"{name} ({place[1]}, line {place[2]})" if place else name
