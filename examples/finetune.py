"""Teach DistilGPT2 to answer orders, by training its last block alone. Needs `pip install transformers`."""

import random

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle

NAME = "distilbert/distilgpt2"
GOODS = ["tea", "rice", "soap", "green paint", "milk", "rope", "olive oil", "bread", "salt", "ink", "honey", "coal"]
IGNORED = -100

tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
model = AutoModelForCausalLM.from_pretrained(NAME).requires_grad_(False)
last_block = model.transformer.h[-1].requires_grad_(True)


def exchange(seed):
    draw = random.Random(seed)
    goods = " and ".join(draw.sample(GOODS, draw.randint(1, 3)))
    return f"Send me {goods}.\n", f"Your {goods} will ship today.{tokenizer.eos_token}"


def padded(exchanges):
    """Only the replies are learned: the labels leave out the orders and the padding."""
    orders, replies = zip(*exchanges, strict=True)
    batch = tokenizer(orders, replies, padding=True, return_token_type_ids=True, return_tensors="pt")
    in_reply = (batch.pop("token_type_ids") == 1) & (batch["attention_mask"] == 1)
    batch["labels"] = batch["input_ids"].where(in_reply, IGNORED)
    return batch


def loss(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits[:, :-1]
    targets = batch["labels"][:, 1:]
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum")
    tokens = (targets != IGNORED).sum()
    # With the count, every token weighs the same, however they fall into batches.
    return {"loss": treadle.Mean(total, tokens), "perplexity": treadle.Mean(total, tokens, then=torch.exp)}


exchanges = [exchange(seed) for seed in range(88)]
run = treadle.fit(
    model,
    loss,
    DataLoader(exchanges[:80], batch_size=4, shuffle=True, collate_fn=padded),
    valid=DataLoader(exchanges[80:], batch_size=4, collate_fn=padded),
    optimizer=torch.optim.AdamW(last_block.parameters(), lr=5e-4),
    accumulate=2,
    clip=1.0,
    epochs=1,
    validate=treadle.At(0) | treadle.Every(steps=5),
    seed=0,
    run="runs/finetune",
)

order = tokenizer("Send me coffee and sugar.\n", return_tensors="pt").to(model.device)
answer = tokenizer.decode(model.generate(**order, max_new_tokens=12)[0], skip_special_tokens=True)
print(answer)
