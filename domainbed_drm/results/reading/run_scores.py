"""A run as tables see it: its scores as arrays, and only those facts of its records that tables need."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from domainbed_drm.core.metrics import MetricInfo
from domainbed_drm.core.spec.identity import Setting
from domainbed_drm.core.store.records import (
    Record,
    split_key,
)
from domainbed_drm.core.variants import Variant, merge_variants
from domainbed_drm.results.reading.details import Details
from domainbed_drm.results.reading.yardstick import Yardstick

IN, OUT = 0, 1


def split_name(domain: int, part: int) -> str:
    return split_key(domain, ("in", "out")[part])


@dataclass(slots=True, eq=False)
class RunScores:
    path: str
    dataset: str
    algorithm: str
    test_envs: tuple[int, ...]
    trial: int
    draw: int
    seed: int | None
    setting: Setting
    add_ons: dict[str, list[str]]  # its hooks, and its adapters
    domains: tuple[str, ...]
    steps: np.ndarray
    variants: tuple[str, ...]  # "" first, for the algorithm's own predict
    described: tuple[Variant, ...]  # those, and any that selection picks from them
    scores: np.ndarray  # of the metric to show, as (variant, step, domain, IN or OUT); NaN where not scored
    criteria: np.ndarray  # the same, of the metric that selects
    predict_variant: str
    hparams: Mapping[str, Any]
    finished: bool
    stopped: bool  # by halving
    attempt: int  # 0 for the latest of those in its file
    not_finite: frozenset[tuple[str, int]]  # the variants and steps with logits that aren't
    has_last_step: bool
    diverged: bool
    single_source: bool
    details: Details
    plugins: Mapping[str, str]  # each one's hash
    data: Mapping[str, Any]  # which copy of the dataset it was made with, if that is recorded
    recorded_dir: str  # its folder when it was made
    outcome: list[Any]
    start: int | None  # a checksum of the first weights, in a sweep that shares them
    evaluation: Record | None  # where this is no run, but a later scoring of one: what it scored
    undefined: Mapping[str, frozenset[str]]  # for both metrics, the splits on which it can have no value
    constant: Mapping[str, Mapping[str, float | None]]  # by split and metric, the score of a constant prediction
    caveats: Mapping[tuple[str, int], str]  # by variant and step
    summaries: Mapping[str, str]  # of its plugins' classes, by kind and name
    asked: Sequence[int]  # the domains that its sweep was to hold out
    slim: str  # the name of the pack, if any of its records are slim
    yardstick: Yardstick = field(default_factory=Yardstick)

    @property
    def experiment_key(self) -> tuple[object, ...]:
        return self.dataset, self.algorithm, self.domains, json.dumps(self.setting, sort_keys=True)

    @property
    def cell(self) -> tuple[object, ...]:
        """What the runs have in common among which a rule selects."""
        return *self.experiment_key, self.test_envs, self.trial

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for the same training under other hooks or adapters, and for its evaluations."""
        return *self.cell, self.draw, self.seed

    @property
    def sources(self) -> list[int]:
        return [domain for domain in range(len(self.domains)) if domain not in self.test_envs]

    def defines(self, metric: MetricInfo, domain: int, part: int) -> bool:
        undefined = self.undefined[metric.name]
        return not undefined or split_name(domain, part) not in undefined

    def sources_with(self, metric: MetricInfo, part: int) -> list[int]:
        """Those on which it is defined. That depends on the split alone, so all draws and steps have the same."""
        return [domain for domain in self.sources if self.defines(metric, domain, part)]

    def on_sources(self, variant: int, part: int) -> np.ndarray:
        """By step, the mean of the shown metric."""
        sources = self.sources_with(self.yardstick.shown, part) or self.sources
        return self.scores[variant, :, :, part].take(sources, axis=1).mean(axis=1)

    def joined_with(self, other: "RunScores") -> "RunScores":
        """With the further variants of the same run under other hooks or adapters."""
        rows = [row for row, name in enumerate(other.variants) if name not in self.variants]
        return replace(
            self,
            variants=(*self.variants, *(other.variants[row] for row in rows)),
            described=tuple(merge_variants([self.described, other.described]).values()),
            scores=np.concatenate([self.scores, other.scores[rows]]),
            criteria=np.concatenate([self.criteria, other.criteria[rows]]),
            not_finite=self.not_finite | other.not_finite,
            constant=self.constant or other.constant,
            slim=self.slim or other.slim,
            caveats={**other.caveats, **self.caveats},
            summaries={**other.summaries, **self.summaries},
            details=self.details.joined_with(other.details),
        )
