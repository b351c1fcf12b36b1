"""The HTML templates, and writing a page from them."""

import os
import re
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from treadle.display import colors
from treadle.display.words import shown
from treadle.errors import UsageError
from treadle.runs.files import local_path, write_bytes


def write_page(out: str | os.PathLike[str], content: dict[str, Any]) -> Path:
    """Write one file that needs no network. Plotly, which is most of its size, goes in only if there is a plot."""
    target = local_path(out)
    if target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"a page's file name must end in .html, but it is {target}")
    parts = content["parts"] + [part for _, own in content.get("each", []) for part in own]
    panels = [panel for part in parts for panel in part["panels"]]
    colors.paint([panel for panel in panels if panel["kind"] == "chart"])
    has_plots = any(panel["kind"] in ("chart", "heatmap") for panel in panels)
    plotly = (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8") if has_plots else ""
    page = render("report.html", **content, plotly=plotly, written=f"{datetime.now(UTC):%Y-%m-%d at %H:%M} UTC")
    target.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(target, page.encode(errors="replace"), durable=False)
    return target


def render(template: str, **content: Any) -> str:
    return _templates().get_template(template).render(content)


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("treadle.display", "page")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.filters.update(shown=shown, pieces=re.compile(r"(?<=[/._,])(?=\w)").split)
    templates.globals.update(palette=colors.PALETTE, look=colors.look)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates
