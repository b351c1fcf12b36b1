"""The same trials on Treadle and its peers, on their defaults with checkpoints on: `python -m bench.checks.promises`.

A trainer takes a folder, saves every 5 steps, continues from the folder if it can, and calls `after(step)`.
"""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import accelerate
import ignite.engine
import ignite.handlers
import lightning
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import treadle
from bench.checks.kills import Augmented, noisy_net
from bench.timing import show

STEPS, SAVE, SIZE = 24, 5, 16


@dataclass
class Trial:
    folder: Path
    after: Callable[[int], Any] = lambda step: None
    validate: int = 12
    poisoned: bool = False

    def loader(self, rows: int = 192, shuffle: bool = True) -> DataLoader:
        data = Augmented(rows)
        data.x[0] = torch.nan if self.poisoned else data.x[0]
        return DataLoader(data, SIZE, shuffle=shuffle)


def with_treadle(trial: Trial, model: nn.Module) -> None:
    treadle.fit(
        model,
        lambda model, batch: cross_entropy(model(batch[0]), batch[1]),
        trial.loader(),
        valid=trial.loader(32, False),
        optimizer=torch.optim.AdamW(model.parameters()),
        steps=STEPS,
        save=SAVE,
        validate=trial.validate,
        hooks=lambda step: trial.after(step.number),
        run=trial.folder,
    )


def with_lightning(trial: Trial, model: nn.Module) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> torch.Tensor:
            return cross_entropy(self.model(batch[0]), batch[1])

        validation_step = training_step

        def on_train_batch_end(self, *_: Any) -> None:
            trial.after(self.global_step)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(trial.folder, every_n_train_steps=SAVE)
    trainer = lightning.Trainer(
        max_steps=STEPS, val_check_interval=trial.validate, callbacks=[saver], default_root_dir=trial.folder
    )
    newest = max(trial.folder.glob("*.ckpt"), key=os.path.getmtime, default=None)
    trainer.fit(Module(), trial.loader(), trial.loader(32, False), ckpt_path=newest)


def with_ignite(trial: Trial, model: nn.Module) -> None:
    optimizer, each_step = torch.optim.AdamW(model.parameters()), ignite.engine.Events.ITERATION_COMPLETED
    trainer = ignite.engine.create_supervised_trainer(model, optimizer, cross_entropy)
    evaluator = ignite.engine.create_supervised_evaluator(model)
    state = {"model": model, "optimizer": optimizer, "trainer": trainer}
    trainer.add_event_handler(each_step(every=trial.validate), lambda: evaluator.run(trial.loader(32, False)))
    if newest := max(trial.folder.glob("*.pt"), key=os.path.getmtime, default=None):
        ignite.handlers.Checkpoint.load_objects(state, newest)
    disk = ignite.handlers.DiskSaver(trial.folder, require_empty=False)
    saver = ignite.handlers.Checkpoint(state, disk, global_step_transform=lambda *_: trainer.state.iteration)
    trainer.add_event_handler(each_step(every=SAVE), saver)
    trainer.add_event_handler(each_step, lambda: trial.after(trainer.state.iteration))
    trainer.run(trial.loader(), max_epochs=2)


def with_accelerate(trial: Trial, model: nn.Module) -> None:
    accelerator = accelerate.Accelerator()
    parts = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), trial.loader(), trial.loader(32, False))
    model, optimizer, batches, valid = parts
    if step := max((int(path.name) for path in trial.folder.glob("[0-9]*")), default=0):
        accelerator.load_state(trial.folder / str(step))
    while step < STEPS:
        for x, y in accelerator.skip_first_batches(batches, step % len(batches)):
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model.train()(x), y))
            optimizer.step()
            step += 1
            if step % trial.validate == 0:
                with torch.no_grad():
                    [model.eval()(x) for x, _ in valid]
            if step % SAVE == 0:
                accelerator.save_state(trial.folder / str(step))
            trial.after(step)


