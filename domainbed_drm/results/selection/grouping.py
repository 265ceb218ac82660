"""Sorts runs into experiments, and warns of those that it leaves out."""

import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from domainbed_drm.core.errors import abridged, counted, log
from domainbed_drm.core.registry import ALGORITHMS, DATASETS
from domainbed_drm.core.seeding import run_seed
from domainbed_drm.core.spec.identity import canonical, describe_setting, differing_keys, hparam_name
from domainbed_drm.results.reading.later_scores import with_evaluations
from domainbed_drm.results.reading.run_scores import RunScores
from domainbed_drm.results.selection.experiments import Experiment, Slot, edited_plugins
from domainbed_drm.results.selection.versions import by_code, by_search_space, with_versions_apart


def group_runs(runs: Sequence[RunScores], unrecorded: Sequence[str], include_incomplete: bool) -> list[Experiment]:
    """Experiments in the order of the tables. Warns of every run that is left out."""
    runs = with_versions_apart(with_evaluations(runs))
    groups = defaultdict(list)
    for run in runs:
        groups[run.experiment_key].append(run)
    versions = [version for group in groups.values() for code in by_code(group) for version in by_search_space(code)]
    experiments = [e for version in versions for e in _experiments_of(version, include_incomplete)]
    label_siblings(experiments)
    _set_targets(experiments, runs)
    if edited := edited_plugins(experiments):
        log.warning("the runs used different versions of the plugin %s", abridged(edited))

    unfinished = [run.path for run in runs if not (run.finished or run.stopped)]
    if include_incomplete and unfinished:
        log.warning(
            "counted %s as if finished: %s", counted(len(unfinished), "incomplete run"), abridged(unfinished, 20)
        )
    elif unfinished:
        left_out = counted(len(unfinished), "incomplete run")
        log.warning("left out %s (--include_incomplete counts them): %s", left_out, abridged(unfinished, 20))
    if unrecorded:
        log.warning(
            "left out %s with no record: %s", counted(len(unrecorded), "incomplete run"), abridged(unrecorded, 20)
        )
    if cut := [run.path for run in runs if not run.has_last_step]:
        log.warning("the oracle leaves out runs whose last record is damaged: %s", abridged(cut, 20))

    return sorted(experiments, key=lambda e: (DATASETS.rank(e.dataset), ALGORITHMS.rank(e.algorithm), e.label))


def _experiments_of(runs: list[RunScores], include_incomplete: bool) -> list[Experiment]:
    # Seeds normally differ from run to run. They tell experiments apart only where two fill the same slot.
    seeds_clash = len({(_slot(run), run.seed) for run in runs}) > len({_slot(run) for run in runs})
    has_twins = len({_slot(run) for run in runs}) < len(runs)
    experiments: dict[object, Experiment] = {}
    repeated = []
    scored_with: dict[str, set[str]] = defaultdict(set)  # a run may be stopped before its hook has a model
    for run in runs if any(run.stopped for run in runs) else ():
        scored_with[repr(run.add_ons)].update(v.name for v in run.described if not (v.afterwards or v.picks_from))
    for run in sorted(runs, key=_precedence) if has_twins else runs:
        by_hand = seeds_clash and run.seed != run_seed(run.dataset, run.algorithm, run.test_envs, run.draw, run.trial)
        seed = run.seed if by_hand else None
        if seed not in experiments:
            setting = run.setting | ({"seed": seed} if by_hand else {})
            experiments[seed] = Experiment(run.dataset, run.algorithm, run.domains, setting, run.yardstick)
            experiments[seed].predict_variant = run.predict_variant
            experiments[seed].hparam_names = frozenset(run.hparams)
        experiment = experiments[seed]
        experiment.begun.add(_slot(run))
        if run.stopped:
            twin = experiment.runs.get(_slot(run))  # finished ones come first
            if twin is None:
                experiment.stopped.setdefault(_slot(run), run)
            for variant in scored_with[repr(run.add_ons)].difference(twin.variants if twin else ()):
                experiment.cut_short.setdefault(variant, set()).add(_slot(run))
                experiment.unheard |= {variant} - {*run.variants}
        if run.stopped or not (run.finished or include_incomplete):
            continue
        first = experiment.runs.setdefault(_slot(run), run)
        if first.add_ons != run.add_ons and np.array_equal(first.steps, run.steps):
            experiment.runs[_slot(run)] = first.joined_with(run)
        elif first is not run and run.finished:
            repeated.append(run.path)
    if repeated:
        log.warning("counted once %s that came twice: %s", counted(len(repeated), "run"), abridged(repeated))
    return list(experiments.values())


def _precedence(run: RunScores) -> tuple[object, ...]:
    """Among runs that fill one slot. It doesn't depend on the order of the inputs."""
    return (
        not run.finished,
        run.attempt,
        bool(run.slim),
        sorted(run.add_ons.items()),
        str(run.outcome),
        run.diverged,
        run.scores.tobytes(),
    )


def _slot(run: RunScores) -> Slot:
    return run.test_envs, run.trial, run.draw


def _set_targets(experiments: Sequence[Experiment], runs: Sequence[RunScores]) -> None:
    asked: dict[object, set[int]] = defaultdict(set)
    for run in runs:
        asked[run.dataset, run.domains].update(run.asked, run.test_envs * (len(run.test_envs) == 1))
    for experiment in experiments:
        experiment.targets = sorted(asked[experiment.dataset, experiment.domains])


def label_siblings(experiments: Sequence[Experiment]) -> None:
    siblings = defaultdict(list)
    for experiment in experiments:
        siblings[experiment.dataset, experiment.algorithm].append(experiment)
    for group in siblings.values():
        settings = [e.setting | {"domains": "/".join(e.domains)} for e in group]
        keys = differing_keys(settings)
        for experiment, setting in zip(group, settings, strict=True):
            unset = [key for key in keys if key not in setting and hparam_name(key) in experiment.hparam_names]
            used = {key: _used_value(experiments, experiment.algorithm, key) for key in unset}
            experiment.label = describe_setting(setting | used, keys)


def _used_value(experiments: Sequence[Experiment], algorithm: str, key: str) -> object:
    """Of a hyperparameter that nothing fixed. It is one word for all datasets, so that their averages share a row."""
    unfixed = [e for e in experiments if e.algorithm == algorithm and key not in e.setting]
    name = hparam_name(key) or ""
    values = [{json.dumps(canonical(run.hparams.get(name))) for run in e.runs.values()} for e in unfixed]
    if any(len(of_one) > 1 for of_one in values):
        return "searched"
    distinct = set().union(*values)
    return json.loads(distinct.pop()) if len(distinct) == 1 else "default"
