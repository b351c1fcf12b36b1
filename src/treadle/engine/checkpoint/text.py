"""Any text of the user's program may be a password, so it is stored as a digest unless it cannot be one."""

import ast
import copy
import re
from hashlib import blake2b
from typing import Any

from treadle.runs.redaction import MASK, masked

LONGEST_CLEAR = 3
WORDS = re.compile(
    r"None|none|mean|batchmean|median|auto|true|false|loss|accuracy|train|valid|test|eval|cuda|labels|logits"
    r"|zeros|reflect|replicate|circular|constant|same|left|right|nearest|(bi|tri)?linear|bicubic|cosine|huber|focal"
    r"|(leaky_)?relu|gelu(_new)?|silu|swish|tanh|sigmoid|softmax|fan_(in|out)|eager|sdpa|(torch\.)?b?float(16|32|64)"
)
"""Stored runs are compared by their stored form, so these must stay."""
KEY = re.compile(r"\d+|[A-Za-z_/-]{1,32}|[a-z_/.-]{0,32}(\d[a-z_/.-]{0,16}){0,3}|[A-Z_]{1,32}(\d[A-Z_]{0,16}){0,3}")
PHRASE = re.compile(r"[a-z_ ,>()./-]{1,40}")
_phrases: dict[str, str] = {}


def short_hash(value: Any) -> str:
    return blake2b(repr(value).encode(), digest_size=4).hexdigest()


def concealed(text: str) -> str:
    if len(text) <= LONGEST_CLEAR or WORDS.fullmatch(text):
        return text
    digest = f"<text {short_hash(text)}>"
    if PHRASE.fullmatch(text):
        _phrases[digest] = text
    return digest


def concealed_key(key: Any) -> str:
    """A key that reads as a name is kept, as an attribute's name is."""
    return str(key) if KEY.fullmatch(str(key)) else concealed(str(key))


def revealed(message: str) -> str:
    """With the lowercase phrases that this process has read put back. It is for the terminal, and for no file."""
    return re.sub(r"<text \w+>", lambda found: _phrases.get(found[0], found[0]), message)


def concealed_source(node: ast.AST) -> str:
    """What is masked leaves no digest, so that a new token is no change."""
    node, text = copy.deepcopy(node), ast.unparse(node)
    nodes, unmasked = list(ast.walk(node)), masked(text)
    keys = {each.slice for each in nodes if isinstance(each, ast.Subscript)}
    keys.update(key for each in nodes if isinstance(each, ast.Dict) for key in each.keys if key)
    for each in nodes:
        if isinstance(each, ast.Constant) and isinstance(each.value, str | bytes):
            value = masked(str(each.value))
            value = MASK if value in text and value not in unmasked else value
            each.value = concealed_key(value) if each in keys else concealed(value)
    return str(masked(ast.unparse(node)))
