"""Seeds hashed from a position, so that no generator's state needs saving."""

import pickle
import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def derive(seed: int, *parts: int | str) -> int:
    """A 63-bit seed that depends on every part. Neighbouring seeds share nothing."""
    return int.from_bytes(blake2b(repr((seed, *parts)).encode(), digest_size=8).digest()) >> 1


def reseed(*position: int | str) -> None:
    """Seed the global generators of torch, NumPy and Python from a position."""
    for_torch, for_numpy, for_python = _seeds(position)
    seed_torch(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


def reseed_torch(*position: int | str) -> None:
    """As `reseed` for torch alone, in a fifth of the time."""
    seed_torch(_seeds(position)[0])


def others_drew(*position: int | str) -> bool:
    """Whether Python's or NumPy's generator has moved since `reseed(*position)`. This moves them all."""
    drawn = random.random(), np.random.random()
    reseed(*position)
    return drawn != (random.random(), np.random.random())


@lru_cache(1024)  # each validation asks for the same
def _seeds(position: tuple[int | str, ...]) -> tuple[int, ...]:
    """All three are Mersenne Twisters, so one seed for all would give them the same draws."""
    return struct.unpack("<QII", blake2b(repr(position).encode(), digest_size=16).digest())


def seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)  # a hundred times cheaper than torch.manual_seed
    if backend := _accelerator_in_use():
        if hasattr(backend, "default_generators"):
            backend.default_generators[backend.current_device()].manual_seed(seed)
        else:
            backend.manual_seed(seed)


def _accelerator_in_use() -> Any:
    """Its module, such as `torch.cuda`. Asking never starts it."""
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    backend = torch.get_device_module(device.type)
    if hasattr(backend, "is_initialized"):
        return backend if backend.is_initialized() else None
    return backend if get_worker_info() is None and backend.is_available() else None


class StepSeeds:
    """Gives each step's body random streams that depend on the seed, the rank and the step alone.

    Seeding Python's and NumPy's generators takes a tenth of a small step, and most bodies never use them. So until one
    does, they only move along one known stream, by a probe on each side of the body that shows who has drawn.
    """

    PROBES = 512

    def __init__(self, seed: int, rank: int) -> None:
        self.body_draws = False
        self._position, self._base = (seed, rank), derive(seed, "steps", rank)
        self._idle = _seeds(("idle", seed, rank))
        reseed("idle", seed, rank)
        self._expected = [(random.random(), np.random.random()) for _ in range(self.PROBES)]

    def state_dict(self) -> bool:
        return self.body_draws

    def load_state_dict(self, state: bool, resume: Any) -> None:
        self.body_draws = state

    def before(self, step: int) -> None:
        if self.body_draws:
            reseed("step", step, *self._position)
        elif (random.random(), np.random.random()) != self._expected[index := 2 * step % self.PROBES]:
            np.random.seed(self._idle[1])
            random.seed(self._idle[2])
            random.getrandbits(64 * (index + 1))
            np.random.random(index + 1)
        self.seed_torch(step)

    def seed_torch(self, step: int) -> None:
        mixed = (self._base ^ step) * 0x9E3779B97F4A7C15 % 2**64
        seed_torch(mixed ^ mixed >> 32)  # the CPU's generator reads only the low half

    def after(self, step: int) -> None:
        if not self.body_draws:
            self.body_draws = (random.random(), np.random.random()) != self._expected[2 * step % self.PROBES + 1]


def rng_restorer(*also: Any) -> Callable[[], None]:
    """Returns what puts the global generators, and those given, back to where they are now."""
    python, numpy, backend = random.getstate(), np.random.get_state(), _accelerator_in_use()
    own = [(generator, generator_state(generator)) for generator in (torch.default_generator, *also)]
    device = backend.current_device() if hasattr(backend, "current_device") else 0
    on_device = backend and backend.get_rng_state(device)

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in own:
            set_generator_state(generator, state)
        if backend:
            backend.set_rng_state(on_device, device)

    return restore


@contextmanager
def fork_rng(*also: Any) -> Iterator[None]:
    restore = rng_restorer(*also)
    try:
        yield
    finally:
        restore()


def global_state() -> bytes:
    """Differs once any global generator of the CPU has drawn."""
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)
