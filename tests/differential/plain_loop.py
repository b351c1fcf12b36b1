"""A program in plain torch: what Treadle's result must be."""

import math
from collections import defaultdict
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from differential.data import IGNORED, VALID_ROWS, table
from differential.objects import Objects, Result, falling
from differential.optimizers import SCHEDULE_FREE


def steps_of(program):
    """For each step, its epoch and the rows of each of its batches, as they are without shuffling."""
    rows = program.rows - program.rows % program.batch_size * program.drop_last
    batches = [batch.tolist() for batch in torch.arange(rows).split(program.batch_size)]
    epoch = [batches[first : first + program.accumulate] for first in range(0, len(batches), program.accumulate)]
    return [(index // len(epoch), epoch[index % len(epoch)]) for index in range(program.steps + 1)]


def factor_at(program, number):
    warmup, floor = 2, 0.1
    fallen = (number - 1 - warmup) / (program.steps - warmup)
    match program.schedule:
        case "cosine" | "linear" if number <= warmup:
            return number / warmup
        case "cosine":
            return floor + (1 - floor) * (1 + math.cos(math.pi * fallen)) / 2
        case "linear":
            return floor + (1 - floor) * (1 - fallen)
        case "function":
            return falling((number - 1) / program.steps)


class PlainLoop:
    """`order` and `rng_states` give each step's rows and RNG. `jitter` is a relative error put on every gradient."""

    def __init__(self, program, device, order, rng_states, jitter=0.0, jitter_seed=0):
        self.program, self.objects, self.order, self.rng_states = program, Objects(program, device), order, rng_states
        self.jitter, self.noise = jitter, torch.Generator().manual_seed(jitter_seed)
        self.train, self.valid = ([each.to(device) for each in table(program, training)] for training in (True, False))
        self.base_lrs, self.averages = {}, {}

    def run(self):
        program, objects, steps = self.program, self.objects, steps_of(self.program)
        history, window = defaultdict(dict), []
        if program.optimizer in SCHEDULE_FREE:
            objects.optimizer.train()
        for number, batches in enumerate(self.order, 1):
            ends_epoch, last = steps[number][0] != steps[number - 1][0], number == program.steps
            self.schedule(number)
            if program.changes_first:
                self.change(number)
            if number in self.rng_states:
                torch.set_rng_state(self.rng_states[number])
            sums = [self.update(optimizer, batches, number) for optimizer in objects.optimizers.values()]
            window += sums[0]
            if program.average:
                self.average()
            if not program.changes_first:
                self.change(number)
            if objects.scheduler and (ends_epoch or program.schedule != "ExponentialLR"):
                objects.scheduler.step()
            if last or number % program.log == 0:
                history[number] |= self.means("train", window)
                window = []
            if program.validate and (
                last or (ends_epoch if program.validate == "epoch" else number % program.validate == 0)
            ):
                with self.final_weights():
                    rows = torch.arange(VALID_ROWS).split(program.batch_size)
                    history[number] |= self.means("valid", [self.sums(self.valid, each) for each in rows])
        with self.final_weights():
            return Result(objects.tensors(), dict(history))

    def sums(self, columns, rows):
        """A batch's values, each as a total and a count."""
        objects, kind = self.objects, self.program.loss
        with objects.autocast():
            logits, labels = objects.outputs([column[rows] for column in columns])
        counted = labels[labels != IGNORED]
        if kind in ("mse", "masked_plus_penalty"):
            total, count = objects.loss(logits, labels) * len(counted), len(counted)
        else:
            weights = objects.class_weights if kind in ("weighted", "smoothed") else None
            total = F.cross_entropy(
                logits, labels, weights, reduction="sum", label_smoothing=0.2 * (kind == "smoothed")
            )
            count = len(counted) if weights is None else weights[counted].sum().item()
        return {"loss": (total, count), "size": (logits.detach().square().sum(), logits.numel())}

    def means(self, prefix, batches):
        return {
            f"{prefix}/{name}": sum(each[name][0].item() for each in batches) / sum(each[name][1] for each in batches)
            for name in (["loss"] if self.program.bare_loss else ["loss", "size"])
        }

    def update(self, optimizer, batches, number):
        """Returns the batches' sums from before the step."""
        program, passes = self.program, []
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        scale = 1024 if program.precision == "fp16" else 1

        def closure():
            optimizer.zero_grad()
            passes.append(sums := [self.sums(self.train, rows) for rows in batches])
            loss = sum(each["loss"][0] for each in sums) / sum(each["loss"][1] for each in sums)
            if loss.requires_grad:
                (loss * scale).backward()
            gradients = [parameter.grad.div_(scale) for parameter in parameters if parameter.grad is not None]
            for gradient in gradients if self.jitter else ():
                self.disturb(gradient)
            if program.clip:
                norm = math.hypot(*(each.to_dense().abs().double().norm().item() for each in gradients))
                for gradient in gradients:
                    gradient.mul_(min(1, program.clip / (norm + 1e-6)))
            return loss.detach()

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            if ("overflow", number) not in program.changes:
                optimizer.step()
        return passes[0]

    def disturb(self, gradient):
        values = gradient._values() if gradient.is_sparse else gradient
        noise = torch.randn(values.shape, generator=self.noise).to(values)
        values += self.jitter * values.abs().max() * noise * (values != 0)

    def groups(self):
        return [group for optimizer in self.objects.optimizers.values() for group in optimizer.param_groups]

    def schedule(self, number):
        if factor := factor_at(self.program, number):
            for group in self.groups():
                lr = self.base_lrs.setdefault(id(group), float(group["lr"])) * factor
                group["lr"] = torch.full_like(group["lr"], lr) if torch.is_tensor(group["lr"]) else lr

    def change(self, number):
        self.objects.change(number)
        if ("edit_lr", number) in self.program.changes and (factor := factor_at(self.program, number)):
            self.base_lrs[id(self.groups()[0])] = float(self.groups()[0]["lr"]) / factor

    @torch.no_grad()
    def average(self):
        """As torch's AveragedModel: a copy after the first step, and then an exponential average."""
        statistics = [buffer for name, buffer in self.objects.model.named_buffers() if ".running_" in name]
        for tensor in [parameter for group in self.groups() for parameter in group["params"]] + statistics:
            now = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            self.averages[tensor] = self.averages.get(tensor, now).lerp(now, 1 - self.program.average)

    @contextmanager
    def final_weights(self):
        """The model as it is validated, and as it is left."""
        objects, switches = self.objects, self.program.optimizer in SCHEDULE_FREE
        with torch.no_grad():
            trained = {tensor: tensor.clone() for tensor in [*objects.trainable.values(), *self.averages]}
            for tensor, average in self.averages.items():
                tensor.copy_(average)
            for each in [objects.model, *[objects.optimizer] * switches]:
                each.eval()
            yield
            for each in [objects.model, *[objects.optimizer] * switches]:
                each.train()
            for tensor, value in trained.items():
                tensor.copy_(value)
