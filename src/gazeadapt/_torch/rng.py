"""Isolates gazeadapt's random state and torch modes from the caller's."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch


@contextmanager
def seed_rngs(seed: int) -> Iterator[None]:
    """Seed the global RNGs, which users' loaders, transforms and factories draw from. Restore them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with fork_torch_rng():
        try:
            _seed_all(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def reseed_rngs(*counters: int) -> int:
    """Inside `seed_rngs`, seed the global RNGs from a hash of `counters`, and return that seed."""
    _seed_all(seed := zlib.crc32(np.array(counters, dtype="<u8").tobytes()))
    return seed


def _seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextmanager
def fork_torch_rng() -> Iterator[None]:
    """Restore torch's RNGs on exit, without initialising CUDA."""
    generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def isolate_torch_state(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global RNGs, and disable inference mode, gradients and autocast on `device`. Restore them on exit."""
    # An autocast block keeps inner ones from clearing their cache of cast weights, so none is opened without need.
    autocast = torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()
    with seed_rngs(seed), torch.inference_mode(False), autocast, torch.no_grad():
        yield
