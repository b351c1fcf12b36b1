"""Teach DistilGPT2 to follow instructions, with LoRA. Needs `pip install transformers peft datasets`."""

import random

import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import treadle

NAME = "distilbert/distilgpt2"
GOODS = ["tea", "rice", "soap", "green paint", "milk", "rope", "olive oil", "bread", "salt", "ink", "honey", "coal"]
TASKS = {"Order": "Your {} will ship today.", "Cancel": "No {} will be sent."}

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
adapter = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), adapter)


def instruction(seed):
    """Only the reply has labels, so only there are logits made."""
    draw = random.Random(seed)
    task, goods = draw.choice(list(TASKS)), " and ".join(draw.sample(GOODS, draw.randint(1, 3)))
    prompt = tokenizer.encode(f"{task} {goods}.\n")
    reply = tokenizer.encode(TASKS[task].format(goods) + tokenizer.eos_token)
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


samples = [instruction(seed) for seed in range(168)]
run = treadle.fit(
    model,
    treadle.hf.loss,
    Dataset.from_list(samples[:160]),
    valid=Dataset.from_list(samples[160:]),
    collate=DataCollatorForSeq2Seq(tokenizer),  # it pads the labels too
    optimizer=torch.optim.AdamW(model.parameters(), lr=5e-3),
    schedule=treadle.Linear(warmup=2),
    batch_size=4,
    clip=1.0,
    steps=30,
    validate=treadle.At(0) | treadle.Every(steps=15),
    seed=0,
    run="runs/lora",
)

tuned = AutoPeftModelForCausalLM.from_pretrained(run.checkpoint("best"))
prompt = tokenizer("Cancel coffee and sugar.\n", return_tensors="pt")
answer = tokenizer.decode(tuned.generate(**prompt, max_new_tokens=12)[0], skip_special_tokens=True)
print(answer)
