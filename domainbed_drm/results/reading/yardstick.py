"""Which metric the tables show, and which one selects their models."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from domainbed_drm.core.best_step import mean_validation
from domainbed_drm.core.errors import InputError, unknown
from domainbed_drm.core.metrics import ACCURACY, MetricInfo
from domainbed_drm.core.plugins.loading import entry_digest
from domainbed_drm.core.registry import METRICS


@dataclass(frozen=True)
class Yardstick:
    shown: MetricInfo = MetricInfo(ACCURACY)  # noqa: RUF009 - it is frozen
    select_by: MetricInfo = MetricInfo(ACCURACY)  # noqa: RUF009

    @property
    def is_usual(self) -> bool:
        return self.shown.name == self.select_by.name == ACCURACY

    @property
    def decimals(self) -> int:
        return 1 if self.shown.is_fraction else 3

    def merit(self, values: np.ndarray) -> np.ndarray:
        """What selection maximises, from values of `select_by` whose last axis has the domains that validate."""
        if not values.shape[-1]:
            return np.full(values.shape[:-1], np.nan)
        signed = values if self.select_by.higher_is_better else -values
        return signed.min(axis=-1) if self.select_by.by_worst_domain else mean_validation(signed)

    def notes(self) -> list[str]:
        if self.is_usual:
            return []
        unit = " in percent" * self.shown.is_fraction
        better = "higher" if self.shown.higher_is_better else "lower"
        return [f"Shown: {self.shown.name}{unit}, where {better} is better. Selected by {self.select_by.name}."]


def find_metric(name: str, recorded: Collection[MetricInfo]) -> MetricInfo:
    if name in METRICS.builtins:
        return MetricInfo.of(name, METRICS[name])
    found = [info for info in recorded if info.name == name]
    now = entry_digest("metrics", name)[:12]  # formats 1 and 2 have shorter versions, which say nothing of this one
    versions = {*found, *(replace(info, version=now) for info in found if len(info.version) == len(now) > 0)}
    if len(versions) > 1:
        raise InputError(
            f"there are {len(versions)} versions of the metric {name}, whose numbers can't be compared. Give the "
            "one that you want a new name, and add it with sweep evaluate"
        )
    if not found and name in METRICS:
        raise InputError(f"no record holds the metric {name}; sweep evaluate adds it to a finished sweep")
    if not found:
        raise unknown("metric", name, [*METRICS, *sorted(info.name for info in recorded)])
    return found[0]
