"""The jobs of `small_jobs` in hand-written JAX, with a call of `lax.scan` for each epoch's whole batches or a step."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.costs.small_jobs import HEADS, VISCOSITY
from bench.matrix.jax_peer import ADAMW, Weights, cross_entropy, linear


def tabular(w: Weights, statistics: Weights, key: Any, x: Any, y: Any) -> tuple[Any, Weights]:
    statistics = dict(statistics)
    for first, own in zip((0, 4), jax.random.split(key), strict=True):
        x, norm = linear(w, str(first), x), str(first + 1)
        for name, value in {"mean": x.mean(0), "var": x.var(0, ddof=1)}.items():
            statistics[f"{norm}.running_{name}"] = 0.9 * statistics[f"{norm}.running_{name}"] + 0.1 * value
        x = jax.nn.relu(jax.nn.standardize(x, 0) * w[f"{norm}.weight"] + w[f"{norm}.bias"])
        x = x * jax.random.bernoulli(own, 0.9, x.shape) / 0.9
    return cross_entropy(linear(w, "8", x), y), statistics


def physics(w: Weights, statistics: Weights, key: Any, points: Any) -> tuple[Any, Weights]:
    def u(x: Any, t: Any) -> Any:
        h = jnp.stack([x, t], 1)
        for name in "024":
            h = jnp.tanh(linear(w, name, h))
        return t * (1 - x * x) * linear(w, "6", h)[:, 0] - jnp.sin(jnp.pi * x)

    def slope(function: Any, at: Any) -> Any:
        """Forward mode, which is JAX's quickest for two inputs."""
        return jax.jvp(function, (at,), (jnp.ones_like(at),))

    x, t = points.T
    (value, u_x), (_, u_xx) = slope(partial(slope, lambda x: u(x, t)), x)
    return jnp.square(slope(partial(u, x), t)[1] + value * u_x - VISCOSITY * u_xx).mean(), statistics


def transformer(w: Weights, statistics: Weights, key: Any, x: Any, y: Any) -> tuple[Any, Weights]:
    h = w["letters.weight"][x] + w["places"]
    for layer in ("layers.layers.0.", "layers.layers.1."):
        own = {name.removeprefix(layer).replace("proj_", "proj."): value for name, value in w.items()}
        normed = jax.nn.standardize(h) * own["norm1.weight"] + own["norm1.bias"]
        heads = linear(own, "self_attn.in_proj", normed).reshape(*x.shape, 3, HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        h += linear(own, "self_attn.out_proj", attended.reshape(h.shape))
        normed = jax.nn.standardize(h) * own["norm2.weight"] + own["norm2.bias"]
        h += linear(own, "linear2", jax.nn.relu(linear(own, "linear1", normed)))
    return cross_entropy(linear(w, "head", h), y), statistics


def train(name: str, model: Any, data: Any, size: int, steps: int, scans: bool) -> float:
    """Gives the last step's loss."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    loss = {"tabular": tabular, "physics": physics, "transformer": transformer}[name]
    as_is = ("letters", "places")
    w = {k: jnp.array((v if k.startswith(as_is) else v.t()).detach().numpy()) for k, v in model.named_parameters()}
    statistics = {k: jnp.array(v.numpy()) for k, v in model.named_buffers() if "running" in k}
    data = [part.numpy().astype(np.float32 if part.is_floating_point() else np.int32) for part in data]

    def step(state: Any, batch: Any) -> Any:
        w, moments, statistics, key = state
        key, own = jax.random.split(key) if name == "tabular" else (key, None)
        (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(w, statistics, own, *batch)
        updates, moments = ADAMW.update(gradients, moments, w)
        return (optax.apply_updates(w, updates), moments, statistics, key), value

    one, many = (jax.jit(each, donate_argnums=0) for each in (step, partial(jax.lax.scan, step)))
    state, order, whole = (
        (w, ADAMW.init(w), statistics, jax.random.key(0)),
        np.random.default_rng(0),
        len(data[0]) // size,
    )
    while steps:
        rows = order.permutation(len(data[0]))
        shuffled, first = [part[rows] for part in data], 0
        if scans and steps >= whole:
            state, values = many(
                state, [part[: whole * size].reshape(whole, size, *part.shape[1:]) for part in shuffled]
            )
            first, steps, value = whole * size, steps - whole, values[-1]
        for start in range(first, len(rows), size)[:steps]:
            (state, value), steps = one(state, [part[start : start + size] for part in shuffled]), steps - 1
    return float(value)
