"""From selected models to a table's numbers, as percentages."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from domainbed_drm.results.reading.run_scores import OUT
from domainbed_drm.results.selection.rules import ByTrial, Selected

Measure = Callable[[Selected], float]


def on_test(selected: Selected) -> float:
    return selected.test


def on_validation(selected: Selected) -> float:
    return selected.on_sources(OUT)


def signed(difference: float, decimals: int) -> str:
    """It keeps its sign where it rounds to 0. Only the noise of floating point has none."""
    return f"{difference if round(difference, 9) else 0:+.{decimals}f}"


@dataclass(frozen=True)
class Cell:
    mean: float
    stderr: float | None
    n_trials: int | None  # None where the figure is quoted
    diverged: bool = False
    decimals: int | None = field(default=None, kw_only=True)  # where they aren't those of its table

    @classmethod
    def of(cls, fractions: Sequence[float], diverged: bool) -> "Cell":
        """The mean over trials, ± the population deviation over √n, as DomainBed reports it."""
        stderr = np.std(np.divide(fractions, np.sqrt(len(fractions))))
        return cls(100 * float(np.mean(fractions)), 100 * float(stderr), len(fractions), diverged)


@dataclass(frozen=True)
class Difference(Cell):
    interval: tuple[float, float] | None = None

    @property
    def is_clear(self) -> bool:
        """Whether its interval leaves out 0."""
        return self.interval is not None and (round(self.interval[0], 9) > 0 or round(self.interval[1], 9) < 0)


def cell_of(by_trial: ByTrial | None, measure: Measure = on_test) -> Cell | None:
    values = [measure(selected) for selected in (by_trial or {}).values()]
    if not by_trial or any(map(math.isnan, values)):
        return None
    return Cell.of(values, any(selected.diverged for selected in by_trial.values()))


def mean_of_cells(cells: Sequence[Cell | None]) -> Cell | None:
    """None if any is missing: an average over the easy domains would flatter."""
    present = [cell for cell in cells if cell]
    if len(present) < len(cells):
        return None
    mean = sum(cell.mean for cell in present) / len(present)
    return Cell(mean, None, min(cell.n_trials or 0 for cell in present), any(cell.diverged for cell in present))


def whole_trials(by_domain: Sequence[Mapping[int, object]]) -> list[int]:
    return [trial for trial in by_domain[0] if all(trial in by_trial for by_trial in by_domain)]


def within_trials(
    by_domain: Sequence[ByTrial], measure: Measure = on_test, across_domains: Callable[[list[float]], Any] = np.mean
) -> Cell | None:
    """Over the trials that have every domain."""
    trials = whole_trials(by_domain)
    if not trials:
        return None
    values = [float(across_domains([measure(by_trial[trial]) for by_trial in by_domain])) for trial in trials]
    return Cell.of(values, any(by_trial[trial].diverged for by_trial in by_domain for trial in trials))


def row_of(by_domain: Sequence[ByTrial], measure: Measure = on_test) -> list[Cell | None]:
    """A cell for each domain, then Avg, which in every table is over the trials that have every domain."""
    cells = [cell_of(by_trial, measure) for by_trial in by_domain]
    of_cells = mean_of_cells(cells)
    average = of_cells and within_trials(by_domain, measure)
    if of_cells and average and all(by_trial.keys() == by_domain[0].keys() for by_trial in by_domain):
        average = replace(average, mean=of_cells.mean)  # the same, but rounded as DomainBed rounds it
    return [*cells, average]
