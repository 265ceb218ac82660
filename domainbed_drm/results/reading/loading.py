"""Turns records, ours or DomainBed's, into each run's scores."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np

from domainbed_drm.core.catalogue import CATALOGUE
from domainbed_drm.core.errors import InputError, describe, log
from domainbed_drm.core.metrics import ACCURACY, MetricInfo
from domainbed_drm.core.plugins.code_parts import Digests, is_same_code, recorded_code
from domainbed_drm.core.registry import METRICS
from domainbed_drm.core.spec.identity import add_ons_of, identity_of, setting_of
from domainbed_drm.core.store.portable import portable, without_paths
from domainbed_drm.core.store.records import (
    EVALUATIONS,
    RESULTS,
    Record,
    StoredRun,
    accuracy_key,
    outcome_of,
    recorded_steps,
)
from domainbed_drm.core.variants import variants_of
from domainbed_drm.results.reading import domainbed
from domainbed_drm.results.reading.details import NO_DETAILS, Details
from domainbed_drm.results.reading.inputs import ASKED_DOMAINS, stored_runs
from domainbed_drm.results.reading.metric_values import metric_values, recorded_metrics, undefined_splits
from domainbed_drm.results.reading.run_scores import RunScores
from domainbed_drm.results.reading.slim import SLIM, refuse_slim, without_slim_twins
from domainbed_drm.results.reading.yardstick import Yardstick, find_metric


@dataclass
class _Reading:
    details: bool
    metric: str
    select_by: str
    recorded: dict[MetricInfo, list[Digests]] = field(default_factory=dict)  # with the code of their runs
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
                parts = domainbed.in_our_format(stored)
                foreign.append(stored.path)
            if found := [run for part in parts for run in _attempts(part, reading)]:
                runs += found
            elif Path(stored.path).parent.name != EVALUATIONS:  # a table's notes say what is unscored
                unrecorded.append(stored.path)
        if len(runs) == before:
            raise InputError(f"the input {root} has no records: no {RESULTS} with any, in it or in its subfolders")
    domainbed.warn_of_unread(foreign)
    runs = without_slim_twins(runs)
    if select_by != ACCURACY:
        refuse_slim(runs, f"selection by {select_by}")
    for dataset, digests in reading.groups.items():
        if len(digests) > 1:
            raise InputError(f"the groups of {dataset} differ between these records, so worst_group can't be compared")
    pairs = permutations(reading.recorded.items(), 2)  # formats 1 and 2 gave the same code another version
    older = {old for (old, then), (new, now) in pairs if old.name == new.name and is_same_code(then, now)}
    yardstick = Yardstick(*(find_metric(name, reading.recorded.keys() - older) for name in (metric, select_by)))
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
    ours = last if "format_version" in last else {}  # a fork of DomainBed may mean something else by our keys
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
        for info, code in ((info, recorded_code(record)) for record in records for info in recorded_metrics(record)):
            if code not in reading.recorded.setdefault(info, []):
                reading.recorded[info].append(code)

    setting = without_paths(setting_of(args)) | (
        {"data": args["dataset_digest"][:8]} if args.get("dataset_digest") else {}
    )
    if not ours:
        setting |= domainbed.edited_defaults(last)
    reached_end = not setting.get("steps") or last["step"] >= setting["steps"] - 1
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
        plugins=recorded_code(last),
        data=ours.get("data") or {},
        recorded_dir=str(args.get("output_dir") or ""),
        outcome=outcome_of(last),
        start=last.get("start"),
        evaluation=last.get("evaluation") if last.get("format_version", 1) > 1 else None,
        undefined={metric: undefined_splits(records, metric) for metric in {reading.metric, reading.select_by}},
        constant=ours.get("constant") or {},
        caveats={(name, r["step"]): text for r in records if "caveats" in r for name, text in r["caveats"].items()},
        summaries=ours.get("summaries", {}),
        asked=last.get(ASKED_DOMAINS) or range(len(domains)),
        slim=Path(stored.path).parent.name if ours.get(SLIM) is True else "",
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
