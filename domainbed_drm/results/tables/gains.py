"""Several datasets at a glance: each method's gain over a baseline on each, and its mean, worst case and wins."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from domainbed_drm.core.hparams import BACKBONE_HPARAMS
from domainbed_drm.core.spec.identity import describe_setting, differing_keys, hparam_name
from domainbed_drm.results.prose.cautions import cautions
from domainbed_drm.results.prose.gaps import missing_notes
from domainbed_drm.results.prose.settings import fairness_notes
from domainbed_drm.results.selection.cells import Difference, on_test
from domainbed_drm.results.selection.differences import baseline_of, differences_of, paired_rows
from domainbed_drm.results.selection.experiments import Experiment, by_dataset
from domainbed_drm.results.selection.grouping import label_siblings
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, all_rows, rename
from domainbed_drm.results.tables.base import ROW_COLUMNS, Entry, Shown, TableSet
from domainbed_drm.results.tables.compare import check_baseline, unlike_notes

_NOTE = (
    "A dataset's column is the mean over its held-out domains and paired trials. Mean: each dataset counts alike. "
    "Wins: the datasets on which the row is better than {}, by however little."
)
_FEWER_NOTE = "With {} labels, Mean, Worst and Wins rest on only {} of the {} datasets, so other groups' don't compare."

Gains = dict[str, tuple[Row, Difference | None]]  # on one dataset, by the row's usual name


def gains(experiments: Sequence[Experiment], request: Request) -> TableSet:
    check_baseline(experiments, request)
    built = TableSet(request=request, columns=(*ROW_COLUMNS, "statistic", "value", "n_trials", "n_datasets"))
    experiments = list(_with_backbones_apart(experiments))
    label_siblings(experiments)
    rename(experiments, request.renamed)
    for rule in request.rules:
        _add_rule(built, rule, experiments)
    return built


def _with_backbones_apart(experiments: Sequence[Experiment]) -> Iterator[Experiment]:
    """Copies, in which a dataset under another backbone is another dataset."""
    for group in by_dataset(experiments):
        keys = [key for key in differing_keys([e.setting for e in group]) if hparam_name(key) in BACKBONE_HPARAMS]
        for e in group:
            yield replace(e, dataset=f"{e.dataset} [{describe_setting(e.setting, keys)}]" if keys else e.dataset)


def _add_rule(built: TableSet, rule: str, experiments: Sequence[Experiment]) -> None:
    request, metric = built.request, experiments[0].yardstick.shown
    against = request.baseline_name + f" ({request.baseline_variant})" * bool(request.baseline_variant)
    datasets, columns, left_out, notes = [], [], [], []
    for group in by_dataset(experiments):
        warnings = missing_notes(group, rule)
        column = _gains_on(group, rule, request, warnings)
        rows = [row for row in all_rows(group, rule) if row.is_headline]
        built.explain(group, rule, rows, warnings)
        notes += warnings
        if any(gain for _, gain in column.values()):
            datasets.append(group[0].dataset)
            columns.append(column)
            notes += cautions(group, rows, rule) + fairness_notes(group)
        else:
            left_out.append(group[0].dataset)
    if left_out:
        why = f"no row there has a value of {metric.name} to set against that of {against}"
        notes.insert(0, f"Left out under {rule}: {', '.join(left_out)}, since {why}.")
        built.warnings.append(notes[0])

    shown = []
    for name in dict.fromkeys(name for column in columns for name in column):
        pairs = [column[name] for column in columns if name in column]
        for row, gain in pairs:
            if gain:
                built.add_line(rule, row, statistic="gain", value=gain.mean, n_trials=gain.n_trials, n_datasets=1)
        row = max((row for row, _ in pairs), key=lambda row: row.experiment.copies)  # so that their mark is shown
        cells = [column[name][1] if name in column else None for column in columns]
        due = [cell for cell, column in zip(cells, columns, strict=True) if _counts_for(row, column)]
        entries = [*cells, *_sum_up(built, rule, row, due)]
        if due and len(due) < len(cells):
            notes.append(_FEWER_NOTE.format(row.described.labels, len(due), len(cells)))
            built.notes.append(notes[-1])
        built.given_names.update(row.spellings)
        if request.shows(row):
            shown.append(Shown(row, entries))
    if any(None in row.entries for row in shown):
        notes.insert(0, f"X: the row and {against} share no trial that has a score for every held-out domain.")
    title = f"{'Gain over' if metric.higher_is_better else 'Difference from'} {against}"
    headers = ["Algorithm", *datasets, "Mean", "Worst", "Wins"]
    built.add_table(title, rule, headers, shown, [_NOTE.format(against)] * bool(shown) + notes, ranked=True)


def _gains_on(group: Sequence[Experiment], rule: str, request: Request, warnings: list[str]) -> Gains:
    found: Gains = {}
    for experiment in group:
        if baseline := baseline_of(experiment, group, request.baseline):
            warnings += unlike_notes(experiment, baseline)
            for row, other in paired_rows(experiment, baseline, rule, request.baseline_variant):
                gain = differences_of(row, other, on_test)[-1]
                found.setdefault(row.usual_name, (row, gain and replace(gain, interval=None)))
        else:
            warnings.append(f"{experiment.name} is left out: no runs of {request.baseline_name} have its setting.")
    return found


def _counts_for(row: Row, column: Gains) -> bool:
    """A dataset with a domain too small to give so many labels is out of reach for the whole group."""
    labels = row.described.labels
    return not labels or any(gain and other.described.labels == labels for other, gain in column.values())


def _sum_up(built: TableSet, rule: str, row: Row, cells: Sequence[Difference | None]) -> list[Entry]:
    """Nothing if a dataset is missing: a summary of the easy ones would flatter."""
    present = [cell for cell in cells if cell]
    if not present or len(present) < len(cells):
        return [None] * 3
    sign = 1 if row.experiment.yardstick.shown.higher_is_better else -1
    n_trials = min(cell.n_trials or 0 for cell in present)
    mean = Difference(fmean(cell.mean for cell in present), None, n_trials, any(cell.diverged for cell in present))
    worst = min(present, key=lambda cell: sign * cell.mean)
    wins = sum(sign * round(cell.mean, 9) > 0 for cell in present)
    for statistic, value in (("mean", mean.mean), ("worst", worst.mean), ("wins", wins)):
        built.add_line(
            rule, row, dataset="", statistic=statistic, value=value, n_trials=n_trials, n_datasets=len(cells)
        )
    return [mean, worst, f"{wins} of {len(cells)}"]
