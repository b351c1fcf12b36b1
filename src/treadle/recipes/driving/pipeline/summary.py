"""What people read: scores.csv, the report's sections, and a table for the console."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import treadle
from treadle.recipes.driving.pipeline.settings import Pipeline, stage
from treadle.recipes.driving.sim.scoring import Score, as_line, pooled, write_csv
from treadle.recipes.driving.sim.settings import Density, Looks

SCORES, FILM = Path("outputs/scores.csv"), Path("outputs/drive.gif")
WEIGHTS = "last weights, or the teacher's best"
COLUMNS = ("model", "look", "density", "routes", "nocrash", "traffic_school")


def write(folder: Path, settings: Pipeline, scores: Sequence[Score]) -> None:
    _training(folder, settings).save(folder)
    if not scores:
        return
    write_csv(folder / SCORES, scores, COLUMNS)
    road = treadle.Section("On the road").text(_caution(settings))
    if len(scores) < (planned := len(settings.models) * len(settings.looks) * len(settings.densities)):
        road.text(f"Unfinished: {len(scores)} of {planned} scores. A total is shown once all of its densities are in.")
    if (folder / FILM).exists():
        title = "The first route: {}, {} look, {} traffic".format(*filmed(settings))
        road.animation(folder / FILM, title=title, alt=f"{title}. The driver's camera, above its speed and controls.")
    if over_all := _over_all_densities(settings, scores):
        road.table(map(Score.row, over_all), title="Over all densities")
    road.table(map(Score.row, scores), title="By density").save(folder)


def filmed(settings: Pipeline) -> tuple[str, Looks, Density]:
    name = "mimic" if "mimic" in settings.models else settings.models[-1]
    return name, settings.looks[0], "regular" if "regular" in settings.densities else settings.densities[0]


def totals(scores: Sequence[Score]) -> dict[str, float]:
    rules = ("nocrash", "traffic_school")
    return {f"test/{each.model}/{each.look}/{rule}": getattr(each, rule) for each in _by_look(scores) for rule in rules}


def as_text(settings: Pipeline, scores: Sequence[Score]) -> str:
    rows = [each.row() for each in (*scores, *_over_all_densities(settings, scores))]
    return "\n".join([as_line(rows[0]), *(as_line(row.values()) for row in rows), _caution(settings)])


def _caution(settings: Pipeline) -> str:
    return (
        "Success on held-out routes, with 95% intervals that cover the choice of routes and not of the training seed. "
        "These scores are from Treadle's small simulator: they are not CARLA figures."
    ) + " With --oracle the networks only steer: the pedals are the expert's." * settings.oracle


def _over_all_densities(settings: Pipeline, scores: Sequence[Score]) -> list[Score]:
    """Only where all have been driven: the light traffic comes first, and alone would flatter the model."""
    return _by_look(scores, len(settings.densities)) if len(settings.densities) > 1 else []


def _by_look(scores: Sequence[Score], least: int = 1) -> list[Score]:
    groups = (list(group) for _, group in groupby(scores, lambda each: (each.model, each.look)))
    return [pooled(group) for group in groups if len(group) >= least]


def _training(folder: Path, settings: Pipeline) -> "treadle.Section":
    section, metric, lines, rows = treadle.Section("Training", order=1), "valid/control_mae", {}, []
    for name in settings.trained:
        if stage(folder, name).exists():
            run = treadle.open(stage(folder, name))
            scored = [row for row in run.rows() if metric in row]
            lines[name] = [row["step"] for row in scored], [row[metric] for row in scored]
            page = f"{stage(Path(), name)}/report.html"
            rows.append({"model": name, "steps": run.step, metric: run.metrics.get(metric), "its own report": page})
    if not rows:
        return section.text("No network has been trained.")
    return section.table(rows).chart(lines=lines, x="step", title="Error of the controls on held-out episodes")
