"""The small models of the speed matrix in hand-written JAX: a jitted call a step or a row, from the same weights."""

import json
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.matrix.job import Job, Shuffled

Weights = dict[str, Any]


def linear(w: Weights, name: str, x: Any) -> Any:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def two_layers(w: Weights, prefix: str, x: Any) -> Any:
    return linear(w, f"{prefix}2", jax.nn.relu(linear(w, f"{prefix}0", x)))


def cross_entropy(logits: Any, y: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def mlp(w: Weights, x: Any, y: Any) -> dict[str, Any]:
    logits = two_layers(w, "", x)
    return {"loss": cross_entropy(logits, y), "accuracy": (logits.argmax(1) == y).mean()}


def transformer(w: Weights, x: Any, y: Any) -> dict[str, Any]:
    def normed(name: str, h: Any) -> Any:
        return jax.nn.standardize(h) * w[f"blocks.0.{name}.weight"] + w[f"blocks.0.{name}.bias"]

    h = w["words.weight"][x] + w["places"]
    heads = linear(w, "blocks.0.split", normed("first", h)).reshape(*x.shape, 3, 2, -1)
    attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
    h += linear(w, "blocks.0.join", attended.reshape(h.shape))
    h += linear(w, "blocks.0.down", jax.nn.gelu(linear(w, "blocks.0.up", normed("second", h)), approximate=False))
    return {"loss": cross_entropy(linear(w, "head", h), y)}


def unet(w: Weights, x: Any, y: Any) -> dict[str, Any]:
    def convolved(name: str, h: Any) -> Any:
        layout = ("NHWC", "HWIO", "NHWC")
        out = jax.lax.conv_general_dilated(h, w[f"{name}.weight"], (1, 1), "SAME", dimension_numbers=layout)
        return out + w[f"{name}.bias"]

    skip = jax.nn.relu(convolved("down.0", x.transpose(0, 2, 3, 1)))
    rows, side, _, width = skip.shape
    low = jax.nn.relu(convolved("down.1", skip.reshape(rows, side // 2, 2, side // 2, 2, width).max((2, 4))))
    high = jax.nn.relu(convolved("up.0", jnp.concatenate([low.repeat(2, 1).repeat(2, 2), skip], -1)))
    return {"loss": jnp.square(convolved("head", high) - y.transpose(0, 2, 3, 1)).mean()}


def embedding(w: Weights, x: Any, y: Any) -> dict[str, Any]:
    return {"loss": jnp.square((w["users.weight"][x[:, 0]] * w["items.weight"][x[:, 1]]).sum(1) - y).mean()}


def gru(w: Weights, x: Any, y: Any) -> dict[str, Any]:
    def cell(h: Any, given: Any) -> tuple[Any, Any]:
        reset, keep, new = jnp.split(given, 3, 1)
        own_reset, own_keep, own_new = jnp.split(h @ w["gru.weight_hh_l0"] + w["gru.bias_hh_l0"], 3, 1)
        keep = jax.nn.sigmoid(keep + own_keep)
        h = keep * h + (1 - keep) * jnp.tanh(new + jax.nn.sigmoid(reset + own_reset) * own_new)
        return h, h

    words = w["words.weight"][x.T]
    states = jax.lax.scan(cell, jnp.zeros_like(words[0]), words @ w["gru.weight_ih_l0"] + w["gru.bias_ih_l0"])[1]
    return {"loss": cross_entropy(linear(w, "head", states), y.T)}


def critic(w: Weights, noise: Any, real: Any) -> dict[str, Any]:
    on_fake, on_real = two_layers(w, "critic.", two_layers(w, "maker.", noise)), two_layers(w, "critic.", real)
    return {"loss": (jax.nn.softplus(on_fake) + jax.nn.softplus(-on_real)).mean()}


def maker(w: Weights, noise: Any, real: Any) -> dict[str, Any]:
    return {"loss": jax.nn.softplus(-two_layers(w, "critic.", two_layers(w, "maker.", noise))).mean()}


LOSSES = {f"{loss.__name__}-small": {"": loss} for loss in (mlp, transformer, unet, embedding, gru)}
LOSSES |= {"mnist-small": {"": mlp}, "gan-small": {"critic": critic, "maker": maker}}
ADAMW = optax.adamw(1e-3, weight_decay=1e-2)


def laid_out(name: str, weight: np.ndarray) -> Any:
    """With inputs first and outputs last, as JAX has them."""
    if weight.ndim == 4:
        return jnp.array(weight.transpose(2, 3, 1, 0))
    return jnp.array(weight if name.startswith(("words", "places", "users", "items")) else weight.T)


def own(w: Weights, name: str) -> Weights:
    return {key: value for key, value in w.items() if key.startswith(name)}


def train(job: Job, inline: bool, scans: bool) -> None:
    """By default JAX hands each call to another thread, which costs a tiny step as much as its work.

    With `scans`, one call takes all the steps of a row.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", not inline)
    jax.config.update("jax_platforms", job.device)
    losses = LOSSES[job.cell.workload]
    weights = {name: laid_out(name, value.cpu().numpy()) for name, value in job.start().state_dict().items()}
    x, y = (part.numpy().astype(np.float32 if part.is_floating_point() else np.int32) for part in job.data)

    def with_values(loss: Any, trained: Weights, w: Weights, *batch: Any) -> tuple[Any, Any]:
        values = loss(w | trained, *batch)
        return values["loss"], values

    def step(state: Any, *batch: Any) -> Any:
        (w, moments, sums), logged = state, []
        for name, loss in losses.items():
            gradients, values = jax.grad(partial(with_values, loss), has_aux=True)(own(w, name), w, *batch)
            updates, moments[name] = ADAMW.update(gradients, moments[name], own(w, name))
            w |= optax.apply_updates(own(w, name), updates)
            logged += values.values()
        return w, moments, sums + jnp.stack(logged)

    def scan(state: Any, *batches: Any) -> Any:
        return jax.lax.scan(lambda state, batch: (step(state, *batch), None), state, batches)[0]

    call, steps = jax.jit(scan if scans else step, donate_argnums=0), job.cell.log if scans else 1
    state = weights, {name: ADAMW.init(own(weights, name)) for name in losses}, jnp.zeros(2)
    probe = jax.jit(lambda w: sum(loss(w, x[: job.size], y[: job.size])["loss"] for loss in losses.values()))
    job.wait = lambda: jax.block_until_ready(state)  # type: ignore[method-assign]
    job.loss_now = lambda: float(probe(state[0]))  # type: ignore[method-assign]
    rows, number, before = Shuffled(len(x), job.size), 0, np.zeros(2)
    with open(job.folder / "history.jsonl", "a", buffering=1) as history:
        while True:
            order = rows.order().reshape(-1, *[steps] * scans, job.size)
            for batch in zip(x[order], y[order], strict=True):
                state, number = call(state, *batch), number + steps
                job.tick(steps)
                if number % job.cell.log == 0:
                    sums = np.array(state[2])
                    means, before = (sums - before) / job.cell.log, sums
                    history.write(json.dumps({"step": number, "means": means.tolist()}) + "\n")
