"""Several datasets at a glance: each method's gain over a baseline on each, and its mean, worst case and wins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from domainbed_drm.core.errors import abridged
from domainbed_drm.core.hparams import BACKBONE_HPARAMS
from domainbed_drm.core.spec.identity import describe_setting, differing_keys, hparam_key, hparam_name
from domainbed_drm.results.prose.cautions import cautions
from domainbed_drm.results.prose.gaps import missing_notes
from domainbed_drm.results.prose.notes import merged
from domainbed_drm.results.prose.settings import fairness_notes
from domainbed_drm.results.selection.cells import Difference, on_test, whole_trials, within_trials
from domainbed_drm.results.selection.differences import (
    ENOUGH_TRIALS,
    INTERVALS,
    baseline_of,
    differences_of,
    paired_rows,
)
from domainbed_drm.results.selection.experiments import Experiment, by_dataset
from domainbed_drm.results.selection.grouping import label_siblings
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, all_rows, rename, rows_of
from domainbed_drm.results.tables.base import ROW_COLUMNS, Entry, Group, Shown, Table, TableSet
from domainbed_drm.results.tables.compare import check_baseline, unlike_notes

_NOTE = (
    "A dataset's column is the mean over its held-out domains and paired trials. Mean: each dataset counts alike, and "
    "its 95% {} interval is over trials, so it says nothing of other datasets. Wins: the datasets on which the row is "
    "better than {}, by however little."
)
_FEWER_NOTE = (
    'The rows with {labels} labels lack {lacking}, so they have no Mean, Worst or Wins. The columns "of {count}" sum '
    "up the other datasets for every row, and compare only with each other."
)
_SUMS = ("Mean", "Worst", "Wins")


class Gain(NamedTuple):
    row: Row
    against: Row
    cell: Difference | None

    @property
    def by_trial(self) -> dict[int, float]:
        pairs = list(zip(self.row.by_domain, self.against.by_domain, strict=True))
        trials = whole_trials([*self.row.by_domain, *self.against.by_domain])
        return {trial: 100 * fmean(ours[trial].test - theirs[trial].test for ours, theirs in pairs) for trial in trials}


@dataclass
class Column:
    dataset: str
    base: Row | None  # the baseline itself
    gains: dict[str, Gain] = field(default_factory=dict)  # by the row's usual name

    def cell(self, name: str) -> Difference | None:
        return self.gains[name].cell if name in self.gains else None


def gains(experiments: Sequence[Experiment], request: Request) -> TableSet:
    check_baseline(experiments, request)
    numbers = ("value", "low", "high", "n_trials", "n_datasets")
    built = TableSet(request=request, columns=(*ROW_COLUMNS, "statistic", *numbers))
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
        names = [describe_setting(e.setting, keys) for e in group]
        if keys == [hparam_key("backbone")]:  # timm/resnet18.a1_in1k is resnet18, if that tells it from the others
            short = [name.partition("=")[2].rpartition("/")[2].partition(".")[0] for name in names]
            names = short if len(set(short)) == len(set(names)) else names
        for e, name in zip(group, names, strict=True):
            yield replace(e, dataset=f"{e.dataset} [{name}]" if name else e.dataset)


def _add_rule(built: TableSet, rule: str, experiments: Sequence[Experiment]) -> None:
    request, metric = built.request, experiments[0].yardstick.shown
    against = request.baseline_name + f" ({request.baseline_variant})" * bool(request.baseline_variant)
    columns, notes = _columns(built, rule, experiments, against)
    subsets = _within_reach_of_labels(columns)
    headers = ["Algorithm", *(column.dataset for column in columns), *_SUMS]
    for labels, subset in subsets.items():
        headers += [f"{name} of {len(subset)}" for name in _SUMS]
        lacking = ", ".join(column.dataset for column in columns if column not in subset)
        notes.insert(0, _FEWER_NOTE.format(labels=labels, lacking=lacking, count=len(subset)))
        built.notes.append(notes[0])
    spans = {"": columns} | {f"@{labels}": subset for labels, subset in subsets.items()}
    scores = _own_scores(built, rule, spans)

    shown, others, has_gaps = [], [], False
    for name in dict.fromkeys(name for column in columns for name in column.gains):
        found = [(column, column.gains[name]) for column in columns if name in column.gains]
        for _, (row, _, cell) in found:
            if cell:
                _add_line(built, rule, row, "gain", cell.mean, cell.n_trials, 1)
        row = max((gain.row for _, gain in found), key=lambda row: row.experiment.copies)  # so that their mark is shown
        entries: list[Entry] = [column.cell(name) for column in columns]
        for suffix, span in spans.items():
            entries += _sum_up(built, rule, row, span, suffix)
        built.given_names.update(row.spellings)
        if request.shows(row):
            shown.append(Shown(row, entries))
            has_gaps |= not all(column.cell(name) for column in subsets.get(row.described.labels, columns))
            pairs = [(gain.against, column.base) for column, gain in found if column.base]
            others += [f"{row.name} against {own.name}" for own, base in pairs if own.usual_name != base.usual_name]
    if others:
        notes.insert(0, f"Some rows aren't set against the first: {abridged(list(dict.fromkeys(others)))}.")
    if has_gaps:
        notes.insert(0, f"X: the row and {against} share no trial that has a score for every held-out domain.")
    if request.interval == "bootstrap":
        notes.insert(0, f"With fewer than {ENOUGH_TRIALS} trials, a bootstrap's interval is much too narrow.")
    title = f"{'Gain over' if metric.higher_is_better else 'Difference from'} {against}"
    notes = [_NOTE.format(request.interval, against)] * bool(shown) + notes
    table = built.add_table(title, rule, headers, shown, notes, ranked=True)
    if table.rows and table.of and columns[0].base:
        _put_first(table, columns[0].base, scores)


def _columns(
    built: TableSet, rule: str, experiments: Sequence[Experiment], against: str
) -> tuple[list[Column], list[str]]:
    """Those of the datasets that have any gain, and the notes on all."""
    columns, left_out, notes, warnings = [], [], [], []
    explained = TableSet()
    for group in by_dataset(experiments):
        warnings += missing_notes(group, rule)
        column = _column_of(group, rule, built.request, warnings)
        rows = [row for row in all_rows(group, rule) if built.request.shows(row)]
        explained.explain(group, rule, rows, missing=[])
        if any(gain.cell for gain in column.gains.values()):
            columns.append(column)
            notes += cautions(group, rows, rule) + fairness_notes(group)
        else:
            left_out.append(column.dataset)
    if left_out:
        why = f"no row there has a value of {experiments[0].yardstick.shown.name} to set against that of {against}"
        warnings.insert(0, f"Left out under {rule}: {', '.join(left_out)}, since {why}.")
    built.notes += explained.notes
    built.cautions += merged(explained.cautions)
    built.warnings += merged(warnings)
    return columns, merged(warnings + notes)


def _column_of(group: Sequence[Experiment], rule: str, request: Request, warnings: list[str]) -> Column:
    column = Column(group[0].dataset, None)
    for experiment in group:
        if baseline := baseline_of(experiment, group, request.baseline):
            warnings += unlike_notes(experiment, baseline)
            if baseline is experiment and not column.base:
                column.base = next((r for r in rows_of(baseline, rule) if r.variant == request.baseline_variant), None)
            for row, other in paired_rows(experiment, baseline, rule, request.baseline_variant):
                cell = differences_of(row, other, on_test)[-1]
                column.gains.setdefault(row.usual_name, Gain(row, other, cell and replace(cell, interval=None)))
        else:
            warnings.append(f"{experiment.name} is left out: no runs of {request.baseline_name} have its setting.")
    return column


def _within_reach_of_labels(columns: Sequence[Column]) -> dict[int, list[Column]]:
    """For each number of labels that some dataset can't give, those that can."""
    reached = [{gain.row.described.labels for gain in column.gains.values() if gain.cell} for column in columns]
    subsets = {
        labels: [column for column, own in zip(columns, reached, strict=True) if labels in own]
        for labels in sorted(set().union(*reached) - {0})
    }
    return {labels: subset for labels, subset in subsets.items() if len(subset) < len(columns)}


