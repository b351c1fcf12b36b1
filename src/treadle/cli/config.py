"""Config files. Only YAML's structure is read here: each value stays text until its setting's type converts it."""

import json
from pathlib import Path
from typing import Any

import yaml

import treadle
from treadle.errors import UsageError
from treadle.recipes.settings import find, is_section
from treadle.recipes.training import stored_settings
from treadle.runs.files import local_path

MAX_BYTES = 65_536
MAX_DEPTH = 8


def read_config(cls: type, path: Path) -> dict[str, Any]:
    """Typed values by dotted name, from a YAML or JSON file, or from the settings saved in a run folder."""
    if (path := local_path(path)).is_dir():
        return stored_settings(cls, treadle.open(path))
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is larger than a config file may be ({MAX_BYTES:,} bytes)")
    language = "JSON" if path.suffix.lower() == ".json" else "YAML"
    try:
        text = content.decode(json.detect_encoding(content))
        text = text.expandtabs() if language == "JSON" else text  # PyYAML takes no tab for a space
        _check_shape(text, path)
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"{_place(path, error.problem_mark)}: not valid {language}: {error.problem}") from error
    except (yaml.YAMLError, UnicodeError, OverflowError) as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}") from error
    # A recipe may also read its original's files, whose keys are in capitals.
    if hasattr(cls, "translate") and isinstance(root, yaml.MappingNode):
        tree = _tree(root, path)
        if any(key.isupper() for key in tree):
            return cls.translate(tree, path)
    values: dict[str, Any] = {}
    if root is not None and root.value:
        _read_section(cls, root, path, "", values, {})
    return values


def _place(path: Path, mark: Any) -> str:
    return f"{path}, line {mark.line + 1}"


def _check_shape(text: str, path: Path) -> None:
    """Runs on the stream of events, so it stops at the first excess and never recurses."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UsageError(f"{_place(path, event.start_mark)}: nested more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.AliasEvent) or getattr(event, "tag", None):
            raise UsageError(f"{_place(path, event.start_mark)}: aliases and tags are not read; write the value out")


def _read_section(
    cls: type, node: yaml.Node, path: Path, prefix: str, values: dict[str, Any], lines: dict[str, int]
) -> None:
    if not isinstance(node, yaml.MappingNode):
        raise UsageError(f"{_place(path, node.start_mark)}: expected lines of the form `name: value`")
    for key, value in node.value:
        name, place = prefix + str(_text(key, path)).replace("-", "_"), _place(path, key.start_mark)
        if name in lines:
            raise UsageError(f"{place}: {name!r} is given twice, first on line {lines[name]}")
        lines[name] = key.start_mark.line + 1
        if is_section(cls, name):
            _read_section(cls, value, path, f"{name}.", values, lines)
        else:
            values[name] = find(cls, name, place).convert(_text(value, path), f"{place}: {name}")


def _tree(node: yaml.Node, path: Path) -> Any:
    """As YAML loaders commonly do, it takes the last of a repeated key."""
    if isinstance(node, yaml.MappingNode):
        return {str(_text(key, path)): _tree(value, path) for key, value in node.value}
    return [_tree(item, path) for item in node.value] if isinstance(node, yaml.SequenceNode) else _text(node, path)


def _text(node: yaml.Node, path: Path) -> Any:
    if isinstance(node, yaml.MappingNode):
        raise UsageError(f"{_place(path, node.start_mark)}: expected a value, not a section")
    if isinstance(node, yaml.SequenceNode):
        return [_text(item, path) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and node.style:  # JSON escapes an emoji as two halves, which PyYAML leaves so
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return None if node.value in ("", "~", "null", "Null", "NULL") else node.value
