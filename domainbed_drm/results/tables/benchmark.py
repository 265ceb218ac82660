"""DomainBed's tables: one for each dataset, and one of their averages."""

from collections import defaultdict
from collections.abc import Sequence

from domainbed_drm.results.cells import Cell, average_within_trials, mean_of_cells, row_of
from domainbed_drm.results.experiments import Experiment, by_dataset
from domainbed_drm.results.quoted import GivenRow, domainbed_rows
from domainbed_drm.results.report import AVERAGE, Entry, Report, Request, for_reading
from domainbed_drm.results.rows import all_rows, setting_notes

Averages = dict[str, dict[int, Cell | None]]  # by a row's title, then by dataset


def benchmark(experiments: Sequence[Experiment], request: Request) -> Report:
    report = Report()
    groups = by_dataset(experiments)
    for rule in request.rules:
        averages: Averages = defaultdict(dict)
        quoted_averages: Averages = defaultdict(dict)
        notes = [f"{g[0].dataset}: {note}" for g in groups for note in setting_notes(g) if "were frozen" in note]
        for column, group in enumerate(groups):
            shown: list[list[Entry]] = []
            for row in all_rows(group, rule):
                cells = row_of(row.by_domain)
                report.add_cells(rule, row, cells)
                if row.is_headline:
                    shown.append([row.title, *for_reading(cells)])
                    averages[row.title][column] = average_within_trials(row.by_domain)
            quoted = _quoted(report, rule, group[0]) if request.quoted else []
            for given in quoted:
                quoted_averages[given.title][column] = given.test[-1]
                notes.append(given.note)
            report.add_table(
                f"Dataset: {group[0].dataset}",
                rule,
                ["Algorithm", *group[0].domains, AVERAGE],
                shown,
                [given.note for given in quoted] + report.explain(group, rule),
                [[given.title, *given.test] for given in quoted],
            )
        if any(any(by_column.values()) for by_column in averages.values()):
            rows = _rows(averages, len(groups))
            notes = ["X: no trial has every domain of that dataset."] * any(None in row for row in rows) + notes
            headers = ["Algorithm", *(group[0].dataset for group in groups), AVERAGE]
            report.add_table("Averages", rule, headers, rows, notes, _rows(quoted_averages, len(groups)))
    return report


def _quoted(report: Report, rule: str, like: Experiment) -> list[GivenRow]:
    rows = list(domainbed_rows(rule, like.dataset, like.domains))
    for row in rows:
        report.add_given(rule, like, row, row.test)
    report.warnings += [f"There are no published figures of DomainBed's to quote for {like.dataset}."] * (not rows)
    return rows


def _rows(averages: Averages, n_datasets: int) -> list[list[Entry]]:
    by_title = {title: [found.get(column) for column in range(n_datasets)] for title, found in averages.items()}
    return [[title, *cells, mean_of_cells(cells)] for title, cells in by_title.items()]
