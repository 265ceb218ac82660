"""Model selection, as pure functions on arrays. A run and the collector both use these, so they choose alike."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.registry import METRICS
from domainbed_drm.core.store.records import Record, accuracy_key, split_key


class Selection(NamedTuple):
    """How a run finds its best step. The defaults are DomainBed's."""

    metric: str = ACCURACY
    patience: int = 0  # the steps without a gain after which it ends; with 0 it takes all its steps
    earliest: int = 0  # the first step that may be chosen
    weights: Sequence[int] | None = None  # of the sources; without them, each counts alike

    def merit(self, record: Record, step: int, variant: str, sources: Sequence[int]) -> float:
        """Of the sources' validation data. Higher is better, and NaN may not be chosen."""
        if step < self.earliest:
            return np.nan
        return self.as_merit(self.validation(record, variant, self.metric, sources))

    def validation(self, record: Record, variant: str, metric: str, sources: Sequence[int]) -> float:
        """Any metric, with the sources weighed as they are for the choice."""
        return over_sources(metric, _validation_values(record, variant, metric, sources), self.weights)

    def as_merit(self, value: float) -> float:
        return value if METRICS[self.metric].HIGHER_IS_BETTER else -value


def mean_validation(accuracies: "np.ndarray | Sequence[float]") -> np.ndarray:
    """The mean over the last axis, which has an entry for each domain that validates."""
    # Contiguous, so that numpy adds in the order it does for DomainBed, and exact ties stay ties.
    values = np.ascontiguousarray(accuracies)
    return values.sum(axis=-1) / max(1, values.shape[-1])


def best_steps(validation: "np.ndarray | Sequence[float]") -> np.ndarray:
    """Where the last axis is highest, the earliest on a tie. NaN marks a step that may not be chosen."""
    return np.fmax(validation, -np.inf).argmax(axis=-1)


def is_new_best(validation: float, best_so_far: float | None) -> bool:
    return best_so_far is None or best_steps([best_so_far, validation]) == 1


def source_validation(accuracies: Mapping[str, Any], sources: Sequence[int]) -> float:
    """What training-domain selection goes by, from a record or from one of its variants."""
    return float(mean_validation([accuracies[accuracy_key(domain, "out")] for domain in sources]))


def _validation_values(record: Record, variant: str, metric: str, sources: Sequence[int]) -> list[float | None]:
    if metric == ACCURACY:
        return [(record["variants"][variant] if variant else record)[accuracy_key(own, "out")] for own in sources]
    position = [info["name"] for info in record["metrics"]["info"]].index(metric)
    return [record["metrics"]["values"][variant][split_key(domain, "out")][position] for domain in sources]


def over_sources(metric: str, values: Sequence[float | None], weights: Sequence[int] | None = None) -> float:
    """Of those sources on which the metric is defined: one with a single class has no auroc."""
    numbers = np.array(values, dtype=float)
    is_defined = ~np.isnan(numbers)
    defined = numbers[is_defined]
    if not len(defined):
        return np.nan
    if METRICS[metric].BY_WORST_DOMAIN:
        return float(min(defined) if METRICS[metric].HIGHER_IS_BETTER else max(defined))
    if weights:
        return float(np.average(defined, weights=np.array(weights)[is_defined]))
    return float(mean_validation(defined))
