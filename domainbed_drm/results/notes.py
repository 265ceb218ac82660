"""The notes under a table: what its rows were run with, what makes them unlike, and why a cell is empty."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from domainbed_drm.core.errors import abridged, counted
from domainbed_drm.core.identity import describe_setting, differing_keys, hparam_key
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.results.experiments import Experiment, edited_plugins
from domainbed_drm.results.loading import IN, OUT, RunScores
from domainbed_drm.results.rows import Row
from domainbed_drm.results.selection import survives_halving, winners
from domainbed_drm.results.versions import COPY

HALVED_NOTE = (
    "X on {}: halving stopped draws by their source validation accuracy, and any other selection needs them all. The "
    "same launch without --halving finishes them."
)
ORACLE_NOTE = "The oracle selects with labels of the held-out domain, so it is not a domain-generalization result."


def setting_notes(experiments: Sequence[Experiment]) -> list[str]:
    """What these experiments of one dataset were run with, and where they aren't like for like."""
    settings = [experiment.setting for experiment in experiments]
    differing = differing_keys(settings)
    shared = [key for key in settings[0] if key not in differing and settings[0][key] is not None]
    sizes = {e: f"{counted(len(e.draws), 'draw')}, {counted(len(e.trials), 'trial')}" for e in experiments}
    is_same_size = len(set(sizes.values())) == 1
    notes = []
    if common := _joined(sizes[experiments[0]] if is_same_size else "", describe_setting(settings[0], shared)):
        notes.append(f"Setting: {common}.")

    algorithms_with: dict[str, list[str]] = defaultdict(list)
    for experiment in experiments:
        given = [describe_setting(experiment.setting, [key]) for key in sorted(differing) if key in experiment.setting]
        unlabelled = [fact for fact in given if f", {fact}, " not in f", {experiment.label}, "]
        if own := _joined("" if is_same_size else sizes[experiment], *unlabelled):
            algorithms_with[own].append(experiment.labelled_algorithm)
    if algorithms_with:
        groups = [f"{', '.join(names)}: {own}" for own, names in algorithms_with.items()]
        notes.append(f"Rows differ: {'; '.join(groups)}.")
    if edited := edited_plugins(experiments):
        notes.append(f"Rows differ in their version of the plugin {abridged(edited)}.")
    return notes + fairness_notes(experiments) + frozen_notes(experiments)


def fairness_notes(experiments: Sequence[Experiment]) -> list[str]:
    """What makes these rows of one dataset unfit to compare, with each other or with published ones."""
    notes = _unequal_search_notes(experiments) + _halving_notes(experiments)
    dataset, names_with = experiments[0].dataset, defaultdict(list)
    for experiment in experiments:
        names_with[abridged(experiment.data_differences, 8)].append(experiment.labelled_algorithm)
    for differences, names in names_with.items():
        whose = "this copy" if len(names) == len(experiments) else f"the copy of {', '.join(names)}"
        notes += [f"Not the published {dataset}: {whose} has {differences}."] * bool(differences)
    if len({(e.setting.get(COPY), e.setting.get("data")) for e in experiments}) > 1:
        notes.append(f"The rows are from different copies of {dataset}, and can't be compared.")
    return notes


def _halving_notes(experiments: Sequence[Experiment]) -> list[str]:
    halved = [f"{e.labelled_algorithm}: {len(e.stopped):,} of {len(e.begun):,}" for e in experiments if e.stopped]
    where = f"on {experiments[0].dataset} early, by source validation"
    notes = [f"Successive halving stopped runs {where} ({'; '.join(halved)})."] if halved else []
    late = []
    for experiment in experiments:
        shown = [name for name, own in experiment.described.items() if name and own.shown and not own.afterwards]
        for name in shown:
            if any(name not in run.variants for run in experiment.stopped.values()):
                late.append(Row(experiment, name, []).name)
    if late:
        notes.append(f"Draws were stopped before they had a score for {', '.join(late)}, which had no say in that.")
    return notes


def _unequal_search_notes(experiments: Sequence[Experiment]) -> list[str]:
    names_with: dict[int, list[str]] = defaultdict(list)
    for experiment in experiments:
        names_with[len(experiment.draws)].append(experiment.labelled_algorithm)
    if len(names_with) < 2:
        return []
    sizes = "; ".join(f"{', '.join(names)}: {counted(count, 'draw')}" for count, names in names_with.items())
    return [f"The searches on {experiments[0].dataset} are unequal, which favours the larger ({sizes})."]


def frozen_notes(experiments: Sequence[Experiment]) -> list[str]:
    frozen = [e.labelled_algorithm for e in experiments if e.setting.get(hparam_key("freeze_backbone"))]
    if not frozen:
        return []
    whose = "" if len(frozen) == len(experiments) else f" in the freeze_backbone rows of {', '.join(frozen)}"
    return [f"Features were frozen{whose}: only a neck and the heads were trained."]


def _joined(*facts: str) -> str:
    return ", ".join(filter(None, facts))


