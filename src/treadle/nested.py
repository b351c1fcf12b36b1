"""Nested dicts under flat names, as settings and scores go by. It loads no torch."""

from collections.abc import Mapping
from typing import Any


def flattened(values: Mapping[str, Any], separator: str = ".", prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        found |= flattened(value, separator, name + separator) if isinstance(value, Mapping) else {name: value}
    return found
