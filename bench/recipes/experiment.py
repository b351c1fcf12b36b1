"""What the experiments on searches share: trainings side by side, whose results are kept in files."""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch

import treadle
from treadle.recipes.finals import RESULTS

RETRAINING_SEEDS = (100, 101, 102)


def arguments(description, **defaults):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    common = {"data": "cifar10", "device": "cpu", "processes": 2, "image_size": 16, "valid_size": 2000, "seeds": 3}
    for name, value in (common | defaults).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(value), default=value, help=f"default: {value}")
    return parser.parse_args()


def common_settings(options):
    names = ("data", "device", "image_size", "valid_size", "train_size", "batch_size")
    return {name: getattr(options, name) for name in names} | {"compile": False, "quiet": True}


class Pool(ProcessPoolExecutor):
    """Each process has one thread."""

    def __init__(self, options):
        super().__init__(options.processes, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))
        self._options, self._started = options, {}
        options.folder.mkdir(parents=True, exist_ok=True)

    def start(self, function, *arguments):
        """The future of `function(options, run, *arguments)`, which gives a dict. Its "seconds" are added."""
        run = self._options.folder / f"{function.__name__}-{treadle.derive(0, *arguments):016x}"
        if run not in self._started:
            self._started[run] = self.submit(_kept, function, self._options, run, *arguments)
        return self._started[run]

    def for_each_seed(self, experiment):
        with ThreadPoolExecutor(len(seeds := range(self._options.seeds))) as threads:
            return list(threads.map(lambda seed: experiment(self, self._options, seed), seeds))


def _kept(function, options, run, *arguments):
    file = run.with_suffix(".json")
    if not file.exists():
        start = time.process_time()
        result = function(options, run, *arguments) | {"seconds": time.process_time() - start}
        with treadle.whole_file(file) as writer:
            writer.write(json.dumps(result).encode())
        print(function.__name__, *arguments, json.dumps(result), flush=True)
    return json.loads(file.read_text())


@contextmanager
def without_search(options, run):
    """A finished loop, at whose end any finalists can be chosen among."""
    with treadle.Loop(state={}, steps=1, run=run, device=options.device, precision="auto", quiet=True) as loop:
        list(loop)
        yield loop


def finalists_of(run):
    return json.loads((run / "outputs" / RESULTS).read_text())


def accuracies(run):
    return {part: 100 * run.metrics[f"{part}/accuracy"] for part in ("valid", "test")}
