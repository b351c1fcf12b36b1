"""The contenders of the speed matrix that run on torch.

The peers run the tuned hand loop's own step, logging and validation inside their loops, with none of their own.
They save and resume by their own means. Each function goes on until `job.tick` raises.
"""

import json
import math
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from bench.matrix.job import STEPS, WARM_UP, Job, Stream


def outputs_of(model: nn.Module, batch: Any) -> Tensor:
    return model(batch[0])


def cosine(done: int) -> float:
    return (done + 1) / WARM_UP if done < WARM_UP else (1 + math.cos(math.pi * (done - WARM_UP) / STEPS)) / 2


class Hand:
    """A tuned step: fused AdamW, channels_last, and values that are summed only when they are logged."""

    def __init__(self, job: Job) -> None:
        self.job, self.cell, self.batches = job, job.cell, job.batches()
        self.model = job.start().to(memory_format=torch.channels_last if job.cell.tuned else torch.contiguous_format)
        self.parameters = list(self.model.parameters())
        self.parts = [
            (name, loss, list(self.model.get_submodule(name).parameters()))
            for name, loss in job.workload.losses.items()
        ]
        self.optimizers: list[Any] = [torch.optim.AdamW(own, fused=job.cell.tuned or None) for *_, own in self.parts]
        self.averages = [parameter.detach().clone() for parameter in self.parameters if self.cell.average]
        self.move_averages = get_ema_multi_avg_fn(self.cell.average or 0)
        self.autocast = partial(torch.autocast, job.device, torch.bfloat16) if self.cell.bf16 else nullcontext
        self.backward: Callable[..., None] = Tensor.backward
        self.number = self.passes = 0
        self.window: dict[str, list[Tensor]] = {}
        self.history = open(job.folder / "history.jsonl", "a", buffering=1)  # noqa: SIM115

    def step(self, batch: Any) -> None:
        cell, batch = self.cell, self.job.moved(batch)
        self.passes += 1
        stepping = self.passes % cell.accumulate == 0
        for (name, loss, own), optimizer in zip(self.parts, self.optimizers, strict=True):
            with self.autocast():
                values = loss(self.model, batch)
            mean = values["loss"] if cell.accumulate == 1 else values["loss"] / cell.accumulate
            self.backward(mean, inputs=own if name else None)
            if stepping:
                self.update(optimizer, own, values)
            for key, value in values.items():
                self.window.setdefault(name + key, []).append(value.detach())
        if stepping:
            self.end_step()

    def update(self, optimizer: Any, own: list[Tensor], values: dict[str, Tensor]) -> None:
        cell = self.cell
        if cell.monitors:
            values["gradient_norm"] = norm([parameter.grad for parameter in own])
            if (self.number + 1) % cell.log == 0:
                values["parameter_norm"] = norm([parameter.detach() for parameter in own])
        if cell.clip:
            nn.utils.clip_grad_norm_(own, cell.clip, foreach=True)
        if cell.schedule:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * cosine(self.number)
        optimizer.step()
        optimizer.zero_grad()

    def end_step(self) -> None:
        cell = self.cell
        self.number += 1
        if cell.average:
            self.move_averages(self.averages, self.parameters, None)
        self.job.tick()
        if self.number % cell.log == 0:
            self.write(means(self.window))
            self.window = {}
        if cell.valid and self.number % self.job.count == 0:
            self.write(self.scores(Stream(self.job.valid, self.job.size)))
        if cell.save and self.number % cell.save == 0:
            self.save()

    def write(self, row: dict[str, float]) -> None:
        self.history.write(json.dumps({"step": self.number} | row) + "\n")

    def score(self, batch: Any) -> Any:
        batch = self.job.moved(batch)
        return outputs_of(self.model, batch) if self.cell.call == "predict" else self.parts[0][1](self.model, batch)

    def joined(self, outputs: list[Any]) -> Any:
        if self.cell.call == "predict":
            return torch.cat(outputs).cpu()
        return means({key: [output[key] for output in outputs] for key in outputs[0]})

    @torch.inference_mode()
    def scores(self, batches: Iterable[Any], each: Callable[[Any], list[Any]] | None = None) -> Any:
        self.model.eval()
        outputs = each(batches) if each else [self.score(batch) for batch in batches]
        self.model.train()
        return self.joined(outputs)

    def state_dict(self) -> dict[str, int]:
        return {"number": self.number}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.number, self.batches.epoch = state["number"], state["number"] // self.job.count

    def saved(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizers[0], "hand": self}

    def save(self) -> None:
        """Durably, as Treadle does. A peer puts its own in this one's place."""
        folder = self.job.folder
        with open(folder / "partial", "wb") as file:
            torch.save({name: part.state_dict() for name, part in self.saved().items()}, file)
            file.flush()
            os.fsync(file.fileno())
        (folder / "partial").rename(folder / f"{self.number:09}.pt")
        directory = os.open(folder, os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)
        for old in sorted(folder.glob("*.pt"))[:-2]:
            old.unlink()

    def run(self) -> None:
        if self.cell.scores:
            keep_scoring(self.job, partial(self.scores, self.batches))
        while True:
            for batch in self.batches:
                self.step(batch)


def norm(tensors: list[Any]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))


def means(window: dict[str, list[Tensor]]) -> dict[str, float]:
    return {
        key: (values[0] if len(values) == 1 else torch.stack(values)).float().mean().item()
        for key, values in window.items()
    }


def keep_scoring(job: Job, one_pass: Callable[[], Any]) -> None:
    while True:
        result = one_pass()
        job.result = result["loss"] if isinstance(result, dict) else result[-1].abs().sum().item()
        job.tick()


