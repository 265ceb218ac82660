"""Adds what `sweep evaluate` has scored to the runs whose models it scored."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from domainbed_drm.core.errors import counted, log
from domainbed_drm.core.variants import Variant
from domainbed_drm.results.reading.run_scores import RunScores


def with_evaluations(loaded: Sequence[RunScores]) -> list[RunScores]:
    """The training runs. What training recorded always stands, and evaluations only fill the gaps."""
    runs = [run for run in loaded if run.evaluation is None]
    if len(runs) == len(loaded):
        return runs
    draws = defaultdict(set)
    for run in runs:
        if run.finished:
            draws[run.cell].add(run.draw)
    evaluations = [run for run in loaded if run.evaluation is not None and run.finished]
    # An ensemble stands for its cell only as long as the cell has no other draws.
    evaluations = [e for e in evaluations if set(_facts(e).get("draws") or draws[e.cell]) == draws[e.cell]]

    versions = defaultdict(set)
    by_run = defaultdict(list)
    for evaluation in sorted(evaluations, key=lambda e: e.path.rpartition("/")[2]):
        by_run[evaluation.key].append(evaluation)
        for variant in evaluation.variants:
            versions[variant].add(_facts(evaluation)["versions"].get(variant, ""))
    if orphans := by_run.keys() - {run.key for run in runs}:
        log.warning("left out the evaluations of %s that no input holds", counted(len(orphans), "run"))
    several = {variant for variant, found in versions.items() if len(found) > 1}
    return [_filled(run, by_run.get(run.key, ()), several) for run in runs]


def _facts(evaluation: RunScores) -> dict:
    return evaluation.evaluation or {}


def _filled(run: RunScores, evaluations: Sequence[RunScores], several: Collection[str]) -> RunScores:
    """A variant that was scored with `several` versions of its plugin gets a row for each."""
    evaluations = [evaluation for evaluation in evaluations if _facts(evaluation)["outcome"] == run.outcome]
    if evaluations:
        run = replace(run, scores=run.scores.copy(), criteria=run.criteria.copy())
    trained = run.variants
    for evaluation in evaluations:
        (steps,) = np.nonzero(run.steps == evaluation.steps[0])
        described = {variant.name: variant for variant in evaluation.described}
        versions = _facts(evaluation)["versions"]
        renamed = {name: f"{name} [version {versions.get(name)}]" for name in several if name not in trained}
        for row, recorded in enumerate(evaluation.variants) if len(steps) else ():
            name = renamed.get(recorded, recorded)
            if name not in trained:
                _add_variant(run, replace(described[recorded], name=name, afterwards=True))
            # The criteria of training's own variants stay as they are, so an evaluation changes no selection.
            ours = run.scores[run.variants.index(name), steps[0]]
            np.copyto(ours, evaluation.scores[row, 0], where=np.isnan(ours))
        run.not_finite |= {(renamed.get(name, name), step) for name, step in evaluation.not_finite}
        run.summaries = {**evaluation.summaries, **run.summaries}
        run.slim = run.slim or evaluation.slim
        shown = run.yardstick.shown.name
        run.undefined = {**run.undefined, shown: run.undefined[shown] | evaluation.undefined[shown]}
        run.details = run.details.with_evaluation(evaluation.details, renamed, steps, len(run.steps))
    return run


def _add_variant(run: RunScores, variant: Variant) -> None:
    if variant.name not in run.variants:
        unscored = np.full_like(run.scores[:1], np.nan)
        run.variants += (variant.name,)
        run.described += (variant,)
        run.scores = np.concatenate([run.scores, unscored])
        run.criteria = np.concatenate([run.criteria, unscored])
