"""DomainBed's tables: one for each dataset, and one of their averages."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from domainbed_drm.results.prose.cautions import cautions
from domainbed_drm.results.prose.gaps import missing_notes
from domainbed_drm.results.prose.settings import fairness_notes, frozen_notes
from domainbed_drm.results.selection.cells import Cell, mean_of_cells, row_of, within_trials
from domainbed_drm.results.selection.experiments import AVERAGE, Experiment, by_dataset
from domainbed_drm.results.selection.request import Request
from domainbed_drm.results.selection.rows import Row, all_rows, dataset_title
from domainbed_drm.results.tables.base import Entry, Shown, TableSet, for_reading
from domainbed_drm.results.tables.quoted import benchmark_rows, official_metric


@dataclass
class _Averages:
    """Each row's average on each dataset, by the row's usual name."""

    n_datasets: int
    rows: dict[str, Row] = field(default_factory=dict)
    cells: dict[str, list[Cell | None]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def put(self, title: str, column: int, cell: Cell | None) -> None:
        self.cells.setdefault(title, [None] * self.n_datasets)[column] = cell

    def entries(self, title: str) -> list[Entry]:
        return [*self.cells[title], mean_of_cells(self.cells[title])]


def benchmark(experiments: Sequence[Experiment], request: Request) -> TableSet:
    built = TableSet(request=request)
    groups = by_dataset(experiments)
    for rule in request.rules:
        averages = _Averages(len(groups))
        averages.notes += [f"{group[0].dataset}: {note}" for group in groups for note in frozen_notes(group)]
        for column, group in enumerate(groups):
            _add_dataset(built, rule, group, averages, column)
        if len(groups) > 1:
            _add_averages(built, rule, list(map(dataset_title, groups)), averages)
    return built


def _add_dataset(built: TableSet, rule: str, group: Sequence[Experiment], averages: _Averages, column: int) -> None:
    like, quoted, shown = group[0], built.request.quoted, []
    official = official_metric(like)
    for row in all_rows(group, rule):
        cells = row_of(row.by_domain)
        built.add_cells(rule, row, cells)
        entries = for_reading(cells)
        if official and official.column:
            entries.append(worst := within_trials(list(map(row.on, official.worst_of)), across_domains=min))
            built.add_cell(rule, row, official.column, worst)
        if built.request.shows(row):
            shown.append(Shown(row, entries))
            averages.rows[row.usual_name] = row
            averages.put(row.usual_name, column, within_trials(row.by_domain))

    published = benchmark_rows(rule, like) if quoted else []
    if quoted and not published:
        built.warnings.append(f"There are no published figures of DomainBed's to quote for {like.dataset}.")
    for given in published:
        built.add_given(rule, like, given, given.test)
        averages.put(given.title, column, given.test[-1])
        averages.notes.append(given.note)
    missing = missing_notes(group, rule)
    rows = [row.of for row in shown]
    averages.notes += cautions(group, rows, rule) + fairness_notes(group) + missing
    notes = [given.note for given in published] + built.explain(group, rule, rows, missing)
    given_rows: list[list[Entry]] = [[given.title, *(cell or "-" for cell in given.test)] for given in published]
    headers = ["Algorithm", *like.columns]
    if official:
        headers += [official.column] * bool(official.column)
        notes.append(official.note)
    built.add_table(f"Dataset: {dataset_title(group)}", rule, headers, shown, notes, given_rows, ranked=True)


def _add_averages(built: TableSet, rule: str, datasets: Sequence[str], averages: _Averages) -> None:
    shown = [Shown(row, averages.entries(title)) for title, row in averages.rows.items()]
    if not any(any(row.entries) for row in shown):
        return
    if any(None in row.entries for row in shown):
        averages.notes.insert(0, "X: no trial has every domain of that dataset.")
    given = [[title, *averages.entries(title)] for title in averages.cells if title not in averages.rows]
    built.add_table("Averages", rule, ["Algorithm", *datasets, AVERAGE], shown, averages.notes, given, ranked=True)
