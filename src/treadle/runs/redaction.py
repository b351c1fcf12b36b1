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

_PASSWORD = r"pass(?:word|wd|phrase)|secret"
_TOKEN = r"token|credential|signature|\bsig|authorization|(?:api|access|secret|private|wandb|\b)[_-]?key|(?-i:_KEY)"
# What sets a real token apart from eos_token="<|endoftext|>", or from token = self.tokenizer.eos_token.
_RANDOM = re.compile(r"(?:Bearer |Basic )?(?=.*[A-Z0-9])[\w%+/=.~-]{16,}", re.ASCII)
_NAME = re.compile(rf"(?:({_PASSWORD})|{_TOKEN})$", re.IGNORECASE)
_NAMED_VALUE = re.compile(
    rf"""(?P<name>{_PASSWORD}|{_TOKEN})["'\]]* *[=:] *["']?"""
    r"""(?P<value>(?<=")[^"\n]+|(?<=')[^'\n]+|(?:Bearer |Basic )?[^\s"'&,;)]+)""",
    re.IGNORECASE,
)
_SIGN_IN = re.compile(r"""(?<=://)(?:(?<=http://)|(?<=https://)|(?=[^\s/@]*:))[^\s/?"']+(?=@)""")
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
    return _NAMED_VALUE.sub(_mask_value, _ISSUED.sub(MASK, _SIGN_IN.sub(MASK, value)))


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
    found = _NAME.search(name)
    return bool(found and value and (found[1] or _RANDOM.fullmatch(value)))


def _mask_value(found: re.Match[str]) -> str:
    return found[0].removesuffix(found["value"]) + MASK if _is_secret(found["name"], found["value"]) else found[0]
