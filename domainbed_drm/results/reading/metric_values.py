"""Reads a metric's values out of a run's records."""

from collections.abc import Mapping
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from domainbed_drm.core.metrics import ACCURACY, MetricInfo
from domainbed_drm.core.store.records import Record, split_key


@cache
def split_names(n_domains: int) -> list[str]:
    """In the order of an array's axes (domain, in or out)."""
    return [split_key(domain, part) for domain in range(n_domains) for part in ("in", "out")]


def recorded_metrics(record: Record) -> list[MetricInfo]:
    return [MetricInfo(**stored) for stored in _metrics_in(record).get("info", ())]


def metric_values(records: list[Record], variants: list[str], n_domains: int, metric: str) -> np.ndarray:
    """As (variant, step, domain, in or out), with NaN where there is none. The algorithm's own come first."""
    if metric == ACCURACY:
        keys = [f"{split}_acc" for split in split_names(n_domains)]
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


def undefined_splits(records: list[Record], metric: str) -> frozenset[str]:
    """Those on which the metric has no value for any model, as auroc has none where there is one class only."""
    null: set[str] = set()
    known: set[str] = set()
    for record in records if metric != ACCURACY else ():
        stored, broken = _metrics_in(record), record.get("not_finite", {}).get("", ())
        for position in (place for place, info in enumerate(stored.get("info", ())) if info["name"] == metric):
            for split, values in stored["values"].get("", {}).items():
                if split not in broken:
                    (null if values[position] is None else known).add(split)
    return frozenset(null - known)


def _by_domain(by_split: Mapping[str, list[float | None]], n_domains: int, position: int) -> np.ndarray:
    lists = map(by_split.get, split_names(n_domains))
    return np.array([own and own[position] for own in lists], dtype=float).reshape(n_domains, 2)


def _metrics_in(record: Record) -> Mapping[str, Any]:
    stored = record.get("metrics")
    return stored if isinstance(stored, dict) and record.get("format_version", 1) > 1 else {}
