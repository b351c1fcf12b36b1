"""Samples a second and peak memory: python -m bench.hf FOLDER. It needs Linux."""

import argparse
import gc
import logging
import multiprocessing
import re
import sys
import time
import traceback
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

import treadle.hf
from bench.hf.jobs import JOBS
from bench.hf.peers import contenders
from bench.timing import interleaved, show

SPARE_MEMORY = 9000  # MB that must be free for one more contender to join those that take turns


def megabytes(field, file="/proc/self/status"):
    return int(re.search(rf"{field}:\s*(\d+)", Path(file).read_text())[1]) * 1024 / 1e6


class Child:
    """A forked process that runs `work(report)`. Each report waits for the next `turn`."""

    def __init__(self, work):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=self._run, args=(work, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.reports = []

    @staticmethod
    def _run(work, pipe):
        def report(value):
            pipe.send(value)
            pipe.recv()

        sys.stdout = sys.stderr
        try:
            pipe.recv()
            work(report)
        except Exception:
            traceback.print_exc()

    def turn(self):
        try:
            self._pipe.send(None)
            self.reports.append(self._pipe.recv())
        except (EOFError, OSError):  # it has failed, and its row will say so
            pass

    def end(self):
        self._process.kill()
        self._process.join()


def train(job, trainer, tokenizer, samples, options, report):
    """Reports each step's seconds, and the peak of resident memory beyond the weights and Adam's two moments."""
    model = job.model(options.smoke)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    held = megabytes("VmRSS") + 2 * sum(each.nbytes for each in model.parameters() if each.requires_grad) / 1e6
    began = options.clock()

    def after_step():
        nonlocal began
        report((options.clock() - began, megabytes("VmHWM") - held))
        began = options.clock()

    trainer(job, model, tokenizer, samples, after_step)


def race(job, tokenizer, samples, options):
    steps = options.steps or job.steps
    shuffled, grouped = job.orders(samples, steps)
    waiting = [item for item in contenders(job).items() if re.search(options.only, item[0])]
    children = {}
    while waiting and time.monotonic() < options.deadline:
        wave = []
        while waiting and (not wave or megabytes("MemAvailable", "/proc/meminfo") > SPARE_MEMORY):
            name, trainer = waiting.pop(0)
            own = grouped if "grouped" in name else shuffled
            wave.append(children.setdefault(name, Child(partial(train, job, trainer, tokenizer, own, options))))
            wave[-1].turn()
        for _ in range(steps):
            for child in wave:
                child.turn()
        for child in wave:
            child.end()
    done = {name: child.reports for name, child in children.items() if len(child.reports) == steps + 1}
    speeds = {name: steps * job.batch_size / sum(seconds for seconds, _ in own[1:]) for name, own in done.items()}
    rows = [
        [name, speed, f"{speeds.get('Treadle', float('nan')) / speed:.2f}", round(done[name][-1][1])]
        for name, speed in speeds.items()
    ]
    rows += [[name, "failed", "", ""] for name in children if name not in done]
    rows += [[name, "out of time", "", ""] for name, _ in waiting]
    sizes = ["{} tokens in {} positions".format(*job.positions(each[job.batch_size :])) for each in (shuffled, grouped)]
    title = f"{job.title}: {steps} batches of {job.batch_size}, bf16. Shuffled, {sizes[0]}; grouped, {sizes[1]}"
    show(title, ["Trainer", "Samples/s", "Treadle ÷ this", "Peak MB beyond weights and optimizer"], rows)


def without_padding(job, tokenizer, samples, options, report):
    """Reports the seconds of a forward and a backward pass, on samples that are all cut to one length."""
    model, width = job.model(options.smoke), 12 if job.is_classifier else 40
    ids = torch.tensor([each["input_ids"][:width] for each in samples if len(each["input_ids"]) >= width][:32])
    ids = ids[: job.batch_size]
    batch = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": ids[:, 1] % 77 if job.is_classifier else ids,
    }

    def seconds(loss):
        model.zero_grad()
        began = options.clock()
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(model, batch)
        value.backward()
        return options.clock() - began

    ways = {"own": partial(seconds, lambda model, batch: model(**batch).loss), "hf": partial(seconds, treadle.hf.loss)}
    interleaved(ways, 1)
    report(interleaved(ways, 1 if options.smoke else 3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds banking77/train.csv and gsm8k/train.jsonl")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--only", default="", help="a regular expression for the trainers' names")
    parser.add_argument("--steps", type=int, help="timed steps, at most 50; by default each job's own few")
    parser.add_argument("--minutes", type=float, default=9, help="after these, nothing more is started")
    parser.add_argument("--cpu-time", action="store_true", help="the process's time, for one thread on a busy machine")
    parser.add_argument("--no-unpadded", action="store_true", help="leave out the batches without padding")
    parser.add_argument("--smoke", action="store_true", help="one sample, and models of one layer")
    options = parser.parse_args()
    options.clock = time.process_time if options.cpu_time else time.perf_counter
    options.deadline = time.monotonic() + 60 * options.minutes
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = []
    for job in map(JOBS.get, options.jobs):
        job = replace(job, batch_size=1, steps=1) if options.smoke else job
        tokenizer = job.tokenizer()
        samples = job.read(options.folder, tokenizer)
        gc.freeze()  # or each child's collector would copy the parent's pages
        race(job, tokenizer, samples, options)
        if not options.no_unpadded and time.monotonic() < options.deadline:
            child = Child(partial(without_padding, job, tokenizer, samples, options))
            child.turn()
            child.end()
            rows += [[job.title, each["own"], each["hf"], f"{each['own'] / each['hf']:.2f}"] for each in child.reports]
    if rows:
        header = ["Job", "The model's own, s", "treadle.hf.loss, s", "Speed-up"]
        show("Without padding: a forward and a backward pass, the median of 3", header, rows)


if __name__ == "__main__":
    main()
