"""A run's profile as people read it: each part's share of the steps' time."""

from pathlib import Path
from typing import Any

from treadle.display.words import shown

FILE, TRACE = "profile.json", "trace.json.gz"
HEADER = ["part", "ms a step", "share"]
LEAST_SHARE = 0.0005


def rows(profile: dict[str, Any]) -> list[list[str]]:
    """The largest first, and then the sum."""
    total = sum(profile["seconds"].values())
    parts = [*sorted(profile["seconds"].items(), key=lambda pair: -pair[1]), ("all", total)]
    return [
        [name, shown(1000 * seconds / profile["steps"]), f"{seconds / total:.1%}"]
        for name, seconds in parts
        if seconds >= LEAST_SHARE * total
    ]


def notes(profile: dict[str, Any], folder: Path | None) -> list[str]:
    apart = f"the first step ({profile['first_step']:.3g} s)"
    apart += f" and compiling ({profile['compiling']:.3g} s)" if profile["compiling"] else ""
    lines = [f"Over {profile['steps']:,} steps, without {apart}."]
    if folder and (steps := profile["traced"]):
        which = f"steps {steps[0]} to {steps[-1]}" if steps[1:] else f"step {steps[0]}"
        lines.append(f"To see the operators of {which}, open {folder / TRACE} in Perfetto.")
    return lines


def as_text(profile: dict[str, Any], folder: Path | None) -> str:
    table = [f"  {name:<20}{each:>10}{share:>8}" for name, each, share in (HEADER, *rows(profile))]
    return "\n".join(["Where the time goes:", *table, *notes(profile, folder)])
