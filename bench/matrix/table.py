"""Treadle beside a tuned hand loop, Ignite, Accelerate, Lightning and JAX: `python -m bench.matrix [CELL...]`.

A CELL is any part of a cell's name, such as `gru`, `small` or `save-large`.
"""

import argparse
import os
import statistics
import sys
from typing import Any

from bench.matrix.job import Cell
from bench.matrix.turns import CONTENDERS, Outcome, Track
from bench.matrix.workloads import WORKLOADS
from bench.timing import show

PEERS = ("Ignite", "Accelerate", "Lightning")
JAX = ("JAX", "JAX inline")
SHORT_STEP = 2e-3
SHORT = ["mlp-small", "transformer-large", "--only", "eager", "compiled", "hand", "Ignite", "--rounds", "3"]


def varied(small: dict[str, Any] | None = None, **changes: Any) -> dict[str, Cell]:
    """The MLP in both sizes, with one thing changed. `small` holds what the small one takes instead."""
    return {"small": Cell("mlp-small", **changes | (small or {})), "large": Cell("mlp-large", **changes)}


def named(**groups: dict[str, Cell]) -> dict[str, Cell]:
    return {f"{name}-{size}": cell for name, sizes in groups.items() for size, cell in sizes.items()}


TABLES = {
    "Models": {name: Cell(name, call="fit" if "" in each.losses else "update") for name, each in WORKLOADS.items()}
    | {"resnet-bf16-large": Cell("resnet-large", bf16=True)},
    "Data": named(**{kind: varied(data=kind) for kind in ("memmap", "dataset", "loader", "stream")}),
    "Calls": named(
        **{call: varied(call=call) for call in ("update", "manual", "evaluate", "predict")},
        resume=varied(call="resume", epoch=4, save=4),
    ),
    "Options": named(
        accumulate=varied(accumulate=4),
        clip=varied(clip=0.1),
        schedule=varied(schedule=True),
        average=varied(average=0.99),
        monitors=varied(monitors=True),
        log=varied(log=1),
        save=varied({"save": 100}, save=5),
        epochs=varied(epoch=4),
        validate=varied({"epoch": 100, "valid": 20, "save": 100}, epoch=5, valid=2, save=5),
    ),
    "Beside untuned loops": {
        "untuned-small": Cell("mlp-small", tuned=False),
        "untuned-resnet-large": Cell("resnet-large", tuned=False),
    },
}


def entrants(cell: Cell, names: list[str], device: str) -> list[str]:
    """Only small models are compiled on the CPU, and for the peers only in their plain form."""
    small, plain = cell.workload.endswith("small"), cell in TABLES["Models"].values()
    compiles = small or device == "cuda"
    takes_part = {
        "compiled": compiles and cell.call not in ("manual", "resume"),
        "baseline compiled": compiles and cell.call not in ("manual", "resume"),
        "Ignite compiled": compiles and plain,
    } | dict.fromkeys(JAX, small and plain and not WORKLOADS[cell.workload].collate)
    takes_part["JAX scan"] = takes_part["JAX"] and cell.call == "fit"
    return [name for name in names if takes_part.get(name, True)]


def ratio(timed: dict[str, Outcome], name: str, *others: str) -> float | None:
    """To the fastest of the others. It is taken turn by turn, since the machine's speed drifts."""
    rivals = [timed[other] for other in others if other in timed]
    if name not in timed or not rivals:
        return None
    fastest = min(rivals, key=lambda rival: rival.seconds)
    return statistics.median(a / b for a, b in zip(timed[name].turns, fastest.turns, strict=True))


