"""Keeps passwords and tokens out of a run's files, since people share them."""

import os
import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

MASK = "***"
SHORTEST_KNOWN = 8
"""A shorter secret is masked only beside its name, as it may well be a part of other words."""

_PASSWORD = r"pass(?:word|wd|phrase)|secret(?:[_-]?key)?"
_KEY = r"(?:api|access|auth|private|wandb)[_-]?(?:key|token)s?|authorization"
_VAGUE = r"token|credential|signature|\bsig|\b_?key|(?-i:_KEY)"
"""These name other things too, such as eos_token="<|endoftext|>" or DATA_KEY="sets/2024/train.npz"."""
_NAMES = f"({_PASSWORD})|({_KEY})|{_VAGUE}"
_NAME = re.compile(f"(?:{_NAMES})$", re.IGNORECASE)
_TOKEN = re.compile(r"(?:Bearer |Basic )?(?=.*[A-Z0-9])[\w%+/=.~-]{16,}", re.ASCII)
_WORD = re.compile(r"(?:(?:[A-Z]?[a-z]{2,}+)++|[A-Z]++|[a-z])?\d{0,8}[A-Za-z]?")
_NAMED_VALUE = re.compile(
    rf"""(?P<name>{_NAMES})(?:: *(?:str|Optional)[\w\[\]| ]{{0,20}}=|["'\]]* *(?:==?|:)) *["']?"""
    r"""(?P<value>(?<=")[^"\n]+|(?<=')[^'\n]+|(?:Bearer |Basic )?[^\s"'&,;)]+)""",
    re.IGNORECASE,
)
_FLAG = re.compile(r"""(?<![\w-])(?P<name>--[\w-]+)(?: +|["'], *)["']?(?P<value>[^\s"'-][^\s"']*)""")
_SIGN_IN = re.compile(
    r"""(?:(?<=s3://)|(?<=s3:/)|(?<=s3a://)|(?<=s3a:/))[^\s/@:]+:[^\s@"']+(?=@)"""  # such a secret may hold a slash
    r"""|(?<=://)(?:(?<=http://)|(?<=https://)|(?=[^\s/@]*:))[^\s/?"']+(?=@)|(?<=\w:/)[^\s/@:]+:[^\s/?"']+(?=@)"""
)
_ISSUED = re.compile(r"\b(?:(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|github_pat_\w{40,}|sk-[\w-]{32,}|AKIA[A-Z0-9]{16})")


def masked(value: Any, name: str = "") -> Any:
    """JSON values with their secrets masked. The result depends on the value alone, so runs can be compared by it."""
    if isinstance(value, dict):
        return {key: masked(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, name) for item in value]
    if not isinstance(value, str):
        return value
    if _is_secret(name, value):
        return MASK
    value = _ISSUED.sub(lambda found: found[0] if _is_words(found[0]) else MASK, _SIGN_IN.sub(MASK, value))
    return _FLAG.sub(_mask_value, _NAMED_VALUE.sub(_mask_value, value))


def redacted(text: str) -> str:
    """Masked, also wherever it repeats a secret from the environment or the command line."""
    text = masked(text)
    known = [value for name, value in [*os.environ.items(), *_flags(sys.argv)] if _is_secret(name, value)]
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= SHORTEST_KNOWN:
            text = text.replace(secret, MASK)
    return text


def command() -> list[str]:
    """This process's command line."""
    pairs = zip(sys.argv, _flags(sys.argv), strict=True)
    return [
        word.removesuffix(value) + MASK if _is_secret(name, value) else redacted(word) for word, (name, value) in pairs
    ]


def _flags(words: Sequence[str]) -> list[tuple[str, str]]:
    """Each word's name and value, from `--name value` or `name=value`."""
    pairs = []
    for before, word in pairwise(["", *words]):
        follows_flag = before.startswith("-") and "=" not in before and not word.startswith("--")
        pairs.append((before, word) if follows_flag else word.partition("=")[::2])
    return pairs


def _is_secret(name: str, value: str) -> bool:
    if not (found := _NAME.search(name)) or not value:
        return False
    password, key = found.groups()
    return bool(password or (_TOKEN.fullmatch(value) and (key or not _is_words(value))))


def _is_words(text: str) -> bool:
    """Whether it is words and numbers joined as in a name or a path, which a random token hardly ever is."""
    parts = re.split(r"[_./=-]", text)
    is_hex = re.fullmatch(r"[\da-f-]+", text, re.IGNORECASE)  # a UUID's parts can pass for words
    return not is_hex and len(parts) > 1 and all(map(_WORD.fullmatch, parts))


def _mask_value(found: re.Match[str]) -> str:
    return found[0].removesuffix(found["value"]) + MASK if _is_secret(found["name"], found["value"]) else found[0]
