"""A color for each series, which it keeps in every chart of a page."""

import colorsys
from collections.abc import Sequence
from itertools import count
from typing import Any

PALETTE = ["#3b7dd8", "#e8793a", "#2fa572", "#d04f6b", "#8b68cf", "#1fa6b8", "#c29a1c", "#a0714f", "#d271be", "#7d8794"]
DASHES = {"solid": "none", "6px,3px": "6 3", "2px,2px": "2 2", "8px,2px,2px,2px": "8 2 2 2"}
"""As Plotly and as SVG write them."""
SETS = ("train", "valid", "test")
GOLDEN = 0.618034


def look(place: int) -> dict[str, str]:
    """Past the palette, new hues come with dashes, since so many colors alone are hard to tell apart."""
    dash = list(DASHES)[place // len(PALETTE) % len(DASHES)]
    shares = colorsys.hls_to_rgb(place * GOLDEN % 1, (0.42, 0.52, 0.62)[place % 3], 0.65)
    color = PALETTE[place] if place < len(PALETTE) else "#" + bytes(round(255 * each) for each in shares).hex()
    return {"color": color, "dash": dash, "pattern": DASHES[dash]}


def paint(charts: Sequence[dict[str, Any]]) -> None:
    """Give each series its "look", and the "key" by which it is hidden. A compared run comes with its "run" number."""
    groups = [[each["name"] for each in chart["series"] if each.get("run") is None] for chart in charts]
    names = list(dict.fromkeys(name for group in groups for name in group))
    # Data sets differ from each other even where they share no chart.
    sets = [name for name in names if name.startswith(SETS) and not name.endswith("]")]
    places = {name: place for place, name in enumerate(SETS)}
    for name in dict.fromkeys([*sets, *names]):
        if name not in places:
            taken = {places.get(other) for group in [*groups, sets] if name in group for other in group}
            taken |= {places[each] for each in SETS if each in sets}
            places[name] = next(place for place in count() if place not in taken)
    for series in (each for chart in charts for each in chart["series"]):
        run = series.get("run")
        series["key"] = f"name {series['name']}" if run is None else f"run {run}"
        series["look"] = look(places[series["name"]] if run is None else run)