def row_of(name: str, outcomes: dict[str, Outcome], columns: list[str]) -> list[str]:
    timed = {contender: outcome for contender, outcome in outcomes.items() if outcome.turns}
    pairs = [("eager", "hand"), ("eager", *PEERS), ("compiled", *PEERS, "Ignite compiled")]
    to_hand, to_peer, compiled = ratios = [ratio(timed, *pair) for pair in pairs]
    hand, eager = timed.get("hand"), timed.get("eager")
    missed = {
        "hand": to_hand and to_hand > 1.05,
        "peer": to_peer and to_peer > 1,
        "memory": hand and eager and eager.memory - eager.copied > 1.1 * hand.memory,
        "2x": hand and hand.seconds < SHORT_STEP and (compiled or to_peer or 0) > 0.5,
        "JAX": name == "mlp-small" and (ratio(timed, "compiled", *JAX) or 0) > 0.5,
    }
    times = [f"{1e6 * timed[each].seconds:,.0f}" if each in timed else "" for each in columns]
    misses = ", ".join(target for target, miss in missed.items() if miss)
    return [name, *times, *(f"{each:.2f}" if each else "" for each in ratios), misses]


def remarks(name: str, outcomes: dict[str, Outcome]) -> list[str]:
    found = [f"{name}, {contender}: {each.remark}" for contender, each in outcomes.items() if each.remark]
    if hand := outcomes.get("hand"):
        found += [
            f"{name}, {contender}: OTHER WORK: its loss is {each.loss:.6g}, and the hand loop's {hand.loss:.6g}"
            for contender, each in outcomes.items()
            if each.turns and not each.agrees_with(hand)
        ]
    return found


def report(track: Track, title: str, cells: dict[str, Cell], names: list[str], rounds: int) -> list[str]:
    """Print one group's times and memory, and return what there is to remark on."""
    fields = {name: entrants(cell, names, track.device) for name, cell in cells.items()}
    columns = [each for each in CONTENDERS if any(each in field for field in fields.values())]
    results = {name: track.race(cell, fields[name], rounds) for name, cell in cells.items()}
    header = ["", *columns, "eager ÷ hand", "eager ÷ peer", "compiled ÷ peer", "misses"]
    show(f"{title}: µs a step", header, (row_of(*pair, columns) for pair in results.items()), track.device)
    if "baseline" in columns or "baseline compiled" in columns:
        pairs = (("eager", "baseline"), ("compiled", "baseline compiled"))
        timed = {name: {key: each for key, each in found.items() if each.turns} for name, found in results.items()}
        ratios = {name: [ratio(found, *pair) for pair in pairs] for name, found in timed.items()}
        rows = ([name, *(f"{each:.2f}" if each else "" for each in row)] for name, row in ratios.items())
        show(f"{title}: ÷ baseline", ["", "eager", "compiled"], rows, track.device)
    memory = (
        [name, *(f"{found[each].memory / 2**20:,.0f}" if each in found else "" for each in columns)]
        for name, found in results.items()
    )
    show(f"{title}: peak MiB", ["", *columns], memory, track.device)
    return [remark for pair in results.items() for remark in remarks(*pair)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*", default=[""])
    parser.add_argument(
        "--only", nargs="+", choices=list(CONTENDERS), default=[n for n in CONTENDERS if "baseline" not in n]
    )
    parser.add_argument("--baseline", help="the src folder of another checkout, for the contenders of that name")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="count processor time, as on a busy machine")
    parser.add_argument("--short", action="store_true", help="a few cells and contenders, for three rounds")
    arguments = parser.parse_args()
    if arguments.short:
        arguments = parser.parse_args([*SHORT, "--device", arguments.device])
    said = []
    os.environ["TREADLE_BASELINE"] = arguments.baseline or ""
    if any("baseline" in name for name in arguments.only) != bool(arguments.baseline):
        parser.error("--baseline and the contenders of that name go together")
    with Track(arguments.only, arguments.device, arguments.cpu_time) as track:
        for title, cells in TABLES.items():
            if chosen := {name: cell for name, cell in cells.items() if any(part in name for part in arguments.cells)}:
                said += report(track, title, chosen, arguments.only, arguments.rounds)
    print("", *said, sep="\n")
    sys.exit(any("FAILED" in remark or "OTHER WORK" in remark for remark in said))
