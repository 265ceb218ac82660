"""Intervals for a mean over trials."""

from collections.abc import Sequence

import numpy as np

RESAMPLES = 10_000
FEWEST_TRIALS = 3
ENOUGH_TRIALS = 10


def bootstrap_interval(values: Sequence[float], seed: int = 0) -> tuple[float, float] | None:
    """The 95% percentile interval of the mean. None for too few values."""
    if len(values) < FEWEST_TRIALS:
        return None
    picks = np.random.RandomState(seed).randint(len(values), size=(RESAMPLES, len(values)))  # a frozen stream
    low, high = np.percentile(np.asarray(values)[picks].mean(axis=1), [2.5, 97.5])
    return float(low), float(high)
