"""A search's summary, filled in with the results of its jobs. It is built from folders alone, so a job can do it."""

import json
from contextlib import suppress
from typing import Any

from filelock import FileLock

import treadle
from treadle import UsageError
from treadle.recipes.widths.pages import layer_rows
from treadle.recipes.widths.paths import JOBS, folder_of, read_path, space_of

SUMMARY = "outputs/summary.json"
COMPARED = ("found", "uniform", "random")
SCORES = ("train/loss", "train/accuracy", "valid/loss", "valid/accuracy", "test/accuracy")


def publish(run: "treadle.Run", summary: dict[str, Any]) -> None:
    with treadle.whole_file(folder_of(run) / SUMMARY) as file:  # a job may be reading it
        file.write(json.dumps(summary).encode())
    save_section(run)


def pass_to_search(job: "treadle.Run") -> None:
    """If this run is one of a search's jobs, bring that search's report up to date."""
    folder = folder_of(job).resolve().parent
    if folder.name == JOBS and (folder.parent / SUMMARY).is_file():
        search = treadle.open(folder.parent)
        with FileLock(folder / ".report.lock"):  # or the slower of two jobs could write an older report last
            save_section(search)
            treadle.report(search)


def read_summary(run: "treadle.Run") -> dict[str, Any]:
    """Each job comes with its status, its MACs, and its scores if it has finished."""
    try:
        summary = json.loads((folder_of(run) / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise UsageError(
            f"{folder_of(run) / SUMMARY} is missing or damaged; `treadle resume` writes it again"
        ) from error
    space = space_of(run)
    for entry in (*summary["uniform"], *summary["epochs"], *summary["jobs"]):
        entry["macs"] = space.macs(read_path(entry["path"], space))
    for job in summary["jobs"]:
        job["status"] = "waiting"
        with suppress(UsageError):
            job |= _outcome(treadle.open(folder_of(run) / JOBS / job["name"]))
    return summary


def _outcome(job: "treadle.Run") -> dict[str, Any]:
    """The path's scores, as they stood at the best checkpoint."""
    if job.status != "finished":
        return {"status": job.status}
    best = next(iter(job.best.values()))["step"]
    scores: dict[str, Any] = {}
    for row in job.rows():
        scores |= {name: row[f"{name}/path"] for name in SCORES if f"{name}/path" in row and row["step"] <= best}
    return {"status": "finished"} | scores | {"test/accuracy": job.metrics["test/accuracy/path"]}


def save_section(run: "treadle.Run") -> None:
    summary, space = read_summary(run), space_of(run)
    epochs, jobs, uniform = summary["epochs"], summary["jobs"], summary["uniform"]

    def row(entry: dict[str, Any], label: str, values: dict[str, Any]) -> dict[str, Any]:
        cost = {"widths": entry["path"], "MACs": entry["macs"], "FLOPs ratio": entry["macs"] / summary["baseline"]}
        return {"what": label} | cost | {"epoch": entry["epoch"]} | values

    def job_row(job: dict[str, Any]) -> dict[str, Any]:
        return row(job, f"▶ {job['kind']}", {name: job.get(name, "") for name in ("status", *SCORES, "name")})

    def epoch_row(epoch: dict[str, Any]) -> dict[str, Any]:
        return row(
            epoch, "search", {"time (UTC)": epoch["time"], "search loss": epoch["means"]["total"], "lr": epoch["lr"]}
        )

    section = treadle.Section("Paths", order=-1)
    compared = [job for job in jobs if job["kind"] in COMPARED]
    if compared:
        section.table(map(job_row, compared), title="The found path, and others of its cost")
    elif epochs:
        section.table([epoch_row(epochs[-1])], title="The likeliest path so far")
    method = run.config["method"]
    points = {f"modes, by {method}": _points([each | each["mode"] for each in epochs], "accuracy")}
    for kind in dict.fromkeys(job["kind"] for job in jobs):
        points[f"{kind}, trained"] = _points([job for job in jobs if job["kind"] == kind], "valid/accuracy")
    section.chart(
        lines={f"uniform, by {method}": _points(sorted(uniform, key=lambda each: each["macs"]), "accuracy")},
        points={name: series for name, series in points.items() if series[0]},
        x="MACs",
        y="held-out accuracy",
        title="Accuracy against cost" + (f" (the budget is {summary['budget']:,} MACs)" if summary["budget"] else ""),
    )
    rows = [*(job_row(job) for job in jobs if job not in compared), *map(epoch_row, epochs)]
    section.table(sorted(rows, key=lambda each: each["epoch"]), title="Epochs and their jobs").save(run)
    paths = {entry["kind"]: read_path(entry["path"], space) for entry in compared}
    treadle.Section("Network", order=3).table(layer_rows(space, paths)).save(run)


def _points(entries: list[dict[str, Any]], score: str) -> list[list[Any]]:
    return [[entry[key] for entry in entries if score in entry] for key in ("macs", score, "path")]
