"""Each method's difference from a baseline, paired by trial and held-out domain."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

from domainbed_drm.core.errors import InputError, counted, unknown
from domainbed_drm.core.variants import merge_variants
from domainbed_drm.results.cells import Difference, Measure, test_accuracy, whole_trials
from domainbed_drm.results.experiments import Experiment, baseline_of, by_dataset, shared_differences
from domainbed_drm.results.intervals import ENOUGH_TRIALS, FEWEST_TRIALS, INTERVALS
from domainbed_drm.results.loading import OUT
from domainbed_drm.results.report import AVERAGE, ROW_COLUMNS, Report, Request, Shown
from domainbed_drm.results.rows import Row, dataset_title, name_of, rows_of
from domainbed_drm.results.selection import Selected

_NUMBERS = ("mean", "low", "high", "n_trials", "source_mean", "source_low", "source_high")
_NOTE = (
    "{}, paired by trial and held-out domain, with a 95% {} interval over whole trials. "
    "Source val: the same for the validation data of the sources."
)


def compare(experiments: Sequence[Experiment], request: Request) -> Report:
    check_baseline(experiments, request)
    report = Report(request=request, columns=(*ROW_COLUMNS, "baseline", "baseline_variant", "test_env", *_NUMBERS))
    for rule in request.rules:
        for group in by_dataset(experiments):
            _add_dataset(report, rule, group, request)
    return report


def check_baseline(experiments: Sequence[Experiment], request: Request) -> None:
    baselines = [e for e in experiments if request.baseline in (e.algorithm, e.labelled_algorithm)]
    if not baselines:
        present = ", ".join(dict.fromkeys(name for e in experiments for name in (e.algorithm, e.labelled_algorithm)))
        raise InputError(
            f"--table compare found no runs of {request.baseline}; --baseline can name one of {present}, and "
            "--baseline_variant a variant, a hook or an adapter of that"
        )
    if not request.baseline_variant:
        return
    variants = {row.variant for e in baselines for rule in request.rules for row in rows_of(e, rule)}
    if request.baseline_variant not in variants:
        if variants == {""}:
            raise InputError(f"--baseline_variant: {request.baseline} has no variants under these selection rules")
        raise unknown("--baseline_variant", request.baseline_variant, sorted(variants - {""}))


def _add_dataset(report: Report, rule: str, group: Sequence[Experiment], request: Request) -> None:
    dataset, headers = group[0].dataset, [*group[0].domains, AVERAGE]
    shown, warnings, against_whom = [], [], []
    trial_counts: set[int] = set()
    for experiment in group:
        baseline = baseline_of(experiment, group, request.baseline)
        if not baseline:
            warnings.append(f"{experiment.name} is left out: no runs of {request.baseline} have its setting.")
            continue
        warnings += _unlike(experiment, baseline)
        if baseline.label and experiment is not baseline:
            against_whom.append(f"{name_of(experiment)} is set against {name_of(baseline)}.")
        for row, other in paired_rows(experiment, baseline, rule, request.baseline_variant):
            test = differences_of(row, other, test_accuracy, request.interval)
            source = differences_of(row, other, partial(Selected.on_sources, part=OUT), request.interval)
            against = {"baseline": baseline.labelled_algorithm, "baseline_variant": other.variant}
            for domain, cell, on_sources in zip(headers, test, source, strict=True):
                if cell and on_sources:
                    numbers = (*_bounds(cell), cell.n_trials, *_bounds(on_sources))
                    report.add_line(rule, row, **against, test_env=domain, **dict(zip(_NUMBERS, numbers, strict=True)))
                    trial_counts.add(cell.n_trials or 0)
            if request.shows(
                row, usually=row.is_headline or (experiment is baseline and row.variant != experiment.predict_variant)
            ):
                shown.append(Shown(row, [*test, source[-1]]))

    warnings += _too_few_trials(dataset, trial_counts, request.interval)
    report.warnings += warnings
    name = request.renamed.get(request.baseline, request.baseline)
    metric = group[0].yardstick.shown
    unit = f"Points of {metric.name}" if metric.is_fraction else f"Differences of {metric.name}"
    notes = (
        [_NOTE.format(unit, request.interval), *against_whom] if shown else [f"There is nothing but {name} to compare."]
    )
    theirs = merge_variants(
        [*e.described.values()] for e in group if request.baseline in (e.algorithm, e.labelled_algorithm)
    )
    if wanted := request.baseline_variant:
        name += f" ({wanted}, transductive)" if wanted in theirs and theirs[wanted].transductive else f" ({wanted})"
    elif any(variant.name and not variant.is_add_on for variant in theirs.values()):
        notes.append(f"Each variant is compared with the same variant of {name}.")
    notes += warnings + report.explain(group, rule)
    title = f"Dataset: {dataset_title(group)}, {'gain over' if metric.higher_is_better else 'difference from'} {name}"
    report.add_table(title, rule, ["Algorithm", *headers, "Source val"], shown, notes, ranked=True)


def _unlike(experiment: Experiment, baseline: Experiment) -> list[str]:
    """Within one algorithm, the labels say what differs."""
    differing = shared_differences(experiment, baseline) if experiment.algorithm != baseline.algorithm else []
    return [f"{experiment.name} differs from {name_of(baseline)} in {', '.join(differing)} too."] if differing else []


def paired_rows(experiment: Experiment, baseline: Experiment, rule: str, wanted: str) -> Iterator[tuple[Row, Row]]:
    """Like with like, where the baseline has that variant too. A hook or an adapter meets the plain baseline."""
    theirs = {row.variant: row for row in rows_of(baseline, rule)}
    for row in rows_of(experiment, rule):
        has_like = row.variant in theirs and not row.described.is_add_on
        other = theirs.get(wanted or (row.variant if has_like else ""))
        if other and not (experiment is baseline and row.predicts_as == other.predicts_as):
            yield row, other


def differences_of(row: Row, baseline: Row, measure: Measure, interval: str = "t") -> list[Difference | None]:
    """For each domain, then for the average within the trials that have every domain."""
    by_domain, diverged = [], []
    for ours, theirs in zip(row.by_domain, baseline.by_domain, strict=True):
        paired = [trial for trial in ours if trial in theirs]
        by_domain.append({trial: 100 * (measure(ours[trial]) - measure(theirs[trial])) for trial in paired})
        diverged.append(any(selected.diverged for selected in (*ours.values(), *theirs.values())))
    averages = [fmean(gains[trial] for gains in by_domain) for trial in whole_trials(by_domain)]
    cells = [
        _difference(list(gains.values()), marked, interval) for gains, marked in zip(by_domain, diverged, strict=True)
    ]
    return [*cells, _difference(averages, any(diverged), interval)]


def _difference(gains: Sequence[float], diverged: bool, interval: str) -> Difference | None:
    return Difference(fmean(gains), None, len(gains), diverged, INTERVALS[interval](gains)) if gains else None


def _bounds(difference: Difference) -> tuple[float | None, ...]:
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
