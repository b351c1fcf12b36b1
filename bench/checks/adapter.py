"""The size of a LoRA run on DistilGPT2, and that a killed one resumes bit for bit: python -m bench.checks.adapter"""

import multiprocessing
import os
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import peft
import torch
from transformers import AutoModelForCausalLM

import treadle


def train(folder, killed_at=None):
    """Rank 8 with AdamW. Three checkpoints stay: the last two, and an early one as the best."""
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), config)
    tokens = torch.randint(50000, (12, 8))
    run = treadle.fit(
        model,
        lambda model, batch: model(batch, labels=batch),
        tokens,
        valid=tokens[:2],
        optimizer=torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3),
        batch_size=2,
        steps=8,
        validate=2,
        best="max:valid/loss",
        seed=0,
        run=folder,
        hooks=lambda step: step.number == killed_at and os.kill(os.getpid(), signal.SIGKILL),
        quiet=True,
    )
    return model.cpu().eval(), run, tokens


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("spawn").Process(target=train, args=(Path(scratch, "killed"), 6))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        resumed, (model, run, tokens) = train(Path(scratch, "killed"))[1], train(Path(scratch, "whole"))
        torch.testing.assert_close(resumed.weights(), dict(model.state_dict()), rtol=0, atol=0)
        loaded = peft.AutoPeftModelForCausalLM.from_pretrained(resumed.checkpoint())
        torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits, rtol=0, atol=0)
        size = sum(file.stat().st_size for file in run.path.rglob("*") if file.is_file())
        print(f"{size / 1e6:.1f} MB with {len(run.checkpoints)} checkpoints. The killed run ended with the same bits.")
