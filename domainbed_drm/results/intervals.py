"""95% intervals for a mean over trials."""

from collections.abc import Sequence

import numpy as np

RESAMPLES = 10_000
FEWEST_TRIALS = 3  # for the bootstrap
ENOUGH_TRIALS = 10


def t_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's. None for a single value."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    half = stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values))
    return float(np.mean(values) - half), float(np.mean(values) + half)


def bootstrap_interval(values: Sequence[float], seed: int = 0) -> tuple[float, float] | None:
    """The 95% percentile interval of the mean. None for too few values."""
    if len(values) < FEWEST_TRIALS:
        return None
    picks = np.random.RandomState(seed).randint(len(values), size=(RESAMPLES, len(values)))  # a frozen stream
    low, high = np.percentile(np.asarray(values)[picks].mean(axis=1), [2.5, 97.5])
    return float(low), float(high)


INTERVALS = {"t": t_interval, "bootstrap": bootstrap_interval}
