"""The losses and the time of a run's steps."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from domainbed_drm.algorithms.base import Metrics


@dataclass
class Meter:
    """`sums`, `counts` and `step_seconds` are since the last record."""

    sums: dict[str, Any] = field(default_factory=dict)  # tensors stay on the device until a record reads them
    counts: dict[str, int] = field(default_factory=dict)
    step_seconds: float = 0.0
    total_seconds: float = 0.0
    diverged: bool = False
    _clock: float = field(default_factory=time.perf_counter)

    def add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            value = value.detach().double() if isinstance(value, Tensor) else float(value)
            self.sums[name] = self.sums.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def take_means(self) -> tuple[dict[str, float], float]:
        """The mean of each metric, and the seconds of the steps. Both begin anew."""
        means = {name: float(total) / self.counts[name] for name, total in self.sums.items()}
        self.diverged |= not all(map(math.isfinite, means.values()))
        seconds = self.step_seconds
        self.sums, self.counts, self.step_seconds = {}, {}, 0.0
        return means, seconds

    def start(self) -> None:
        self._clock = time.perf_counter()

    def lap(self, *, of_steps: bool) -> None:
        """Count the time since the last lap."""
        previous, self._clock = self._clock, time.perf_counter()
        self.total_seconds += self._clock - previous
        if of_steps:
            self.step_seconds += self._clock - previous

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_clock"}
        return state | {"sums": {name: float(total) for name, total in self.sums.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