def _own_scores(built: TableSet, rule: str, spans: dict[str, list[Column]]) -> list[Entry]:
    """The baseline's, as text, since they don't compete with the gains."""
    cells = {column.dataset: within_trials(column.base.by_domain) if column.base else None for column in spans[""]}
    bases = [column.base for column in spans[""] if column.base]
    if not bases:
        return []
    for base in bases:
        if cell := cells[base.experiment.dataset]:
            _add_line(built, rule, base, "score", cell.mean, cell.n_trials, 1)
    decimals = bases[0].experiment.yardstick.decimals
    entries: list[Entry] = [cell and f"{cell.mean:.{decimals}f}" for cell in cells.values()]
    for span in spans.values():
        means = [cell.mean for column in span if (cell := cells[column.dataset])]
        entries += [f"{fmean(means):.{decimals}f}" if len(means) == len(span) else None, "-", "-"]
    return entries


def _put_first(table: Table, base: Row, scores: Sequence[Entry]) -> None:
    table.rows.insert(0, [f"Score of {base.title}", *scores])
    table.groups, table.of = [Group.PLAIN, *table.groups], [base, *table.of]


def _sum_up(built: TableSet, rule: str, row: Row, span: Sequence[Column], suffix: str) -> list[Entry]:
    """Nothing if a dataset is missing: a summary of the easy ones would flatter."""
    cells = [cell for column in span if (cell := column.cell(row.usual_name))]
    if len(cells) < len(span):
        return [None] * len(_SUMS)
    by_dataset = [column.gains[row.usual_name].by_trial for column in span]
    interval = None
    if all(own.keys() == by_dataset[0].keys() for own in by_dataset):  # or it would be that of another mean
        interval = INTERVALS[built.request.interval]([fmean(own[t] for own in by_dataset) for t in by_dataset[0]])
    sign = 1 if row.experiment.yardstick.shown.higher_is_better else -1
    n_trials, diverged = min(map(len, by_dataset)), any(cell.diverged for cell in cells)
    mean = Difference(fmean(cell.mean for cell in cells), None, n_trials, diverged, interval)
    worst = min(cells, key=lambda cell: sign * cell.mean)
    wins = sum(sign * round(cell.mean, 9) > 0 for cell in cells)
    low, high = interval or (None, None)
    _add_line(built, rule, row, f"mean{suffix}", mean.mean, n_trials, len(span), dataset="", low=low, high=high)
    _add_line(built, rule, row, f"worst{suffix}", worst.mean, n_trials, len(span), dataset="")
    _add_line(built, rule, row, f"wins{suffix}", wins, n_trials, len(span), dataset="")
    return [mean, worst, f"{wins} of {len(span)}"]


def _add_line(
    built: TableSet,
    rule: str,
    row: Row,
    statistic: str,
    value: float,
    trials: int | None,
    datasets: int,
    **more: object,
) -> None:
    numbers = {"value": value, "low": None, "high": None, "n_trials": trials, "n_datasets": datasets}
    built.add_line(rule, row, statistic=statistic, **numbers | more)