def by_hand(job: Job) -> None:
    hand = Hand(job)
    if last := max(job.folder.glob("*.pt"), default=None):
        for name, state in torch.load(last).items():
            hand.saved()[name].load_state_dict(state)
    hand.run()


def with_accelerate(job: Job) -> None:
    """The batches are not prepared: that would only add work on one device."""
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    hand = Hand(job)
    project = ProjectConfiguration(str(job.folder), automatic_checkpoint_naming=True, total_limit=2)
    accelerator = Accelerator(cpu=job.device == "cpu", project_config=project)
    hand.model, *hand.optimizers = accelerator.prepare(hand.model, *hand.optimizers)
    hand.backward, hand.save = accelerator.backward, accelerator.save_state
    accelerator.register_for_checkpointing(hand)
    if (job.folder / "checkpoints").exists():
        accelerator.load_state()
    hand.run()


def with_ignite(job: Job, compile: bool = False) -> None:
    from ignite.engine import Engine
    from ignite.handlers import Checkpoint

    hand, outputs = Hand(job), []
    if compile:
        hand.parts = [(name, torch.compile(loss), own) for name, loss, own in hand.parts]
    if job.cell.scores:
        evaluator = Engine(lambda _, batch: outputs.append(hand.score(batch)))

        def each(batches: Any) -> list[Any]:
            outputs.clear()
            evaluator.run(batches, epoch_length=job.count)
            return outputs

        keep_scoring(job, partial(hand.scores, hand.batches, each))
    trainer = Engine(lambda _, batch: hand.step(batch))
    if last := max(job.folder.glob("*.pt"), default=None):
        Checkpoint.load_objects(hand.saved(), last)
    elif job.cell.save:
        hand.save = partial(Checkpoint(hand.saved(), job.folder, n_saved=2), trainer)
    trainer.run(hand.batches, max_epochs=STEPS, epoch_length=job.count)


def with_lightning(job: Job) -> None:
    """In its barebones mode: no logger, progress bar, callbacks or summary."""
    import lightning

    hand, outputs, last = Hand(job), [], job.folder / "last.ckpt"

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.automatic_optimization = hand.model, False

        def configure_optimizers(self) -> Any:
            return hand.optimizers

        def training_step(self, batch: Any) -> None:
            hand.step(batch)

        def validation_step(self, batch: Any) -> None:
            outputs.append(hand.score(batch))

        predict_step = validation_step

        def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
            checkpoint["hand"] = hand.state_dict()

        def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
            hand.load_state_dict(checkpoint["hand"])

    module = Module()
    trainer = lightning.Trainer(accelerator=job.device, devices=1, barebones=True, max_epochs=-1)
    if job.cell.scores:
        call = partial(trainer.validate, verbose=False) if job.cell.call == "evaluate" else trainer.predict

        def one_pass() -> Any:
            outputs.clear()
            call(module, hand.batches)
            return hand.joined(outputs)

        keep_scoring(job, one_pass)
    hand.backward, hand.save = module.manual_backward, partial(trainer.save_checkpoint, last)
    trainer.fit(module, hand.batches, ckpt_path=last if last.exists() else None)


class Ticker:
    may_draw = False  # so the timing itself costs no seeding

    def __init__(self, job: Job) -> None:
        self._tick, self._step = job.tick, 0

    def row(self, row: dict[str, Any]) -> None:
        steps, self._step = row["step"] - self._step, row["step"]
        self._tick(steps)

    def after_step(self, step: Any) -> None:
        self._tick()


def with_treadle(job: Job, compile: bool = False) -> None:
    """With its run folder, logging and checks on, and a stock optimizer unless the step is written by hand."""
    import treadle

    cell, data, model, losses = job.cell, job.given(), job.start(), job.workload.losses
    keywords: dict[str, Any] = {
        "device": job.device,
        "batch_size": job.size,
        "precision": "bf16" if cell.bf16 else "fp32",
    }
    keywords["compile"] = compile
    if cell.tuned and "treadle.engine.keywords" in sys.modules:  # a baseline may be older than the keyword
        keywords["channels_last"] = True
    if cell.scores:
        call, function = (treadle.evaluate, losses[""]) if cell.call == "evaluate" else (treadle.predict, outputs_of)
        keep_scoring(job, partial(call, model, function, data, **keywords))
    watched = [treadle.GradientNorm(), treadle.ParameterNorm(model)]
    keywords |= {name: getattr(cell, name) for name in ("accumulate", "clip", "average", "log")}
    keywords |= {"steps": STEPS, "seed": 0, "run": job.folder / "run", "quiet": True}
    keywords |= {"schedule": treadle.Cosine(WARM_UP) if cell.schedule else None, "valid": job.valid}
    keywords |= {"hooks": [treadle.Monitor(watched)] * cell.monitors + [Ticker(job)] * (not job.ticks_by_rows)}
    keywords |= {"sinks": [Ticker(job).row] * job.ticks_by_rows}
    keywords |= {"save": cell.save} if cell.save else {}
    fused = cell.call == "manual" or None
    optimizers = {name: torch.optim.AdamW(model.get_submodule(name).parameters(), fused=fused) for name in losses}
    if cell.call in ("fit", "resume"):
        treadle.fit(model, losses[""], data, optimizer=optimizers[""], **keywords)
    state = {"model": model} | {f"{name}optimizer": optimizer for name, optimizer in optimizers.items()}
    parts = [(name, partial(loss, model), optimizers[name]) for name, loss in losses.items()]
    with treadle.Loop(data, state=state, **keywords) as loop:
        for step in loop:
            for name, loss, optimizer in parts:
                if cell.call == "manual":
                    values = loss(step.batch)
                    values["loss"].backward()
                    optimizer.step()
                    optimizer.zero_grad()
                else:
                    values = step.update(optimizer, loss)
                step.log({name: values["loss"]} if name else values)
