"""Turns records, ours or DomainBed's, into arrays, and keeps only what tables need."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from domainbed_drm.core.catalogue import CATALOGUE
from domainbed_drm.core.errors import InputError, describe, log
from domainbed_drm.core.identity import Setting, add_ons_of, identity_of, setting_of
from domainbed_drm.core.lazy import load
from domainbed_drm.core.metrics import ACCURACY, MetricInfo
from domainbed_drm.core.records import EVALUATIONS, RESULTS, Record, StoredRun, accuracy_key, outcome_of, recorded_steps
from domainbed_drm.core.registry import METRICS
from domainbed_drm.core.variant_reading import variants_of
from domainbed_drm.core.variants import Variant, merge_variants
from domainbed_drm.results.details import NO_DETAILS, Details
from domainbed_drm.results.inputs import stored_runs
from domainbed_drm.results.portable import portable, without_paths
from domainbed_drm.results.yardstick import Yardstick, metric_values, recorded_metrics

IN, OUT = 0, 1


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
    yardstick: Yardstick = field(default_factory=Yardstick)

    @property
    def cell(self) -> tuple[object, ...]:
        """What the runs have in common among which a rule selects."""
        setting = json.dumps(self.setting, sort_keys=True)
        return self.dataset, self.algorithm, self.domains, setting, self.test_envs, self.trial

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for the same training under other hooks or adapters, and for its evaluations."""
        return *self.cell, self.draw, self.seed

    @property
    def sources(self) -> list[int]:
        return [domain for domain in range(len(self.domains)) if domain not in self.test_envs]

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
            details=self.details.joined_with(other.details),
        )


@dataclass
class _Reading:
    details: bool
    metric: str
    select_by: str
    recorded: set[MetricInfo] = field(default_factory=set)
    groups: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # their digests, by dataset


def load_runs(
    inputs: Sequence[str | Path],
    details: bool = False,
    metric: str = ACCURACY,
    select_by: str = ACCURACY,
    *,
    to_share: bool = False,
) -> tuple[list[RunScores], list[str]]:
    """The runs and evaluations in these folders or packs, and the paths of those that have no record."""
    runs: list[RunScores] = []
    unrecorded: list[str] = []
    foreign: list[str] = []
    reading = _Reading(details, metric, select_by)
    for root in dict.fromkeys(Path(given) for given in inputs):
        before = len(runs)
        for stored in map(portable, stored_runs(root)) if to_share else stored_runs(root):
            parts = [stored]
            if stored.records and "format_version" not in stored.records[0]:
                parts = load("compat.records:in_our_format")(stored)
                foreign.append(stored.path)
            if found := [run for part in parts for run in _attempts(part, reading)]:
                runs += found
            elif Path(stored.path).parent.name != EVALUATIONS:  # a table's notes say what is unscored
                unrecorded.append(stored.path)
        if len(runs) == before:
            raise InputError(f"the input {root} has no records: no {RESULTS} with any, in it or in its subfolders")
    if foreign:
        load("compat.records:warn_of_unread")(foreign)
    for dataset, digests in reading.groups.items():
        if len(digests) > 1:
            raise InputError(f"the groups of {dataset} differ between these records, so worst_group can't be compared")
    yardstick = Yardstick.named(metric, select_by, reading.recorded)
    for run in runs:
        run.yardstick = yardstick
    return runs, unrecorded


def _attempts(stored: StoredRun, reading: _Reading) -> list[RunScores]:
    # DomainBed appends, so one file may hold several attempts, even at different runs.
    attempts = [[record] for record in stored.records[:1]]
    try:
        for latest, record in pairwise(stored.records):
            is_same_run = record["args"] == latest["args"] or identity_of(record["args"]) == identity_of(latest["args"])
            if record["step"] < latest["step"] or not is_same_run:
                attempts.append([record])
            elif record["step"] == latest["step"]:
                attempts[-1][-1] = record
            else:
                attempts[-1].append(record)
        # The latest attempt takes precedence.
        return [_scores(stored, own, age, len(attempts) > 1, reading) for age, own in enumerate(reversed(attempts))]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        log.warning("%s/%s: skipped, since its records can't be read (%s)", stored.path, RESULTS, describe(error))
        return []


