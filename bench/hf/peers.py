"""Each trainer on samples in a given order: bf16 autocast, fused AdamW, gradients clipped to 1, and no files."""

import tempfile
from functools import partial

import datasets
import lightning
import torch
import transformers as tf
import trl
from torch.utils.data import DataLoader
from transformers import Trainer
from trl import SFTTrainer

import treadle
import treadle.hf

RATE = 5e-5
QUIET = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}


def adamw(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=RATE, fused=True)


def with_treadle(job, model, tokenizer, samples, after_step):
    loader = DataLoader(samples, job.batch_size, collate_fn=job.collator(tokenizer))
    settings = {"precision": "bf16", "clip": 1.0, "epochs": 1, "device": "cpu", "run": False, "quiet": True}
    treadle.fit(model, treadle.hf.loss, loader, optimizer=adamw(model), hooks=lambda _: after_step(), **settings)


def trainer_keywords(job, model, after_step, arguments, **settings):
    class Callback(tf.TrainerCallback):
        def on_step_end(self, *_, **__):
            after_step()

    settings |= {"per_device_train_batch_size": job.batch_size, "train_sampling_strategy": "sequential"}
    settings |= {"output_dir": tempfile.gettempdir(), "num_train_epochs": 1, "use_cpu": True, "bf16": True}
    return {"args": arguments(**settings, **QUIET), "optimizers": (adamw(model), None), "callbacks": [Callback()]}


def with_trainer(job, model, tokenizer, samples, after_step, flatten=False):
    collator = tf.DataCollatorWithFlattening() if flatten else job.collator(tokenizer)
    keywords = trainer_keywords(job, model, after_step, tf.TrainingArguments)
    Trainer(model, train_dataset=samples, data_collator=collator, **keywords).train()


def with_sft(job, model, tokenizer, samples, after_step, **settings):
    keywords = trainer_keywords(job, model, after_step, trl.SFTConfig, **settings)
    SFTTrainer(model, train_dataset=datasets.Dataset.from_list(samples), processing_class=tokenizer, **keywords).train()


def with_lightning(job, model, tokenizer, samples, after_step):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return adamw(model)

        def configure_gradient_clipping(self, *_, **__):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        def on_train_batch_end(self, *_):
            after_step()

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", precision="bf16-mixed", max_epochs=1, **quiet)
    trainer.fit(Module(), DataLoader(samples, job.batch_size, collate_fn=job.collator(tokenizer)))


def contenders(job):
    """By name. Those with "grouped" in it get the batches that are grouped by length."""
    found = {"Treadle": with_treadle, "Trainer": with_trainer, "Trainer, grouped": with_trainer}
    found |= {"Lightning": with_lightning, "Lightning, grouped": with_lightning}
    if job.is_causal:  # in the others, flattened samples would see each other
        found["Trainer, flattened"] = partial(with_trainer, flatten=True)
        found["SFTTrainer"] = with_sft
        found["SFTTrainer, grouped, no checkpointing"] = partial(with_sft, gradient_checkpointing=False)
    return found
