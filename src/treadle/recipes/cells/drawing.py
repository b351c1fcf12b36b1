"""Cells and searches as sections of a report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

import treadle
from treadle.recipes.cells.derivation import edge_rows, node_count
from treadle.recipes.cells.genotype import KINDS, SEARCHED, Cell, Genotype


def state_name(state: int) -> str:
    return f"c[k-{2 - state}]" if state < 2 else f"node {state - 2}"


def cells_section(genotype: Genotype) -> "treadle.Section":
    section = treadle.Section("Cells", order=-1).text(str(genotype), fixed=True)
    for kind, cell in genotype.cells.items():
        section.graph(_arrows(cell), title=f"{kind} cell")
    return section


def search_section(trace: Sequence[Mapping[str, Any]], alphas: Tensor) -> "treadle.Section":
    """`trace` has a row for each epoch: its "skips", and its mean "shares" of the operations, by kind of cell."""
    section, epochs = treadle.Section("Search", order=1), [row["epoch"] for row in trace]
    skips = {kind: (epochs, [row["skips"][k] for row in trace]) for k, kind in enumerate(KINDS)}
    section.chart(lines=skips, x="epoch", y="skip connections", title="Skip connections in the derived cells")
    edges = [
        f"{state_name(source)} to {state_name(node + 2)}" for node, source in edge_rows(node_count(len(alphas[0])))
    ]
    for k, kind in enumerate(KINDS):
        lines = {name: (epochs, [row["shares"][k][o] for row in trace]) for o, name in enumerate(SEARCHED)}
        section.chart(lines=lines, x="epoch", y="probability, mean over edges", title=f"Operations in the {kind} cell")
        strongest = enumerate((alphas[k][:, 1:].argmax(-1) + 1).tolist())  # "none", which is first, is never chosen
        title = f"Latest probabilities, {kind} cell. Outlined: each edge's strongest, besides none"
        section.heatmap(alphas[k].softmax(-1), rows=edges, columns=SEARCHED, marks=strongest, title=title)
    return section


def _arrows(cell: Cell) -> Iterator[tuple[str, ...]]:
    for state, node in enumerate(cell.nodes, 2):
        yield from ((state_name(edge.source), state_name(state), edge.operation) for edge in node)
    yield from ((state_name(state), "c[k]") for state in cell.concat)
