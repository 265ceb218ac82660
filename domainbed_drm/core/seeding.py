"""DomainBed's seeds. Published numbers are comparable with ours only while these stay as they are."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """`value` with its numpy scalars and arrays turned into Python values."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(plain(item) for item in value)
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    return value


def seed_hash(*args: Any) -> int:
    """A seed below 2³¹ that depends on the arguments' values alone."""
    digest = hashlib.md5(str(plain(args)).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest, "big") % 2**31


def run_seed(dataset: str, algorithm: str, test_envs: Iterable[int], hparams_seed: int, trial_seed: int) -> int:
    """The seed that a sweep gives a run. A borrowed algorithm (`source:Name`) keeps the seed of its name."""
    return seed_hash(dataset, algorithm.rpartition(":")[2], list(test_envs), hparams_seed, trial_seed)
