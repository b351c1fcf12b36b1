"""The models and their data. The folder holds banking77/{train,test}.csv and gsm8k/train.jsonl."""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import torch
import transformers as tf

POOL = 50  # batches that Trainer sorts together when it groups by length


def banking(folder, tokenizer, part="train"):
    with (Path(folder) / "banking77" / f"{part}.csv").open(newline="", encoding="utf-8") as file:
        texts, intents = zip(*((row["text"], row["category"]) for row in csv.DictReader(file)), strict=True)
    names, rows = sorted(set(intents)), tokenizer(list(texts))["input_ids"]
    return [{"input_ids": ids, "labels": names.index(intent)} for ids, intent in zip(rows, intents, strict=True)]


def problems(folder):
    lines = (Path(folder) / "gsm8k" / "train.jsonl").read_text(encoding="utf-8").splitlines()
    return [(row["question"], row["answer"]) for row in map(json.loads, lines)]


def answers_after_questions(folder, tokenizer):
    samples = []
    for question, answer in problems(folder):
        prompt, reply = tokenizer.encode(question + "\n"), [*tokenizer.encode(answer), tokenizer.eos_token_id]
        samples.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    return samples


def questions_to_answers(folder, tokenizer):
    return [{"input_ids": tokenizer.encode(q), "labels": tokenizer.encode(a)} for q, a in problems(folder)]


def masked_questions(folder, tokenizer):
    draw, samples = random.Random(0), []
    for question, _ in problems(folder):
        ids = tokenizer.encode(question)
        labels = [-100] * len(ids)
        for place in draw.sample(range(1, len(ids) - 1), max(1, round(0.15 * len(ids)))):
            ids[place], labels[place] = tokenizer.mask_token_id, ids[place]
        samples.append({"input_ids": ids, "labels": labels})
    return samples


@dataclass(frozen=True)
class Job:
    title: str
    name: str
    kind: type
    read: Callable
    batch_size: int
    steps: int
    lora: bool = False

    @property
    def is_causal(self):
        return self.kind is tf.AutoModelForCausalLM

    @property
    def is_seq2seq(self):
        return self.kind is tf.AutoModelForSeq2SeqLM

    @property
    def is_classifier(self):
        return self.kind is tf.AutoModelForSequenceClassification

    def tokenizer(self):
        tokenizer = tf.AutoTokenizer.from_pretrained(self.name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer

    def collator(self, tokenizer):
        return (tf.DataCollatorWithPadding if self.is_classifier else tf.DataCollatorForSeq2Seq)(tokenizer)

    def model(self, smoke=False):
        """Weights that are trained are float32. LoRA's frozen base stays in bfloat16, as it is published."""
        torch.manual_seed(0)
        config = tf.AutoConfig.from_pretrained(self.name, **{"num_labels": 77} if self.is_classifier else {})
        if smoke:
            config.num_hidden_layers = config.num_decoder_layers = 1
        model = self.kind.from_pretrained(self.name, config=config, dtype="bfloat16" if self.lora else "float32")
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # off the mapped file, so that all its memory is counted now
        if self.lora:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8))
        return model.train()

    def orders(self, samples, steps):
        """A batch to warm up on, and then `steps` shuffled ones; and the same with batches grouped by length.

        Trainer sorts 50 batches at a time, and sorting fewer would leave it more padding. So both orders are made of
        the same 50 batches' samples, and from each are taken those batches whose sizes are together most typical.
        """
        draw, size = random.Random(0), self.batch_size
        pool = draw.sample(samples, (POOL + 1) * size)
        first, pool = pool[:size], pool[size:]
        orders = []
        for order in pool, sorted(pool, key=lambda sample: -len(sample["input_ids"])):
            batches = [order[start : start + size] for start in range(0, len(order), size)]
            sizes = np.array([self.positions(batch) for batch in batches])
            choices = np.array([draw.sample(range(POOL), steps) for _ in range(2000)])
            chosen = choices[abs(sizes[choices].mean(1) / sizes.mean(0) - 1).sum(1).argmin()]
            orders.append(first + [sample for index in chosen for sample in batches[index]])
        return orders

    def positions(self, samples):
        """The real tokens, and all positions once the batches are padded."""
        real = padded = 0
        for start in range(0, len(samples), self.batch_size):
            for key in ["input_ids", "labels"][: 1 + self.is_seq2seq]:
                lengths = [len(sample[key]) for sample in samples[start : start + self.batch_size]]
                real, padded = real + sum(lengths), padded + max(lengths) * len(lengths)
        return real, padded


CLASSIFIER, CAUSAL = tf.AutoModelForSequenceClassification, tf.AutoModelForCausalLM
JOBS = {
    "distilbert": Job("DistilBERT on Banking77", "distilbert/distilbert-base-uncased", CLASSIFIER, banking, 32, 8),
    "distilgpt2": Job("DistilGPT2 on GSM8K", "distilbert/distilgpt2", CAUSAL, answers_after_questions, 8, 3),
    "lora": Job(
        "LoRA on SmolLM2-135M, GSM8K", "HuggingFaceTB/SmolLM2-135M", CAUSAL, answers_after_questions, 8, 2, True
    ),
    "t5": Job("T5-small on GSM8K", "google-t5/t5-small", tf.AutoModelForSeq2SeqLM, questions_to_answers, 8, 4),
    # Nothing was profiled or tuned on this one.
    "roberta": Job(
        "RoBERTa, masked GSM8K questions", "FacebookAI/roberta-base", tf.AutoModelForMaskedLM, masked_questions, 8, 4
    ),
}
