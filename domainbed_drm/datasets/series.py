"""Series, as arrays of the shape (samples, channels, time). Imports no torch."""

import hashlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from domainbed_drm.core.errors import InputError, abridged, counted


def as_series(x: Any, channels: int | None = None) -> np.ndarray:
    """Checked, and in float32. `channels` is their number, where that is known."""
    x = np.asarray(x)
    if x.ndim != 3 or x.dtype.kind not in "fiub" or not x.size:
        raise InputError(
            f"series must be numbers of the shape (samples, channels, time), and x is {x.dtype} of the shape {x.shape}"
        )
    _, first, second = x.shape
    transpose = "If time comes before the channels, give x.transpose(0, 2, 1) instead"
    if channels is None and first >= second:
        raise InputError(
            f"x has the shape {x.shape}. Are these really {first:,} channels of {counted(second, 'step')} each? "
            f'If so, add the dataset option {{"channels": {first}}}. {transpose}'
        )
    if channels not in (None, first):
        advice = f". {transpose}" * (second == channels)
        raise InputError(f"x should have the shape (samples, {channels}, time), and has {x.shape}{advice}")
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.float32)
    if faulty := np.flatnonzero(~np.isfinite(x).all(axis=(1, 2))).tolist():
        raise InputError(f"x has gaps or infinite values at the indices {abridged(faulty)}; fill them or drop them")
    return x


def fingerprints(series: np.ndarray) -> list[str]:
    """A text for each, which stands for it among a table's columns. Only copies have the same one."""
    shape = repr(series.shape[1:]).encode()
    return [f"s{hashlib.sha256(shape + (one + 0).tobytes()).hexdigest()[:32]}" for one in series]  # −0 + 0 is 0


def describe_series(series: np.ndarray) -> str:
    samples, channels, steps = series.shape
    return f"{samples:,} series, with {counted(channels, 'channel')} of {counted(steps, 'step')}"


@dataclass(frozen=True)
class SeriesEncoding:
    """What is learnt from the training samples. A model file keeps it."""

    channel_means: list[float]
    channel_deviations: list[float]
    steps: int
    label_type: str

    @classmethod
    def fitted(cls, series: np.ndarray, label_type: str = "") -> Self:
        channels = series.transpose(1, 0, 2)
        means = [float(channel.mean(dtype=np.float64)) for channel in channels]
        deviations = [float(channel.std(dtype=np.float64)) if np.ptp(channel) else 1.0 for channel in channels]
        return cls(means, deviations, series.shape[2], label_type)

    def scaled(self, series: np.ndarray) -> np.ndarray:
        means, deviations = np.array([self.channel_means, self.channel_deviations], np.float32)[:, :, None]
        return (series - means) / deviations

    def prepared(self, x: Any) -> np.ndarray:
        """From raw series, as a user has them."""
        series = as_series(x, len(self.channel_means))
        if series.shape[2] != self.steps:
            raise InputError(f"this model was trained on series of {self.steps:,} steps, not {series.shape[2]:,}")
        return self.scaled(series)
