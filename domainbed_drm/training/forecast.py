"""How long a whole run will take."""

import time
from collections.abc import Sequence
from statistics import fmean

_SECONDS_BETWEEN_REPORTS = 10


class Forecast:
    """It goes by what this process has timed, but for its first step, which waits for the loader to start."""

    def __init__(self, record_steps: Sequence[int]):
        self._records_per_step = len(record_steps) / (record_steps[-1] + 1)
        self._steps_seen, self._step_seconds = 0, 0.0
        self._record_seconds: list[float] = []
        self._last_report = time.monotonic()

    def add_step(self, seconds: float) -> None:
        self._step_seconds += seconds if self._steps_seen else 0
        self._steps_seen += 1

    def add_record(self, seconds: float) -> None:
        self._record_seconds.append(seconds)

    def is_due(self) -> bool:
        return time.monotonic() - self._last_report >= _SECONDS_BETWEEN_REPORTS

    def report(self) -> float | None:
        """The seconds for each step of the whole run, with its share of the evaluations."""
        self._last_report = time.monotonic()
        if self._steps_seen < 2:
            return None
        scoring = fmean(self._record_seconds or [0]) * self._records_per_step
        return self._step_seconds / (self._steps_seen - 1) + scoring
