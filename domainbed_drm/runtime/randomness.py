"""The global random streams of Python, numpy and torch, which DomainBed-style code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def seed_everything(seed: int) -> None:
    seed_host(seed)
    torch.cuda.manual_seed_all(seed)


def get_streams() -> dict[str, Any]:
    """The streams' states, as tensors and plain values, so that they load without running code."""
    _, keys, *numpy_rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [torch.from_numpy(np.asarray(keys, dtype=np.int64)), *numpy_rest],
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_streams(streams: dict[str, Any]) -> None:
    random.setstate(streams["python"])
    keys, position, has_gaussian, gaussian = streams["numpy"]
    np.random.set_state(("MT19937", keys.numpy().astype(np.uint32), position, has_gaussian, gaussian))
    torch.set_rng_state(streams["torch"])
    if streams["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(streams["cuda"])


@contextmanager
def side_stream(seed: int) -> Iterator[None]:
    """Run code on streams of its own, and leave the training's where they were."""
    streams = get_streams()
    seed_host(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    try:
        yield
    finally:
        set_streams(streams)
