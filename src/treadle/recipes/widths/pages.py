"""The pages about weight training."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import treadle
from treadle.recipes.widths.space import Space, Widths, text


def epoch_page(outputs: Path, epoch: int) -> Path:
    return outputs / "epochs" / f"{epoch:04}.html"


def layer_rows(space: Space, paths: Mapping[str, Widths]) -> list[dict[str, Any]]:
    """Each convolution, with its filters on each path that runs it."""
    used = {name: {each.name: each.outputs for each in space.convolutions(path)} for name, path in paths.items()}
    return [
        {"layer": full.name, "kernel": full.kernel, "stride": full.stride, "most filters": full.outputs}
        | {name: widths.get(full.name, "") for name, widths in used.items()}
        for full in space.convolutions(space.full, idle=True)
    ]


class TrainingPages:
    def __init__(self, loop: "treadle.Loop", space: Space, paths: Mapping[str, Widths], every: int) -> None:
        self._loop, self._space, self._paths, self._every = loop, space, paths, every
        self._batches: list[tuple[dict[str, Any], dict[str, Any]]] = []
        if loop.outputs:
            treadle.Section("Network", order=2).table(layer_rows(space, paths)).save(loop.run)

    def add(
        self, step: "treadle.Step", paths: Mapping[str, Widths], values: dict[str, Any], rate: float, seconds: float
    ) -> None:
        """Count the step's forward passes. An epoch's end reports them, and starts again."""
        passes = self._loop.state["passes"]
        batches = len(step.batch) if isinstance(step.batch, treadle.Batches) else 1
        for path in paths.values():
            for each in self._space.convolutions(path):
                counts = passes.setdefault(each.name, {})
                counts[each.outputs] = counts.get(each.outputs, 0) + batches
        if step.epoch == 1 or step.epoch % self._every == 0:
            self._batches.append(({"step": step.number, "rate": rate, "seconds": seconds}, values))
        if self._loop.outputs and (step.ends_epoch or step.number == self._loop.total):
            self._write(self._loop.outputs, step.epoch, passes)
        if step.ends_epoch:
            self._batches.clear()
            passes.clear()

    def _write(self, outputs: Path, epoch: int, passes: dict[str, dict[int, int]]) -> None:
        counted = [
            {"layer": name, "filters: passes": ", ".join(f"{width}: {counts[width]}" for width in sorted(counts))}
            for name, counts in passes.items()
        ]
        treadle.Section("Forward passes", order=3).table(counted, title=f"In epoch {epoch}").save(self._loop.run)
        if self._batches:
            rows = [facts | {name: _mean(value) for name, value in values.items()} for facts, values in self._batches]
            page = treadle.Section(f"Epoch {epoch}").table(rows, title="Batches").table(counted, title="Forward passes")
            page.write(epoch_page(outputs, epoch))

    def finish(self) -> None:
        metrics, space = self._loop.run.metrics, self._space
        if not self._loop.outputs:
            return
        rows = [
            {"name": name, "widths": text(path), "MACs": space.macs(path), "parameters": space.parameters(path)}
            | {f"test {score}": metrics[f"test/{score}/{name}"] for score in ("accuracy", "loss")}
            for name, path in self._paths.items()
        ]
        points = [[row[key] for row in rows] for key in ("MACs", "test accuracy", "name")]
        section = treadle.Section("Widths", order=1).table(rows, title="At the best checkpoint")
        section.chart(points={"paths": points}, x="MACs", y="test accuracy").save(self._loop.run)


def _mean(value: Any) -> float:
    return float(value.float().mean() if getattr(value, "ndim", 0) else value)
