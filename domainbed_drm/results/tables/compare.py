"""Each method's difference from a baseline, paired by trial and held-out domain."""

from collections.abc import Sequence
from itertools import product

from domainbed_drm.core.errors import InputError, counted, unknown
from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.core.variants import merge_variants
from domainbed_drm.results.selection.cells import Difference, on_test, on_validation
from domainbed_drm.results.selection.differences import (
    ENOUGH_TRIALS,
    FEWEST_TRIALS,
    baseline_of,
    differences_of,
    paired_rows,
    shared_differences,
)
from domainbed_drm.results.selection.experiments import Experiment, all_runs, by_dataset
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, dataset_title, name_of, rows_of
from domainbed_drm.results.tables.base import ROW_COLUMNS, Shown, TableSet

_NUMBERS = ("mean", "low", "high", "n_trials", "source_mean", "source_low", "source_high")
_NOTE = (
    "{}, paired by trial and held-out domain, with a 95% {} interval over whole trials. "
    "Source val: the same for the validation data of the sources."
)


def compare(experiments: Sequence[Experiment], request: Request) -> TableSet:
    check_baseline(experiments, request)
    built = TableSet(request=request, columns=(*ROW_COLUMNS, "baseline", "baseline_variant", "test_env", *_NUMBERS))
    for rule, group in product(request.rules, by_dataset(experiments)):
        _add_dataset(built, rule, group)
    return built


def check_baseline(experiments: Sequence[Experiment], request: Request) -> None:
    baselines = [e for e in experiments if e.is_called(request.baseline)]
    if not baselines:
        present = ", ".join(dict.fromkeys(name for e in experiments for name in (e.algorithm, e.labelled_algorithm)))
        raise InputError(
            f"the table found no runs of {request.baseline}; --baseline can name one of {present}, and "
            "--baseline_variant a variant, a hook or an adapter of that"
        )
    if not request.baseline_variant:
        return
    variants = {row.variant for e in baselines for rule in request.rules for row in rows_of(e, rule)}
    if request.baseline_variant not in variants:
        if variants == {""}:
            raise InputError(f"--baseline_variant: {request.baseline} has no variants under these selection rules")
        raise unknown("--baseline_variant", request.baseline_variant, sorted(variants - {""}))


def _add_dataset(built: TableSet, rule: str, group: Sequence[Experiment]) -> None:
    request, dataset, headers = built.request, group[0].dataset, group[0].columns
    shown, warnings, against_whom = [], [], []
    compared: dict[tuple[Experiment, str], Row] = {}
    trial_counts: set[int] = set()
    for experiment in group:
        baseline = baseline_of(experiment, group, request.baseline)
        if not baseline:
            warnings.append(f"{experiment.name} is left out: no runs of {request.baseline_name} have its setting.")
            continue
        warnings += unlike_notes(experiment, baseline)
        if baseline.label and experiment is not baseline:
            against_whom.append(f"{name_of(experiment)} is set against {name_of(baseline)}.")
        for row, other in paired_rows(experiment, baseline, rule, request.baseline_variant):
            test = differences_of(row, other, on_test, request.interval)
            source = differences_of(row, other, on_validation, request.interval)
            against = {"baseline": baseline.labelled_algorithm, "baseline_variant": other.variant}
            for domain, cell, on_sources in zip(headers, test, source, strict=True):
                if cell:
                    numbers = (*_bounds(cell), cell.n_trials, *_bounds(on_sources))
                    built.add_line(rule, row, **against, test_env=domain, **dict(zip(_NUMBERS, numbers, strict=True)))
                    trial_counts.add(cell.n_trials or 0)
            is_baselines_variant = experiment is baseline and row.variant != experiment.predict_variant
            if request.shows(row, usually=row.is_headline or is_baselines_variant):
                shown.append(Shown(row, [*test, source[-1]]))
                compared |= {(own.experiment, own.variant): own for own in (other, row)}

    warnings += _too_few_trials(dataset, trial_counts, request.interval)
    metric = group[0].yardstick.shown
    if metric.name != ACCURACY and any(run.slim for run in all_runs(group)):
        warnings.append(f"X under Source val: a slim pack has no {metric.name} of the sources, only their accuracy.")
    built.warnings += warnings
    name = request.baseline_name
    unit = f"Points of {metric.name}" if metric.is_fraction else f"Differences of {metric.name}"
    notes = [_NOTE.format(unit, request.interval), *against_whom]
    if not shown:
        notes = [f"There is nothing but {name} to compare."]
    baselines = [e for e in group if e.is_called(request.baseline)]
    theirs = merge_variants([*e.described.values()] for e in baselines)
    if wanted := request.baseline_variant:
        name += f" ({wanted}, transductive)" if wanted in theirs and theirs[wanted].transductive else f" ({wanted})"
        name = next((e.new_names[wanted] for e in baselines if wanted in e.new_names), name)
    elif any(variant.name and not variant.is_add_on for variant in theirs.values()):
        notes.append(f"Each variant is compared with the same variant of {name}.")
    notes += warnings + built.explain(group, rule, list(compared.values()))
    title = f"Dataset: {dataset_title(group)}, {'gain over' if metric.higher_is_better else 'difference from'} {name}"
    built.add_table(title, rule, ["Algorithm", *headers, "Source val"], shown, notes, ranked=True)


def unlike_notes(experiment: Experiment, baseline: Experiment) -> list[str]:
    """Within one algorithm, the labels say what differs."""
    differing = shared_differences(experiment, baseline) if experiment.algorithm != baseline.algorithm else []
    return [f"{experiment.name} differs from {name_of(baseline)} in {', '.join(differing)} too."] if differing else []


def _bounds(difference: Difference | None) -> tuple[float | None, ...]:
    if difference is None:
        return None, None, None
    return difference.mean, *(difference.interval or (None, None))


def _too_few_trials(dataset: str, counts: set[int], interval: str) -> list[str]:
    warnings = []
    fewest, enough = (FEWEST_TRIALS, ENOUGH_TRIALS) if interval == "bootstrap" else (2, 2)
    if too_few := [count for count in counts if count < fewest]:
        warnings.append(
            f"{dataset}: too few trials for an interval ({counted(max(too_few), 'paired trial')}); it needs {fewest}."
        )
    if few := [count for count in counts if fewest <= count < enough]:
        warnings.append(
            f"{dataset}: with only {min(few)} trials the intervals are too narrow, since none can reach past its most "
            f"extreme trial. With 3 they hold the true value about 75% of the time, and with {ENOUGH_TRIALS} about 90%."
        )
    return warnings
