"""A run's stored settings in words."""

import re
from collections.abc import Sequence
from typing import Any

TRIGGERS = ("log", "validate", "save")
CHECKSUMS = ("shrink.original", "pixel_sums")
"""What recipes put in their config so that a change of model or images is noticed."""
_NAME = r"(?:[\w<>]+\.)*(\w+|<lambda>)"
REPRS = {
    r" at 0x\w+>": ">",
    rf"<(?:built-in )?(?:function|method) {_NAME}(?: of \w+ object)?>": r"\1",
    rf"<class '{_NAME}'>": r"\1",
    rf"<{_NAME} object>": r"\1",
    r"\bdevice\(type='(\w+)'\)": r"\1",
    r"\bdevice\(type='(\w+)', index=(\d+)\)": r"\1:\2",
}


def in_words(name: str, value: Any) -> str:
    """Empty for what is stored only so that a change is noticed."""
    if value is None or any(part.startswith("_") for part in name.split(".")[1:]):
        return ""
    if name in CHECKSUMS:
        return "a checksum"
    if isinstance(value, list):
        words = [in_words(name, each) or "None" for each in value]
        return ", ".join(
            f"({text})" if isinstance(each, list) else text for text, each in zip(words, value, strict=True)
        )
    text = str(value)
    if text.lstrip("'\"").startswith("code python"):
        return _function(text)
    if name in TRIGGERS and "(" in text:
        return _trigger(text)
    if name.startswith("schedule") and (call := re.fullmatch(r"(\w+)\((.*)\)", text)):
        return ": ".join(filter(None, [call[1], re.sub(r"\b(\w+)=", r"\1 ", call[2])]))
    for pattern, plain in REPRS.items():
        text = re.sub(pattern, plain, text)
    return text


def told_apart(name: str, values: Sequence[Any]) -> list[str]:
    """Several runs' values of one setting. Those that differ but would read alike get a number."""
    words = [in_words(name, value) or "–" for value in values]
    variants: dict[str, list[str]] = {}
    for text, value in dict.fromkeys(zip(words, map(str, values), strict=True)):
        variants.setdefault(text, []).append(value)
    return [
        f"{text} (variant {variants[text].index(str(value)) + 1})" if variants[text][1:] and text != "–" else text
        for text, value in zip(words, values, strict=True)
    ]


def _function(stored: str) -> str:
    """Its first line is hashes. Its source may follow, or for a library's function its name."""
    source = stored.partition("\n")[2]
    if named := re.match(r"(?:(?:@.*\n)*def |# code = '(?:\w+\.)*(?=\w+'))(\w+)", source):
        return f"the function {named[1]}"
    return source.partition("\n")[0][:200] if source.startswith("lambda") else "a function"


def _trigger(text: str) -> str:
    def every(found: re.Match[str]) -> str:
        periods = re.findall(r"(\w+)s=([\d.e+-]+)", found[1])
        return " or ".join(f"every {unit}" if n == "1" else f"every {n} {unit}s" for unit, n in periods)

    def at(found: re.Match[str]) -> str:
        lists = {"step": found[1], "the end of epoch": found[2].rstrip(",")}
        return " or ".join(f"at {unit} {numbers}" for unit, numbers in lists.items() if numbers) or "never"

    text = re.sub(r"Every\((.*?)\)", every, text)
    text = re.sub(r"At\(\*\[(.*?)\], epochs=\((.*?)\)\)", at, text)
    text = re.sub(r"On\(event='(\w+)'\)", r"on \1", text).replace(" | ", " or ").replace(" & ", " and ")
    if " and " not in text or " or " not in text:
        return text.replace("(", "").replace(")", "")
    return text[1:-1] if text.startswith("(") else text