def with_transformers(trial: Trial, model: nn.Module) -> None:
    class Scored(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor, labels: torch.Tensor) -> Any:
            return {"loss": cross_entropy(self.model(x), labels)}

    class After(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            trial.after(state.global_step)

    def collate(rows: list[Any]) -> dict[str, torch.Tensor]:
        return dict(zip(("x", "labels"), torch.utils.data.default_collate(rows), strict=True))

    limits = {"max_steps": STEPS, "save_steps": SAVE, "eval_strategy": "steps", "eval_steps": trial.validate}
    arguments = transformers.TrainingArguments(str(trial.folder), per_device_train_batch_size=SIZE, **limits)
    data = {"train_dataset": trial.loader().dataset, "eval_dataset": trial.loader(32).dataset}
    trainer = transformers.Trainer(Scored(), arguments, data_collator=collate, callbacks=[After()], **data)
    trainer.train(resume_from_checkpoint=any(trial.folder.glob("checkpoint-*")))


Trainer = Callable[[Trial, nn.Module], None]


def start(trainer: Trainer, trial: Trial) -> Any:
    def work() -> None:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        logging.disable()
        lightning.seed_everything(0)
        trainer(trial, model := noisy_net())
        trial.folder.with_suffix(".weights").write_text(repr([p.tolist() for p in model.parameters()]))

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def weights(trainer: Trainer, trial: Trial) -> str | None:
    """The final weights, or None if the run did not end well."""
    process = start(trainer, trial)
    process.join()
    final = trial.folder.with_suffix(".weights")
    return final.read_text() if final.exists() and not process.exitcode else None


def signal_at(number: int, kind: int) -> Callable[[int], Any]:
    return lambda step: step == number and (time.sleep(0.3), os.kill(os.getpid(), kind))


def resumes_exactly(trainer: Trainer, top: Path) -> bool:
    weights(trainer, Trial(top / "killed", signal_at(17, signal.SIGKILL)))
    return weights(trainer, Trial(top / "killed")) == weights(trainer, Trial(top / "straight"))


def saves_on_sigterm(trainer: Trainer, top: Path) -> bool:
    weights(trainer, Trial(top / "run", signal_at(8, signal.SIGTERM)))
    weights(trainer, Trial(top / "run", lambda step: (top / f"trained {step}").touch()))
    return not (top / "trained 8").exists() and (top / f"trained {STEPS}").exists()


def stops_on_nan(trainer: Trainer, top: Path) -> bool:
    return weights(trainer, Trial(top / "run", poisoned=True)) is None


def refuses_second_writer(trainer: Trainer, top: Path) -> bool:
    first = start(trainer, Trial(top / "run", lambda step: step == 7 and ((top / "waiting").touch(), time.sleep(600))))
    while not (top / "waiting").exists():
        time.sleep(0.01)
    refused = weights(trainer, Trial(top / "run")) is None
    first.kill()
    first.join()
    return refused


def validation_is_harmless(trainer: Trainer, top: Path) -> bool:
    return weights(trainer, Trial(top / "rarely")) == weights(trainer, Trial(top / "often", validate=3))


def survives_kill_in_save(trainer: Trainer, top: Path) -> bool:
    def die(*_: Any, **__: Any) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def arm(step: int) -> None:
        if step == 8:
            time.sleep(0.3)
            torch.save = die  # every trainer calls it for the optimizer's state

    weights(trainer, Trial(top / "run", arm))
    return weights(trainer, Trial(top / "run")) is not None


TRAINERS = {
    "Treadle": with_treadle,
    f"Lightning {lightning.__version__}": with_lightning,
    f"Ignite {ignite.__version__}": with_ignite,
    f"Accelerate {accelerate.__version__}": with_accelerate,
    f"Transformers {transformers.__version__}": with_transformers,
}
TRIALS = {
    "Resumes mid-epoch bit for bit, with augmentation": resumes_exactly,
    "Saves on SIGTERM": saves_on_sigterm,
    "Stops on NaN": stops_on_nan,
    "Refuses a second writer": refuses_second_writer,
    "Validating more often leaves the weights alone": validation_is_harmless,
    "Resumes after a kill inside a save": survives_kill_in_save,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.Trainer, torch.optim.AdamW(noisy_net().parameters())
    rows = {title: [title] for title in TRIALS}
    for name, trainer in TRAINERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            if weights(trainer, Trial(Path(scratch, "undisturbed"))) is None:
                raise SystemExit(f"{name} fails even when it is left alone")
            for title, holds in TRIALS.items():
                rows[title].append("yes" if holds(trainer, Path(tempfile.mkdtemp(dir=scratch))) else "no")
    show("On default settings", ["", *TRAINERS], rows.values())