def _scores(stored: StoredRun, records: list[Record], attempt: int, is_shared: bool, reading: _Reading) -> RunScores:
    last = records[-1]
    args = last["args"]
    domains = _domains(last)
    test_envs = tuple(sorted(set(args["test_envs"])))
    if not test_envs or not all(domain in range(len(domains)) for domain in test_envs):
        raise ValueError(f"test_envs {args['test_envs']} is out of range")

    variants = _variant_names(records)
    shown = metric_values(records, variants, len(domains), reading.metric)
    criteria = shown
    if reading.select_by != reading.metric:
        criteria = metric_values(records, variants, len(domains), reading.select_by)
    if "worst_group" in (reading.metric, reading.select_by):
        found = (record["metrics"].get("groups", "") for record in records if recorded_metrics(record))
        reading.groups[str(args["dataset"])].update(found)
    if not {reading.metric, reading.select_by} <= METRICS.builtins.keys():
        reading.recorded.update(info for record in records for info in recorded_metrics(record))

    setting = without_paths(setting_of(args)) | (
        {"data": args["dataset_digest"][:8]} if args.get("dataset_digest") else {}
    )
    if "format_version" not in last:
        setting |= load("compat.records:edited_defaults")(last)
    reached_end = not setting["steps"] or last["step"] >= setting["steps"] - 1
    is_cut = stored.done and not is_shared and _lacks_records(records)
    if is_cut:
        log.warning("%s is marked as done, but records are missing from it; launch runs it again", stored.path)
    return RunScores(
        path=stored.path,
        dataset=str(args["dataset"]),
        algorithm=str(args["algorithm"]),
        test_envs=test_envs,
        trial=int(args["trial_seed"]),
        draw=int(args["hparams_seed"]),
        seed=args.get("seed"),
        setting=setting,
        add_ons=add_ons_of(args),
        domains=domains,
        steps=np.array([record["step"] for record in records]),
        variants=("", *variants),
        described=variants_of(last | {"variants": variants}, len(domains) - len(test_envs)),
        scores=shown,
        criteria=criteria,
        predict_variant=last.get("predict_variant", ""),
        hparams=last.get("hparams") or {},
        finished=stored.done and not is_cut and (reached_end or not is_shared),
        stopped=stored.stopped,
        attempt=attempt,
        not_finite=frozenset((name, r["step"]) for r in records if "not_finite" in r for name in r["not_finite"]),
        has_last_step=reached_end or not (stored.damaged and stored.done),
        diverged=last["diverged"] if "diverged" in last else _lost_its_loss(records),
        single_source=bool(args.get("single_source")),
        details=Details.of(records, len(domains)) if reading.details else NO_DETAILS,
        plugins=last.get("plugins") or {},
        data=(last.get("data") or {}) if "format_version" in last else {},
        recorded_dir=str(args.get("output_dir") or ""),
        outcome=outcome_of(last),
        start=last.get("start"),
        evaluation=last.get("evaluation") if last.get("format_version", 1) > 1 else None,
    )


def _lacks_records(records: list[Record]) -> bool:
    """Of a run of ours. DomainBed's forks may stop early."""
    last = records[-1]
    if "format_version" not in last or "evaluation" in last or not last["args"].get("checkpoint_freq"):
        return False
    expected = recorded_steps(last["args"]["steps"], last["args"]["checkpoint_freq"])
    return not {record["step"] for record in records} >= set(expected)


def _variant_names(records: list[Record]) -> list[str]:
    names = list(records[-1].get("variants") or ())
    if names and records[-1].get("format_version", 1) == 1:  # a hook's model may come late; these never did
        return [name for name in names if all(name in record["variants"] for record in records)]
    return names


def _domains(record: Record) -> tuple[str, ...]:
    if record.get("domains"):
        return tuple(map(str, record["domains"]))
    count = 0
    while accuracy_key(count, "out") in record or accuracy_key(count, "in") in record:  # a fork may skip either
        count += 1
    info = CATALOGUE.get(record["args"]["dataset"])
    return info.domains if info and len(info.domains) == count else tuple(f"env{i}" for i in range(count))


def _lost_its_loss(records: list[Record]) -> bool:
    losses = [r[name] for name in ("loss", "gen_loss", "disc_loss", "penalty") for r in records if name in r]
    return None in losses or not all(map(math.isfinite, losses))
