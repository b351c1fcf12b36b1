"""Banking77's test accuracy, and the time to train, with Treadle and Trainer: python -m bench.hf.banking FOLDER."""

import argparse
import logging
import math
import tempfile
import time

import torch
import transformers as tf

import treadle
from bench.hf.jobs import banking
from bench.timing import show

BATCH_SIZE, WARMUP = 32, 0.1


def with_treadle(model, optimizer, samples, collator, epochs):
    settings = {"epochs": epochs, "schedule": treadle.Linear(WARMUP), "clip": 1.0, "seed": 0}
    settings |= {"precision": "bf16", "device": "cpu", "run": False, "quiet": True}
    loader = torch.utils.data.DataLoader(samples, BATCH_SIZE, shuffle=True, collate_fn=collator)
    treadle.fit(model, treadle.hf.loss, loader, optimizer=optimizer, **settings)


def with_trainer(model, optimizer, samples, collator, epochs):
    warmup = round(WARMUP * epochs * math.ceil(len(samples) / BATCH_SIZE))
    settings = {
        "per_device_train_batch_size": BATCH_SIZE,
        "num_train_epochs": epochs,
        "warmup_steps": warmup,
        "seed": 0,
    }
    settings |= {"bf16": True, "use_cpu": True, "report_to": "none", "save_strategy": "no", "logging_strategy": "no"}
    arguments = tf.TrainingArguments(tempfile.gettempdir(), disable_tqdm=True, **settings)
    tf.Trainer(model, arguments, collator, samples, optimizers=(optimizer, None)).train()


@torch.no_grad()
def accuracy(model, samples, collator):
    """By a plain loop, in float32."""
    ordered, right = sorted(samples, key=lambda sample: len(sample["input_ids"])), 0
    for batch in torch.utils.data.DataLoader(ordered, 128, collate_fn=collator):
        right += (model.eval()(**batch).logits.argmax(1) == batch["labels"]).sum().item()
    return right / len(samples)


def main():
    trainers = {"Treadle": with_treadle, "Trainer": with_trainer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds banking77/train.csv and test.csv")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=2e-4, help="the new head's is 20 times this")
    parser.add_argument("--trainers", nargs="+", choices=trainers, default=list(trainers))
    parser.add_argument("--smoke", action="store_true", help="a hundredth of the data")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    tokenizer = tf.AutoTokenizer.from_pretrained(options.model)
    train, test = (
        banking(options.folder, tokenizer, part)[:: 100 if options.smoke else 1] for part in ("train", "test")
    )
    collator, rows = tf.DataCollatorWithPadding(tokenizer), []
    for name in options.trainers:
        torch.manual_seed(0)
        model = tf.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=77).train()
        body = set(model.base_model.parameters())
        head = {"params": [each for each in model.parameters() if each not in body], "lr": 20 * options.lr}
        optimizer = torch.optim.AdamW([{"params": model.base_model.parameters()}, head], options.lr, fused=True)
        began = time.perf_counter()
        trainers[name](model, optimizer, train, collator, options.epochs)
        seconds = time.perf_counter() - began
        rows.append([name, f"{accuracy(model, test, collator):.2%}", round(seconds)])
        title = f"{options.model} on Banking77: {options.epochs} epochs, batches of {BATCH_SIZE}, bf16, one seed"
        show(title, ["Trainer", "Test accuracy", "Seconds to train"], rows)


if __name__ == "__main__":
    main()
