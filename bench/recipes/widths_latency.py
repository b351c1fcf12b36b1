"""The latency of an exported path, beside the uniform network of its cost and the full one.

python -m bench.recipes.widths_latency SEARCH_RUN

The search must be one with a supernet. Each network is exported, and timed as `torch.export.load` returns it.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import treadle
from bench.timing import interleaved, show
from treadle.recipes.widths import Export, export
from treadle.recipes.widths.paths import path_of, space_of
from treadle.recipes.widths.space import text

CALLS = {1: 100, 64: 5}
"""For each batch size."""


def exported(run, path):
    with tempfile.TemporaryDirectory() as folder:
        export(Export(run=run.path, path=text(path), out=Path(folder, "net")))
        return torch.export.load(Path(folder, "net.pt2")).module()


@torch.inference_mode()
def milliseconds(network, images):
    network(images)
    start = time.perf_counter()
    for _ in range(CALLS[len(images)]):
        network(images)
    return 1000 * (time.perf_counter() - start) / CALLS[len(images)]


def main(run):
    torch.set_num_threads(1)
    space, found = space_of(run), path_of(run)
    paths = {"full": space.full, "found": found, "uniform": space.fit(space.full, space.macs(found))}
    networks = {name: exported(run, path) for name, path in paths.items()}
    batches = [torch.randint(256, (size, *space.shape), dtype=torch.uint8) for size in CALLS]
    times = [interleaved({name: partial(milliseconds, net, x) for name, net in networks.items()}, 9) for x in batches]
    rows = [
        (name, text(path), f"{space.macs(path):,}", *(each[name] for each in times)) for name, path in paths.items()
    ]
    show("Latency in fp32", ["network", "widths", "MACs", *(f"ms, batch {size}" for size in CALLS)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=treadle.open)
    main(**vars(parser.parse_args()))
