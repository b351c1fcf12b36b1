"""What a search found, as JSON values, as text and as a part of the report."""

from collections.abc import Mapping
from typing import Any

import treadle
from treadle.recipes.widths.shrinking.graph import Graph

MOST_NAMES = 4


def findings(full: Graph, small: Graph, samples: int) -> dict[str, Any]:
    widths = {_layer(name): [len(each.outputs(name)) for each in (full, small)] for name in full.layers}
    return {"macs": [round(each.macs / samples) for each in (full, small)], "widths": widths, "whole": whole(full)}


def whole(graph: Graph) -> dict[str, str]:
    return {_layer(name): why for name, why in graph.reasons().items()}


def text(found: Mapping[str, Any]) -> str:
    return _macs(found) + left_whole(found["whole"])


def left_whole(reasons: Mapping[str, str]) -> str:
    """A line for each reason."""
    lines = []
    for why in dict.fromkeys(reasons.values()):
        names = [name for name in reasons if reasons[name] == why]
        more = f" and {len(names) - MOST_NAMES} more" * (len(names) > MOST_NAMES)
        lines.append(f"\n  {', '.join(names[:MOST_NAMES])}{more}: {why}")
    return " Left whole:" * bool(lines) + "".join(lines)


def section(found: Mapping[str, Any]) -> treadle.Section:
    rows = [
        {"layer": name, "before": before, "after": after, "left whole because": found["whole"].get(name, "")}
        for name, (before, after) in found["widths"].items()
    ]
    return treadle.Section("Widths", order=-1).text(_macs(found)).table(rows)


def _macs(found: Mapping[str, Any]) -> str:
    before, after = found["macs"]
    return f"Shrunk from {before:,} to {after:,} MACs a sample ({after / before:.1%})."


def _layer(weight: str) -> str:
    return weight.removesuffix(".weight")
