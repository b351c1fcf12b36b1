"""Tiny Transformers models made from configs, padded batches for them, and the loop that a user would write."""

import torch
import transformers as hf
from harness import assert_identical, interrupted, train
from torch.testing import assert_close

import treadle

ROWS, LENGTH, VOCABULARY, IGNORED = 22, 8, 20, -100
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {
    "max_position_embeddings": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}


def gpt2(dropout):
    return hf.GPT2LMHeadModel(hf.GPT2Config(resid_pdrop=dropout, embd_pdrop=dropout, attn_pdrop=dropout, **SIZES))


def llama(dropout):
    return hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=16, attention_dropout=dropout, **SIZES))


def mixtral(dropout, **more):
    experts = {"intermediate_size": 16, "num_key_value_heads": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
    return hf.MixtralForCausalLM(hf.MixtralConfig(attention_dropout=dropout, **SIZES, **experts, **more))


def bert(kind, **more):
    def build(dropout):
        dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        return kind(hf.BertConfig(intermediate_size=16, **SIZES, **dropouts, **more))

    return build


def t5(dropout):
    sizes = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(dropout_rate=dropout, decoder_start_token_id=0, **sizes))


def texts(labels, rows=ROWS):
    """Rows of 2 to 8 tokens, padded on the right, with the labels of a task."""
    generator = torch.Generator().manual_seed(rows)
    positions = torch.arange(LENGTH)
    real = positions < torch.randint(2, LENGTH + 1, (rows, 1), generator=generator)
    tokens = torch.randint(2, VOCABULARY, (rows, LENGTH), generator=generator) * real
    chosen = real & ((torch.rand(rows, LENGTH, generator=generator) < 0.4) | (positions == 1))
    targets = {
        "next": {"labels": tokens.masked_fill(~real, IGNORED)},
        "masked": {"labels": tokens.masked_fill(~chosen, IGNORED)},
        "translation": {"labels": tokens.masked_fill(~real, IGNORED).flip(0)[:, :6].contiguous()},
        "tags": {"labels": (tokens % 3).masked_fill(~real, IGNORED)},
        "class": {"labels": tokens[:, 0] % 3},
        "number": {"labels": tokens[:, 0] / VOCABULARY},
        "span": {"start_positions": tokens[:, 0] % 2, "end_positions": real.sum(1) - 1},
    }
    return {"input_ids": tokens, "attention_mask": real.long()} | targets[labels]


def own_loss(model, batch):
    return model(**batch).loss


def seeded(build, dropout=0.0):
    torch.manual_seed(0)
    return build(dropout)


def sgd(parameters):
    return torch.optim.SGD([each for each in parameters if each.requires_grad], 0.05, momentum=0.9)


def hand_loop(model, data, valid, batch_size, make_optimizer=sgd):
    """Two epochs. Returns each step's loss, and the loss on all of `valid` at once after each epoch."""
    optimizer, losses, scores = make_optimizer(model.parameters()), [], []
    for _ in range(2):
        model.train()
        for rows in torch.arange(ROWS).split(batch_size):
            optimizer.zero_grad()
            loss = own_loss(model, {name: column[rows] for name, column in data.items()})
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
        with torch.no_grad():
            scores.append(own_loss(model.eval(), valid).item())
    return losses, scores


def column(run, name):
    return [row[name] for row in run.history if name in row]


def assert_trains_as_by_hand(build, labels, rounding=2e-5, **keywords):
    """However a step's 12 rows are cut, it is the hand loop's step on all of them at once."""
    data, valid, model, twin = texts(labels), texts(labels, 17), seeded(build), seeded(build)
    losses, scores = hand_loop(twin, data, valid, 12)
    keywords = {"batch_size": 12 // keywords.get("accumulate", 1), "clip": 1.0, "shuffle": False, "log": 1} | keywords
    run = train(False, data, model=model, make_optimizer=sgd, loss=own_loss, valid=valid, epochs=2, **keywords)[2]
    assert_close(column(run, "train/loss"), losses, rtol=rounding, atol=0)
    assert_close(column(run, "valid/loss"), scores, rtol=rounding, atol=0)
    assert_close(model.state_dict(), twin.state_dict(), rtol=rounding, atol=rounding / 4)


def assert_evaluates_as_one_batch(build, labels):
    model, data = seeded(build, dropout=0.3), texts(labels)
    scores = [treadle.evaluate(model, own_loss, data, batch_size=size)["loss"] for size in (1, 3, 8, ROWS)]
    assert_close(scores, [own_loss(model.eval(), data).item()] * 4, rtol=1e-5, atol=0)


def assert_resumes(build, labels, **keywords):
    """With dropout, shuffling and AdamW, through a signal and a crash. Returns the model and the run."""
    keywords = {"loss": own_loss, "valid": texts(labels, 9), "batch_size": 4, "accumulate": 2, "steps": 6} | keywords

    def start(run, hook=()):
        return train(run, texts(labels), model=seeded(build, dropout=0.2), hooks=hook, **keywords)

    resumed = interrupted(lambda hook: start("run", hook), [2, -5])
    assert_identical(resumed, start(False))
    return resumed[0], resumed[2]


def modes_in_training(model, watched, loss=own_loss, labels="next", **keywords):
    """For each watched module, whether it was in train mode at a step. Afterwards, all modes are as they were."""
    before, seen = [module.training for module in model.modules()], []

    def look(step):
        seen.append([module.training for module in watched])

    keywords |= {"valid": texts(labels, 9), "validate": 1, "steps": 2, "hooks": look}
    train(False, texts(labels), model=model, make_optimizer=sgd, loss=loss, **keywords)
    assert [module.training for module in model.modules()] == before
    assert seen[0] == seen[1]
    return seen[0]


def loaded(build):
    """As `from_pretrained` leaves it."""
    model = seeded(build, dropout=0.2)
    model.save_pretrained("pretrained")
    return type(model).from_pretrained("pretrained")
