"""Sort customers' messages with MiniLM, and keep the best macro F1. Needs `pip install transformers datasets`."""

import random

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import treadle

NAME = "sentence-transformers/all-MiniLM-L6-v2"
GOODS = ["tea", "rice", "soap", "green paint", "milk", "rope", "olive oil", "bread", "salt", "ink", "honey", "coal"]
OPENINGS = ["", "Hello. ", "I have been a customer of yours for many years, and I am sorry to have to write to you. "]
INTENTS = {
    "delivery": ["Where is my {}?", "The {} has not come yet.", "When will the {} arrive?", "My {} is late."],
    "refund": ["I want my money back for the {}.", "Please refund the {}.", "Repay what I paid for the {}."],
    "damage": ["The {} came broken.", "My {} was spoiled.", "The box of {} was crushed."],
}

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME, id2label=dict(enumerate(INTENTS)))


def messages(count, goods):
    draw = random.Random(0)
    labels = draw.choices(range(len(INTENTS)), weights=[4, 2, 1], k=count)
    forms = list(INTENTS.values())
    texts = [draw.choice(OPENINGS) + draw.choice(forms[label]).format(draw.choice(goods)) for label in labels]
    return Dataset.from_dict({**tokenizer(texts), "labels": labels})


def macro_f1(confusion):
    return (2 * confusion.diag() / (confusion.sum(0) + confusion.sum(1))).nanmean()


def score(batch):
    """F1 is no mean over batches, so the counts are summed, and it is worked out from their sum."""
    output, classes = treadle.hf.forward(model, batch), torch.eye(len(INTENTS), device=model.device)
    confusion = classes[batch["labels"]].T @ classes[output.logits.argmax(1)]
    return {"loss": output.loss, "f1": treadle.Sum(confusion, then=macro_f1)}


valid = messages(50, GOODS[8:])
run = treadle.fit(
    model,
    treadle.hf.loss,
    messages(320, GOODS[:8]),
    valid=valid,
    score=score,
    collate=DataCollatorWithPadding(tokenizer),
    optimizer=torch.optim.AdamW(model.parameters(), lr=1e-4),
    batch_size=16,
    clip=1.0,
    epochs=1,
    validate=treadle.At(0) | treadle.Every(steps=10),
    best="max:valid/f1",
    seed=0,
    run="runs/text_classification",
)

best = AutoModelForSequenceClassification.from_pretrained(run.checkpoint("best"))
message = tokenizer("Has the coffee been sent yet?", return_tensors="pt")
intent = best.config.id2label[best(**message).logits.argmax().item()]
print(intent)
