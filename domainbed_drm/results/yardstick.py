"""Which metric the tables show, and which one selects their models."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any, Self

import numpy as np

from domainbed_drm.core.errors import InputError, unknown
from domainbed_drm.core.metrics import ACCURACY, MetricInfo
from domainbed_drm.core.records import Record, accuracy_key
from domainbed_drm.core.registry import METRICS
from domainbed_drm.core.selection import mean_validation


@dataclass(frozen=True)
class Yardstick:
    shown: MetricInfo = MetricInfo(ACCURACY)  # noqa: RUF009 - it is frozen
    select_by: MetricInfo = MetricInfo(ACCURACY)  # noqa: RUF009

    @classmethod
    def named(cls, shown: str, select_by: str, recorded: Collection[MetricInfo]) -> Self:
        return cls(_find(shown, recorded), _find(select_by, recorded))

    @property
    def is_usual(self) -> bool:
        return self.shown.name == self.select_by.name == ACCURACY

    @property
    def decimals(self) -> int:
        return 1 if self.shown.is_fraction else 3

    def merit(self, values: np.ndarray) -> np.ndarray:
        """What selection maximises, from values of `select_by` whose last axis has the domains that validate."""
        signed = values if self.select_by.higher_is_better else -values
        return signed.min(axis=-1) if self.select_by.by_worst_domain else mean_validation(signed)

    def notes(self) -> list[str]:
        if self.is_usual:
            return []
        unit = " in percent" * self.shown.is_fraction
        better = "higher" if self.shown.higher_is_better else "lower"
        return [f"Shown: {self.shown.name}{unit}, where {better} is better. Selected by {self.select_by.name}."]


def _find(name: str, recorded: Collection[MetricInfo]) -> MetricInfo:
    if name in METRICS.builtins:
        return MetricInfo.of(name, METRICS[name])
    found = [info for info in recorded if info.name == name]
    if len(found) > 1:
        raise InputError(
            f"the records hold {len(found)} versions of the metric {name}, whose numbers can't be compared. Give the "
            "one that you want a new name, and add it with sweep evaluate"
        )
    if not found and name in METRICS:
        raise InputError(f"no record holds the metric {name}; sweep evaluate adds it to a finished sweep")
    if not found:
        raise unknown("metric", name, [*METRICS, *sorted(info.name for info in recorded)])
    return found[0]


def recorded_metrics(record: Record) -> list[MetricInfo]:
    return [MetricInfo(**stored) for stored in _metrics_in(record).get("info", ())]


def metric_values(records: list[Record], variants: list[str], n_domains: int, metric: str) -> np.ndarray:
    """As (variant, step, domain, in or out), with NaN where there is none. The algorithm's own come first."""
    if metric == ACCURACY:
        keys = _accuracy_keys(n_domains)
        tables = [records, *([record["variants"].get(name, {}) for record in records] for name in variants)]
        values = np.fromiter(chain.from_iterable(map(scores.get, keys) for table in tables for scores in table), float)
        return values.reshape(len(tables), len(records), n_domains, 2)

    values = np.full((1 + len(variants), len(records), n_domains, 2), np.nan)
    for step, record in enumerate(records):
        # A run that resumed with other plugins has other metrics from there on.
        for position, info in enumerate(recorded_metrics(record)):
            if info.name == metric:
                for row, name in enumerate(["", *variants]):
                    values[row, step] = _by_domain(record["metrics"]["values"].get(name, {}), n_domains, position)
                values[:, step] /= 1 if info.is_fraction else 100  # tables multiply every value by 100
    return values


def _by_domain(by_split: Mapping[str, list[float | None]], n_domains: int, position: int) -> np.ndarray:
    lists = (by_split.get(f"env{domain}_{part}") for domain in range(n_domains) for part in ("in", "out"))
    return np.array([own and own[position] for own in lists], dtype=float).reshape(n_domains, 2)


def _metrics_in(record: Record) -> Mapping[str, Any]:
    stored = record.get("metrics")
    return stored if isinstance(stored, dict) and record.get("format_version", 1) > 1 else {}


@cache
def _accuracy_keys(n_domains: int) -> list[str]:
    return [accuracy_key(domain, part) for domain in range(n_domains) for part in ("in", "out")]
