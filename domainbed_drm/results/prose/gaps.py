"""Notes on why a cell is empty, or rests on fewer runs than its neighbours."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from domainbed_drm.core.errors import abridged, counted
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.results.prose.notes import Note
from domainbed_drm.results.reading.run_scores import IN, OUT, RunScores
from domainbed_drm.results.selection.experiments import Experiment
from domainbed_drm.results.selection.rows import Row, name_of
from domainbed_drm.results.selection.rules import survives_halving, winners

HALVED_NOTE = (
    "X on {}: halving stopped draws by their source validation accuracy, and any other selection needs them all. The "
    "same launch without --halving finishes them."
)


def halved_rows(experiment: Experiment) -> dict[str, int]:
    """The number of stopped runs of the algorithm or, where other runs finished those draws, of its rows."""
    if experiment.stopped:
        return {name_of(experiment): len(experiment.stopped)}
    names = [name for name in experiment.described if name in experiment.cut_short]
    return {Row(experiment, name).name: len(experiment.cut_short[name]) for name in names}


def missing_notes(experiments: Sequence[Experiment], rule: str) -> list[str]:
    notes = []
    without_pairs = []
    names = experiments[0].domains
    begun = {test_envs for experiment in experiments for test_envs, _, _ in experiment.begun}
    domains = [domain for domain in range(len(names)) if (domain,) in begun]
    if absent := [names[domain] for domain in experiments[0].targets if domain not in domains]:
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
        trained = [name for name in trained if name not in experiment.cut_short]
        if partial := [name for name in trained if variants and any(name not in v for v in variants)]:
            notes.append(f"Only some runs of {experiment.name} scored {abridged(partial, 3)}.")
        if broken := sorted({name or "predict" for run in experiment.runs.values() for name, _ in run.not_finite}):
            notes.append(f"Some logits of {abridged(broken, 3)} in {experiment.name} weren't finite; ! marks that too.")
        notes += unscored_notes(experiment, rule, [(domain,) for domain in domains])
    notes += _too_few_labels_notes(experiments)
    if without_pairs:
        algorithms = abridged(
            list(dict.fromkeys(experiment.new_name or experiment.algorithm for experiment in without_pairs)), 8
        )
        text = (
            f"Missing for {algorithms} on {{}}: the runs that hold out pairs of domains. "
            "Leave-one-out needs three domains or more, and a sweep without --single_test_envs."
        )
        notes.append(Note.on(without_pairs[0].dataset, text))
    return notes


def missing_note(experiment: Experiment, needed: Iterable[tuple[int, ...]]) -> list[str]:
    missing = experiment.missing(needed)
    if not missing:
        return []
    runs = f"{counted(len(missing), 'run')} of {experiment.name}"
    text = f"Missing or unfinished: {runs}, holding out {abridged(missing, 6)}."
    return [Note.of(text, "Runs are missing or unfinished on {}; the benchmark table lists them.", experiment.dataset)]


def _lacks_labels(run: RunScores, variant: str, target: int) -> bool:
    """Whether a variant with labels was scored on the sources, and yet never on the target."""
    if variant not in run.variants or not any(own.labels for own in run.described if own.name == variant):
        return False
    is_scored = ~np.isnan(run.scores[run.variants.index(variant)])
    return is_scored.any() and not is_scored[:, target, IN].any() and run.defines(run.yardstick.shown, target, IN)


def _too_few_labels_notes(experiments: Sequence[Experiment]) -> list[str]:
    lacking = {
        (variant.labels, target)
        for experiment in experiments
        for variant in experiment.described.values()
        for run in (experiment.runs.values() if variant.labels else ())
        for target in run.test_envs
        if run.finished and _lacks_labels(run, variant.name, target)
    }
    like = experiments[0]
    notes: list[str] = []
    for count in sorted({count for count, _ in lacking}):
        names = abridged([like.domains[target] for own, target in sorted(lacking) if own == count], 8)
        text = f"X on {like.dataset} for @{count}: the out split of {names} has too few samples to label."
        kind = f"X for @{count}: a held-out domain's out split has too few samples to label on {{}}."
        notes.append(Note.of(text, kind, like.dataset))
    return notes


def skipped_tests(run: RunScores) -> bool:
    """As under --eval selected, which leaves some steps without a test score."""
    unscored = np.isnan(run.scores[0, :, run.test_envs[0], IN])
    return len(run.test_envs) == 1 and bool(unscored.any() and not unscored.all())


def unscored_notes(experiment: Experiment, rule: str, held_out: Sequence[tuple[int, ...]]) -> list[str]:
    """Of the runs that selection can't weigh, and the selected models that have no score to show."""
    yardstick = experiment.yardstick
    notes: list[str] = []
    if experiment.cut_short and not survives_halving(experiment, rule):
        if experiment.stopped:
            return [Note.on(experiment.dataset, HALVED_NOTE)]
        notes.append(HALVED_NOTE.format(f"{experiment.dataset} for {abridged(list(halved_rows(experiment)))}"))
    singles = [run for run in experiment.runs.values() if len(run.test_envs) == 1]
    if rule == "oracle" and any(
        np.isnan(run.scores[0, :, run.test_envs[0], OUT]).all() for run in singles if yardstick.is_usual
    ):
        notes.append(
            f"The oracle needs the held-out domain's out split, which runs on {experiment.dataset} didn't score."
        )
    has_gaps = rule == "leave_one_out" and any(map(skipped_tests, experiment.runs.values()))
    is_waiting = any(not (run.finished or run.stopped) for run in singles)
    has_later_rows = any(variant.afterwards for variant in experiment.described.values())
    if yardstick.is_usual and not (has_gaps or is_waiting or has_later_rows):
        return notes
    notes += _blind_notes(experiment) + _undefined_notes(experiment, rule, held_out)
    if yardstick.select_by.name != ACCURACY and has_later_rows:
        notes.append("The rows of sweep evaluate are left out, since accuracy selected their models.")
    lacking = Counter[str]()
    for test_envs in held_out:
        for target in test_envs:
            for _, name, won in winners(experiment, rule, test_envs, target):
                if math.isnan(won.test) and won.run.defines(yardstick.shown, target, IN):
                    lacking[name] += not _lacks_labels(won.run, name, target)
    if lacking := +lacking:
        rows = [Row(experiment, name) for name in lacking]
        listed = abridged(
            [f"{row.name} ({lacking[row.variant]})" for row in sorted(rows, key=lambda r: not r.is_headline)]
        )
        remedy = "sweep evaluate scores those that were kept, if it is given their --adapters and --ensembles"
        if yardstick.select_by.name != ACCURACY:
            remedy = "the kept models, and the steps that --eval selected scores, are those that accuracy selects"
        if is_waiting and not has_later_rows:
            remedy = "under --eval selected, a run scores the test only when it ends"
        if has_gaps:
            remedy = "--eval selected scores the test only at the steps that the other two rules can choose"
        lack = f"Under {rule}, selected models on {{}} have no {yardstick.shown.name}, so their cells are empty"
        text = f"{Note.on(experiment.dataset, lack)}: {listed}; {remedy}."
        notes.append(Note.of(text, f"{lack}; {remedy}.", experiment.dataset))
    return notes


