"""Model selection, as pure functions on arrays. A run and the collector both use these, so they choose alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from domainbed_drm.core.records import accuracy_key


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
