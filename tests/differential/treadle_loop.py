"""A program as a user of Treadle would write it."""

import math
import os
import signal

import torch
from differential.data import build_data, collate, fields_of
from differential.objects import Objects, Result, falling
from differential.program import CUT_BY_TREADLE, Program

import treadle

PASSED_ON = ("accumulate", "micro_batch_size", "clip", "average", "precision", "plain", "channels_last", "compile")
SIGNALS = {"kill": signal.SIGKILL, "signal": signal.SIGUSR1}


class Stopped(Exception):
    pass


class TreadleLoop:
    """One start of a program. `stop` is a way to stop and its step, and `run` is the folder, if any."""

    def __init__(self, program, device, run=False, stop=(None, math.inf), hooked=True):
        self.program, self.objects, self.folder = program, Objects(program, device), run
        self.hook, self.draws = Hook(self.objects, stop), "dropout" in program.layers
        self.hooks = [self.hook] * hooked
        self.scaler = torch.amp.GradScaler(self.objects.device.type, growth_interval=2)

    def values(self, batch):
        if self.draws and self.objects.model.training:
            self.hook.note_rng()
        logits, labels = self.objects.outputs(batch)
        loss = self.objects.loss(logits, labels)
        return loss if self.program.bare_loss else {"loss": loss, "size": logits.detach().square()}

    def score(self, batch):
        if self.hook.validation_fails:
            raise Stopped
        return self.values(batch)

    def run(self):
        program, objects, data = self.program, self.objects, build_data(self.program, training=True)
        state = {"temperature": objects.temperature} if program.tensor_in_state else {}
        state |= {"scheduler": objects.scheduler} if program.schedule == "own_scheduler" else {}
        state |= {"scaler": self.scaler} if program.style == "grad_scaler" else {}
        if program.style == "fit":
            keywords = self.keywords() | {"optimizer": objects.optimizer, "state": state}
            run = treadle.fit(objects.model, lambda model, batch: self.values(batch), data, **keywords)
        else:
            state |= {"model": objects.model} | objects.optimizers
            with treadle.Loop(data, state=state, **self.keywords()) as loop:
                for step in loop:
                    self.hook.change_first(step)
                    values = [getattr(self, program.style)(step, each) for each in objects.optimizers.values()]
                    step.log(values[0])
                    if self.hook.stop == ("break", step.number):
                        break
            run = loop.run
        if run.status != "finished":
            raise Stopped
        rows = {
            row["step"]: {name: row[name] for name in row if name.endswith(("loss", "size"))} for row in run.history
        }
        return Result(objects.tensors(), rows)

    def keywords(self):
        program, scheduler = self.program, self.objects.scheduler
        keywords = {
            name: getattr(program, name) for name in PASSED_ON if getattr(program, name) != getattr(Program, name)
        }
        keywords |= {name: getattr(program, name) for name in ("seed", "steps", "log", "save")}
        keywords |= {"run": self.folder, "device": self.objects.device, "hooks": self.hooks, "quiet": True}
        if program.data in CUT_BY_TREADLE:
            keywords |= {"batch_size": program.batch_size, "shuffle": program.shuffle}
            keywords |= {"drop_last": True} if program.drop_last else {}
            keywords |= {"collate": collate} if program.data == "collate" else {}
        if program.validate:
            keywords |= {"valid": build_data(program, training=False), "score": self.score}
            keywords |= {} if program.validate == "epoch" else {"validate": program.validate}
        match program.schedule:
            case "cosine" | "linear":
                keywords["schedule"] = (treadle.Cosine if program.schedule == "cosine" else treadle.Linear)(2, 0.1)
            case "function":
                keywords["schedule"] = falling
            case "StepLR" | "OneCycleLR":
                keywords["schedule"] = treadle.PerStep(scheduler)
            case "ExponentialLR":
                keywords["schedule"] = treadle.PerEpoch(scheduler)
        return keywords

    def update(self, step, optimizer):
        return step.update(optimizer, self.values)

    def gradients(self, step, optimizer):
        values = step.gradients(optimizer, self.values)
        optimizer.step()
        return values

    def forward(self, step, optimizer):
        """The batch's values, and its loss as one number."""
        optimizer.zero_grad()
        with self.objects.autocast():
            values = self.values(step.batch)
        values = {"loss": values} if self.program.bare_loss else values
        loss = values["loss"].value if self.program.loss == "Mean" else values["loss"].mean()
        return values | {"loss": loss}, loss

    def by_hand(self, step, optimizer):
        passes = []

        def closure():
            values, loss = self.forward(step, optimizer)
            passes.append(values)
            loss.backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        return passes[0]

    def grad_scaler(self, step, optimizer):
        values, loss = self.forward(step, optimizer)
        self.scaler.scale(loss * (math.inf if ("overflow", step.number) in self.program.changes else 1)).backward()
        self.scaler.step(optimizer)
        self.scaler.update()
        return values


class Hook:
    """Makes the program's changes and its stop, and notes each step's rows and RNG for the plain loop."""

    def __init__(self, objects, stop):
        self.objects, self.program, self.stop = objects, objects.program, stop
        self.number, self.order, self.rng_states, self.validation_fails = 0, [], {}, False

    def before_step(self, step):
        self.number = step.number
        if self.program.style == "fit":
            self.change_first(step)

    def change_first(self, step):
        if self.program.changes_first:
            self.objects.change(step.number)

    def note_rng(self):
        self.rng_states.setdefault(self.number, torch.get_rng_state())

    def after_step(self, step):
        batches = step.batch if self.program.accumulate > 1 else [step.batch]
        self.order.append([fields_of(batch)[-1].tolist() for batch in batches])
        if not self.program.changes_first:
            self.objects.change(step.number)
        if self.program.schedule == "own_scheduler":
            self.objects.scheduler.step()
        way, number = self.stop
        self.validation_fails = way == "validation_error" and step.number >= number
        if self.stop == ("error", step.number):
            raise Stopped
        if way in SIGNALS and step.number == number:
            os.kill(os.getpid(), SIGNALS[way])