def missing_notes(experiments: Sequence[Experiment], rule: str) -> list[str]:
    """Why a cell is empty, or rests on fewer runs than its neighbours."""
    notes = []
    without_pairs = []
    names = experiments[0].domains
    begun = {test_envs for experiment in experiments for test_envs, _, _ in experiment.begun}
    domains = [domain for domain in range(len(names)) if (domain,) in begun]
    if absent := [name for domain, name in enumerate(names) if domain not in domains]:
        notes.append(f"Missing: no run on {experiments[0].dataset} holds out {abridged(absent, 8)} alone.")
    for experiment in experiments:
        needed: list[tuple[int, ...]] = [(domain,) for domain in domains]
        if experiment.stopped and rule == "leave_one_out":
            notes += unscored_notes(experiment, rule, needed)
            continue
        if rule == "leave_one_out" and not experiment.holds_out(2):
            without_pairs.append(experiment)
            continue
        if rule == "leave_one_out":
            needed += filter(set(domains).intersection, combinations(range(len(names)), 2))
        notes += missing_note(experiment, needed)
        variants = {run.variants for run in experiment.runs.values() if len(run.test_envs) == 1}
        trained = [name for name in experiment.variants if not experiment.described[name].afterwards]
        if partial := [name for name in trained if variants and any(name not in v for v in variants)]:
            notes.append(f"Only some runs of {experiment.name} scored {abridged(partial, 3)}.")
        if broken := sorted({name or "predict" for run in experiment.runs.values() for name, _ in run.not_finite}):
            notes.append(f"Some logits of {abridged(broken, 3)} in {experiment.name} weren't finite; ! marks that too.")
        notes += unscored_notes(experiment, rule, [(domain,) for domain in domains])
    if without_pairs:
        algorithms = abridged(list(dict.fromkeys(experiment.algorithm for experiment in without_pairs)), 8)
        notes.append(
            f"Missing for {algorithms} on {without_pairs[0].dataset}: the runs that hold out pairs of domains. "
            "Leave-one-out needs three domains or more, and a sweep without --single_test_envs."
        )
    return notes


def missing_note(experiment: Experiment, needed: Iterable[tuple[int, ...]]) -> list[str]:
    missing = experiment.missing(needed)
    if not missing:
        return []
    runs = f"{counted(len(missing), 'run')} of {experiment.name}"
    return [f"Missing or unfinished: {runs}, holding out {abridged(missing, 6)}."]


def _skipped_tests(run: RunScores) -> bool:
    return len(run.test_envs) == 1 and bool(np.isnan(run.scores[0, :, run.test_envs[0], IN]).any())


def unscored_notes(experiment: Experiment, rule: str, held_out: Iterable[tuple[int, ...]]) -> list[str]:
    """Of the runs that selection can't weigh, and the selected models that have no score to show."""
    yardstick = experiment.yardstick
    notes: list[str] = []
    if experiment.stopped and not survives_halving(experiment, rule):
        return [HALVED_NOTE.format(experiment.dataset)]
    singles = [run for run in experiment.runs.values() if len(run.test_envs) == 1]
    if rule == "oracle" and any(
        np.isnan(run.scores[0, :, run.test_envs[0], OUT]).all() for run in singles if yardstick.is_usual
    ):
        notes.append(
            f"The oracle needs the held-out domain's out split, which runs on {experiment.dataset} didn't score."
        )
    has_gaps = rule == "leave_one_out" and any(map(_skipped_tests, experiment.runs.values()))
    if yardstick.is_usual and not has_gaps and not any(variant.afterwards for variant in experiment.described.values()):
        return notes
    if blind := sum(bool(np.isnan(run.criteria[0]).all()) for run in experiment.runs.values()):
        notes.append(
            f"Selection leaves out {counted(blind, 'run')} of {experiment.name} that recorded no "
            f"{yardstick.select_by.name}. Only training again can add it for every step."
        )
    if yardstick.select_by.name != ACCURACY and any(variant.afterwards for variant in experiment.described.values()):
        notes.append("The rows of sweep evaluate are left out, since accuracy selected their models.")
    lacking = Counter[str]()
    for test_envs in held_out:
        for target in test_envs:
            lacking.update(
                name for _, name, won in winners(experiment, rule, test_envs, target) if math.isnan(won.test)
            )
    if lacking:
        rows = [Row(experiment, name, []) for name in lacking]
        listed = abridged(
            [f"{row.name} ({lacking[row.variant]})" for row in sorted(rows, key=lambda r: not r.is_headline)]
        )
        remedy = "sweep evaluate scores those that were kept, if it is given their --adapters and --ensembles"
        if yardstick.select_by.name != ACCURACY:
            remedy = "the kept models, and the steps that --eval selected scores, are those that accuracy selects"
        if has_gaps:
            remedy = "--eval selected scores the test only at the steps that the other two rules can choose"
        notes.append(
            f"Under {rule}, selected models on {experiment.dataset} have no {yardstick.shown.name}, so their cells "
            f"are empty: {listed}; {remedy}."
        )
    return notes
