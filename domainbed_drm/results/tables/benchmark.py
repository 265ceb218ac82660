"""DomainBed's tables: one for each dataset, and one of their averages."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from domainbed_drm.core.metrics import ACCURACY
from domainbed_drm.results.cells import Cell, average_within_trials, mean_of_cells, row_of, worst_within_trials
from domainbed_drm.results.experiments import Experiment, by_dataset
from domainbed_drm.results.notes import fairness_notes, frozen_notes, missing_notes
from domainbed_drm.results.quoted import domainbed_rows, later_rows, official_metric
from domainbed_drm.results.report import AVERAGE, Entry, Report, Request, Shown, for_reading
from domainbed_drm.results.rows import Row, all_rows, dataset_title


@dataclass
class _Averages:
    """Each row's average on each dataset, by the row's title."""

    n_datasets: int
    rows: dict[str, Row] = field(default_factory=dict)
    cells: dict[str, list[Cell | None]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def put(self, title: str, column: int, cell: Cell | None) -> None:
        self.cells.setdefault(title, [None] * self.n_datasets)[column] = cell

    def entries(self, title: str) -> list[Entry]:
        return [*self.cells[title], mean_of_cells(self.cells[title])]


def benchmark(experiments: Sequence[Experiment], request: Request) -> Report:
    report = Report(request=request)
    groups = by_dataset(experiments)
    for rule in request.rules:
        averages = _Averages(len(groups))
        averages.notes += [f"{group[0].dataset}: {note}" for group in groups for note in frozen_notes(group)]
        for column, group in enumerate(groups):
            _add_dataset(report, rule, group, request.quoted, averages, column)
        if len(groups) > 1:
            _add_averages(report, rule, list(map(dataset_title, groups)), averages)
    return report


def _add_dataset(
    report: Report, rule: str, group: Sequence[Experiment], quoted: bool, averages: _Averages, column: int
) -> None:
    like, shown = group[0], []
    official = official_metric(like.dataset, like.domains) if like.yardstick.shown.name == ACCURACY else None
    for row in all_rows(group, rule):
        cells = row_of(row.by_domain)
        report.add_cells(rule, row, cells)
        entries = for_reading(cells)
        if official and official.column:
            entries.append(worst := worst_within_trials([row.by_domain[domain] for domain in official.worst_of]))
            report.add_cell(rule, row, official.column, worst)
        if report.request.shows(row):
            shown.append(Shown(row, entries))
            averages.rows[row.title] = row
            averages.put(row.title, column, average_within_trials(row.by_domain))

    place = rule, like.dataset, like.domains
    published = [*domainbed_rows(*place), *later_rows(*place)] if quoted else []
    if quoted and not published:
        report.warnings.append(f"There are no published figures of DomainBed's to quote for {like.dataset}.")
    for given in published:
        report.add_given(rule, like, given, given.test)
        averages.put(given.title, column, given.test[-1])
        averages.notes.append(given.note)
    missing = missing_notes(group, rule)
    averages.notes += fairness_notes(group) + missing
    notes = [given.note for given in published] + report.explain(group, rule, missing)
    given_rows: list[list[Entry]] = [[given.title, *(cell or "-" for cell in given.test)] for given in published]
    headers = ["Algorithm", *like.domains, AVERAGE]
    if official:
        headers += [official.column] * bool(official.column)
        notes.append(official.note)
    report.add_table(f"Dataset: {dataset_title(group)}", rule, headers, shown, notes, given_rows, ranked=True)


def _add_averages(report: Report, rule: str, datasets: Sequence[str], averages: _Averages) -> None:
    shown = [Shown(row, averages.entries(title)) for title, row in averages.rows.items()]
    if not any(any(row.entries) for row in shown):
        return
    if any(None in row.entries for row in shown):
        averages.notes.insert(0, "X: no trial has every domain of that dataset.")
    given = [[title, *averages.entries(title)] for title in averages.cells if title not in averages.rows]
    report.add_table("Averages", rule, ["Algorithm", *datasets, AVERAGE], shown, averages.notes, given, ranked=True)