def _blind_notes(experiment: Experiment) -> list[str]:
    """Of runs that were made, or begun, before the metric that selects was there."""
    metric, blind = experiment.yardstick.select_by, Counter[str]()
    for run in experiment.runs.values():
        unscored = np.isnan(run.criteria[0]).all(axis=(1, 2))
        if unscored[0] and not (run.undefined[metric.name] or ("", run.steps[0]) in run.not_finite):
            blind["" if unscored.all() else "the first steps of "] += 1
    return [
        f"Selection leaves out {part}{counted(count, 'run')} of {experiment.name} that recorded no {metric.name}. "
        "Only training again can add it for every step."
        for part, count in blind.items()
    ]


def _undefined_notes(experiment: Experiment, rule: str, held_out: Sequence[tuple[int, ...]]) -> list[str]:
    shown, select_by = experiment.yardstick.shown, experiment.yardstick.select_by
    untested, unheard = set(), set()
    for (test_envs, trial, _), run in experiment.runs.items():
        if test_envs in held_out:
            untested |= {(domain, trial) for domain in test_envs if not run.defines(shown, domain, IN)}
        if rule == "leave_one_out":
            validating, part = test_envs * (len(test_envs) == 2), IN
        else:
            validating, part = (test_envs if rule == "oracle" else tuple(run.sources)) * (test_envs in held_out), OUT
        unheard |= {(domain, trial) for domain in validating if not run.defines(select_by, domain, part)}
    outcomes = [
        (untested, shown, "test", "Those cells are empty."),
        (
            unheard,
            select_by,
            "validation",
            f"Under {rule}, any other domains select; if none can, the trial is left out.",
        ),
    ]
    notes: list[str] = []
    for places, metric, data, outcome in outcomes:
        if places:
            where = abridged([f"{experiment.domains[domain]} (trial {trial})" for domain, trial in sorted(places)])
            start = f"{metric.name} is undefined, as it is for one class alone, on"
            text = f"{start} {experiment.dataset}'s {data} data of {where}. {outcome}"
            notes.append(Note.of(text, f"{start} some {data} data of {{}}. {outcome}", experiment.dataset))
    return notes
