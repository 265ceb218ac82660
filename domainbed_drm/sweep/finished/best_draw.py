"""The hyperparameters that a finished sweep's source validation recommends for one last training."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from domainbed_drm.core.best_step import best_steps
from domainbed_drm.core.errors import InputError, abridged
from domainbed_drm.results.reading.loading import load_runs
from domainbed_drm.results.reading.run_scores import RunScores
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.grouping import group_runs
from domainbed_drm.results.selection.rules import source_merit
from domainbed_drm.results.selection.versions import COPY


def choose_from_sweep(sweep: str | Path, dataset: str | None, algorithm: str | None, metric: str) -> RunScores:
    """A run of the best draw, whose curves are averaged over the held-out domains. No test score is read."""
    runs, unrecorded = load_runs([sweep], details=True, select_by=metric)
    if all(np.isnan(source_merit(run)).all() for run in runs):  # as in format 1, which has only accuracy
        runs, unrecorded = load_runs([sweep], details=True)
    experiments = group_runs(runs, unrecorded, include_incomplete=False)
    if len({experiment.dataset for experiment in experiments}) > 1:  # else `dataset` may be a larger copy of the one
        experiments = _only(experiments, "dataset", dataset, sweep)
    experiments = _only(experiments, "algorithm", algorithm, sweep)
    if len({(e.domains, e.setting.get("data"), e.setting.get(COPY)) for e in experiments}) > 1:
        raise InputError(f"{sweep} has runs on different data, whose validation can't be compared; name one sweep")
    by_draw = defaultdict(list)
    for experiment in experiments:
        for run in (experiment.runs | experiment.stopped).values():
            if len(run.test_envs) == 1 and "format_version" in run.details.last:
                by_draw[experiment, json.dumps(run.hparams, sort_keys=True)].append(run)
    if not by_draw:
        raise InputError(f"{sweep} has no finished run of ours of {experiments[0].algorithm} that holds out one domain")
    # A draw that lacks a hard domain would have an unfair lead.
    held_out = {run.test_envs for runs in by_draw.values() for run in runs}
    whole = [runs for runs in by_draw.values() if {run.test_envs for run in runs} == held_out]
    if not whole:
        raise InputError(f"no draw in {sweep} has finished for every held-out domain; launch the sweep again first")
    return whole[int(best_steps([_merit(runs) for runs in whole]))][0]


def _only(experiments: Sequence[Experiment], kind: str, name: str | None, sweep: str | Path) -> list[Experiment]:
    present = list(dict.fromkeys(getattr(experiment, kind) for experiment in experiments))
    if name not in present and (name or len(present) > 1):
        lacking = f"no runs of the {kind} {name}" if name else f"more than one {kind}"
        raise InputError(f"{sweep} has {lacking}; --{kind} can name one of {abridged(present, 20)}")
    return [experiment for experiment in experiments if name in (None, getattr(experiment, kind))]


def _merit(runs: Sequence[RunScores]) -> float:
    first = runs[0]
    variant = next((own.name for own in first.described if own.recommended and own.name in first.variants), "")
    curves = [source_merit(run)[run.variants.index(variant) if variant in run.variants else 0] for run in runs]
    # Halving may have stopped some, so a draw competes over the steps that all its runs took.
    shortest = min(map(len, curves))
    shared = np.mean([own[:shortest] for own in curves], axis=0)
    return float(shared[int(best_steps(shared))])
