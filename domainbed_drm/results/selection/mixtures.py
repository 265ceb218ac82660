"""The weights that a mixture gave the sources of each held-out domain, in the selected models."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from domainbed_drm.core.variants import Family
from domainbed_drm.results.reading.run_scores import IN
from domainbed_drm.results.selection.cells import Cell
from domainbed_drm.results.selection.rows import Row


class FittedMixture(NamedTuple):
    """In each cell, the mean over trials. None stands for the held-out domain itself."""

    weights: list[Cell | None]  # by domain
    r2: Cell


def mixture_rows(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row.described.family == Family.MIXTURE]


def fitted_mixture(row: Row, target: int) -> FittedMixture | None:
    models = list(row.on(target).values())
    if not models or any(f"{row.variant}_r2" not in model.run.details.diagnostics for model in models):
        return None

    def mean_of(what: str) -> Cell:
        values = [model.run.details.diagnostics[f"{row.variant}_{what}"][model.step, target, IN] for model in models]
        return Cell(float(np.mean(values)), float(np.std(values) / np.sqrt(len(values))), len(values), decimals=2)

    weights: list[Cell | None] = [mean_of(f"weight{k}") for k in range(len(row.experiment.domains) - 1)]
    weights.insert(target, None)
    return FittedMixture(weights, mean_of("r2"))
